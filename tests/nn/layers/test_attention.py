import math

import numpy as np
import pytest

import ag
import nn


def test_dropout_shows_in_the_weights_that_made_the_result(rng):
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.25, dtype=np.float64), rng.standard_normal((150, 4))

    def attend(training):
        node = ag.Graph(training=training, seed=0).constant(x)
        return [y.value for y in layer(node, node, node)]

    (y, dropped), (_, whole) = attend(True), attend(False)
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_allclose(dropped, np.where(dropped == 0, 0, whole / 0.75))
    np.testing.assert_allclose(
        y, dropped @ x @ layer.in_proj_weight.value[8:].T @ layer.out_proj.weight.value.T
    )
    assert ag.gradcheck(lambda x: layer(x, x, x, is_causal=True), x)


def test_a_query_that_sees_nothing_gives_zeros_and_large_scores_are_stable(rng):
    g = ag.Graph()
    q, k, v = (g.variable(1e4 * x) for x in rng.standard_normal((3, 3, 2)))
    y = ag.scaled_dot_product_attention(q, k, v, np.array([[True], [False], [True]]))
    g.backward(y.sum())
    np.testing.assert_allclose(y.value, v.value[(q.value @ k.value.T).argmax(1)] * [[1], [0], [1]])
    assert all(np.isfinite(x.grad).all() for x in (q, k, v))


def test_memory_does_not_grow_with_the_square_of_the_length():
    g = ag.Graph(lazy=True)
    x = g.variable(np.zeros((8, 4096, 16)))
    assert g._recorder.tape.plans[ag.scaled_dot_product_attention(x, x, x).id].room < 4096**2


@pytest.mark.parametrize("add_zero_attn", [False, True])
def test_is_causal_needs_no_mask(rng, add_zero_attn):
    layer = nn.MultiheadAttention(4, 2, add_zero_attn=add_zero_attn, dtype=np.float64)
    x = ag.Graph().constant(rng.standard_normal((5, 2, 4)))
    flagged, masked = layer(x, x, x, is_causal=True), layer(x, x, x, attn_mask=~np.tri(5, dtype=bool))
    for a, b in zip(flagged, masked, strict=True):
        np.testing.assert_allclose(a.value, b.value)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        (
            {"key_padding_mask": np.zeros((5, 2), bool)},
            ValueError,
            r"must have shape \(2, 5\).*batch_first=False",
        ),
        ({"attn_mask": np.zeros((2, 5, 5))}, ValueError, r"\(5, 5\) or \(4, 5, 5\)"),
        ({"key_padding_mask": np.ones((2, 5), int)}, TypeError, "True for what is hidden"),
        ({"key": np.zeros((5, 3, 4))}, ValueError, r"got \(5, 2, 4\), \(5, 3, 4\)"),
        ({"value": np.zeros((6, 2, 4))}, ValueError, r"\(S, \[batch,\] 4\)"),
    ],
)
def test_bad_inputs_are_named(keywords, error, message):
    x = ag.Graph(lazy=True).constant(np.zeros((5, 2, 4)))
    with pytest.raises(error, match=message):
        nn.MultiheadAttention(4, 2, dtype=np.float64)(**{"query": x, "key": x, "value": x} | keywords)


def test_an_encoder_has_layers_of_its_own():
    layer = nn.TransformerEncoderLayer(4, 2, 8)
    encoder = nn.TransformerEncoder(layer, 3)
    assert len({*encoder.parameters(), *layer.parameters()}) == 4 * len(layer.parameters())


@pytest.mark.parametrize("batch_first", [False, True])
def test_sinusoidal_positions(batch_first):
    x = ag.Graph().constant(np.ones((2, 6, 5) if batch_first else (6, 2, 5)))
    y = nn.SinusoidalPositions(5, batch_first=batch_first)(x, start=3).value
    for t, i in np.ndindex(6, 5):
        wave = (math.cos if i % 2 else math.sin)((t + 3) / 10000 ** ((i - i % 2) / 5))
        assert (y[:, t, i] if batch_first else y[t, :, i]) == pytest.approx(1 + wave)
