import copy
import gc
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import storage
from nn.text import NGrams, TextClassifier

TEXTS = ["I love this film", "great, really great", "what a lovely story"]
TEXTS += ["I hate this film", "awful, really awful", "what a dull story"]
LABELS = ["good"] * 3 + ["bad"] * 3
ASKED = ["LOVELY!", "so dull"]


@pytest.fixture(scope="module")
def trained():
    return TextClassifier(epochs=8).fit(TEXTS, LABELS)


def test_it_trains_saves_reopens_and_predicts(trained, tmp_path):
    trained.save(tmp_path / "model")
    for model in (TextClassifier.load(tmp_path / "model"), pickle.loads(pickle.dumps(trained))):
        assert model.classes_.tolist() == ["bad", "good"] and model.predict(ASKED).tolist() == ["good", "bad"]
        np.testing.assert_array_equal(model.predict_proba(ASKED), trained.predict_proba(ASKED))
    assert trained.score(iter(TEXTS), ["good"] * 6) == 0.5 and len(trained.history_) == 8
    assert trained.predict([]).shape == (0,) and trained.predict_proba([]).shape == (0, 2)
    many = trained.predict_proba(np.array(["", *ASKED * 400]))
    np.testing.assert_allclose(many[-2:], trained.predict_proba(ASKED), rtol=1e-5)
    np.testing.assert_allclose(many.sum(1), np.ones(801), rtol=1e-5)


