import itertools

import numpy as np
import pytest
from scipy.special import logsumexp

import ag
import nn
from tests.ag.harness import assert_close


def all_scores(crf, emissions):
    """The score of every path, by brute force."""
    start, end, between = (p.value.astype(np.float64) for p in crf.parameters())

    def score(path):
        inner = sum(between[pair] for pair in itertools.pairwise(path))
        return start[path[0]] + inner + end[path[-1]] + emissions[range(len(path)), path].sum(dtype=float)

    paths = itertools.product(range(crf.num_tags), repeat=len(emissions))
    return {path: score(path) if path else 0.0 for path in paths}


@pytest.mark.parametrize("seed", range(16))
def test_likelihood_gradient_and_decoding_match_enumeration(seed):
    rng = np.random.default_rng(seed)
    dtype, first = (np.float32, np.float64)[seed % 2], seed % 4 < 2
    n, steps = int(rng.integers(1, 5)), int(rng.integers(1, 6))
    crf = nn.CRF(n, first, dtype=dtype).map_parameters(lambda value: rng.normal(0, 2, value.shape))
    emissions, lengths = rng.normal(0, 2, (4, steps, n)).astype(dtype), rng.integers(steps + 1, size=4)
    tags, padding = rng.integers(n, size=(4, steps)), np.arange(steps) >= lengths[:, None]
    emissions[padding], tags[padding] = np.nan, -100

    likelihoods, best, gradient = np.zeros(4, dtype), tags.copy(), np.zeros_like(emissions)
    for b, length in enumerate(lengths):
        scores = all_scores(crf, emissions[b, :length])
        total, gold = logsumexp(list(scores.values())), tuple(tags[b, :length])
        likelihoods[b], best[b, :length] = scores[gold] - total, max(scores, key=scores.get)
        for path, score in scores.items():
            gradient[b, range(length), path] += (path == gold) - np.exp(score - total)

    def turn(array):
        return array if first else array.swapaxes(0, 1)

    def both(x, tags, lengths):
        return crf(x, tags, lengths=lengths, reduction="none"), crf.decode(x, lengths=lengths)

    found, decoded = ag.compile(both, grad=False)(turn(emissions), turn(tags), lengths)
    assert_close(found, likelihoods)
    assert_close(turn(decoded), best)
    g = ag.Graph()
    x = g.variable(turn(emissions))
    g.backward(crf(x, turn(tags), lengths=lengths, reduction="mean"))
    assert_close(turn(x.grad), gradient / 4)


def test_forbidden_tags_and_transitions_keep_everything_finite(rng):
    crf, g = nn.CRF(3), ag.Graph()
    crf.transitions.update(lambda value: np.where([[0, 1, 1], [0, 0, 1], [0, 0, 1]], -np.inf, value))
    emissions = rng.standard_normal((4, 3)).astype(np.float32)
    emissions[1, 0] = -np.inf
    x, scores = g.variable(emissions), all_scores(crf, emissions)
    likelihood = crf(x, [2, 1, 0, 0], reduction="none")
    g.backward(likelihood)
    assert likelihood.item() == pytest.approx(scores[2, 1, 0, 0] - logsumexp(list(scores.values())), abs=1e-5)
    assert all(np.isfinite(leaf.grad).all() for leaf in (x, *crf.parameters()))
    assert tuple(crf.decode(x).value) == max(scores, key=scores.get)
    assert crf(x, [0, 1, 0, 0]).item() == -np.inf


def test_a_long_sequence_of_large_scores_keeps_its_precision(rng):
    crf, g = nn.CRF(5).map_parameters(np.zeros_like), ag.Graph()
    emissions = (1e4 + rng.standard_normal((3000, 5))).astype(np.float32)
    x, best = g.constant(emissions), emissions.argmax(1)
    expected = (emissions.max(1) - logsumexp(emissions.astype(np.float64), 1)).sum()
    assert crf(x, best).item() == pytest.approx(expected, rel=1e-4)
    np.testing.assert_array_equal(crf.decode(x).value, best)


def test_nan_reaches_the_likelihood_and_decoded_tags_stay_in_range():
    crf, x = nn.CRF(3), ag.Graph().constant(np.full((4, 3), np.nan, np.float32))
    assert np.isnan(crf(x, [0, 1, 2, 0]).item())
    assert set(crf.decode(x).value) <= {0, 1, 2}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.CRF(4).decode(x), ValueError, r"\(steps, batch, 4\).*\(2, 1, 3\)"),
        (lambda x: nn.CRF(3)(x, [0, 0]), ValueError, r"tags of shape \(2, 1\), got \(2,\)"),
        (lambda x: nn.CRF(3)(x, [[0], [3]]), IndexError, "tag 3 at step 1 of sequence 0"),
        (lambda x: nn.CRF(3)(x, [[0], [0]], lengths=[3]), ValueError, "length 3.*from 0 to 2"),
        (lambda x: nn.CRF(3).decode(x, lengths=[-1]), ValueError, "length -1"),
        (lambda x: nn.CRF(3)(x, [[0], [0]], reduction="max"), ValueError, "reduction"),
        (lambda x: nn.CRF(0), ValueError, "num_tags"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(ag.Graph().constant(np.zeros((2, 1, 3), np.float32)))
