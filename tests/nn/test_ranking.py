import itertools
import math

import numpy as np
import pytest

import ag
import nn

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
    ],
)
def test_what_cannot_be_measured_is_refused(relevant, ranked, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.recall_at_k(relevant, ranked, **{"k": 2, **options})


def test_keys_match_whatever_holds_them():
    g, ranked = ag.Graph(), np.array([[-1, 3], [3, 2]])
    for relevant in (g.constant([-1, 2]), [[g.constant(-1)], {2: 1}], np.array([2**64 - 1, 2], np.uint64)):
        for answers in (ranked, ranked.astype(np.uint64), g.constant(ranked)):
            assert nn.mrr_at_k(relevant, answers, 2, scores=g.constant([[2.0, 1.0]] * 2)) == 0.75
    with pytest.raises(TypeError, match="not scores such as 0.1"):
        nn.ndcg_at_k([[0, 1, 0]], [[0.1, 0.7, 0.2]], 2)
    with pytest.raises(TypeError, match="can never equal 3"):
        nn.recall_at_k([3], [[(3, 0.9), (2, 0.1)]], 2)
