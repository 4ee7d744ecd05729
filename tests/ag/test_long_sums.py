"""Float32 values and gradients on long axes, against PyTorch in float64.

Inputs repeat a few positive values. Their rounding errors then add up instead of cancelling, which is the worst case.
"""

import math

import numpy as np
import pytest
import scipy.sparse

import ag
import nn
from ag.ops.recurrent import recurrence
from tests.ag.harness import Case, run, run_torch

LONG = 400_000
TOLERANCE = 1e-5  # Of the largest element of each result.


def cycle(*shape, values=(0.1, 0.7, 0.3)):
    return np.resize(np.array(values, np.float32), math.prod(shape)).reshape(shape)


def case(name, function, *operands, theirs=None):
    """`function(F, *operands)` serves both libraries. An operand is an array, or the shape of a `cycle`."""
    return Case(
        name,
        lambda *nodes: function(nn if name.startswith(("cross_entropy", "mse_loss")) else ag, *nodes),
        theirs or (lambda torch, *tensors: function(torch.nn.functional, *tensors)),
        lambda rng: [cycle(*x) if isinstance(x, tuple) else x for x in operands],
    )


def attention(F, *operands):
    return F.scaled_dot_product_attention(*operands)


def their_rnn(torch, x, *weights):
    return torch.rnn_tanh(x, x.new_zeros(1, x.shape[1], 2), weights, True, 1, 0.0, True, False, False)[0]


