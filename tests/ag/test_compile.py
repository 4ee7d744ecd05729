import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ag
import nn


def counting(function, **options):
    """A compiled function, and a list that grows at each recording."""
    recordings = []
    return ag.compile(lambda *nodes: recordings.append(1) or function(*nodes), **options), recordings


def test_it_records_once_per_shape_and_returns_arrays_of_its_own():
    f, recordings = counting(lambda x: (x.sum(), x * 2, x), grad=False)
    first = f(np.ones(2))
    f(np.zeros(2))
    f(np.zeros(30))
    assert (first[0].shape, first[0], first[1].tolist(), first[2].tolist()) == ((), 2, [2, 2], [1, 1])
    before = len(recordings)
    for n in (2, 30, 2, 30):
        assert f(np.ones(n))[0] == n
    assert len(recordings) <= before + 1  # The first shape is recorded again once memory has grown.


def test_it_sees_new_values_and_freezing():
    w, b = nn.Param([1.0, 2.0]), nn.Param(1.0)
    f = ag.compile(lambda x: ((x * w).sum() + b, x.graph.wrap(w)))
    assert f([1.0, 1.0])[0] == 4
    w.replace_value([3.0, 4.0])
    w.requires_grad = False
    loss, seen = f([1.0, 1.0])
    assert (loss, seen.tolist(), w.grad, b.grad) == (8, [3, 4], None, 2)
    w.requires_grad = True
    f([5.0, 6.0])
    assert_array_equal(w.grad, [5, 6])


def test_python_numbers_are_arguments_and_take_their_partners_type():
    f, recordings = counting(lambda x, scale, n, nothing: x * scale + n, grad=False)
    assert f(np.ones(1), 0.1, 1, None) == 0.1 + 1
    assert f(np.ones(1), 0.3, 2, None) == 0.3 + 2
    assert f(np.ones(1), 0.7, 3, None) == 0.7 + 3
    assert len(recordings) == 2  # The second recording confirms the first.
    assert f(np.ones(1, np.float32), 0.1, 0, None).dtype == np.float32


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.value,
        lambda x: x.item(),
        lambda x: x if x > 0 else -x,
        np.asarray,
        lambda x: x.graph.backward(x),
    ],
)
def test_what_cannot_be_replayed_is_an_error(misuse):
    with pytest.raises(RuntimeError, match="recorded once and replayed"):
        ag.compile(lambda x: (misuse(x), x)[1])(np.ones(()))


def test_wrong_results_are_errors():
    with pytest.raises(TypeError, match="must return a node, or .* of nodes; got float"):
        ag.compile(lambda x: 1.0)([1.0])
    with pytest.raises(ValueError, match=r"loss and must be one float, got float32\[2\]"):
        ag.compile(lambda x: x)([1.0, 2.0])
    with pytest.raises(ValueError, match="another graph"):
        ag.compile(lambda x: ag.Graph().constant(1.0))([1.0])
    with pytest.raises(TypeError, match="(?s)in argument 0, .*`static`"):
        ag.compile(lambda x: x)(object())


def test_a_failed_call_changes_nothing_and_pins_nothing():
    layer = nn.Linear(2, 3)
    f = ag.compile(lambda x, y: nn.cross_entropy(layer(x), y))
    x = np.ones((1, 2), np.float32)
    good = f(x, [0])
    layer.zero_grad()
    with pytest.raises(IndexError, match="label 7"):
        f(x, [7])
    assert not layer.weight.has_grad
    place = layer.weight.value.ctypes.data
    layer.weight.replace_value(layer.weight.value.copy())
    assert layer.weight.value.ctypes.data == place  # A pinned value would have been swapped.
    assert f(x, [0]) == good


def test_each_replay_draws_a_new_mask_and_a_seed_repeats_them():
    def masks(seed):
        f = ag.compile(lambda x: ag.dropout(x), grad=False, seed=seed)
        return np.array([f(np.ones(n))[:64] for n in (64, 64, 65)])

    assert len({tuple(mask) for mask in masks(1)}) == 3
    assert_array_equal(masks(1), masks(1))
    assert_array_equal(masks(1)[0], ag.dropout(ag.Graph(seed=1).constant(np.ones(64))).value)
    assert (masks(1) != masks(2)).any()


