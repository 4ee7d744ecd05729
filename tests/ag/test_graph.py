import gc
import shutil
import subprocess
import tracemalloc
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn
from ag.runtime.tape import Tape

both = pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])


@both
def test_leaves_accumulate_and_a_second_backward_adds_the_same_again(lazy):
    g, w = ag.Graph(lazy=lazy), nn.Param([2.0, 3.0])
    x = g.variable([1.0, 4.0])
    inner = x * w
    loss = (inner * inner).sum()
    g.backward(loss)
    first = x.grad
    g.backward(loss)
    assert_array_equal(first, [8, 72])
    assert_array_equal(x.grad, [16, 144])
    assert_array_equal(w.grad, [8, 192])
    assert_array_equal(inner.grad, [4, 24])


def test_backward_from_another_node_leaves_no_stale_inner_gradient():
    g = ag.Graph()
    x = g.variable(2.0)
    a, b = x * 3, x * 5
    g.backward(a * 7)
    g.backward(b)
    assert (a.grad, b.grad, x.grad) == (None, 1, 26)


@pytest.mark.parametrize("mode", [{}, {"lazy": True}, {"batch": True}])
def test_a_large_param_adds_up_its_gradients_and_gets_its_buffer_back(mode, rng, monkeypatch):
    w, x = nn.Param(np.ones((600, 300), np.float32)), rng.integers(-9, 9, (2, 300)).astype(np.float32)
    g = ag.Graph(**mode)
    loss = ag.linear(g.constant(x[0]), w).sum() + ag.linear(g.constant(x[1]), w).sum()

    def interrupted(*arguments):
        if w._cell.native.spare_gradient:
            run(*arguments[:3], 1, *arguments[4:])
            raise KeyboardInterrupt
        run(*arguments)

    loss.item()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        run = Tape.run
        patch.setattr(Tape, "run", interrupted)
        g.backward(loss)
    assert w.grad is None and w._cell.native.spare_gradient
    for passes in (1, 2):
        g.backward(loss)
        assert_array_equal(w.grad, np.broadcast_to(passes * x.sum(0), w.shape))
        assert w._cell.native.spare_gradient


def test_output_grad_is_needed_and_checked():
    g = ag.Graph()
    x = g.variable([1.0, 2.0])
    with pytest.raises(ValueError, match=r"shape \(2,\) needs output_grad"):
        g.backward(x * 2)
    with pytest.raises(ValueError, match=r"output_grad is float32\[3\]"):
        g.backward(x * 2, [1, 2.0, 3])
    with pytest.raises(TypeError, match="only floats"):
        g.backward(g.constant(1))
    g.backward(x * 2, [1, 10])
    g.backward(x, [1, 1])
    assert_array_equal(x.grad, [3, 21])


def test_params_limits_who_gets_a_gradient():
    generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    g = ag.Graph()
    x = g.variable([[1.0, 2.0]])
    g.backward(critic(generator(x)), params=generator)
    assert [p.has_grad for p in generator.parameters() + critic.parameters()] == [True, True, False, False]
    assert x.grad is not None
    with pytest.raises(TypeError, match="params must be"):
        g.backward(x.sum(), params=[np.ones(2)])


@both
def test_a_param_is_wrapped_once_until_backward(lazy):
    g, w = ag.Graph(lazy=lazy), nn.Param(2.0)
    node = g.wrap(w)
    assert g.wrap(w) is node
    loss = node * w
    assert loss.item() == 4
    w.replace_value(5.0)
    assert (g.constant(1.0) * w).item() == 2
    g.backward(loss)
    assert w.grad == 4  # Of the value that forward saw.
    assert (g.constant(1.0) * w).item() == 5


def test_a_lazy_graph_reads_params_when_it_runs():
    g, w = ag.Graph(lazy=True), nn.Param(2.0)
    y = g.wrap(w) * 3
    w.replace_value(4.0)
    assert "not computed" in repr(y)
    assert y.item() == 12


