"""`detect_anomaly`, the list of a graph's nodes, and forward hooks."""

import inspect
import pickle

import numpy as np
import pytest

import ag
import nn


class Root(nn.Module):
    LINE = inspect.currentframe().f_lineno + 3

    def forward(self, x):
        return ag.sqrt(x * 1.0)


def model():
    layers = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Sequential(Root()))
    layers[0].weight.replace_value(np.eye(2, dtype=np.float32))
    return layers


def run(mode, layers, x):
    def loss(x):
        return layers(x).sum()

    x = np.array(x, np.float32)
    if mode == "compiled":
        return ag.compile(loss)(x)
    if mode == "trainer":
        return nn.Trainer(layers, loss, nn.optim.SGD(layers), threads=2, progress=False).fit([x])
    g = ag.Graph(lazy=mode == "lazy")
    g.backward(loss(g.constant(x)))


@pytest.mark.parametrize("mode", ["eager", "lazy", "compiled", "trainer"])
def test_the_operator_its_module_and_its_line_are_named(mode):
    layers, place = model(), rf"sqrt \(in '1.0', a Root, at .*test_debugging.py:{Root.LINE}\)"
    for x, message in [
        ([[-1, 4]] * 3000, rf"^{place} gives NaN. Operand 0 lies in \[-1, 4\]"),
        (
            [[0, 4]] * 3000,
            rf"^the backward pass of {place} gives an infinity in the gradient of its operand 0",
        ),
        ([[np.nan, 4]], r"^linear \(in '0', a Linear, at .* Its operand 0, constant, already has NaN"),
    ]:
        with ag.detect_anomaly(), pytest.raises(FloatingPointError, match=message):
            run(mode, layers, x)
        assert layers[0].weight.grad is None
    with ag.detect_anomaly():
        run(mode, layers, [[1, 4]])


def test_it_changes_no_result_and_ends_with_its_block(rng):
    layers = nn.Sequential(nn.Embedding(9, 200), nn.Linear(200, 200), nn.Tanh(), nn.Dropout())
    keys, found = rng.integers(9, size=40), []
    for checked in (False, True):
        step = ag.compile(lambda keys: layers(keys).sum(), seed=0)
        loss = ag.detect_anomaly()(step)(keys) if checked else step(keys)
        found.append((loss, layers[1].weight.grad.tobytes()))
        layers.zero_grad()
    assert found[0] == found[1]
    log = ag.compile(ag.log, grad=False)
    assert log(-1.0) != log(-1.0)
    with ag.detect_anomaly(), pytest.raises(FloatingPointError):
        log(-1.0)
    assert np.isnan(log(-1.0))


def test_masks_may_be_infinite_but_params_and_overflows_may_not():
    g = ag.Graph()
    x, weight = g.variable([[1.0, 200.0]]), nn.Param(np.array([np.inf], np.float32), name="gain")
    with ag.detect_anomaly():
        masked = x.masked_fill([[False, True]], -np.inf) + np.array([0, -np.inf], np.float32)
        g.backward(masked.softmax(-1)[0, 0])
        with pytest.raises(FloatingPointError, match=r"exp \(at .*\) gives an infinity"):
            x.exp()
        with pytest.raises(FloatingPointError, match="operand 1, param 'gain', already has an infinity"):
            x * weight


def test_a_graph_lists_its_nodes():
    g = ag.Graph()
    x = g.constant(2.0)
    y = ag.linear(g.variable([[3.0]]) * x, nn.Param(np.ones((1, 1), np.float32)))
    assert [node.operator for node in g.nodes()] == ["constant", "variable", "mul", "param", "linear"]
    product, _, bias = y.inputs
    assert product.item() == 6 and product.inputs[1].id == x.id and bias is None
    with pytest.raises(RuntimeError, match="grad=False"):
        ag.Graph(grad=False).nodes()


def test_hooks_read_and_replace_outputs_and_compiled_functions_follow():
    layers, x, seen = model(), np.array([[4, 9]], np.float32), []
    function, before = ag.compile(layers, grad=False), pickle.dumps(layers)
    assert function(x).tolist() == [[2, 3]]
    first = layers[0].register_forward_hook(lambda module, args, output: output * 4)
    with layers[0].register_forward_hook(lambda *all: seen.append(all), with_kwargs=True):
        assert layers(given := ag.Graph().constant(x)).value.tolist() == [[4, 6]]
    (module, (argument,), kwargs, output), *others = seen
    assert module is layers[0] and argument is given and kwargs == {} and output.value.tolist() == [[16, 36]]
    assert function(x).tolist() == [[4, 6]] and len(seen) == 1 and not others
    first.remove()
    first.remove()
    assert function(x).tolist() == [[2, 3]] and len(pickle.dumps(layers)) == len(before)


def test_an_argument_that_is_not_finite_is_named():
    function = ag.compile(lambda mask, batch: batch["age"] + batch["price"] + mask, grad=False)
    with ag.detect_anomaly(), pytest.raises(FloatingPointError) as caught:
        function([0, -np.inf], {"age": [1.0, 2.0], "price": [3.0, np.nan]})
    assert caught.value.__notes__ == ["argument 1['price'] has nan at [1]"]
