import copy
import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

import ag
import nn
import storage
from tests.ag.test_formats import awkward, int8_model, round_weight


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def run(layer, *arrays):
    g = ag.Graph(training=False)
    return layer(*map(g.constant, arrays)).value


def mlp(hidden=70):
    return nn.Sequential(nn.Linear(40, hidden), nn.GELU(), nn.Linear(hidden, 5))


def with_rounded_floats(model):
    """A quantized copy. The model gets the floats that the copy's codes stand for."""
    quantized = nn.quantize(copy.deepcopy(model))
    for path, weight in quantized.named_modules():
        if isinstance(weight, nn.QuantizedWeight):
            param = model.get_parameter(path)
            param.replace_value(weight.dequantize().reshape(param.shape))
    return quantized


@pytest.mark.parametrize("shape", [(0, 9), (9,), (50, 9), (3, 11, 9)])
@pytest.mark.parametrize("bias", [False, True])
def test_linear_gives_the_bits_of_the_model(rng, shape, bias):
    layer = nn.Linear(9, 21, bias)
    w, rows = layer.weight.value, awkward(rng, int(np.prod(shape[:-1])), 9)
    assert nn.quantize(layer) is layer and layer.weight.shape == (21, 9)
    expected = int8_model(rows, w, layer.bias.value if bias else None).reshape(*shape[:-1], 21)
    np.testing.assert_array_equal(run(layer, rows.reshape(shape)), expected)
    codes, scales = round_weight(w)
    np.testing.assert_array_equal(layer.weight.dequantize(), codes.astype(np.float32) * scales)


def test_a_zero_row_gives_the_bias_and_a_bad_row_spoils_only_itself(rng):
    layer, x = nn.quantize(nn.Linear(30, 20)), normal(rng, 5, 30)
    before = run(layer, x)
    x[0], x[1, 29], x[2, 0] = 0, np.nan, -np.inf
    y = run(layer, x)
    assert (y[0] == layer.bias.value).all() and np.isnan(y[1:3]).all() and (y[3:] == before[3:]).all()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_the_same_bits_in_every_mode_and_on_any_cores(rng, threads, num_threads):
    layer = nn.Linear(300, 530)
    w, _ = layer.weight.value, nn.quantize(layer)
    num_threads(threads)

    def f(x):
        return ag.relu(layer(x)) * 2

    compiled = ag.compile(f, training=False, grad=False)
    for m in (1, 7, 200, 700, 33):
        x = normal(rng, m, 300)
        expected = np.maximum(int8_model(x, w, layer.bias.value), 0) * 2
        batched = ag.Graph(batch=True)
        rows = [f(batched.constant(row)) for row in x[:9]]
        np.testing.assert_array_equal([row.value for row in rows], expected[:9])
        for y in (run(f, x), f(ag.Graph(lazy=True).constant(x)).value, compiled(x), run(ag.function(f), x)):
            np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 5, 3), (20, 530, 300), (7, 16, 513), (0, 4, 4)])
def test_gradients_reach_the_input_and_the_bias(rng, m, n, k):
    layer, g, seed = nn.quantize(nn.Linear(k, n)), ag.Graph(), normal(rng, m, n)
    x = g.variable(normal(rng, m, k))
    loss, expected = (layer(x) * seed).sum() + x.sum(), seed @ layer.weight.dequantize() + 1
    np.testing.assert_allclose(ag.grad(loss, x).value, expected, atol=2e-5)
    g.backward(loss)
    np.testing.assert_allclose(x.grad, expected, atol=2e-5)
    assert layer.parameters() == [layer.bias]
    if m:
        np.testing.assert_allclose(layer.bias.grad, seed.sum(0), atol=2e-5)


def first(result):
    return result[0] if isinstance(result, tuple) else result