@both
def test_nodes_of_other_and_cleared_graphs_are_errors(lazy):
    g, other = ag.Graph(lazy=lazy), ag.Graph(lazy=lazy)
    x, y = g.variable([1.0]), other.variable([1.0])
    value = (x + x).value
    for use in (
        lambda: x + y,
        lambda: g.backward(y),
        lambda: ag.cat([x, y]),
        lambda: g.replace_value(y, [2.0]),
    ):
        with pytest.raises(ValueError, match="another graph"):
            use()
    g.clear()
    for use in (
        lambda: x + x,
        lambda: g.variable([1.0]) + x,
        lambda: x.value,
        lambda: x.grad,
        lambda: g.backward(x),
    ):
        with pytest.raises(ValueError, match="cleared"):
            use()
    assert "cleared" in repr(x)
    assert value == 2


@both
def test_a_graph_copies_its_inputs_and_never_changes_what_it_handed_out(lazy):
    g, array = ag.Graph(lazy=lazy), np.ones(3, np.float32)
    x = g.variable(array)
    y = x * x
    array[:] = 7
    g.backward(y.sum())
    handed_out = [x.value, y.value, x.grad, y.grad]
    g.replace_value(x, [5, 5, 5])
    g.backward((y * 3).sum())
    assert_array_equal(x.grad, [30] * 3)
    g.clear()
    gc.collect()
    assert_array_equal(handed_out, [[1] * 3, [1] * 3, [2] * 3, [1] * 3])
    assert not any(array.flags.writeable for array in handed_out)


def test_any_memory_layout_reads_alike(rng):
    base = rng.standard_normal((3, 4))
    frozen = base.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + base.tobytes(), np.float64, offset=1).reshape(3, 4)
    double = ag.compile(lambda x: x * 2, grad=False)
    strided = np.repeat(base, 2, axis=1)[:, ::2]
    for array in (frozen, np.asfortranarray(base), base.T.copy().T, base.astype(">f8"), unaligned, strided):
        assert_array_equal((ag.Graph().constant(array) * 2).value, base * 2)
        assert_array_equal(double(array), base * 2)


def test_types_of_leaves_and_numbers():
    g = ag.Graph()
    wide, narrow = g.constant(np.ones(2)), g.constant([1.0, 1.0])
    assert (narrow.dtype, g.variable(1).dtype, g.constant(np.ones(1, np.int8)).dtype) == ("f4", "f4", "i8")
    assert (narrow * np.float64(0.1)).dtype == np.float32
    for tenth in (0.1, [0.1, 0.1], g.constant(0.1)):
        assert_array_equal((wide * tenth).value, np.full(2, 0.1), strict=True)
    assert (g.constant([1, 2]) * 0.5).value.tolist() == [0.5, 1]
    assert (wide * g.constant([True, False])).value.tolist() == [1, 0]
    assert np.signbit((narrow * 0.0).value + 0).sum() == 0 < np.signbit((narrow * -0.0).value).sum()
    with pytest.raises(
        TypeError, match=r"add: x \(float32\) and y \(float64\) mix float32 and float64.*astype"
    ):
        narrow + wide
    with pytest.raises(TypeError, match="only floats have gradients"):
        g.variable(np.arange(3))


