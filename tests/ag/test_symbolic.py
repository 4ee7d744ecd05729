"""Symbolic numbers against plain ones."""

import math
import operator
import pickle

import numpy as np
import pytest

from ag.compiler.arena import Arena
from ag.symbolic.captures import fix_captured
from ag.symbolic.numbers import is_symbolic, substituted, surely_at_least
from ag.symbolic.scope import Scope
from ag.symbolic.vector import SizeVector

OPERATIONS = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv) * 2,
    *(operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge, min, max),
    lambda a, b: abs(a),
    lambda a, b: a or b,
    lambda a, b: (a + 7) & -8,
    lambda a, b: a >> 1,
    lambda a, b: len(range(a // 5)),
    lambda a, b: math.ceil(a / 3),
)


def compute(recipe, sizes):
    numbers = [*sizes, 1, 2, 3, -4, 12]
    for operation, first, second in recipe:
        try:
            numbers.append(
                OPERATIONS[operation](numbers[first % len(numbers)], numbers[second % len(numbers)])
            )
        except (ZeroDivisionError, TypeError) as error:
            numbers.append(len(type(error).__name__))
    return numbers


def test_arithmetic_and_branches_give_the_plain_results_wherever_the_guards_pass():
    rng, served = np.random.default_rng(0), 0
    for _ in range(600):
        recipe = [(rng.integers(len(OPERATIONS)), *rng.integers(99, size=2).tolist()) for _ in range(7)]
        first, *others = rng.choice([0, 1, 2, 3, 5, 8, 12, 13, 40], (30, 3)).tolist()
        scope = Scope(first)
        numbers = compute(recipe, scope.symbols)
        guards, function = scope.guards(), scope.function(numbers)
        whole = [x for x in numbers if isinstance(x, int)]
        vector = SizeVector(whole, scope)
        assert guards(*first)
        for sizes in (first, *others):
            if variables := guards(*sizes):
                expected = compute(recipe, sizes)
                assert function(*variables) == substituted(numbers, variables) == expected, (
                    recipe,
                    first,
                    sizes,
                )
                assert vector.at(variables).tolist() == substituted(whole, variables)
                served += 1
    assert served > 6000


@pytest.mark.parametrize(
    "use",
    [int, float, range, np.arange, np.zeros, str, hash, "{:d}".format, math.sqrt, pickle.dumps, [0].__mul__],
)
def test_whatever_needs_the_plain_number_pins_it(use):
    scope = Scope([5, 7])
    assert np.array_equal(use(scope.symbols[0]), use(5)) or use is pickle.dumps
    guards = scope.guards()
    assert guards(5, 9) and not guards(6, 7) and scope.fixed == {0}


def test_what_a_function_has_captured_is_pinned():
    scope = Scope([5, 7, 9])
    n, m, _ = scope.symbols
    held = {"sizes": [m]}
    fix_captured(scope, lambda x, k=n: x + k + held["sizes"][0])
    assert scope.fixed == {0, 1}


def test_a_number_from_a_finished_recording_is_a_plain_one():
    scope = Scope([5])
    (n,) = scope.symbols
    scope.close()
    assert not is_symbolic(n + 1) and (n + 1, n / 2, list(range(n)), n > 4) == (6, 2.5, [0, 1, 2, 3, 4], True)


@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_are_in_use_together_overlap_at_no_size(seed):
    rng, scope, arena = np.random.default_rng(seed), Scope([40, 7]), Arena()
    n, m = scope.symbols
    choices, live, moments = (
        [4 * n, 256 * n, 1024 * n, 256 * n * m, 4 * n * n, 64 * m + 8, 100, 1 << 17],
        [],
        [],
    )
    for _ in range(120):
        if live and rng.random() < 0.45:
            arena.free(live.pop(rng.integers(len(live)))[0])
        else:
            size = choices[rng.integers(len(choices))]
            live.append((arena.allocate(size), size))
            moments.append(list(live))
    guards = scope.guards()
    assert not surely_at_least(n, m)
    for sizes in ([0, 0], [1, 1], [40, 7], [3, 900], [2000, 1]):
        variables = guards(*sizes)
        for moment in substituted(moments, variables):
            spans = sorted((offset, offset + size) for offset, size in moment if size)
            ends = [0, *(end for span in spans for end in span), substituted(arena.nbytes, variables)]
            assert ends == sorted(ends)
