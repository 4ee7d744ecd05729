"""Every operator against finite differences and PyTorch, in all three modes."""

import re

import numpy as np
import pytest

import ag
import nn  # noqa: F401  # It registers the lookups.
from ag.core.definition import OPERATORS, KernelPlan
from ag.core.elementwise import Elementwise
from tests.ag.harness import all_cases, as_tuple, assert_close, output_grad, run, run_torch, weighed_sum
from tests.interface import ROOT

CASES = all_cases()
REGISTERED = dict(OPERATORS)  # Taken before any test runs, since the manual's examples add some.
# A case is a function of arrays of numbers, which these operators are not.
TESTED_ELSEWHERE = {
    *("eq of strings", "ne of strings"),  # test_strings.py
    "cross_keys of strings",  # test_features.py
    *("look up rows", "look up bags"),  # tests/nn/test_embedding.py, and test_batching.py
    *("int8 linear", "int8 recurrence"),  # tests/nn/layers/test_quantized.py
    "nonzero",  # It cannot be compiled: see test_methods.py.
    "adjoint",  # Only `ag.grad` records it, as it does for the cases below.
    "rearrange",  # Only a pass records it: see test_passes.py.
}
MODES = ("eager", "lazy", "compiled")


def cases(chosen):
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


def record(case):
    g = ag.Graph(lazy=True)
    arrays = case.arrays(np.float64)
    return g, as_tuple(case.ours(*(g.variable(x) if x.dtype.kind == "f" else g.constant(x) for x in arrays)))


def operators_in(plans):
    return {plan.operator for plan in plans if isinstance(plan, KernelPlan)}


def test_every_registered_operator_has_a_case():
    used = operators_in(plan for case in CASES for plan in record(case)[0]._recorder.tape.plans)
    unused = {name for name, operator in REGISTERED.items() if operator not in used}
    assert len(REGISTERED) > 100 and unused == TESTED_ELSEWHERE


def test_a_name_is_registered_once_and_never_for_a_users_operator():
    before = dict(OPERATORS)
    with pytest.raises(ValueError, match="already an operator named 'tanh'"):
        Elementwise("tanh", lambda x: x)
    own = [ag.elementwise_operator(lambda x: x * x, lambda x: 2.0 * x, name="tanh") for _ in range(2)]
    x = ag.Graph(lazy=True).variable(3.0)
    nodes = [*(operator(x) for operator in own), ag.numpy_operator(np.square, name="tanh")(x)]
    slope = ag.grad(nodes[0] + ag.sigmoid(x), x)
    assert [(y.operator, y.item()) for y in nodes] == [("tanh", 9)] * 3 and 6 < slope.item() < 6.1
    assert before == OPERATORS


def test_an_operator_that_serves_several_functions_shows_the_name_of_each():
    g = ag.Graph(lazy=True)
    x, index = g.constant([1.0, 2.0]), g.constant([1, 0])
    for name in ("gather", "index_select", "gather"):
        assert getattr(ag, name)(x, 0, index).inputs[1].operator == name
    for name in ("scatter", "scatter_add", "index_add"):
        assert getattr(ag, name)(x, 0, index, x).operator == name
        with pytest.raises(TypeError, match=f"^{name}: index must hold integers"):
            getattr(ag, name)(x, 0, x, x)


@cases(CASES)
def test_gradients_match_finite_differences_and_modes_agree(case):
    for trial in range(3):
        arrays = case.arrays(np.float64, trial)
        eager, lazy, compiled = (run(case.ours, arrays, mode) for mode in MODES)
        for other in (lazy, compiled):
            for ours, theirs in zip(eager[0] + eager[1], other[0] + other[1], strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)
        # Finite differences see through `detach`, and cannot resolve a result that is rounded to float32.
        if eager[1] and any(y.dtype == np.float64 for y in eager[0]) and "detach" not in case.name:
            assert ag.gradcheck(case.ours, *arrays, seed=trial)


def gradients_of(case, arrays):
    """A function that gives the case's gradients as nodes, and its arguments: the arrays, and those of `run`."""
    outputs = as_tuple(case.ours(*map(ag.Graph(lazy=True).constant, arrays)))
    seeds = [output_grad(k, y.shape, y.dtype) for k, y in enumerate(outputs) if y.dtype.kind == "f"]

    def gradients(*nodes):
        operands = nodes[: len(arrays)]
        outputs = [y for y in as_tuple(case.ours(*operands)) if y.dtype.kind == "f"]
        floats = [x for x in operands if x.dtype.kind == "f"]
        shares = [
            ag.grad(y, floats, seed, allow_unused=True)
            for y, seed in zip(outputs, nodes[len(arrays) :], strict=True)
        ]
        return [sum(own[1:], own[0]) for own in zip(*shares, strict=True)]

    return gradients, [*arrays, *seeds]


def refusal(case):
    gradients, arguments = gradients_of(case, case.arrays(np.float64))
    try:
        gradients(*map(ag.Graph(lazy=True).constant, arguments))
    except NotImplementedError as error:
        return re.match(r"grad: (.*) has no rule", str(error))[1]


