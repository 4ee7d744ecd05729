"""The compiler's passes and its memory plan change no bit."""

import contextlib
import os
import weakref

import numpy as np
import pytest

import ag
import nn
from ag.compiler import passes, program
from ag.native import jit
from ag.runtime import cell
from tests.ag.harness import run


def operators_in(text):
    return [line.split()[2].partition("(")[0] for line in text.splitlines()[:-1]]


def test_the_graph_that_will_run_can_be_printed():
    weight = nn.Param(np.ones((3, 2), "f4"), name="w")
    step = ag.compile(lambda x, scale: (ag.linear(x, weight) * scale).sum(0).mean())
    assert [" ".join(line.split()) for line in step.describe(np.ones((4, 2), "f4"), scale=0.5).splitlines()][
        :5
    ] == [
        "%0 = argument 0 float32[4, 2]",
        "%1 = argument 1 float32[]",
        "%2 = param 'w' float32[3, 2], gradient",
        "%3 = linear(%0, %2, None) float32[4, 3], gradient",
        "%4 = mul(%3, %1) float32[4, 3], gradient",
    ]
    assert not weight.has_grad


def test_a_pass_does_not_take_a_users_operator_for_one_of_ours():
    double = ag.numpy_operator(lambda x: 2 * x, name="cat")
    triple = ag.elementwise_operator(lambda x: 3 * x, lambda x: 3.0, name="stack")
    assert ag.compile(lambda x: triple(double(x)), grad=False)([1.0]) == [6]


def test_tracing_compiles_no_kernel(monkeypatch):
    monkeypatch.setattr(jit, "load", lambda *arguments: pytest.fail("a kernel was loaded"))
    function = ag.compile(lambda x: ag.softmax(ag.mish(x) @ x.T, -1), grad=False)
    assert operators_in(function.describe(np.ones((7, 13)))) == [
        "argument",
        "mish",
        "matmul",
        "softmax",
    ]


def test_dead_code_goes_but_what_could_raise_or_have_an_effect_stays():
    calls = []
    log = ag.numpy_operator(lambda x: calls.append(x) or x, name="note")

    def function(x, index):
        x.exp().sum(), log(x.tanh()), x.index_select(0, index)
        return -x

    compiled = ag.compile(function, grad=False)
    kept = operators_in(compiled.describe([1.0], [0]))
    assert kept == ["argument", "argument", "tanh", "note", "index_select", "neg"]
    for _ in range(2):
        compiled([1.0], [0])
    calls.clear()
    with pytest.raises(IndexError):
        compiled([1.0], [5])
    assert len(calls) == 1


def test_repeated_work_is_done_once_unless_it_has_a_gradient_or_is_random():
    weight = nn.Param([1.0, 2.0])

    def function(x):
        twice = [
            (x * np.ones(2, "f4")).exp() + (x.graph.wrap(weight)).tanh() + ag.dropout(x) for _ in range(2)
        ]
        return (twice[0] + twice[1]).sum()

    for grad, tanhs in ((True, 2), (False, 1)):
        kept = operators_in(ag.compile(function, grad=grad).describe([1.0, 2.0]))
        assert (kept.count("exp"), kept.count("tanh"), kept.count("dropout")) == (1, tanhs, 2)


def heads(x):
    return x.view(len(x), 4, -1).transpose(0, 1)


STEPS = (
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: ag.tanh(a),
    lambda a, b: (a * 3).sin() - b,
    lambda a, b: a - a[1],
    lambda a, b: a * b[:, :1],
    lambda a, b: ag.tanh(a @ b),
    lambda a, b: ag.tanh(a @ b.T),
    lambda a, b: (a * 0.25).T @ b.tanh() * 0.25,
    lambda a, b: ag.tanh(a[:1] @ b.T).expand(len(a), -1),
    lambda a, b: ag.linear(a, b).softmax(-1),
    lambda a, b: a + ag.tanh(ag.linear(a.tanh(), b, b[0]).view(-1)).view(a.shape),
    lambda a, b: (heads(a) @ heads(b).transpose(1, 2) * 0.5).tanh().sum(0),
    lambda a, b: heads(ag.cat([a, b], 1)[:, 2 : 2 + len(a)]).reshape(a.shape),
    lambda a, b: a.view(-1, 2).flip(0).T.reshape(a.shape),
    lambda a, b: a.reshape(-1).clone().view(a.shape),
    lambda a, b: a.detach() * 0.5,
    lambda a, b: ag.dropout(a, 0.3),
    lambda a, b: ag.cat([a, b])[2 : 2 + len(a)],
    lambda a, b: ag.layer_norm(a, len(a)),
    lambda a, b: ag.where(a > b, a, b.T),
    ag.numpy_operator(lambda a, b: a - b, lambda g, out, a, b: (g, -g)),
)


def bits(result):
    values, gradients = result
    assert all(np.isfinite(array).all() for array in values + gradients)
    return [(array.shape, array.tobytes()) for array in values + gradients]


@pytest.mark.parametrize("seed", range(int(os.environ.get("THREADGRAD_PROGRAMS", 60))))
def test_random_programs_give_the_eager_bits_whatever_the_passes_and_cores(seed, monkeypatch, num_threads):
    """The sizes reach the fusing of strips, the splitting over cores, and products that are summed in parts."""
    rng, side = np.random.default_rng(seed), (4, 52, 276)[seed % 3]
    recipe = [
        (rng.integers(len(STEPS)), *np.maximum(k + 3 - rng.geometric([0.6, 0.2]), 0)) for k in range(25)
    ]
    recipe += [recipe[k] for k in rng.integers(25, size=5)]
    results = 27, *rng.integers(15, 33, 2)

    def function(*nodes):
        nodes = list(nodes)
        for step, first, second in recipe:
            nodes.append(STEPS[step](nodes[first], nodes[second]))
        return tuple(nodes[k] for k in results)

    arrays = list(rng.standard_normal((3, side, side), np.float32) / np.float32(side**0.5))
    num_threads(1)
    eager = bits(run(function, arrays, "eager"))
    for chosen in (passes.PASSES, ()):
        monkeypatch.setattr(passes, "PASSES", chosen)
        for threads in (1, 2, 5):
            num_threads(threads)
            assert bits(run(function, arrays, "compiled")) == eager
    assert bits(run(function, arrays, "eager")) == eager

    monkeypatch.undo()  # Without gradients, other rules apply.
    found = ag.compile(function, grad=False, seed=1)(*arrays)
    assert bits((list(found), [])) == eager[: len(found)]