LAYERS = {
    "self-attention": (lambda: nn.MultiheadAttention(24, 2), [(5, 3, 24)], lambda f, x: f(x, x, x)),
    "cross-attention": (lambda: nn.MultiheadAttention(32, 2), [(5, 32), (7, 32), (7, 32)], None),
    "thirds that split a block": (lambda: nn.MultiheadAttention(20, 2), [(5, 20), (7, 20), (7, 20)], None),
    "own widths": (lambda: nn.MultiheadAttention(8, 2, kdim=9, vdim=30), [(5, 8), (7, 9), (7, 30)], None),
    "decoder": (lambda: nn.TransformerDecoderLayer(24, 2, 40), [(5, 2, 24), (6, 2, 24)], None),
    "highway": (lambda: nn.Highway(20), [(4, 20)], None),
    "bilinear": (lambda: nn.Bilinear(5, 20, 3), [(2, 4, 5), (2, 4, 20)], None),
    "rnn": (lambda: nn.RNN(9, 20, bias=False), [(3, 2, 9)], None),
    "gru": (lambda: nn.GRU(9, 20, 2, bidirectional=True), [(9, 3, 9)], lambda f, x: f(x, lengths=[9, 2, 5])),
    "lstm": (lambda: nn.LSTM(9, 20, proj_size=7), [(9, 3, 9)], None),
    "cell": (lambda: nn.LSTMCell(9, 20), [(3, 9)], None),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_dense_layer_stays_close_to_its_floats(rng, name):
    make, shapes, call = LAYERS[name]
    nn.manual_seed(0)
    model, arrays, results = make(), [normal(rng, *shape) for shape in shapes], []
    model.map_parameters(lambda bias: normal(rng, *bias.shape) / 4, kind="bias")
    quantized = with_rounded_floats(model)
    assert [path for path, param in quantized.named_parameters() if param.ndim > 1] == []
    for layer in (model, quantized):
        g = ag.Graph(training=False)
        xs = list(map(g.variable, arrays))
        y = first(call(layer, *xs) if call else layer(*xs))
        loss = (y * normal(np.random.default_rng(1), *y.shape)).sum()
        as_nodes = ag.grad(loss, xs[0]).value
        g.backward(loss)
        biases = [param.grad.ravel() for param in layer.parameters(kind="bias")]
        results.append([y.value, as_nodes, *(x.grad for x in xs), np.concatenate([[1], *biases])])
    assert not np.array_equal(results[0][0], results[1][0])
    for exact, rounded in zip(*results, strict=True):
        assert np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)


def test_a_compiled_function_and_an_optimizer_follow(rng):
    model, x = mlp(), normal(rng, 8, 40)
    served = ag.compile(model, training=False, grad=False)
    optimizer, step = (
        nn.optim.SGD(model, lr=0.1),
        ag.compile(lambda x: model(x).square().mean()),
    )
    for _ in range(4):
        before, _ = served(x), step(x)
        optimizer.step()
    before = served(x)
    nn.quantize(model)
    assert (served(x) == run(model, x)).all() and (served(x) != before).any()
    losses = [(step(x), optimizer.step())[0] for _ in range(5)]
    assert losses[-1] < losses[0]


def test_the_floats_are_freed_and_a_file_takes_three_tenths(tmp_path):
    layer = nn.Linear(384, 384)
    nn.save(layer, tmp_path / "float.safetensors")
    floats, nbytes = weakref.ref(layer.weight), layer.weight.value.nbytes
    nn.save(nn.quantize(layer), tmp_path / "int8.safetensors")
    gc.collect()
    assert floats() is None and sum(x.nbytes for x in layer.state_dict().values()) < 0.26 * nbytes
    assert (tmp_path / "int8.safetensors").stat().st_size < 0.3 * nbytes


def test_codes_reserve_no_room_for_a_gradient(rng):
    """The codes lie in native memory, so what NumPy holds would come on top of them."""
    matrix = normal(rng, 1024, 1024)
    nn.QuantizedWeight(matrix)  # The first one loads kernels.
    tracemalloc.start()
    try:
        weight = nn.QuantizedWeight(matrix)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 0.1 * weight.packed.value.nbytes


