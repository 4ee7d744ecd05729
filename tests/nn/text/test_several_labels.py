import itertools
import pickle

import numpy as np
import pytest

import storage
from nn.text import TextClassifier

COLOURS = ["blue", "green", "red"]
SETS = [chosen for count in range(4) for chosen in itertools.combinations(COLOURS, count)] * 6
TEXTS = [f"{' and '.join(chosen)} thing {n}" for n, chosen in enumerate(SETS)]
MATRIX = np.array([[colour in chosen for colour in COLOURS] for chosen in SETS], np.int64)
ASKED = ["red and blue thing", "green thing", "thing"]


@pytest.mark.parametrize("kind", [list, set, lambda chosen: chosen[0] if len(chosen) == 1 else chosen * 2])
def test_collections_come_back_as_lists(kind):
    model = pickle.loads(pickle.dumps(TextClassifier().fit(TEXTS, list(map(kind, SETS)))))
    expected = [["blue", "red"], ["green"], []]
    assert model.predict(ASKED).tolist() == expected and model.predict([]).shape == (0,)
    assert model.predict(ASKED[:1] * 20).tolist() == expected[:1] * 20
    assert model.predict_proba(ASKED)[0].sum() > 1.5
    assert model.score(ASKED, [{"red", "blue"}, ["green", "red"], ()]) == 2 / 3


@pytest.mark.parametrize("kind", [np.array, np.ndarray.tolist, lambda matrix: matrix.astype(bool)])
def test_a_matrix_comes_back_as_a_matrix(kind):
    model = TextClassifier().fit(TEXTS, kind(np.pad(MATRIX, [(0, 0), (0, 1)])))
    expected = np.array([[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    np.testing.assert_array_equal(model.predict(ASKED), expected, strict=True)
    assert model.classes_.tolist() == [0, 1, 2, 3] and model.score(ASKED, expected) == 1
    with pytest.raises(ValueError, match="4 labels, but y has 3 columns"):
        model.score(TEXTS, MATRIX)


def test_a_model_keeps_its_kind(tmp_path):
    with storage.Store(tmp_path / "one") as one, storage.Store(tmp_path / "several") as several:
        model = TextClassifier(epochs=1).fit(COLOURS, COLOURS, store=one)
        with pytest.raises(ValueError, match="one label for each text"):
            model.fit(TEXTS, SETS, store=one)
        with pytest.raises(ValueError, match="one label for each text"):
            model.score(TEXTS, SETS)
        TextClassifier().fit(TEXTS, SETS, store=several)
        further = TextClassifier().fit(["crimson", "azure"] * 4, ["red", "blue"] * 4, store=several)
        assert further.predict(["crimson"]).tolist() == [["red"]]


@pytest.mark.parity
def test_scikit_learn_scores_a_matrix():
    from scipy import sparse
    from sklearn.model_selection import cross_val_score

    assert cross_val_score(TextClassifier(), TEXTS, MATRIX, cv=2, scoring="f1_micro").min() > 0.9
    assert TextClassifier().fit(TEXTS, sparse.csr_matrix(MATRIX)).score(TEXTS, MATRIX) == 1
