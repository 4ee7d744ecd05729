"""Attention over sequences without padding, against attention on each sequence alone."""

import numpy as np
import pytest

import ag
import nn
from tests.ag.harness import assert_close, run
from tests.ag.test_any_shape import Counted
from tests.ag.test_attention import assert_same_bits_everywhere, normal

attention = ag.scaled_dot_product_attention


def starts(lengths):
    return np.cumsum(lengths, dtype=np.int64) - lengths


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, (2, 310, 600), (600,)])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [([3, 0, 300, 1, 70], [3, 0, 300, 1, 70]), ([5, 2, 0, 130], [600, 0, 4, 257]), ([90], [9])],
)
def test_each_sequence_gets_what_it_would_alone(queries, keys, mask, causal, rng, num_threads):
    arrays = normal(rng, (sum(queries), 16), (sum(keys), 16), (sum(keys), 6), *[mask] * bool(mask))

    def together(*xs):
        return attention(
            *xs, is_causal=causal, num_heads=2, offsets=starts(queries), key_offsets=starts(keys)
        )

    def alone(q, k, v, bias=None):
        parts = []
        for a, b, c in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
            own = bias if bias is None else bias[:, : len(a), : len(b)] if bias.ndim > 1 else bias[: len(b)]
            parts.append(attention(a, b, c, own, is_causal=causal, num_heads=2))
        return ag.cat(parts)

    values, gradients = run(alone, arrays, "eager")
    for ours, theirs in zip(
        assert_same_bits_everywhere(together, arrays, num_threads), values + gradients, strict=True
    ):
        assert_close(ours, theirs)


def test_one_program_serves_any_numbers_of_tokens_and_sequences(rng):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    counted = Counted(lambda x, offsets: layer(x, offsets=offsets).sin().sum(), layer.parameters())
    recordings = []
    for count in range(2, 32):
        lengths = rng.integers(2, 9, count)
        counted(*normal(rng, (lengths.sum(), 8)), starts(lengths))
        recordings.append(counted.recordings)
    assert recordings[-1] == recordings[12] < 8


def test_a_transformer_gives_the_same_flat_and_padded(rng):
    model, signal = (
        nn.Transformer(8, 2, 2, 2, 16, batch_first=True),
        nn.SinusoidalPositions(8, batch_first=True),
    )
    lengths = np.array([[4, 1, 6], [2, 5, 3]])
    (src, tgt), (in_src, in_tgt) = normal(rng, (3, 6, 8), (3, 6, 8)), np.arange(6) < lengths[..., None]
    g = ag.Graph(training=False)
    padded = model(
        signal(g.constant(src)), signal(g.constant(tgt)), src_key_padding_mask=~in_src,
        memory_key_padding_mask=~in_src, tgt_is_causal=True,
    )  # fmt: skip
    of_src, of_tgt = map(starts, lengths)
    flat = model(
        signal(g.constant(src[in_src]), offsets=of_src), signal(g.constant(tgt[in_tgt]), offsets=of_tgt),
        tgt_is_causal=True, src_offsets=of_src, tgt_offsets=of_tgt,
    )  # fmt: skip
    assert_close(flat.value, padded.value[in_tgt])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": [1, 3]}, "must start at 0"),
        ({"offsets": [0, 4, 2]}, "must start at 0"),
        ({"offsets": [0, 6]}, "at most the 5 rows"),
        ({"offsets": np.zeros(0, int)}, "must start at 0"),
        ({"offsets": [0, 2], "key_offsets": [0, -1]}, "must start at 0"),
        ({"offsets": [0, 2], "key_offsets": [0]}, "shape of offsets"),
        ({"offsets": [[0]]}, "one number for each sequence"),
        ({"offsets": [0, 2], "attn_mask": np.zeros((2, 2))}, "too small"),
        ({"key_offsets": [0]}, "needs offsets"),
    ],
)
def test_wrong_offsets_are_refused(options, message):
    x = ag.Graph().constant(np.ones((5, 4)))
    with pytest.raises((ValueError, TypeError), match=message):
        attention(x, x, x, **options)