def test_each_fit_starts_afresh_and_leaves_no_folder(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = TextClassifier(epochs=8).fit(TEXTS, list("abcabc")).fit(TEXTS, LABELS)
    np.testing.assert_array_equal(model.predict_proba(ASKED), trained.predict_proba(ASKED))
    model = copy.deepcopy(model)
    assert len(list(tmp_path.iterdir())) == 1 and model.score(TEXTS, LABELS) == 1
    del model
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("good, bad", [(2**40, -1), (True, False), (1.0, 0.0)])
def test_labels_keep_their_type(tmp_path, good, bad):
    TextClassifier(epochs=4).fit(TEXTS, [good] * 3 + [bad] * 3).save(tmp_path)
    guesses = TextClassifier.load(tmp_path).predict(ASKED).tolist()
    assert guesses == [good, bad] and type(guesses[0]) is type(good)


def test_saving_replaces_only_a_classifier_and_its_readers_go_on(trained, tmp_path):
    TextClassifier(dim=4, epochs=4).fit(TEXTS, [True] * 3 + [False] * 3).save(tmp_path / "model")
    earlier = TextClassifier.load(tmp_path / "model")
    trained.save(tmp_path / "model")
    later = TextClassifier.load(tmp_path / "model")
    later.save(tmp_path / "model")
    assert (earlier.dim, earlier.classes_.tolist(), later.dim) == (4, [False, True], 64)
    assert earlier.predict(ASKED).dtype == bool and later.predict(ASKED).tolist() == ["good", "bad"]
    with storage.Store(tmp_path / "other") as store:
        store.table("mine", 1).put([1], [[2]])
    with pytest.raises(FileExistsError, match="something else than a classifier"):
        trained.save(tmp_path / "other")
    with storage.Store(tmp_path / "other") as store:
        assert store.tables() == ["mine"]


def test_a_replaced_model_can_be_saved_back_and_never_gets_the_labels_of_another(trained, tmp_path):
    trained.save(tmp_path)
    earlier = TextClassifier.load(tmp_path)
    with storage.Store(tmp_path, readonly=True) as reader:
        following = TextClassifier.load(reader)
        TextClassifier(epochs=4).fit(TEXTS, list("aaabbb")).save(tmp_path)
        assert reader.refresh() and TextClassifier.load(reader).predict(ASKED).tolist() == ["a", "b"]
        with pytest.raises(ValueError, match="other labels; load it again"):
            following.predict(ASKED)
        earlier.save(tmp_path)
        assert reader.refresh() and following.predict(ASKED).tolist() == ["good", "bad"]


def test_a_float16_copy_keeps_the_order_of_thousands_of_labels(tmp_path):
    names = [f"label {n}" for n in range(2200)]
    with storage.Store(tmp_path / "model") as store:
        with pytest.raises(ValueError, match="mode must be"):
            TextClassifier(mode="fast").fit(TEXTS, LABELS, store=store)
        TextClassifier(dim=2, epochs=1).fit(names, names, store=store)
        store.snapshot(tmp_path / "small", dtype="float16")
    assert TextClassifier.load(tmp_path / "small").classes_.tolist() == sorted(names)


def test_a_saved_model_trains_further_in_its_store(trained, tmp_path):
    trained.save(tmp_path)
    with storage.Store(tmp_path) as store:
        for texts in (["splendid", "wretched"], ["fine", "poor"]):
            model = TextClassifier(epochs=3).fit(texts, ["good", "bad"], store=store)
        assert model.predict(["splendid", "wretched", "fine", "poor", *ASKED]).tolist() == ["good", "bad"] * 3


def test_a_model_of_the_first_release_predicts_what_it_did(tmp_path):
    """Its example stored the model, and printed these figures. So this also holds the hashes fixed."""
    shutil.copytree(Path(__file__).parents[1] / "released" / "format-1" / "classifier", tmp_path / "model")
    asked, model = [*ASKED, "卡 CAFE 😀"], TextClassifier.load(tmp_path / "model")
    assert model.predict(asked).tolist() == ["good", "bad", "other"]
    np.testing.assert_allclose(model.predict_proba(asked).max(1), [0.9973, 0.9796, 0.9857], atol=6e-5)
    texts, labels = [*TEXTS, "我的卡 😀 Café"], [*LABELS, "other"]
    with storage.Store(tmp_path / "model") as store:
        assert set(NGrams(texts).take()[0]) == set(store.table("ngrams"))
        history = TextClassifier(epochs=31).fit(texts, labels, store=store).history_
    assert history["steps"][-2:] == [30, 31]


@pytest.mark.parametrize(
    ("settings", "texts", "labels", "message"),
    [
        ({}, "one text", [0], "put it in a list"),
        ({}, np.array([["a"], ["b"]]), [0, 1], "one column of texts"),
        ({}, ["a", np.nan], [0, 1], r"text 1 \(from 0\) is nan"),
        ({}, ["a", "b"], [0], "one label for each of the 2 texts"),
        ({}, ["a", "b"], "xy", "one label for each"),
        ({}, ["a", "b"], ["x", np.nan], r"label 1 \(from 0\) is nan"),
        ({}, ["a", "b"], [1, 0.5], r"label 1 \(from 0\) is 0.5"),
        ({}, ["a", "b"], [1, 1], "needs two labels"),
        ({}, [], [], "no texts"),
        ({"epochs": 0}, TEXTS, LABELS, "epochs must be a whole number of at least 1"),
        ({"lr": -1}, TEXTS, LABELS, "lr must be a number above 0"),
    ],
)
def test_faults_are_named_and_the_model_stays(trained, settings, texts, labels, message):
    before = trained.get_params()
    with pytest.raises((TypeError, ValueError), match=message):
        trained.set_params(**settings).fit(texts, labels)
    assert trained.set_params(**before).score(TEXTS, LABELS) == 1


def test_misuse_is_explained(trained):
    with pytest.raises(ValueError, match="not trained"):
        TextClassifier().predict(ASKED)
    with pytest.raises(ValueError, match="no setting 'depth'"):
        TextClassifier().set_params(depth=2)
    with pytest.raises(TypeError, match="can never equal"):
        trained.score(ASKED, [0, 1])


@pytest.mark.parity
def test_it_is_an_estimator_of_scikit_learn(trained):
    from sklearn.base import clone, is_classifier
    from sklearn.model_selection import GridSearchCV, cross_val_score
    from sklearn.pipeline import make_pipeline

    fresh = clone(trained)
    assert (
        repr(fresh) == "TextClassifier(epochs=8)" and is_classifier(fresh) and not hasattr(fresh, "classes_")
    )
    # The texts are sorted by label, so only folds that are stratified, as a classifier's are, can be learnt.
    texts, labels = [f"{word} {k}" for word in ("red", "green") for k in range(8)], [0] * 8 + [1] * 8
    for scoring in (None, "roc_auc"):
        assert cross_val_score(fresh, texts, labels, cv=2, scoring=scoring).tolist() == [1, 1]
    search = GridSearchCV(make_pipeline(fresh), {"textclassifier__dim": [8, 16]}, cv=2).fit(texts, labels)
    assert search.predict(["green"]).tolist() == [1]


def test_a_score_takes_weights():
    texts = ["red", "green", "red"]
    model = TextClassifier(dim=8, threads=1).fit(X=texts, y=[0, 1, 0])
    assert model.score(X=texts, y=[0, 1, 1], sample_weight=[1, 2, 5]) == 3 / 8
    for wrong in [1, 2], [1, -1, 1], [0, 0, 0], [1, np.nan, 1]:
        with pytest.raises(ValueError, match="sample_weight must be 3"):
            model.score(texts, [0, 1, 1], wrong)


@pytest.mark.parity
def test_scikit_learn_gets_its_own_error_and_routes_weights():
    import sklearn
    from sklearn.exceptions import NotFittedError, UnsetMetadataPassedError
    from sklearn.pipeline import make_pipeline

    model, texts = TextClassifier(dim=8, threads=1), ["red", "green", "red"]
    with pytest.raises(NotFittedError):
        model.predict(texts)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(model).fit(texts, [0, 1, 0])
        assert pipeline.score(texts, [0, 1, 1]) == 2 / 3
        with pytest.raises(UnsetMetadataPassedError):
            pipeline.score(texts, [0, 1, 1], sample_weight=[1, 2, 5])
        model.set_score_request(sample_weight=True)
        pipeline = sklearn.clone(pipeline).fit(texts, [0, 1, 0])
        assert pipeline.score(texts, [0, 1, 1], sample_weight=[1, 2, 5]) == 3 / 8


def bags(texts, **options):
    keys, offsets = NGrams(texts).take(**options)
    return [bag.tolist() for bag in np.split(keys, offsets[1:])]


def test_keys_are_equal_just_where_ngrams_are(rng):
    def spelled(text):
        words = text.split()
        runs = [f" {word} "[i : i + 4] for word in words for i in range(len(word) - 1)]
        return [*runs, *((word,) for word in words), *zip(["", *words], [*words, ""], strict=True)]

    texts = ["".join(rng.choice(list("abé "), length)) for length in rng.integers(0, 15, 200)]
    ours, expected = [Counter(bag) for bag in bags(texts)], [Counter(spelled(text)) for text in texts]
    assert [[(a & b).total() for a in ours] for b in ours] == [
        [(a & b).total() for a in expected] for b in expected
    ]


def test_spelling_is_folded_and_every_script_is_split():
    assert bags(["I’M  at the CAFE\u0301!"]) == bags(["i ' m at the café !"])
    assert bags(["我的卡"]) == bags(["我 的 卡"])


def test_dropout_keeps_about_its_share_of_the_keys():
    texts = [f"text number {i}" for i in range(500)]
    whole, kept = bags(texts), bags(texts, keep=0.3, seed=1)
    assert all(set(some) <= set(every) for some, every in zip(kept, whole, strict=True))
    assert sum(map(len, kept)) / sum(map(len, whole)) == pytest.approx(0.3, abs=0.02)
    assert kept == bags(texts, keep=0.3, seed=1) != bags(texts, keep=0.3, seed=2)