KEYS = np.arange(LONG) % 2
CASES = [
    case("bias", lambda F, x, b: x + b, (LONG, 2), (2,)),
    case("factor in the middle", lambda F, x, y: x * y, (LONG // 4, 4, 2), (4, 1)),
    case("targets that take turns", lambda F, x, y: x * y, (8000, 128, 2), (128, 1)),
    case("number", lambda F, x, y: x * y, (LONG,), ()),
    case("expand rows", lambda F, x: x.expand(LONG, 2), (2,)),
    case("expand columns", lambda F, x: x.expand(2, LONG), (2, 1)),
    case("repeat", lambda F, x: x.repeat(LONG // 2, 2), (2, 2)),
    case("sum", lambda F, x: x.sum(0), (LONG, 2)),
    case("mean", lambda F, x: x.mean(), (LONG, 2)),
    case("index_add", lambda F, x, i, y: x.index_add(0, i, y), (2, 2), KEYS, (LONG, 2)),
    case("scatter_add", lambda F, x, i, y: x.scatter_add(0, i, y), (2,), KEYS, (LONG,)),
    case("sparse", lambda F, x: ag.mm(scipy.sparse.csr_array(cycle(2, LONG)), x), (LONG, 2),
         theirs=lambda torch, x: x.new_tensor(cycle(2, LONG)) @ x),
    case("cdist", lambda F, x, y: ag.cdist(x, -y, 1), (LONG, 2), (1, 2),
         theirs=lambda torch, x, y: torch.cdist(x, -y, 1)),
    case("cumsum", lambda F, x: x.cumsum(0), (LONG,)),
    case("norm", lambda F, x: x.norm(), (LONG,)),
    case("var", lambda F, x: x.var(0), (LONG, 2)),
    case("std of large values", lambda F, x: x.std(), cycle(LONG, values=(9999.5, 10000.5))),
    case("linear rows", lambda F, *xs: F.linear(*xs), (10 * LONG, 1), (2, 1), (2,)),
    case("linear features", lambda F, *xs: F.linear(*xs), (2, LONG), (3, LONG)),
    case("linear features below a part", lambda F, *xs: F.linear(*xs), (1, 60_000), (3, 60_000)),
    case("matmul inner", lambda F, x, y: x @ y, (3, 5 * LONG), (5 * LONG, 3)),
    case("matmul broadcast", lambda F, x, y: x @ y, (LONG // 8, 2, 1, 2), (2, 2, 2)),
    case("bilinear rows", lambda F, *xs: F.bilinear(*xs), (LONG, 2), (LONG, 2), (2, 2, 2), (2,)),
    case("bilinear outputs", lambda F, *xs: F.bilinear(*xs), (1, 2), (1, 2), (9000, 2, 2)),
    case("conv1d batch", lambda F, *xs: F.conv1d(*xs), (LONG, 1, 9), (2, 1, 2), (2,)),
    case("conv1d length", lambda F, *xs: F.conv1d(*xs), (1, 1, 10 * LONG), (1, 1, 2), (1,)),
    case("conv1d channels", lambda F, *xs: F.conv1d(*xs), (1, 20_000, 3), (1, 20_000, 3)),
    case("conv1d batch of short lines", lambda F, *xs: F.conv1d(*xs), (LONG, 3, 2), (2, 3, 2), (2,)),
    case("conv1d channels of long lines", lambda F, *xs: F.conv1d(*xs), (1, 20_000, 9), (1, 20_000, 3)),
    case("conv1d depthwise", lambda F, *xs: F.conv1d(*xs, groups=8), (LONG, 8, 3), (8, 1, 2), (8,)),
    case("conv_transpose1d", lambda F, *xs: F.conv_transpose1d(*xs), (LONG, 1, 2), (1, 2, 2), (2,)),
    case("layer_norm rows", lambda F, x, w, b: F.layer_norm(x, (3,), w, b), (LONG, 3), (3,), (3,)),
    case("layer_norm features", lambda F, x: F.layer_norm(x, (LONG,)), (1, LONG)),
    case("rms_norm", lambda F, x: F.rms_norm(x, (LONG,), eps=1e-6), (1, LONG)),
    case("batch_norm", lambda F, x, w, b: F.batch_norm(x, None, None, w, b),
         cycle(LONG, 2, values=(0.1, 0.7, 0.3, 0.2, 0.5, 0.4, 0.6, 0.1)), (2,), (2,),
         theirs=lambda torch, x, w, b: torch.nn.functional.batch_norm(x, None, None, w, b, True)),
    case("group_norm", lambda F, x, w, b: F.group_norm(x, 1, w, b), (LONG // 2, 3, 2), (3,), (3,)),
    case("softmax", lambda F, x: x.softmax(-1), (LONG,)),
    case("log_softmax", lambda F, x: x.log_softmax(-1), (LONG,)),
    case("logsumexp", lambda F, x: x.logsumexp(0), (LONG,)),
    case("cross_entropy rows", lambda F, x, y: F.cross_entropy(x, y), (LONG, 2), KEYS),
    case("cross_entropy classes", lambda F, x, y: F.cross_entropy(
        x, y, weight=cycle(LONG), label_smoothing=0.9), (1, LONG), KEYS[:1],
        theirs=lambda torch, x, y: torch.nn.functional.cross_entropy(
            x, y, torch.tensor(cycle(LONG), dtype=x.dtype), label_smoothing=0.9)),
    case("mse_loss", lambda F, x, y: F.mse_loss(x, y * 2), (LONG,), (LONG,)),
    case("avg_pool2d tall", lambda F, x: F.avg_pool2d(x, (LONG, 1)), (1, LONG, 2)),
    case("adaptive_avg_pool1d", lambda F, x: F.adaptive_avg_pool1d(x, 1), (1, LONG)),
    case("adaptive_avg_pool2d wider", lambda F, x: F.adaptive_avg_pool2d(x, (1, LONG)), (1, 2, 2)),
    case("adaptive_avg_pool2d taller", lambda F, x: F.adaptive_avg_pool2d(x, (LONG, 1)), (1, 2, 2)),
    case("max_pool1d", lambda F, x: F.max_pool1d(x, 9000, 1), -abs(np.arange(-9000.0, 9000))[None]),
    case("index rows", lambda F, x, keys: x[keys], (2, 2), KEYS),
    case("gather", lambda F, x, keys: x.gather(0, keys), (2,), KEYS),
    case("attention queries", attention, (LONG, 2), (2, 2), (2, 2), cycle(1, 2)),
    case("attention keys", attention, (1, 2), (LONG, 2), (LONG, 2)),
    case("attention broadcast", attention, (1, 1, 2), (LONG // 8, 2, 2), (1, 2, 2)),
    case("recurrence", lambda F, x, *weights: recurrence(x, *weights, cell="tanh")[:-1],
         (4, LONG // 4, 2), (2, 2), (2, 2), (2,), (2,), theirs=their_rnn),
]  # fmt: skip


def with_loss(function, constant):
    """The result, and a sum of it with positive weights, which is all that has a gradient."""

    def weighed(*operands):
        y = function(*operands)
        return y.detach(), (y * constant(cycle(*y.shape, values=(0.9, 0.2, 0.2, 0.4)))).sum()

    return weighed


def error(found, exact):
    return np.abs(found - exact).max() / np.abs(exact).max()


def ours(case, mode):
    (value, _), gradients = run(with_loss(case.ours, np.asarray), case.arrays(np.float32), mode)
    return [value, *gradients]


def theirs(torch, case, dtype):
    arrays = [x.astype(dtype) if x.dtype.kind == "f" else x for x in case.arrays(np.float32)]
    (value, _), gradients = run_torch(torch, with_loss(case.theirs, torch.tensor), arrays)
    return [value, *gradients]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values_and_gradients_are_close_to_float64_and_alike_in_every_mode(torch, case):
    eager = ours(case, "eager")
    errors = [error(*pair) for pair in zip(eager, theirs(torch, case, np.float64), strict=True)]
    assert max(errors) < TOLERANCE, errors
    for mode in ("lazy", "compiled"):
        assert [x.tobytes() for x in ours(case, mode)] == [x.tobytes() for x in eager]


@pytest.mark.parametrize("n", [7, 768, LONG])
@pytest.mark.parametrize("value", [1234.567, 1e10])
def test_a_large_constant_has_no_deviation(n, value):
    x = ag.Graph().constant(np.full((2, n), value, np.float32))
    for y in (ag.layer_norm(x, n), ag.group_norm(x, 1), ag.batch_norm(x.T), x.var(1)):
        assert not y.value.any()


def test_a_maximum_is_shared_among_more_ties_than_float32_can_count():
    g, n = ag.Graph(), 2**24 + 2**20
    x = g.variable(np.zeros((n, 2), np.float32))
    g.backward(x.amax(0).sum())
    assert error(x.grad[0], 1 / n) < TOLERANCE


def test_crf_gradients_of_many_equal_sequences_are_a_multiple_of_those_of_one():
    def gradients(batch):
        nn.manual_seed(0)
        crf, g = nn.CRF(2, batch_first=True), ag.Graph()
        emissions, tags = np.tile(cycle(3, 2), (batch, 1, 1)), np.tile([0, 1, 1], (batch, 1))
        g.backward(crf(g.constant(emissions), tags, reduction="sum"))
        return np.concatenate([param.grad.ravel() for param in crf.parameters()]).astype(np.float64)

    assert error(gradients(LONG // 4), LONG // 4 * gradients(1)) < TOLERANCE


@pytest.mark.parametrize("mode", ["rows", "sum", "mean", "max"])
@pytest.mark.parametrize("shape", [(1, LONG), (LONG, 1)])
def test_lookups_of_one_row_many_times(mode, shape):
    rows, g = cycle(2, 3), ag.Graph()
    layer = nn.Embedding(2, 3) if mode == "rows" else nn.EmbeddingBag(2, 3, mode=mode)
    layer.load_state_dict({"weight": rows})
    y = layer(g.constant(np.ones(shape, np.int64)))
    g.backward((y * 0.1).sum())
    assert error(y.value, rows[1].astype(np.float64) * (shape[1] if mode == "sum" else 1)) < TOLERANCE
    nn.optim.SGD(layer, lr=1).step()
    terms = LONG if mode in ("rows", "sum") else shape[0]
    assert error(rows[1] - layer.weight.value[1], 0.1 * terms) < TOLERANCE


@pytest.mark.parametrize(
    ("rule", "settings", "move"),
    [
        ("SGD", {"clip_grad_norm": 100.0}, 100 / math.sqrt(10 * LONG)),
        ("SGD", {"clip_grad_norm": 1e5, "norm_type": 1}, 1e5 / (10 * LONG)),
        ("LAMB", {}, 0.1),  # As long as the value.
        ("RowwiseAdagrad", {}, 1.0),
    ],
)
def test_norms_in_optimizers(rule, settings, move):
    param, g = nn.Param(np.full(10 * LONG, 0.1, np.float32)), ag.Graph()
    g.backward((g.wrap(param) * 0.3).sum())
    getattr(nn.optim, rule)([param], lr=0.5, **settings).step()
    assert error(np.float32(0.1) - param.value, 0.5 * move) < TOLERANCE
