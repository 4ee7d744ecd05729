"""`precision="bfloat16"`, on the real instructions where the processor has them, and otherwise on their emulation."""

import copy
import pickle

import numpy as np
import pytest

import ag
import nn
from ag.kernels import formats
from tests.ag.test_formats import BFLOAT16, SIZES


@pytest.fixture(autouse=True)
def instructions(monkeypatch):
    monkeypatch.setattr(formats, "BFLOAT16", BFLOAT16)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def rounded(x):
    """To the nearest number with 8 significant bits, as float64."""
    fraction, exponent = np.frexp(np.where(abs(x) < 2.0**-126, 0, x).astype(np.float64))
    return np.ldexp(np.rint(fraction * 256) / 256, exponent)


def results(f, arrays, seed=None, precision="bfloat16", **mode):
    """The value, and the gradients for `seed`."""
    g = ag.Graph(precision=precision, **mode)
    xs = list(map(g.variable, arrays))
    y = f(*xs)
    if seed is None:
        return y.value
    g.backward(y, seed)
    return [y.value, *(x.grad for x in xs)]


def check_bilinear(f, arrays, rng):
    """The model is the same operator in float64 on rounded operands. Only the float32 sums may differ from it."""
    seed = normal(rng, *results(f, arrays).shape)
    exact = results(f, map(rounded, arrays), rounded(seed), "float32")
    bounds = results(f, (abs(rounded(x)) for x in arrays), abs(rounded(seed)), "float32")
    for ours, expected, bound in zip(results(f, arrays, seed), exact, bounds, strict=True):
        assert ours.dtype == np.float32 and (abs(ours - expected) <= 1e-5 * bound).all()


@pytest.mark.parametrize("threads", [1, 3])
def test_products_match_the_model(rng, threads, num_threads):
    num_threads(threads)
    large = [(200, 300, 515), (515, 70, 1025), (61, 520, 512), (3, 3, 70_001)]
    for m, n, k in large + (rng.choice(SIZES[3:], (60, 3)).tolist() if threads == 1 else []):
        x, w = normal(rng, m, k), normal(rng, n, k)
        x[0], x[1, 0], w[-1, -1] = 0, 1e6, -1e6
        check_bilinear(ag.linear, [x, w], rng)
        check_bilinear(ag.matmul, [x, w.T], rng)
    check_bilinear(ag.matmul, [normal(rng, 2, 3, 9, 7), normal(rng, 3, 7, 20)], rng)


def test_ties_denormals_nan_and_infinity():
    bits = [
        0x3F808000,
        0x3F818000,
        0x3F808001,
        0x00400000,
        0x7F800001,
        0xFFFFFFFF,
        0x7F800000,
        0xFF800000,
        0x7F7FFFFF,
    ]
    expected = [1, 1 + 2.0**-6, 1 + 2.0**-7, 0, np.nan, np.nan, np.inf, -np.inf, np.inf, 0]
    for column in range(5):  # Either half of a word, and the word that is half empty.
        x, ones = np.zeros((10, 5), np.float32), np.ones((3, 5), np.float32)
        x.view(np.uint32)[:9, column] = bits
        np.testing.assert_array_equal(results(ag.linear, [x, ones]).T, [expected] * 3)
        np.testing.assert_array_equal(results(ag.linear, [ones, x]), [expected] * 3)


@pytest.mark.parametrize(
    ("name", "x", "w", "options"),
    [
        ("conv2d", (3, 35, 9, 8), (41, 35, 3, 3), {"padding": 1}),
        ("conv2d", (1, 3, 20, 20), (40, 3, 5, 5), {"stride": 2}),
        ("conv2d", (5, 66, 7, 7), (70, 33, 1, 1), {"groups": 2}),
        ("conv2d", (2, 37, 36, 36), (34, 37, 2, 3), {"dilation": 2, "stride": (1, 3)}),
        ("conv2d", (0, 35, 4, 4), (40, 35, 3, 3), {}),
        ("conv1d", (33, 50), (40, 33, 4), {"padding": "same"}),
        ("conv_transpose2d", (3, 41, 5, 5), (41, 35, 4, 4), {"stride": 2, "padding": 1}),
        ("conv_transpose2d", (3, 41, 5, 5), (41, 1, 4, 4), {"stride": 2}),
    ],
)
def test_convolutions_match_the_model(rng, name, x, w, options, num_threads):
    def f(*operands):
        return getattr(ag, name)(*operands, **options)

    arrays = [normal(rng, *x), normal(rng, *w)]
    check_bilinear(f, arrays, rng)
    arrays.append(normal(rng, w[1] if "transpose" in name else w[0]))
    seed, found = normal(rng, *results(f, arrays).shape), []
    for threads in (1, 3):
        num_threads(threads)
        found.append(results(f, arrays, seed))
    np.testing.assert_equal(*found)
    for ours, exact in zip(found[0], results(f, arrays, seed, "float32"), strict=True):
        assert np.linalg.norm(ours - exact) <= 0.01 * np.linalg.norm(exact)