def test_attention_by_hand_copies_each_of_its_operands_once():
    weight = nn.Param(np.ones((24, 8), "f4"))

    def attend(x):
        q, k, v = (part.view(2, 5, 4, 2).transpose(1, 2) for part in ag.linear(x, weight).split(8, 2))
        return (q @ k.transpose(2, 3) @ v).transpose(1, 2).reshape(x.shape).view(-1).sum()

    kept = operators_in(ag.compile(attend).describe(np.ones((2, 5, 8), "f4")))
    assert kept[2:] == ["linear", *["rearrange"] * 3, "matmul", "matmul", "rearrange", "sum"]


def test_elementwise_operators_run_in_a_products_epilogue_in_both_directions():
    first, second, x = nn.Linear(64, 64), nn.Linear(64, 64), np.ones((100, 64), "f4")
    step = ag.compile(lambda x: (x + second(ag.gelu(first(x) * 2))).sum())
    with ag.profile(step) as report:
        step(x)
    assert {"linear+mul+gelu", "linear+add", "linear+gelu+mul"} <= report.operators.keys()


def test_a_packed_weight_gives_the_same_bits_and_follows_its_param(rng):
    x = rng.standard_normal((9, 300), np.float32)
    weight = nn.Param(rng.standard_normal((300, 300), np.float32))
    function = ag.compile(lambda x: (ag.linear(x, weight), x @ weight), grad=False)
    optimizer = nn.optim.SGD(weight, lr=1)
    for change in (lambda: None, optimizer.step, lambda: weight.replace_value(-weight.value), optimizer.step):
        weight.accumulate_grad(np.ones((300, 300), "f4"))
        change()
        fresh = ag.Graph().constant(x)
        expected = ag.linear(fresh, weight.value.copy()).value, (fresh @ weight.value.copy()).value
        for _ in range(12):
            np.testing.assert_array_equal(function(x), expected)
        assert cell.header_of(weight._cell.native.current).packed_copy


def test_a_large_gradient_is_written_in_its_params_buffer_also_after_a_failure(rng):
    x, weight = rng.integers(-3, 4, (5, 200)).astype("f4"), nn.Param(np.ones((200, 200), "f4"))

    def fail_on_demand(g, out, x):
        if failing:
            raise ZeroDivisionError
        return g

    check = ag.numpy_operator(lambda x: x, fail_on_demand)
    step = ag.compile(lambda x: check(x @ weight).sum())
    once = x.sum(0)[:, None] * np.ones(200)
    for failing in (False, True, False):
        weight.zero_grad()
        for count in (1, 2):
            with pytest.raises(ZeroDivisionError) if failing else contextlib.nullcontext():
                step(x)
            assert weight.grad is None if failing else (weight.grad == count * once).all()
    weight.zero_grad()
    step(x * np.nan)
    with pytest.raises(FloatingPointError):
        nn.optim.SGD(weight).step()


def test_a_large_argument_is_read_in_place_and_neither_changed_nor_kept():
    x = np.arange(100_000, dtype="f4")
    function = ag.compile(lambda x: (x * 2 + 1, x, x[5:9]), grad=False)
    for given in (x.copy(), x[::-1], np.frombuffer(b"." + x.tobytes(), "f4", offset=1)):
        before = given.copy()
        results = function(given)
        for found, expected in zip(
            (*results, given), (before * 2 + 1, before, before[5:9], before), strict=True
        ):
            np.testing.assert_array_equal(found, expected)
        assert not any(np.shares_memory(given, result) for result in results)
    function(x)
    gone = weakref.ref(x)
    del x, given
    assert gone() is None


def test_buffers_are_reused_within_and_between_the_two_passes(monkeypatch):
    plans, plan_memory = [], program.plan_memory
    monkeypatch.setattr(
        program,
        "plan_memory",
        lambda *given, **named: plans.append(plan_memory(*given, **named)) or plans[-1],
    )
    weight, x = nn.Param(np.ones((64, 64), "f4")), np.ones((64, 64), "f4")

    def function(x):
        x = x @ weight
        for _ in range(50):
            x = x.T  # Its backward pass reads neither its input nor its result.
        return x.sum()

    ag.compile(function)(x)
    assert plans[0].nbytes < 4 * x.nbytes and (weight.grad == 64).all()


def test_an_ir_with_symbolic_sizes_or_changing_constants_can_be_printed(monkeypatch):
    texts, lower, weights = [], program.lower, [0.5]
    monkeypatch.setattr(program, "lower", lambda ir, *rest: texts.append(str(ir)) or lower(ir, *rest))
    scaled, weighted = (
        ag.compile(lambda x: (x * x.shape[0]).sum()),
        ag.compile(lambda x: (x * weights[0]).sum()),
    )
    for n in range(2, 8):
        weights[0] = n / 10
        scaled(np.ones(n, "f4")), weighted(np.ones(3, "f4"))
    assert any("constant computed from sizes" in text for text in texts)
    assert any("varying constant 0" in text for text in texts)
