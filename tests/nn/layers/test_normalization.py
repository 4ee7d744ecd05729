from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ag
import nn


def test_batch_norm_counts_every_batch_from_threads(rng, jumpy_threads):
    layer, batches = nn.BatchNorm1d(3, momentum=None, dtype=np.float64), rng.normal(2, 3, (400, 5, 3))
    step = ag.compile(lambda x: layer(x).sum())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(step, batches))
    count = layer.num_batches_tracked.value
    assert (count.shape, count.dtype, count) == ((), np.int64, 400)
    np.testing.assert_allclose(layer.running_mean.value, batches.mean((0, 1)))
    np.testing.assert_allclose(layer.running_var.value, batches.var(1, ddof=1).mean(0))


def test_sync_training_gives_the_same_statistics_every_time(rng, jumpy_threads):
    batches = [(x,) for x in rng.standard_normal((40, 5, 3))]

    def train():
        layer = nn.BatchNorm1d(3, dtype=np.float64)
        nn.Trainer(
            layer, lambda x: layer(x).sum(), nn.optim.SGD(layer, lr=0.1), threads=2, progress=False
        ).fit(batches, epochs=1)
        return layer.running_mean.value

    expected = np.zeros(3)
    for (x,) in batches:
        expected += 0.1 * (x.mean(0) - expected)
    np.testing.assert_allclose(first := train(), expected)
    np.testing.assert_array_equal(train(), first)


def test_only_sound_training_batches_move_the_statistics(rng):
    layer, x = nn.BatchNorm2d(2, dtype=np.float64), rng.standard_normal((3, 2, 2, 2))
    evaluated = layer(ag.Graph(training=False).constant(x[:1, :, :1, :1]))
    np.testing.assert_allclose(evaluated.value, x[:1, :, :1, :1] / np.sqrt(1 + 1e-5))
    assert layer(ag.Graph().constant(x[:0])).shape == (0, 2, 2, 2)
    x[1, 0, 0, 0] = np.inf
    assert np.isnan(layer(ag.Graph().constant(x)).value[:, 0]).all()
    assert (layer.num_batches_tracked.item(), layer.running_var.value.tolist()) == (0, [1, 1])


def test_a_large_mean_costs_no_precision(rng):
    x = (1e4 + rng.standard_normal((4, 2, 5000))).astype(np.float32)
    wide, node = x.astype(np.float64), ag.Graph().constant(x)
    for y, axes in (
        (ag.batch_norm(node), (0, 2)),
        (ag.group_norm(node, 1), (1, 2)),
        (ag.layer_norm(node, 5000), 2),
    ):
        expected = (wide - wide.mean(axes, keepdims=True)) / wide.std(axes, keepdims=True)
        np.testing.assert_allclose(y.value, expected, atol=5e-3)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.BatchNorm1d(3), (1, 3), "more than one value per channel.*training=False"),
        (nn.BatchNorm1d(3, affine=False), (4, 2), r"\(batch, 3\) or \(batch, 3, length\), got \(4, 2\)"),
        (nn.BatchNorm2d(3), (3, 4, 4), r"BatchNorm2d: .*\(batch, 3, height, width\)"),
        (nn.LayerNorm((2, 3)), (3,), "does not end in normalized_shape"),
        (nn.RMSNorm(3, eps=-1), (3,), "eps cannot be negative"),
        (nn.GroupNorm(2, 4), (1, 3), "cannot be split into 2 groups"),
        (nn.GroupNorm(2, 4), (1, 6), r"weight must have shape \(6,\)"),
    ],
)
def test_bad_inputs_are_named(layer, shape, message):
    with pytest.raises(ValueError, match=message):
        layer(ag.Graph(lazy=True).constant(np.zeros(shape, np.float32)))
