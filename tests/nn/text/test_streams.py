import gzip
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import storage
from nn.text import TextClassifier, examples
from nn.text.corpus import Corpus


@pytest.fixture
def small_chunks(monkeypatch):
    """A chunk has about 500 texts, in blocks of about 16."""
    monkeypatch.setattr(examples, "CHUNK_CHARACTERS", 45_000)
    monkeypatch.setattr("nn.text.corpus._BLOCKS", 32)


def test_every_form_of_the_same_texts_gives_the_same_model(topics, tmp_path):
    texts, numbers = topics(400)
    labels = list(map(str, numbers))
    rows = list(zip(texts, labels, strict=True))
    (tmp_path / "in.csv").write_text("text,label\n" + "".join(f"{a},{b}\n" for a, b in rows))
    (tmp_path / "in.gz").write_bytes(gzip.compress("".join(f"__label__{b} {a}\n" for a, b in rows).encode()))
    expected = TextClassifier(epochs=2).fit(texts, labels)
    for given in [tmp_path / "in.csv"], [str(tmp_path / "in.gz")], [iter(rows)], [iter(texts), iter(labels)]:
        found = TextClassifier(epochs=2).fit(*given)
        np.testing.assert_array_equal(found.predict_proba(texts), expected.predict_proba(texts))
    assert expected.score(tmp_path / "in.csv") == expected.score(texts, labels)


def test_each_text_comes_once_in_windows_that_mix_a_sorted_source(small_chunks, tmp_path, rng):
    rows = [(f"text number {n:010}", n // 2500, float(n + 1)) for n in range(5000)]
    with open(tmp_path / "spool", "w+b") as file:
        corpus = Corpus(examples.Source(iter(rows), None, None), file)
        windows, again = list(corpus.windows(rng)), next(corpus.windows(rng))
    found = [(text, label, weight) for each in windows for text, (label,), weight in zip(*each, strict=True)]
    assert sorted(found) == rows and again.texts != windows[0].texts
    assert len(windows) > 8 and all(min(Counter(each.labels).values()) > 80 for each in windows)


def test_a_sorted_stream_is_learnt_and_resumes_to_the_same_bits(small_chunks, topics, tmp_path, monkeypatch):
    rows, (texts, labels) = (
        sorted(zip(*topics(2000), strict=True), key=lambda row: row[1]),
        topics(200, seed=1),
    )
    unbroken = TextClassifier(epochs=2).fit(iter(rows))
    assert unbroken.score(texts, labels) == 1
    commit = storage.Store.commit
    for stop in 2, 3:  # After the second epoch, and after the held-out texts.
        commits = iter(range(1, 100))

        def failing(store, commits=commits, stop=stop):
            if next(commits) == stop:
                raise OSError("the power failed")
            commit(store)

        monkeypatch.setattr(storage.Store, "commit", failing)
        with pytest.raises(OSError, match="power"), storage.Store(tmp_path / str(stop)) as store:
            TextClassifier(epochs=2).fit(iter(rows), store=store)
        for _ in range(2):  # The second finds it finished.
            with storage.Store(tmp_path / str(stop)) as store:
                resumed = TextClassifier(epochs=2).fit(iter(rows), store=store)
                np.testing.assert_array_equal(resumed.predict_proba(texts), unbroken.predict_proba(texts))


def test_memory_does_not_grow_with_a_stream(small_chunks):
    def peak(count):
        rows = ((f"{'ab'[n % 2]} {n % 97} {'padding ' * 20}", n % 2) for n in range(count))
        tracemalloc.start()
        try:
            TextClassifier(epochs=1, dim=4).fit(rows)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(3000)  # It loads the kernels.
    assert peak(40_000) < peak(10_000) + 2e6  # The added texts would take 7 MB.


def test_a_fault_late_in_a_stream_is_named_and_changes_nothing(small_chunks, tmp_path):
    rows = [(f"text {n}", n % 2) for n in range(2000)]
    with storage.Store(tmp_path) as store:
        for last, message in [
            ((None, 0), "text 2000 "),
            (("a", 0.5), "label 2000 "),
            (("a", "b"), "all be str"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                TextClassifier().fit(iter([*rows, last]), store=store)
        assert not store.tables()
