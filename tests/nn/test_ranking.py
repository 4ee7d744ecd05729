import itertools
import math

import numpy as np
import pytest

import ag
import nn
import storage

MEASURES = (nn.recall_at_k, nn.ndcg_at_k, nn.mrr_at_k)


def test_the_measures_have_their_textbook_values():
    ranked = [["a", "b", "c", "d"], ["d", "d", "a"], []]
    relevant = [{"b", "d", "z"}, "d", ["a"]]
    assert nn.recall_at_k(relevant, ranked, 3) == pytest.approx((1 / 3 + 1 + 0) / 3)
    assert nn.mrr_at_k(relevant, ranked, 3) == pytest.approx((1 / 2 + 1 + 0) / 3)
    assert nn.mrr_at_k(relevant, ranked, 1) == pytest.approx(1 / 3)
    first = 1 / math.log2(3) / (1 + 1 / math.log2(3) + 1 / 2)
    assert nn.ndcg_at_k(relevant, ranked, 3) == pytest.approx((first + 1 + 0) / 3)


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("k", [1, 3, 5, 9])
def test_ties_count_as_the_mean_over_their_orders(measure, k):
    groups, relevant = [(0,), (1, 2, 3, 4), (5, 6)], [{2: 3, 4: 1, 5: 2, 0: 0, 9: 1}]
    orders = itertools.product(*map(itertools.permutations, groups))
    expected = np.mean([measure(relevant, [sum(order, ())], k) for order in orders])
    for sign in (1, -1):  # Distances rise.
        scores = sign * np.array([[3.0, 2, 2, 2, 2, 1, 1]])
        assert measure(relevant, np.arange(7)[None], k, scores=scores) == pytest.approx(expected)


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("padding", [np.nan, -np.inf])
def test_padding_is_never_a_hit(measure, padding):
    assert measure(np.array([-1]), [[4, -1]], 2, scores=[[0.5, padding]]) == 0


@pytest.mark.parity
def test_ndcg_equals_scikit_learns(rng):
    from sklearn.metrics import ndcg_score

    gains, scores = rng.integers(4, size=(30, 20)), rng.integers(6, size=(30, 20))
    order = np.argsort(-scores, 1)
    relevant, sorted_scores = [dict(enumerate(row)) for row in gains], np.take_along_axis(scores, order, 1)
    assert nn.ndcg_at_k(relevant, order, 7, scores=sorted_scores) == pytest.approx(
        ndcg_score(gains, scores, k=7)
    )