def test_the_manual_lists_the_operators_without_a_rule():
    section = (ROOT / "docs/gradients.md").read_text().partition("| Without a rule |")[2].partition("\n\n")[0]
    listed = {name for row in section.splitlines()[2:] for name in re.findall("`(.*?)`", row.split("|")[2])}
    layers = {"EmbeddingBag", "split_linear"}  # These are nn's, and have no cases.
    assert {refusal(case) for case in CASES} - {None} | layers == listed


@cases(CASES)
def test_grad_matches_backward_and_its_own_gradient_matches_finite_differences(case):
    arrays = case.arrays(np.float64)
    values, expected = run(case.ours, arrays, "eager")
    if refusal(case) or not expected or all(y.dtype.kind != "f" for y in values):
        return
    gradients, arguments = gradients_of(case, arrays)
    eager, lazy, compiled = (run(gradients, arguments, mode) for mode in MODES)
    for found, wanted in zip(eager[0], expected, strict=True):
        assert_close(found, wanted)
    for other in (lazy, compiled):
        for ours, theirs in zip(eager[0] + eager[1], other[0] + other[1], strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
    if all(y.dtype != np.float32 for y in values) and "detach" not in case.name:
        assert ag.gradcheck(gradients, *arguments)


def run_examples(function, arrays, own, g, trained=4):
    """Four examples in one graph. Each has its own operands at the positions `own`, and they share the others."""

    def leaf(x, factor=1.0):
        return g.variable(np.asarray(x * factor)) if x.dtype.kind == "f" else g.constant(x)

    shared = list(map(leaf, arrays))
    examples = [
        [leaf(x, 1 - n / 64) if k in own else shared[k] for k, x in enumerate(arrays)] for n in range(4)
    ]
    outputs = [y for nodes in examples[:trained] for y in as_tuple(function(*nodes))]
    loss = weighed_sum(outputs)
    outputs += [y for nodes in examples[trained:] for y in as_tuple(function(*nodes))]
    if loss is not None:
        g.backward(loss)
    return [y.value for y in outputs] + [x.grad for nodes in examples for x in nodes]


def ways_to_share(arrays):
    """The positions of the operands that differ. The weights may come last, before a recurrence's state, or first."""
    return [{0}, {0, 1, 6, 7}, {len(arrays) - 1}]


@cases(CASES)
def test_a_batched_graph_and_a_function_agree_with_a_plain_graph(case):
    first, several, last = ways_to_share(case.arrays(np.float64))
    for trial, own, trained, ours, batch in (
        (0, first, 4, case.ours, True),
        (0, several, 3, case.ours, True),
        (0, last, 4, ag.function(case.ours), False),
        (1, first, 3, ag.function(case.ours), True),
    ):
        arrays = case.arrays(np.float64, trial)
        plain = run_examples(case.ours, arrays, own, ag.Graph(seed=1), trained)
        other = run_examples(ours, arrays, own, ag.Graph(batch=batch, seed=1), trained)
        for found, expected in zip(other, plain, strict=True):
            assert (found is None) == (expected is None)
            if expected is not None:
                assert_close(found, expected)


def test_the_cases_make_every_operator_that_has_a_rule_run_in_a_batch():
    missing = {name for name, x in REGISTERED.items() if x.batch and name not in TESTED_ELSEWHERE}
    assert {"linear", "matmul", "recurrence"} <= missing
    for case in CASES:
        arrays = case.arrays(np.float64)
        for own in (
            ways_to_share(arrays)[:2] if missing & {x.operator for x in record(case)[0].nodes()} else ()
        ):
            with ag.profile(g := ag.Graph(batch=True)) as report:
                run_examples(case.ours, arrays, own, g)
            recorded = [x.operator for x in g.nodes()]
            missing -= {
                name for name, timing in report.operators.items() if timing.calls < recorded.count(name)
            }
    assert not missing


@cases(CASES)
def test_wrong_shapes_and_indices_raise_alike_in_every_mode(case):
    rng = np.random.default_rng(0)

    def spoil(x):
        if x.dtype.kind == "i" and x.size and rng.random() < 0.5:
            x = x.copy()
            x.flat[rng.integers(x.size)] = rng.choice([-(2**63), -1000, -1, 1000, 2**63 - 1])
            return x
        shape = list(x.shape)
        at = rng.integers(len(shape) + 1)
        shape[at : at + rng.integers(2)] = [rng.choice([0, 4, 7])] * rng.integers(2)
        return np.resize(x, shape)

    def outcome(arrays, mode):
        try:
            return [y.shape for y in run(case.ours, arrays, mode)[0]]
        except (ValueError, TypeError, IndexError) as error:
            return type(error), str(error)

    for trial in range(8):
        arrays = case.arrays(np.float64, trial)
        k = rng.integers(len(arrays))
        arrays[k] = spoil(arrays[k])
        assert outcome(arrays, "eager") == outcome(arrays, "compiled")


@cases([case for case in CASES if case.theirs])
def test_values_and_gradients_match_pytorch(torch, case):
    for dtype in (np.float32, np.float64):
        for trial, mode in enumerate(MODES * 2):
            arrays = case.arrays(dtype, trial % 3 if dtype == np.float64 else trial)
            ours, theirs = run(case.ours, arrays, mode), run_torch(torch, case.theirs, arrays)
            for found, expected in zip(ours[0] + ours[1], theirs[0] + theirs[1], strict=True):
                assert_close(found, expected)