def test_keys_keep_every_bit_and_character():
    g = ag.Graph()
    assert g.constant([2**64 - 1, 2**53 + 1, -1]).value.tolist() == [-1, 2**53 + 1, -1]
    assert g.constant(np.array([2**63], np.uint64)).value.tolist() == [-(2**63)]
    assert g.constant([["a\0", ""], ["é", " "]]).value.tolist() == [["a\0", ""], ["é", " "]]
    assert g.constant(np.array(["ab", "c"])).value.tolist() == ["ab", "c"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[1, 2], [3]], "different lengths"),
        ([["a", "b"], ["c"]], "different lengths"),
        (["a", 1], "mixed with int"),
        ([1, "a"], "only numbers or only strings"),
        ([1, None], "NoneType"),
        (None, "NoneType"),
        ({"a": 1}, "dict"),
        (np.ones(2, complex), "complex"),
        (2**64, "64 bits"),
    ],
)
def test_what_is_no_array_is_refused(value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ag.Graph().constant(value)


def test_an_operator_needs_a_node():
    w = nn.Param([1.0])
    ag.tanh(ag.Graph().wrap(w))
    for use in (
        lambda: ag.tanh(np.ones(2)),
        lambda: ag.tanh(w),
        lambda: w * 2,
        lambda: nn.Linear(1, 1)([1.0]),
    ):
        with pytest.raises(TypeError, match=r"no operand is a node.*g\.(constant|wrap)"):
            use()
    with pytest.raises(TypeError, match="tanh: x must hold floats, got strings"):
        ag.tanh(ag.Graph().constant(["a"]))


def test_a_failed_operator_leaves_the_graph_usable():
    g = ag.Graph()
    x = g.variable(np.zeros((2, 3), np.float32))
    with pytest.raises(ValueError, match=r"matmul: shapes \(2, 3\) and \(2, 3\)"):
        x @ x
    with pytest.raises(IndexError, match="label 3 at position 1 is out of range for 3 classes"):
        nn.cross_entropy(x, [0, 3])
    with pytest.raises(IndexError, match="key 9"):
        nn.Embedding(2, 2)(g.constant([9]))
    g.backward(nn.cross_entropy(x, [0, 2]))
    assert_allclose(x.grad.sum(), 0, atol=1e-7)


def recurrence(g, w, inputs):
    h, leaves, states = g.constant(np.zeros(2)), [], []
    for t, x in enumerate(inputs):
        if t:
            g.next_time_step()
        leaves.append(g.variable(x))
        h = ag.tanh(h * w + leaves[-1])
        states.append(h)
    return leaves, states


@both
@pytest.mark.parametrize("k", [1, 2, 5, 9])
def test_truncated_backward_equals_a_graph_of_the_last_steps(rng, lazy, k):
    inputs, w = rng.standard_normal((5, 2)), nn.Param(rng.standard_normal(2))
    g = ag.Graph(lazy=lazy)
    leaves, states = recurrence(g, w, inputs)
    g.next_time_step()  # Steps count back from the node's own.
    g.backward(states[-1], np.ones(2), truncate=k)
    assert [node.time_step for node in states] == [0, 1, 2, 3, 4]
    assert [x.grad is not None for x in leaves] == [t >= 5 - k for t in range(5)]

    short = ag.Graph()
    h, v = short.constant(states[-k - 1].value if k < 5 else np.zeros(2)), short.variable(w.value)
    for x in inputs[-k:]:
        h = ag.tanh(h * v + x)
    short.backward(h, np.ones(2))
    assert_allclose(w.grad, v.grad, rtol=1e-12)


@both
def test_forward_over_a_range_of_time_steps(rng, lazy):
    calls = []
    spy = ag.numpy_operator(lambda x, step: calls.append(step) or x)
    g = ag.Graph(lazy=lazy)
    first = g.constant(1.0)
    nodes = [spy(first, step=0)]
    for step in (1, 2):
        g.next_time_step()
        nodes.append(spy(nodes[-1] + 1, step=step))
    g.forward()
    calls.clear()
    g.forward(1, 2)
    assert calls == [1]
    assert nodes[2].item() == 3
    assert calls == [1, 2]
    with pytest.raises(IndexError, match="no time steps from 2 up to 4"):
        g.forward(2, 4)


@both
def test_a_graph_is_reused_with_new_inputs_and_new_weights(lazy):
    g, w = ag.Graph(lazy=lazy), nn.Param(np.array(2.0))
    squared = g.wrap(w) * w
    x = g.constant(3.0)
    y = squared * x
    assert y.item() == 12
    w.replace_value(3.0)
    g.replace_value(x, 0.1)
    assert y.item() == 9 * 0.1
    w.replace_value(1.0)
    g.forward()
    assert (y + 1).item() == 1.1
    with pytest.raises(ValueError, match=r"shape \(\), the value \(2,\)"):
        g.replace_value(x, [1.0, 2.0])
    with pytest.raises(ValueError, match="a constant or a variable, got a node of mul"):
        g.replace_value(y, 1.0)
    with pytest.raises(TypeError, match="holds int64"):
        g.replace_value(g.constant([1]), [0.5])


def test_a_dropout_mask_lasts_until_the_graph_is_cleared():
    def draw(g):
        return ag.dropout(g.variable(np.ones(4000, np.float32)), 0.25)

    g = ag.Graph(seed=3)
    y = draw(g)
    mask = y.value
    assert set(mask) == {0, np.float32(1 / 0.75)}
    assert abs((mask == 0).mean() - 0.25) < 0.03
    g.forward()
    assert_array_equal(y.value, mask)
    assert_array_equal(draw(ag.Graph(seed=3, lazy=True)).value, mask)
    others = [draw(g).value, draw(ag.Graph(seed=4)).value, draw(ag.Graph()).value]
    g.clear()
    for other in [*others, draw(g).value]:
        assert abs(np.corrcoef(mask, other)[0, 1]) < 0.08
    assert draw(ag.Graph(training=False)).value.min() == 1


@both
def test_without_grad_memory_follows_the_live_values(lazy):
    def run(steps):
        x = ag.Graph(grad=False, lazy=lazy).constant(np.zeros(250_000, np.float32))
        for _ in range(steps):
            x = x + 1
        return x

    run(1).value.sum()
    tracemalloc.start()
    x = run(100)
    assert x.value[0] == 100
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000
    with pytest.raises(RuntimeError, match="grad=False"):
        x.graph.backward(x.sum())


def test_a_dropped_graph_is_freed_without_the_cycle_collector():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 1), nn.Dropout())

    def run():
        g = ag.Graph()
        g.backward(model(g.constant([1])).sum())
        return weakref.ref(g), weakref.ref(g._recorder.tape)

    run()  # Numba's compiler leaves cycles that hold its callers' frames.
    gc.disable()
    try:
        assert [reference() for reference in run()] == [None, None]
    finally:
        gc.enable()