@pytest.mark.parametrize(
    ("relevant", "ranked", "options", "message"),
    [
        ([1], [[1]], {"k": 0}, "k must be at least 1"),
        ([], [], {}, "no queries"),
        ([1, 2], [[1]], {}, "as many queries"),
        ({0: 1}, [[1]], {}, "not a dict"),
        ([1, []], [[1], [2]], {}, r"query 1 \(from 0\): it has no relevant key"),
        ([{1: -1}], [[1]], {}, "not negative"),
        (["a"], ["abc"], {}, "a list of keys"),
        (["1"], [[1, 2]], {}, "can never equal"),
        ([1], [[1, 2]], {"scores": [[1.0]]}, "2 keys, but scores"),
        ([1], [[1, 2, 3]], {"scores": [[1, 3, 2]]}, "not in order"),
        ([1], [[1, 2]], {"scores": [[np.inf, 1]]}, "cannot come before a finite one"),
        ([1], [[1, 2]], {"scores": [[5, 5]]}, "end in a tie"),
        ([4], [[1, 2, 3]], {"scores": [[6, 5, 5]]}, "end in a tie"),
        ([3], [{1: 5, 2: 5}], {}, "end in a tie"),
        ([1], [{1: 5}], {"scores": [[5]]}, "leave scores= out"),
        ([1], [{1, 2}], {}, "a list of keys"),
        ([1], {0: [1]}, {}, "not a dict"),
        ([1], [[False, True]], {}, "not scores such as False"),
        (np.array([[False, True]]), [[0, 1]], {}, "a row of gains"),
        ([[0, 0, 0, 1], [2, 0, 1, 0]], [[0, 1], [0, 1]], {}, "a row of gains"),
        ([[0.5, 1.0]], [[0, 1]], {}, "a row of gains"),
        (np.array([[4, -1, -1]]), [[4, 1]], {}, "has padding"),
    ],
)
def test_what_cannot_be_measured_is_refused(relevant, ranked, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.recall_at_k(relevant, ranked, **{"k": 2, **options})


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("metric", ["dot", "l2"])
@pytest.mark.parametrize(("depth", "k"), [(1, 1), (2, 2), (7, 7), (7, 3), (30, 30), (80, 80)])
def test_a_search_that_cuts_through_a_tie_measures_as_the_whole_ranking(
    tmp_path, rng, measure, metric, depth, k
):
    rows, queries = rng.integers(2, size=(60, 3)), rng.integers(2, size=(20, 3))
    relevant, exclude = (
        rng.permuted(np.tile(np.arange(60), (20, 1)), axis=1)[:, :8].reshape(20, 2, 4).swapaxes(0, 1)
    )
    exact = queries @ rows.T if metric == "dot" else -((queries[:, None] - rows) ** 2).sum(2)
    whole = [
        {key: row[key] for key in range(60) if key not in out}
        for row, out in zip(exact, exclude, strict=True)
    ]
    with storage.Store(tmp_path) as store:
        (table := store.table("t", 3)).put(np.arange(60), rows)
        keys, scores = table.search(queries, depth, metric=metric, exclude=iter(exclude))
        expected = measure(relevant, whole, k)
        queries[:] = exclude[:] = 0
        assert measure(relevant, keys, k, scores=scores) == pytest.approx(expected)


def test_a_model_that_has_learnt_nothing_scores_as_chance(tmp_path):
    with storage.Store(tmp_path) as store:
        (table := store.table("t", 3)).put(list(map(str, range(1000))), np.ones((1000, 3)))
        keys, scores = table.search(np.ones((2, 3)), 10, metric="dot")
        assert nn.recall_at_k(["0", "999"], keys, 10, scores=scores) == pytest.approx(0.01)
        with pytest.raises(ValueError, match="end in a tie"):
            nn.recall_at_k(["0", "999"], keys, 10, scores=scores.copy())
        with pytest.raises(ValueError, match="translate the relevant keys"):
            nn.recall_at_k([0, 999], keys.astype(int), 10, scores=scores)
        table.put(["5"], [[2, 2, 2]])
        with pytest.raises(ValueError, match="before the table changes"):
            nn.recall_at_k(["0", "999"], keys, 10, scores=scores)


def test_an_answer_may_be_a_dict_of_scores_or_say_that_it_is_whole():
    assert nn.mrr_at_k(["a", "a"], [{"b": 0.1, "a": 0.9}, {"a": 1, "c": 3, "b": 2}], 3) == (1 + 1 / 3) / 2
    assert nn.mrr_at_k([1], [[1, 2, None]], 2, scores=[[5, 5, np.nan]]) == 0.75
    assert nn.recall_at_k([[1, 1], [2]], [[1], [3]], 1) == 0.5


@pytest.mark.parity
def test_pandas_objects_with_two_meanings_are_refused():
    import pandas as pd

    gains = pd.Series({10: 3, 11: 1})
    assert nn.ndcg_at_k([gains.to_dict()], [[10, 11]], 2) == 1
    assert nn.recall_at_k(pd.Series([[10], [12]]), pd.Series([[10, 11]] * 2), 2) == 0.5
    for relevant, ranked in ([gains], [[10, 11]]), ([10], [gains]), (pd.DataFrame([[1]]), [[0]]):
        with pytest.raises(TypeError, match="Series of numbers|not a DataFrame"):
            nn.ndcg_at_k(relevant, ranked, 2)


def test_keys_match_whatever_holds_them():
    g, ranked = ag.Graph(), np.array([[-1, 3], [3, 2]])
    for relevant in (g.constant([-1, 2]), [[g.constant(-1)], {2: 1}], np.array([2**64 - 1, 2], np.uint64)):
        for answers in (ranked, ranked.astype(np.uint64), g.constant(ranked)):
            assert nn.mrr_at_k(relevant, answers, 2, scores=g.constant([[2.0, 1.0]] * 2)) == 0.75
    with pytest.raises(TypeError, match="not scores such as 0.1"):
        nn.ndcg_at_k([[1]], [[0.1, 0.7, 0.2]], 2)
    with pytest.raises(TypeError, match="can never equal 3"):
        nn.recall_at_k([3], [[(3, 0.9), (2, 0.1)]], 2)


@pytest.mark.parametrize("measure", MEASURES)
def test_sets_of_keys_measure_as_dicts_of_equal_gains(measure, rng):
    relevant = [set(row) for row in rng.integers(2, 30, (200, 4)).tolist()]
    gains, ranked = [dict.fromkeys(keys, 1) for keys in relevant], rng.integers(2, 30, (200, 12))
    falling = -np.sort(rng.random((200, 12)))
    falling[::3, 2], falling[::5, -1] = falling[::3, 1], np.nan
    for scores in None, falling, -falling:
        found = measure(relevant, ranked, 5, scores=scores)
        assert 0 < found == pytest.approx(measure(gains, ranked, 5, scores=scores))
