import numpy as np
import pytest

import storage
from nn.text import NGrams, TextClassifier, calibration, examples
from nn.text.corpus import Corpus


def calibration_error(confidence, right):
    """The expected calibration error, over 15 bins of equal width."""
    bins = np.minimum(confidence * 15, 14).astype(int)
    return np.abs(np.bincount(bins.ravel(), (confidence - right).ravel())).sum() / confidence.size


def test_it_finds_the_scaling_that_made_the_labels(rng):
    logits, weights = rng.normal(0, 4, (20_000, 5)).astype(np.float32), np.ones(20_000)
    drawn = (0.3 * logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert calibration.fit(logits, drawn, weights) == pytest.approx((0.3, 0), abs=0.01)
    drawn = 0.7 * logits - 1 + rng.logistic(size=logits.shape) > 0
    assert calibration.fit(logits, drawn, weights) == pytest.approx((0.7, -1), abs=0.03)


@pytest.mark.parametrize("several", [False, True])
def test_noisy_labels_give_doubtful_answers(topics, several):
    (texts, labels), (asked, truth) = topics(4000, noise=0.5), topics(4000, noise=0.5, seed=1)
    found = TextClassifier(epochs=8).fit(texts, np.eye(4)[labels] if several else labels).predict_proba(asked)
    if several:
        assert calibration_error(found, np.eye(4)[truth]) < 0.06
    else:
        assert calibration_error(found.max(1), found.argmax(1) == truth) < 0.1


def test_texts_that_were_trained_before_make_it_no_surer(topics, tmp_path):
    (texts, labels), (asked, truth) = topics(2000, noise=0.6), topics(2000, noise=0.6, seed=1)
    with storage.Store(tmp_path) as store:
        for seed in range(2):
            found = TextClassifier(epochs=8, seed=seed).fit(texts, labels, store=store).predict_proba(asked)
    assert found.max(1).mean() < np.mean(found.argmax(1) == truth) + 0.15


def test_held_out_texts_are_learnt_in_the_end(topics, tmp_path):
    texts, labels = topics(600)
    with storage.Store(tmp_path) as store:
        TextClassifier(epochs=4).fit(texts, labels, store=store)
        assert all(
            np.any(store.table("ngrams").counts(NGrams([x.split()[-1]]).take()[0][:-3])) for x in texts
        )


def test_copies_stay_together_and_neither_rare_labels_nor_frequent_texts_are_held_out(tmp_path, rng):
    texts = [f"twice {n // 2}" for n in range(1000)] + ["often"] * 500 + [f"rare {n}" for n in range(500)]
    with open(tmp_path / "spool", "w+b") as file:
        corpus = Corpus(examples.Source(texts, [0, 1] * 750 + list(range(2, 502)), None), file)
        held_out, others = calibration.hold_out(corpus, rng)
    assert all(text.startswith("twice") for text in held_out.texts) and not {*held_out.texts} & {
        *others.texts
    }
    assert 100 < len(held_out.texts) == 2 * len(set(held_out.texts)) <= 200


def test_banking77_is_accurate_and_calibrated(data):
    model = TextClassifier().fit(data / "banking77" / "train.csv")
    texts, labels = zip(*storage.read_labelled(data / "banking77" / "test.csv"), strict=True)
    found = model.predict_proba(texts)
    right = model.classes_[found.argmax(1)] == labels
    assert right.mean() > 0.915 and calibration_error(found.max(1), right) <= 0.03
    assert model.predict_proba(["the", "", "qwerty zxcv", "the " * 50]).max() < 0.3


def test_korean_is_classified_as_well_as_english(data):
    def accuracy(language):
        folder = data / "sib200" / language
        return TextClassifier().fit(folder / "train.tsv").score(folder / "dev.tsv")

    assert accuracy("kor_Hang") > max(0.58, accuracy("eng_Latn") - 0.06)