def test_it_saves_loads_pickles_and_is_served_from_a_store(rng, tmp_path):
    model, x, file = nn.quantize(mlp()), normal(rng, 8, 40), tmp_path / "model.safetensors"
    loaded, served = nn.quantize(mlp()), nn.quantize(mlp())
    nn.save(model, file)
    nn.load(loaded, file)
    with storage.Store(tmp_path / "store") as store:
        nn.attach(model, store)
        store.commit()
    with storage.Store(tmp_path / "store", readonly=True) as store:
        with pytest.raises(ValueError, match="does not fit"):
            nn.attach(nn.quantize(nn.Sequential(nn.Linear(39, 70), nn.GELU(), nn.Linear(70, 5))), store)
        nn.attach(served, store)
        for other in (loaded, served, pickle.loads(pickle.dumps(model))):
            np.testing.assert_array_equal(run(other, x), run(model, x))
    for wrong in (mlp(), nn.quantize(nn.Sequential(nn.Linear(39, 70), nn.GELU(), nn.Linear(70, 5)))):
        with pytest.raises(nn.CheckpointError):
            nn.load(wrong, file)


def test_a_float_model_is_told_to_quantize_before_loading():
    with pytest.raises(nn.CheckpointError, match=r"call nn\.quantize on the model before loading"):
        mlp().load_state_dict(nn.quantize(mlp()).state_dict(), strict=False)


def test_choosing_and_ties():
    model = nn.ModuleDict({name: nn.Linear(4, 6) for name in "abcd"} | {"words": nn.Embedding(6, 4)})
    model["b"].weight, model["c"].weight = model["a"].weight, model["words"].weight
    nn.quantize(model, exclude="d")
    assert model["a"].weight is model["b"].weight and isinstance(model["c"].weight, nn.QuantizedWeight)
    assert [path for path, _ in model.named_parameters(kind="weight")] == ["d.weight", "words.weight"]
    kept = model["a"].weight
    nn.quantize(model, "d")
    assert nn.quantize(model)["a"].weight is kept and isinstance(model["d"].weight, nn.QuantizedWeight)


def test_a_refusal_changes_nothing(tmp_path):
    broken = nn.Linear(2, 2)
    broken.weight.replace_value([[1, np.nan], [0, 0]])
    with storage.Store(tmp_path) as store:
        nn.attach(kept := nn.Linear(2, 2), store)
        for layer, message in (
            (broken, "1.weight: it holds NaN or infinity"),
            (nn.Linear(2, 2, dtype=np.float64), "expected a float32 matrix, got float64"),
            (nn.Linear(65_537, 1), "65,537 inputs"),
            (kept, "1.weight is kept in the store"),
        ):
            model = nn.Sequential(nn.Linear(2, 2), layer)
            with pytest.raises(ValueError, match=message):
                nn.quantize(model)
            assert len(model.parameters(kind="weight")) == 2
    with pytest.raises(ValueError, match="all the weights of GRU, or none"):
        nn.quantize(nn.GRU(2, 2), "weight_ih_l0")
    with pytest.raises(TypeError, match=r"expected an nn\.Module"):
        nn.quantize(broken.weight)


def test_wrong_uses_are_explained():
    layer, g = nn.quantize(nn.Linear(3, 2, bias=False)), ag.Graph()
    with pytest.raises(ValueError, match="takes 3 features"):
        layer(g.constant(np.zeros(4, np.float32)))
    with pytest.raises(TypeError, match="takes float32, got float64"):
        layer(g.constant(np.zeros(3)))
    with pytest.raises(TypeError, match=r"only ag\.linear takes a quantized weight"):
        g.constant([1.0, 2.0]) @ layer.weight
    layer.weight.packed = nn.Buffer(np.zeros(3, np.int64))
    with pytest.raises(ValueError, match="is no quantized weight"):
        layer(g.constant([1.0, 2.0, 3.0]))
