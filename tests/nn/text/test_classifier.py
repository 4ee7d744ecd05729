import copy
import gc
import pickle
import shutil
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
    shutil.copytree(Path(__file__).parents[2] / "released" / "format-1" / "classifier", tmp_path / "model")
    asked, model = [*ASKED, "卡 CAFE 😀"], TextClassifier.load(tmp_path / "model")
    assert model.predict(asked).tolist() == ["good", "bad", "other"]
    np.testing.assert_allclose(model.predict_proba(asked).max(1), [0.9973, 0.9796, 0.9857], atol=6e-5)
    texts, labels = [*TEXTS, "我的卡 😀 Café"], [*LABELS, "other"]
    with storage.Store(tmp_path / "model") as store:
        assert set(NGrams(texts, version=1).take()[0]) == set(store.table("ngrams"))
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
        ({"word_ngrams": 0}, TEXTS, LABELS, "word_ngrams must be"),
        ({"char_ngrams": (5, 3)}, TEXTS, LABELS, "char_ngrams must be"),
        ({}, ["a", "b"], [["x"], ["y", None]], r"label 1 \(from 0\) is None"),
        ({}, ["a", "b"], [[], []], "no text has a label"),
        ({}, ["a", "b"], np.array([[0], [1]]), r"got the shape \(2, 1\)"),
        ({}, ["a", "b"], np.array([[0, 2], [1, 0]]), "zeros and ones"),
        ({}, ["ab", "cd"], None, r"item 0 \(from 0\) is 'ab'"),
        ({}, [("a", 0), ("b", 1, 2.0)], None, r"item 1 \(from 0\)"),
        ({}, [("a", 0, 1), ("b", 1, -2)], None, r"weight 1 \(from 0\) is -2"),
        ({}, [("a", 0, 1e308), ("b", 1, 1e308)], None, "scale the weights down"),
        ({}, iter("abc"), [0, 1], "y ends after 2 items"),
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
        model.set_fit_request(sample_weight=True)
        pipeline = make_pipeline(sklearn.clone(model)).fit(texts, [0, 1, 1], sample_weight=[1, 1, 20])
        assert pipeline.predict(["red"]).tolist() == [1]


@pytest.mark.parametrize("weights, expected", [([9, 1, 1], "a"), ([1, 9, 1], "b"), ([0, 1e-30, 1e-30], "b")])
def test_weights_settle_texts_that_disagree(weights, expected):
    texts, labels = ["same", "same", "other"], ["a", "b", "c"]
    model = TextClassifier().fit(texts, labels, weights)
    assert model.classes_.tolist() == labels and model.predict(texts[1:]).tolist() == [expected, "c"]
    streamed = TextClassifier().fit(zip(texts, labels, weights, strict=True))
    np.testing.assert_array_equal(streamed.predict_proba(texts), model.predict_proba(texts))


def test_a_text_of_weight_zero_might_as_well_be_absent():
    with_it = TextClassifier(epochs=3).fit([*TEXTS, "lovely"], [*LABELS, "bad"], [2] * 6 + [0])
    without = TextClassifier(epochs=3).fit(TEXTS, LABELS)
    np.testing.assert_allclose(with_it.predict_proba(ASKED), without.predict_proba(ASKED), rtol=1e-5)


def test_top_labels_are_the_probabilities_sorted_and_cut():
    model = TextClassifier(epochs=8).fit(TEXTS, list("abcabd"))
    for texts in ASKED, ASKED * 9, []:
        ranked = [
            sorted(zip("abcd", row, strict=True), key=lambda pair: -pair[1])
            for row in model.predict_proba(texts).tolist()
        ]
        assert model.top_labels(texts) == model.top_labels(texts, 9) == ranked
        assert model.top_labels(texts, 2) == [row[:2] for row in ranked]
        assert model.top_labels(texts, 3, 0.25) == [[x for x in row[:3] if x[1] >= 0.25] for row in ranked]
    for wrong in {"k": 0}, {"k": 0.5}, {"threshold": 2}, {"threshold": float("nan")}:
        with pytest.raises(ValueError, match="must be"):
            model.top_labels(ASKED, **wrong)


def test_settings_for_ngrams_are_stored_and_cannot_change(tmp_path):
    settings = {"word_ngrams": 3, "char_ngrams": (0, 0)}
    TextClassifier(**settings).fit(["a b c", "c b a"], [0, 1]).save(tmp_path)
    assert settings.items() <= TextClassifier.load(tmp_path).get_params().items()
    with storage.Store(tmp_path) as store:
        with pytest.raises(ValueError, match="holds a model with word_ngrams=3"):
            TextClassifier(word_ngrams=2).fit(["long words"], [0], store=store)
        TextClassifier().fit(["long words"], [0], store=store)
        assert set(store.table("ngrams")) == set(
            NGrams(["a b c", "c b a", "long words"], **settings).take()[0]
        )


def test_a_model_of_a_later_release_is_refused(trained, tmp_path):
    trained.save(tmp_path)
    with storage.Store(tmp_path) as store:
        record = store._session.records.read("text:settings")
        record.meta["features"]["version"] = 99
        store._session.records.write("text:settings", record)
    with pytest.raises(ValueError, match="of a later release"):
        TextClassifier.load(tmp_path)
