"""Attention at sizes that take several blocks and parts, and with a key-value cache."""

import numpy as np
import pytest

import ag
from ag.backend import attend
from tests.ag.harness import assert_close, run, run_torch

attention = ag.scaled_dot_product_attention


def normal(rng, *shapes, dtype=np.float32):
    return [rng.standard_normal(shape, dtype) for shape in shapes]


def padding(*shape):
    """Each row sees a different number of its first keys."""
    rows = np.arange(np.prod(shape[:-1])).reshape(*shape[:-1], 1)
    return np.arange(shape[-1]) <= rows * 97 % shape[-1]


LARGE = {
    "many heads": ([(8, 12, 32, 32)] * 3, padding(8, 1, 1, 32), {}),
    "one query": ([(12, 1, 64), (12, 1000, 64), (12, 1000, 64)], padding(12, 1, 1000), {}),
    "one long head": ([(700, 16), (900, 16), (900, 24)], None, {}),
    "causal": ([(2, 600, 16)] * 3, None, {"is_causal": True}),
    "whole blocks hidden": ([(2, 200, 16), (2, 800, 16), (2, 800, 16)], padding(2, 1, 800)[..., ::-1].copy(), {}),
    "a mask for each query": ([(300, 16), (600, 16), (600, 16)], np.tri(300, 600, 100, bool), {}),
    "shared keys": ([(3, 4, 130, 16), (3, 1, 520, 16), (3, 1, 520, 16)], None, {}),
    "shared queries": ([(4, 130, 16), (3, 4, 300, 16), (3, 4, 300, 16)], None, {}),
    "a learned mask": ([(3, 4, 130, 16), (3, 4, 300, 16), (3, 4, 300, 16), (4, 130, 300)], None, {}),
    "a learned mask of keys": ([(2, 300, 16), (2, 600, 16), (2, 600, 16), (1, 600)], None, {}),
    "grouped": ([(2, 6, 130, 16), (2, 2, 300, 16), (2, 2, 300, 16), (6, 1, 300)], None, {"enable_gqa": True}),
    "unequal groups": ([(12, 70, 16), (2, 300, 16), (3, 300, 16)], None, {"enable_gqa": True}),
}  # fmt: skip


def assert_same_bits_everywhere(function, arrays, num_threads):
    """Returns the results and then the gradients."""
    found = []
    for threads, mode in ((1, "eager"), (2, "lazy"), (5, "compiled"), (5, "eager")):
        num_threads(threads)
        values, gradients = run(function, arrays, mode)
        found.append([*values, *gradients])
        assert [x.tobytes() for x in found[-1]] == [x.tobytes() for x in found[0]]
    return found[0]


@pytest.mark.parametrize("name", LARGE)
def test_large_cases_equal_pytorch_and_keep_their_bits(torch, rng, num_threads, name):
    shapes, mask, settings = LARGE[name]
    arrays = normal(rng, *shapes) + ([] if mask is None else [mask])
    ours = assert_same_bits_everywhere(lambda *xs: attention(*xs, **settings), arrays, num_threads)
    values, gradients = run_torch(
        torch, lambda t, *xs: t.nn.functional.scaled_dot_product_attention(*xs, **settings), arrays
    )
    for pair in zip(ours, [*values, *gradients], strict=True):
        assert_close(*pair)