def test_a_graph_of_a_million_nodes():
    g = ag.Graph()
    y = x = g.variable(np.array(1.0))
    for _ in range(1_000_000):
        y = y + x
    g.backward(y)
    assert y.item() == x.grad == 1_000_001


def test_nodes_act_as_arrays_and_numbers():
    g = ag.Graph()
    x = g.variable([[1.0, 2.0]])
    assert_array_equal(np.asarray(x.detach()), [[1, 2]])
    assert_array_equal((np.ones(2, np.float32) + x).value, [[2, 3]])
    assert (float(x.sum()), len(x), x.graph, x.id, x.shape) == (3, 1, g, 0, (1, 2))
    assert repr(x) == "<Node 0: variable float32[1, 2]\n[[1. 2.]]>"
    with pytest.raises(ValueError, match="not one number"):
        bool(x)


def test_dot_shows_names_as_text_shapes_and_time_steps():
    name = 'a"]; b -> c [label="\\N &amp; <b>'
    g = ag.Graph()
    y = g.constant(np.ones((2, 3), np.float32)) * nn.Param(np.ones(3, np.float32), name=name)
    g.next_time_step()
    ag.tanh(y)
    source = g.to_dot()
    assert source.count(" -> n") == 3
    assert "float32[2, 3]" in source
    assert len({line.split("fillcolor=")[1] for line in source.splitlines() if "fillcolor" in line}) == 2
    if shutil.which("dot"):
        plain = subprocess.run(["dot", "-Tplain"], input=source, text=True, capture_output=True, check=True)
        assert plain.stdout.count("\nnode ") == 4
        picture = ElementTree.fromstring(g._repr_mimebundle_()["image/svg+xml"])
        assert f"param {name}" in picture.itertext()


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_agree_with_finite_differences_and_when_compiled(seed):
    """Shared operands, broadcasting and dead ends, which exercise the reuse of buffers."""
    binary = [ag.add, ag.sub, ag.mul, lambda x, y: x / (y * y + 1)]
    unary = [ag.tanh, ag.sigmoid, lambda x: x.mean(0, keepdim=True), lambda x: x.sum(-1, keepdim=True)]

    def function(*leaves):
        rng, nodes = np.random.default_rng(seed), list(leaves)
        for _ in range(25):
            x, y = (nodes[k] for k in rng.integers(max(len(nodes) - 6, 0), len(nodes), size=2))
            nodes.append(binary[rng.integers(4)](x, y) if rng.random() < 0.6 else unary[rng.integers(4)](x))
        return ag.tanh(nodes[-1] + nodes[-3] + nodes[5]).sum()

    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(shape) for shape in ((3, 4), (3, 4), (1, 4))]
    assert ag.gradcheck(function, *arrays)
    g, params = ag.Graph(), [nn.Param(x) for x in arrays[1:]]
    leaves = [g.variable(x) for x in arrays]
    g.backward(loss := function(*leaves))
    for grad in (False, True):
        assert (
            ag.compile(lambda x: function(x, *map(x.graph.wrap, params)), grad=grad)(arrays[0]) == loss.item()
        )
    for param, leaf in zip(params, leaves[1:], strict=True):
        assert_array_equal(param.grad, leaf.grad)


