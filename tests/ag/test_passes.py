"""The compiler's passes and its memory plan change no bit."""

import numpy as np
import pytest

import ag
import nn
from ag.compiler import passes, workspace
from ag.native import jit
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
        "permute",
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


STEPS = (
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: ag.tanh(a),
    lambda a, b: ag.tanh(a @ b),
    lambda a, b: ag.linear(a, b).softmax(-1),
    lambda a, b: a.detach() * 0.5,
    lambda a, b: ag.dropout(a, 0.3),
    lambda a, b: ag.cat([a, b])[2:6],
    lambda a, b: ag.layer_norm(a, 4),
    lambda a, b: ag.where(a > b, a, b.T),
    ag.numpy_operator(lambda a, b: a - b, lambda g, out, a, b: (g, -g)),
)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_give_the_eager_bits_with_and_without_passes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    recipe = [(rng.integers(len(STEPS)), *rng.integers(0, 3 + k, 2)) for k in range(25)]
    recipe += [recipe[k] for k in rng.integers(25, size=8)]
    results = rng.integers(20, 36, 4)

    def program(*nodes):
        nodes = list(nodes)
        for step, first, second in recipe:
            nodes.append(STEPS[step](nodes[first], nodes[second]))
        return tuple(nodes[k] for k in results)

    arrays = list(rng.standard_normal((3, 4, 4), np.float32))
    eager, optimized = (run(program, arrays, mode) for mode in ("eager", "compiled"))
    monkeypatch.setattr(passes, "PASSES", ())
    for other in (optimized, run(program, arrays, "compiled")):
        for ours, theirs in zip(other[0] + other[1], eager[0] + eager[1], strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_buffers_are_reused_within_and_between_the_two_passes(monkeypatch):
    plans, plan_memory = [], workspace.plan_memory
    monkeypatch.setattr(
        workspace, "plan_memory", lambda *given: plans.append(plan_memory(*given)) or plans[-1]
    )
    weight, x = nn.Param(np.ones((64, 64), "f4")), np.ones((64, 64), "f4")

    def function(x):
        x = x @ weight
        for _ in range(50):
            x = x.T  # Its backward pass reads neither its input nor its result.
        return x.sum()

    ag.compile(function)(x)
    assert plans[0].nbytes < 4 * x.nbytes and (weight.grad == 64).all()