def test_weights_and_dropout_agree_across_blocks(rng, num_threads):
    """Three times the same projection, as a self-attention layer packs it."""

    def both(x):
        return attend(x, None, None, None, p=0.25, causal=True, heads=2, weights=True)

    (x,) = normal(rng, (600, 48))
    y, weights, d_x = assert_same_bits_everywhere(both, [x], num_threads)
    kept = weights != 0
    assert kept[:, np.tri(600, dtype=bool)].mean() == pytest.approx(0.75, abs=0.01)

    def by_hand(x):
        q, k, v = x.reshape(600, 3, 2, 8).permute(1, 2, 0, 3)
        scores = (q @ k.mT / 8**0.5).masked_fill(~np.tri(600, dtype=bool), -np.inf)
        weights = scores.softmax(-1) * kept / 0.75
        return (weights @ v).transpose(0, 1).flatten(1), weights

    values, gradients = run(by_hand, [x], "eager")
    for pair in zip((y, weights, d_x), [*values, *gradients], strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("lengths", [0, 600, [257, 0, 41]])
@pytest.mark.parametrize(("new", "masked"), [(1, False), (70, False), (70, True)])
def test_a_past_equals_joined_keys_with_a_mask(torch, rng, num_threads, lengths, new, masked):
    arrays = normal(rng, (3, 4, new, 16), *[(3, 2, new, 16)] * 2, *[(3, 2, 600, 16)] * 2)
    arrays += normal(rng, (4, new, 600 + new)) if masked else []
    seen = np.zeros((3, 1, new, 600 + new), bool)
    seen[..., :600], seen[..., 600:] = np.arange(600) < np.reshape(lengths, (-1, 1, 1, 1)), np.tri(new)

    def ours(q, k, v, past_k, past_v, mask=None):
        return attention(q, k, v, mask, is_causal=True, enable_gqa=True, past=(past_k, past_v, lengths))

    def theirs(t, q, k, v, past_k, past_v, mask=0.0):
        k, v, mask = t.cat([past_k, k], 2), t.cat([past_v, v], 2), t.where(t.tensor(seen), mask, -np.inf)
        return t.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    values, gradients = run_torch(torch, theirs, arrays)
    for pair in zip(
        assert_same_bits_everywhere(ours, arrays, num_threads), [*values, *gradients], strict=True
    ):
        assert_close(*pair)


def test_one_recording_decodes_every_position_and_never_reads_the_rest_of_the_cache(rng):
    q, k, v = normal(rng, *[(2, 9, 12)] * 3)
    cache, recordings = np.full((2, 2, 9, 12), np.nan, np.float32), []

    def step(q, k, v, cache, length):
        recordings.append(length)
        return attention(q, k, v, num_heads=3, past=(*cache, length))

    compiled, whole = (
        ag.compile(step, grad=False),
        attention(ag.Graph().constant(q), k, v, is_causal=True, num_heads=3),
    )
    for n in range(9):
        now = np.s_[:, n : n + 1]
        assert_close(compiled(q[now], k[now], v[now], cache, n), whole.value[now])
        cache[:, :, n] = k[:, n], v[:, n]
    assert len(recordings) == 2  # The second confirms the first.


@pytest.mark.parametrize(
    ("past", "error", "message"),
    [
        ([(2, 5, 4), (2, 5, 6), 6], ValueError, "room for 5 positions, so its length cannot be 6"),
        ([(2, 5, 4), (2, 5, 6), [3, -1]], ValueError, "cannot be -1"),
        ([(2, 5, 4), (2, 5, 6), [1, 2, 3]], ValueError, r"one for each of 2 sequences; got shape \(3,\)"),
        ([(2, 5, 4), (2, 5, 6), 1.0], TypeError, "must hold integers"),
        ([(2, 5, 4), (2, 5, 6)], TypeError, r"\(keys, values, length\)"),
        ([(2, 5, 3), (2, 5, 6), 1], ValueError, r"past keys \(2, 5, 3\) .* do not fit"),
        ([(2, 5, 4), (2, 4, 6), 1], ValueError, r"past values \(2, 4, 6\) do not fit"),
        ([(2, 5, 4), (2, 5, 4), 1], ValueError, "must be as wide as value"),
        ([(3, 5, 4), (2, 5, 6), 1], ValueError, "cannot be broadcast"),
        ([(4,), (6,), 1], ValueError, "an axis of positions"),
    ],
)
def test_a_bad_past_is_named(rng, past, error, message):
    q, k, v = normal(rng, (2, 1, 4), (2, 1, 4), (2, 1, 6))
    with pytest.raises(error, match=message):
        attention(ag.Graph().constant(q), k, v, past=(*normal(rng, *past[:2]), *past[2:]))
