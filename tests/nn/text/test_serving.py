import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import ag
import storage
from nn.text import NGrams, TextClassifier

FIRST_RELEASE = Path(__file__).parents[2] / "released" / "format-1" / "classifier"
ODD = ["", " ", "unknown", "aaa1 " * 40, "bbb2 " * 2000, "ﷺ" * 200, "\ud800 😀 카드 ดี aaa3", "LOVELY!"]


@pytest.fixture(scope="module")
def trained(topics):
    return TextClassifier(epochs=4, dim=24).fit(*topics(600))


def size_of(folder):
    return (folder / "data.mdb").stat().st_size


@pytest.mark.parametrize("kind", ["float32", "float16", "int8", "several", "first release"])
def test_a_text_alone_gets_what_it_gets_among_many(trained, topics, tmp_path, kind):
    texts, labels = topics(30)
    if kind == "first release":
        shutil.copytree(FIRST_RELEASE, tmp_path / "model")
    elif kind == "several":
        TextClassifier(char_ngrams=(1, 8), word_ngrams=8).fit(texts, np.eye(4)[labels]).save(
            tmp_path / "model"
        )
    else:
        trained.save(tmp_path / "model", dtype=kind)
    model, texts = TextClassifier.load(tmp_path / "model"), texts + ODD
    alone = np.concatenate([model.predict_proba([text]) for text in texts])
    np.testing.assert_allclose(alone, model.predict_proba(texts), rtol=2e-5, strict=True)
    assert [model.predict([text]).tolist()[0] for text in texts[:30]] == model.predict(texts[:30]).tolist()


def test_a_vector_is_the_sum_of_the_rows_over_the_root_of_the_keys(trained, tmp_path):
    trained.save(tmp_path)
    with storage.Store(tmp_path, readonly=True) as store:
        bags = [store.table("ngrams").get(NGrams([text], max_repeats=2).take()[0], 0) for text in ODD]
    expected = [rows.sum(0) / len(rows) ** 0.5 for rows in bags]
    np.testing.assert_allclose(trained.embed(ODD), expected, atol=1e-6)
    assert trained.embed([]).shape == (0, 24) and np.any(expected)


def test_a_compressed_model_is_small_and_answers_alike(trained, topics, tmp_path):
    texts, labels = topics(200, seed=1)
    trained.save(tmp_path)
    whole = size_of(tmp_path)
    trained.save(tmp_path / "int8", dtype="int8")
    rounded = TextClassifier.load(tmp_path / "int8").predict_proba(texts)
    np.testing.assert_allclose(rounded, trained.predict_proba(texts), atol=0.01)
    shutil.rmtree(tmp_path / "int8")
    trained.save(tmp_path, dtype="int8", max_rows=50)
    assert size_of(tmp_path) < whole / 4 and TextClassifier.load(tmp_path).score(texts, labels) == 1
    with storage.Store(tmp_path) as store:
        assert len(store.table("ngrams")) == 50
        with pytest.raises(ValueError, match="is compressed"):
            TextClassifier().fit(texts, labels, store=store)
        with pytest.raises(ValueError, match="another folder"):
            TextClassifier.load(store).save(tmp_path, max_rows=5)
    for wrong in {"dtype": "int4"}, {"dtype": "float64"}, {"max_rows": 0}:
        with pytest.raises(ValueError, match=next(iter(wrong))):
            trained.save(tmp_path, **wrong)


def test_a_reader_follows_to_another_version_and_never_mixes_two(tmp_path):
    old = TextClassifier.load(shutil.copytree(FIRST_RELEASE, tmp_path / "old"))
    new = TextClassifier(dim=4).fit(["dull", "lovely", "카드"], ["good", "bad", "other"])
    expected, found = [model.predict_proba(["LOVELY! 카드"]) for model in (old, new)], []
    old.save(tmp_path / "served")
    with storage.Store(tmp_path / "served", readonly=True) as reader:
        model, done = TextClassifier.load(reader), threading.Event()

        def ask():
            while not done.is_set():
                found.append(model.predict_proba(["LOVELY! 카드"]).tobytes())

        (asking := threading.Thread(target=ask)).start()
        try:
            for turn in range(1, 9):
                (old, new)[turn % 2].save(tmp_path / "served")
                assert reader.refresh()
                np.testing.assert_array_equal(model.predict_proba(["LOVELY! 카드"]), expected[turn % 2])
        finally:
            done.set()
            asking.join()
    assert found and set(found) <= {each.tobytes() for each in expected}


def test_one_text_sees_further_training_a_rollback_and_a_closed_store(topics, tmp_path):
    def of_one():
        alone = model.predict_proba(["aaa1"])
        np.testing.assert_allclose(alone, model.predict_proba(["aaa1"] * 20)[:1], rtol=2e-5)
        return alone.tolist()

    with storage.Store(tmp_path) as store:
        model = TextClassifier(epochs=2).fit(*topics(40), store=store)
        before = of_one()
        store.tag("before")
        compiled = ag.compile(lambda x: x * model.predict_proba(["aaa1"]), grad=False)
        assert [compiled(np.float32(1)).tolist() for _ in range(3)][-1][0] == pytest.approx(
            before[0], rel=2e-5
        )
        TextClassifier(epochs=2).fit(*topics(400, noise=0.5), store=store)
        assert before != of_one() and compiled(np.float32(1))[0] == pytest.approx(of_one()[0], rel=2e-5)
        store.roll_back("before")
        assert of_one() == before
    with pytest.raises(storage.StoreError, match="closed"):
        model.predict(["aaa1"])
