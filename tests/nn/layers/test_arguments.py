"""What the comparison with PyTorch's layers cannot show: first values, random masks and errors."""

import numpy as np
import pytest

import ag
import nn


def test_a_transformers_layers_start_apart_and_at_xaviers_scale():
    nn.manual_seed(0)
    first, second = (layer.linear1.weight.value for layer in nn.Transformer(32, 2, 1, 2, 96).decoder.layers)
    assert not np.array_equal(first, second) and first.std() == pytest.approx((2 / 128) ** 0.5, rel=0.05)


def test_the_subsequent_mask():
    expected = np.float32([[0, -np.inf], [0, 0]])
    np.testing.assert_array_equal(nn.Transformer.generate_square_subsequent_mask(2), expected, strict=True)
    assert nn.Transformer.generate_square_subsequent_mask(2, ag.Graph()).tolist() == expected.tolist()


def test_dropout2d_follows_the_graphs_mode():
    x, layer = ag.ones(4, 5, 2, 2), nn.Dropout2d()
    assert set(layer(ag.Graph(seed=0).constant(x)).value.sum((2, 3)).flat) == {0, 8}
    assert (layer(ag.Graph(training=False).constant(x)).value == x).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.PReLU(2)(x), r"PReLU: the input must have shape \(batch, 2, ...\)"),
        (lambda x: nn.InstanceNorm2d(3)(x), r"InstanceNorm2d: .*\(3, height, width\), got \(2, 3, 4\)"),
        (lambda x: nn.InstanceNorm1d(3)(x[..., :1]), "more than one value"),
        (lambda x: nn.LSTM(4, 2, proj_size=2), "proj_size must be below hidden_size"),
        (lambda x: nn.LSTM(4, 4, proj_size=2)(x, (x[:1], x[:1])), r"a state h of shape \(1, 3, 2\)"),
        (lambda x: nn.Transformer(4, 2, 1, 1, 4)(x, x[:, :2]), "query, key and value must have shapes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(ag.Graph().constant(ag.ones(2, 3, 4)))
