"""Long sums and updates are cut into parts, and threads that wait run some of them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn
from ag.native.threads.barrier import Barrier
from ag.native.threads.work_sharing import PART
from nn import optim

SHAPE = 53, 3 * PART // 53 + 11  # Three parts, whose bounds fall inside rows.
RULES = [
    (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    (optim.SGD, {"constraint": optim.Clamp(-0.5, 0.5)}),
    (optim.SGD, {"constraint": optim.MaxNorm(3)}),
    (optim.Adagrad, {"clip_grad_value": 0.5}),
    (optim.Adadelta, {}),
    (optim.RMSprop, {"momentum": 0.5}),
    (optim.Adam, {"clip_grad_norm": 1}),
    (optim.RAdam, {}),
    (optim.FTRL, {"l1": 0.01}),
]


def with_a_helper(work):
    """Runs `work` while another thread waits at a barrier."""
    barrier = Barrier(2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(barrier.wait, lambda: None)
        try:
            return work()
        finally:
            barrier.wait(lambda: None)


def train(values, gradients, rule, settings):
    params = [nn.Param(value) for value in values]
    optimizer = rule(params, **settings)
    for step in gradients:
        for param, gradient in zip(params, step, strict=True):
            param.accumulate_grad(gradient / 2)
            param.accumulate_grad(gradient / 2)
        optimizer.step()
    return np.concatenate([param.value for param in params])


@pytest.mark.parametrize(("rule", "settings"), RULES)
def test_a_large_param_moves_as_its_rows_would_and_help_changes_no_bit(rng, rule, settings):
    value, *gradients = rng.standard_normal((9, 1, *SHAPE), np.float32)
    alone = train(value, gradients, rule, settings)
    by_row = train(value[0, :, None], [gradient[0, :, None] for gradient in gradients], rule, settings)
    assert_allclose(alone, by_row, 1e-5, 1e-6)
    assert_array_equal(with_a_helper(lambda: train(value, gradients, rule, settings)), alone)


def test_help_changes_no_bit_of_many_rows(rng):
    value, gradient = rng.standard_normal((2, *SHAPE), np.float32)

    def run(keys):
        layer = nn.Embedding.from_pretrained(value, freeze=False)
        optimizer = optim.Adam(layer)
        for some in keys * 8:
            g = ag.Graph()
            g.backward(layer(g.constant(some)), gradient[some])
            optimizer.step()
        return layer.weight.value

    rows = np.arange(len(value))
    assert_array_equal(with_a_helper(lambda: run([rows])), run(list(rows[:, None])))


@pytest.mark.parametrize("at", [0, PART + 100, -1])
def test_a_nan_in_any_part_is_found(at):
    param, gradient = nn.Param(np.zeros(SHAPE, "f4")), np.ones(SHAPE, "f4")
    gradient.flat[at] = np.nan
    with_a_helper(lambda: param.accumulate_grad(gradient))
    with pytest.raises(FloatingPointError):
        optim.SGD(param).step()
    assert not param.value.any()