def test_a_wrap_that_fails_leaves_nothing_behind():
    g, w = ag.Graph(), nn.Param([7.0])
    labels = g.constant([0])
    nn.cross_entropy(g.constant([[1.0]]), labels)
    g.replace_value(labels, [5])
    with pytest.raises(IndexError):
        g.wrap(w)
    g.replace_value(labels, [0])
    x = g.variable([1.0])
    g.backward(x * 3)
    assert (x.grad, w.grad) == (3, None)


@both
def test_reading_a_result_updates_running_statistics(lazy):
    norm = nn.BatchNorm1d(1, dtype=np.float64)
    norm(ag.Graph(lazy=lazy).constant(np.array([[2.0], [4.0]]))).value.sum()
    assert_allclose(norm.running_mean.value, [0.3])


def test_none_for_an_operand_and_the_truth_of_a_param_are_errors():
    with pytest.raises(TypeError, match="linear: weight must be given"):
        ag.linear(ag.Graph().constant([1.0]), None)
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(nn.Buffer(0))


@pytest.mark.parametrize("grad", [True, False])
def test_a_number_is_converted_alike_at_every_call(grad):
    cases = [
        (np.float32, 0.1, np.float32), (np.float64, 0.1, np.float64), (np.float32, 3, np.float32),
        (np.int64, 3, np.int64), (np.int64, 2**62 + 1, np.int64), (np.int64, 0.5, np.float32),
        (np.int64, True, np.int64), (np.float32, 0.0, np.float32), (np.float32, -0.0, np.float32),
    ]  # fmt: skip
    g = ag.Graph(grad=grad)
    for given, number, result in cases * 3:
        found = (g.constant(np.ones(3, given)) * number).value
        assert found.dtype == result and found.tobytes() == np.full(3, number, result).tobytes()


def test_every_call_converts_integers_and_masks_in_the_same_rows():
    weight, labels, recorded = nn.Param(np.ones((13, 11), np.float32)), np.arange(11), []
    for _ in range(3):
        g = ag.Graph()
        x = g.constant(labels)
        y, z = ag.linear(x, weight), ag.where(x > 4, 0.5, x)
        assert_array_equal(y.value, np.full(13, 55, np.float32), strict=True)
        assert_array_equal(z.value, np.where(labels > 4, 0.5, labels).astype(np.float32), strict=True)
        recorded.append([node.operator for node in g.nodes()])
    assert recorded[0] == recorded[1] == recorded[2]
    with pytest.raises(ValueError, match=r"where: node \d+ belongs to another graph"):
        ag.where(x > 4, 0.5, ag.Graph().constant(labels))