def test_the_length_of_a_bags_keys_forces_no_recording():
    bag = nn.EmbeddingBag.from_pretrained(np.arange(10.0)[:, None], mode="sum")
    f, recordings = counting(bag, grad=False)
    scaled = ag.compile(lambda keys, offsets: bag(keys, offsets) / keys.shape[0], grad=False)
    summed = ag.compile(lambda keys, offsets: bag(keys, offsets) + keys.sum(), grad=False)
    for n in range(1, 10):
        total = sum(range(n))
        assert f(np.arange(n), [0]) == total
        assert scaled(np.arange(n), [0]) == total / n
        assert summed(np.arange(n), [0]) == 2 * total
    assert len(recordings) == 4


def test_threads_share_a_compiled_function(jumpy_threads):
    w, wrong = nn.Param(np.ones(1)), []
    f = ag.compile(lambda x: (x * w).sum())

    def work(k):
        wrong.extend(n for n in range(200) if f(np.full(1 + n % 2, k + 0.0)) != k * (1 + n % 2))

    threads = [threading.Thread(target=work, args=(k,)) for k in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
    assert w.grad == 300 * sum(range(8))


def test_the_profile_counts_operators_in_graphs_and_compiled_functions():
    layer = nn.Linear(3, 3)

    def loss(x):
        return ag.tanh(layer(layer(x))).sum()

    x, f, g = np.ones((2, 3), np.float32), ag.compile(loss), ag.Graph()
    with ag.profile(f) as compiled:
        value = f(x)
    with ag.profile(g) as eager:
        g.backward(node := loss(g.constant(x)))
    assert node.item() == value == f(x) == loss(g.constant(x)).item()
    for report in (compiled, eager):
        assert [report.operators[name].calls for name in ("linear", "tanh", "sum")] == [2, 1, 1]
        assert min(report.operators["linear"]) > 0
        assert str(report).splitlines()[-1].split()[::4] == ["total", "100.0%"]


@pytest.mark.parametrize("read", [lambda w: w.value, lambda w: w.item(), np.asarray, float])
def test_reading_a_param_while_recording_is_an_error(read):
    w = nn.Param(1.0, name="scale")
    with pytest.raises(RuntimeError, match="cannot read the value of Param 'scale'"):
        ag.compile(lambda x: x * read(w))(1.0)
    assert w.item() == 1


def test_params_that_are_read_as_constants_or_by_numpy_code_stay_current():
    w = nn.Param(1.0)
    scaled = ag.numpy_operator(lambda x: x * w.value)
    f = ag.compile(lambda x: scaled(x) * x.graph.constant(w))
    assert f(1.0) == 1
    w.replace_value(3.0)
    assert (f(1.0), w.grad) == (9, None)


def test_a_change_in_a_module_without_params_is_seen():
    model = nn.Sequential(nn.Identity())
    f = ag.compile(model, grad=False)
    assert f(-1.0) == -1
    model.append(nn.ReLU())
    assert f(-1.0) == 0


def test_a_replacement_during_the_recording_is_seen():
    model, replacements = nn.Linear(1, 1, bias=False), [nn.Param([[5.0]])]

    def function(x):
        y = model(x)
        if replacements:  # As another thread might.
            model.weight = replacements.pop()
        return y

    f = ag.compile(function, grad=False)
    f([1.0])
    assert f([1.0]) == 5


def test_a_node_that_is_kept_from_a_recording_is_dead():
    kept = []
    f = ag.compile(lambda x: kept.append(x * 2) or kept[-1], grad=False)
    f(1.0)
    with pytest.raises(ValueError, match="cleared"):
        ag.numpy_operator(np.copy)(kept[0])
    assert f(5.0) == 10


def test_large_results_belong_to_the_caller():
    def results(x):
        y, joined = x * 2, ag.cat([x + 1, x - 1])
        return y, y, y.reshape(-1), y[:1], (y + 1).reshape(-1), joined, joined.sum(1), x

    rng, compiled, answers = np.random.default_rng(0), ag.compile(results, grad=False), []
    inputs = [rng.random((n, 256), np.float32) for n in (300, 300, 300, 200, 400, 500, 0, 1, 300)]
    for x in inputs:
        answers.append(compiled(x))
    everything = [*inputs, *(y for answer in answers for y in answer)]
    assert not any(np.shares_memory(a, b) for k, a in enumerate(everything) for b in everything[:k])
    for x, answer in zip(inputs, answers, strict=True):
        for found, expected in zip(answer, results(ag.Graph().constant(x)), strict=True):
            assert found.flags.writeable and np.array_equal(found, expected.value)