def test_attention_matches_the_model(rng):
    q, k, v = normal(rng, 3, 2, 100, 33)
    scores = np.where(np.tri(100), rounded(q) @ rounded(k).swapaxes(1, 2) / 33**0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    expected = rounded(weights) @ rounded(v) / weights.sum(-1, keepdims=True)
    errors = abs(
        results(lambda *x: ag.scaled_dot_product_attention(*x, is_causal=True), [q, k, v]) - expected
    )
    # A weight that lies very near a tie may be rounded the other way.
    assert np.quantile(errors, 0.9) < 1e-6 and errors.max() < 2e-3


def first(result):
    return result[0] if isinstance(result, tuple) else result


MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(70, 600), nn.GELU(), nn.Linear(600, 40)), (70,)),
    "transposes": (lambda: nn.Sequential(nn.Linear(20, 30), lambda y: (y.T @ y).tanh() @ y.T), (20,)),
    "transformer": (lambda: nn.TransformerEncoderLayer(64, 2, 90, 0.0, "gelu"), (2, 64)),
    "convolution": (lambda: nn.Conv2d(35, 40, 3), (35, 4, 4)),
    "lstm": (lambda: nn.LSTM(20, 30), (3, 20)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_same_bits_in_every_mode_and_on_any_cores(rng, name, num_threads):
    """The calls are enough for a weight to be packed, and for a recording with symbolic sizes."""
    nn.manual_seed(0)
    make, shape = MODELS[name]
    model = make()

    def loss(x):
        return (y := first(model(x))).sin().sum(), y

    def outcome(y):
        found = np.concatenate([y.ravel(), *(param.grad.ravel() for param in model.parameters())])
        model.zero_grad()
        return found

    def in_graph(f, x, **mode):
        g = ag.Graph(**mode)
        total, y = f(g.constant(x))
        g.backward(total)
        return outcome(y.value)

    compiled, function = ag.compile(loss, precision="bfloat16"), ag.function(loss)
    for rows in (300, 33, 8, 47, 2, 130):
        x = normal(rng, rows, *shape) / 4
        num_threads(1)
        expected = in_graph(loss, x, precision="bfloat16")
        num_threads(3)
        np.testing.assert_array_equal(in_graph(loss, x, precision="bfloat16", lazy=True), expected)
        np.testing.assert_array_equal(in_graph(function, x, precision="bfloat16"), expected)
        np.testing.assert_array_equal(outcome(compiled(x)[1]), expected)
        exact = in_graph(loss, x)
        np.testing.assert_array_equal(in_graph(function, x), exact)
        assert (rows > 2) * 1e-5 <= np.linalg.norm(expected - exact) / np.linalg.norm(exact) < 0.03


@pytest.mark.parametrize("order", [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_a_packed_weight_serves_only_its_own_precision(rng, order):
    layer, x = nn.Linear(1031, 70), normal(rng, 9, 1031)
    for precision in order:
        expected = results(ag.linear, [x, layer.weight.value, layer.bias.value], precision=precision)
        for _ in range(12):
            np.testing.assert_array_equal(results(layer, [x], precision=precision), expected)


def test_batches_and_gradients_as_nodes(rng):
    layer, x, g = nn.Linear(20, 30), normal(rng, 6, 4, 20), ag.Graph(batch=True, precision="bfloat16")
    ys = [layer(g.constant(each)) @ layer.weight for each in x]
    np.testing.assert_array_equal([y.value for y in ys], results(lambda x: layer(x) @ layer.weight, [x]))

    def penalty(x, w):
        y = ag.scaled_dot_product_attention(ag.linear(x, w), x @ w, x)
        return ag.grad(y.square().sum(), x).square().sum()

    arrays = [x[0], normal(rng, 20, 20) / 8]
    for ours, exact in zip(*(results(penalty, arrays, 1.0, p) for p in ("bfloat16", "float32")), strict=True):
        assert 0 < np.linalg.norm(ours - exact) < 0.05 * np.linalg.norm(exact)


def test_the_trainer_trains_evaluates_and_predicts_in_it(rng):
    x, start = normal(rng, 8, 16, 20), nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 4))
    batches, found = [(each, np.sin(each[:, :4])) for each in x], []
    for precision in ("float32", "bfloat16"):
        model = copy.deepcopy(start)

        def loss(x, y, model=model):
            return nn.mse_loss(model(x), y)

        trainer = nn.Trainer(model, loss, nn.optim.SGD(model, lr=0.3), progress=False, precision=precision)
        trainer.fit(batches, 5)
        assert trainer.evaluate(batches[:1])["loss"] == results(loss, batches[0], precision=precision)
        np.testing.assert_array_equal(trainer.predict([(x[0],)]), results(model, [x[0]], precision=precision))
        found.append(nn.parameters_to_vector(model))
    assert 0 < np.linalg.norm(found[1] - found[0]) < 0.01 * np.linalg.norm(found[0])


class Square(nn.Module):
    @(lambda f: ag.compile(f, grad=False, precision="bfloat16"))
    def of(self, x):
        return x @ x


def test_methods_and_pickles_keep_it(rng):
    x, layer = normal(rng, 9, 9), nn.Linear(9, 9)
    np.testing.assert_array_equal(Square().of(x), results(lambda x: x @ x, [x]))
    copied = pickle.loads(pickle.dumps(ag.compile(layer, grad=False, precision="bfloat16")))
    np.testing.assert_array_equal(copied(x), results(layer, [x]))


def test_what_is_not_rounded(rng, monkeypatch):
    def is_rounded(x, w):
        return (results(ag.linear, [x, w]) != results(ag.linear, [x, w], precision="float32")).any()

    x, w = normal(rng, 2, 9, 9)
    assert is_rounded(x, w) and not is_rounded(x[:2], w) and not is_rounded(x.astype(float), w.astype(float))
    monkeypatch.setattr(formats, "BFLOAT16", None)
    assert not is_rounded(x, w)


@pytest.mark.parametrize("precision", ["int8", "float16", None, np.float32])
def test_another_precision_is_refused(precision):
    model = nn.Linear(2, 2)
    for make in (
        ag.Graph,
        lambda **options: ag.compile(model, **options),
        lambda **options: nn.Trainer(model, model, nn.optim.SGD(model, lr=0.1), **options),
    ):
        with pytest.raises(ValueError, match="precision must be 'float32' or 'bfloat16'"):
            make(precision=precision)
