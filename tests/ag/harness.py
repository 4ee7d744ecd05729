"""Operator cases. One line in tests/ag/cases/ gets an operator every check in test_operators.py."""

import importlib
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ag


class Case(NamedTuple):
    """`ours(*nodes)` and `theirs(torch, *tensors)` on the arrays from `make(rng)`. Each may return a tuple.

    `theirs` is None where PyTorch has no such thing. Float arrays are converted to the type under test.
    """

    name: str
    ours: Callable
    theirs: Callable | None
    make: Callable

    def arrays(self, dtype, trial=0):
        made = self.make(np.random.default_rng([zlib.crc32(self.name.encode()), trial]))
        return [x.astype(dtype) if x.dtype.kind == "f" else x for x in map(np.asarray, made)]


def normal(*shapes):
    """A `make` of normal arrays. A shape is a string such as "b 1 n": letters are random sizes, alike by letter."""

    def make(rng):
        sizes = {}

        def size(word):
            return int(word) if word.isdigit() else sizes.setdefault(word, rng.choice([1, 2, 3, 5, 8, 19]))

        return [rng.standard_normal([size(word) for word in shape.split()]) for shape in shapes]

    make.shapes = shapes  # With these, the sweep in benchmarks/ can make large arrays.
    return make


def positive(*shapes):
    return lambda rng: [abs(x) + 0.3 for x in normal(*shapes)(rng)]


def all_cases():
    names = sorted(path.stem for path in (Path(__file__).parent / "cases").glob("*.py"))
    return [case for name in names for case in importlib.import_module(f"tests.ag.cases.{name}").CASES]


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def output_grad(k, shape, dtype):
    return np.random.default_rng(k).standard_normal(shape).astype(dtype)


def weighed_sum(outputs):
    """One number that gives each float output a random gradient, or None if there is no such output."""
    terms = [
        (y * output_grad(k, y.shape, y.dtype)).sum().to(np.float64)
        for k, y in enumerate(outputs)
        if y.dtype.kind == "f"
    ]
    return sum(terms[1:], terms[0]) if terms else None


def run(function, arrays, mode):
    """Values, and gradients of the float arrays, in an "eager", "lazy" or "compiled" graph."""
    import nn

    params = {k: nn.Param(x) for k, x in enumerate(arrays) if x.dtype.kind == "f"}

    def whole(anchor, *nodes):
        graph = anchor.graph
        outputs = as_tuple(
            function(*(graph.wrap(params[k]) if k in params else x for k, x in enumerate(nodes)))
        )
        loss = weighed_sum(outputs)
        return anchor if loss is None else loss, *outputs

    if mode == "compiled":
        values = ag.compile(whole, seed=1)(np.zeros(()), *arrays)[1:]
    else:
        g = ag.Graph(lazy=mode == "lazy", seed=1)
        loss, *outputs = whole(g.constant(np.zeros(())), *map(g.constant, arrays))
        g.backward(loss)
        values = [y.value for y in outputs]
    return list(values), [np.zeros(p.shape, p.dtype) if p.grad is None else p.grad for p in params.values()]


def run_torch(torch, function, arrays):
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    outputs = as_tuple(function(torch, *tensors))
    values = [y.detach().numpy() for y in outputs]
    for k, (y, value) in enumerate(zip(outputs, values, strict=True)):
        if y.requires_grad:
            y.backward(torch.tensor(output_grad(k, value.shape, value.dtype)), retain_graph=True)
    return values, [
        (torch.zeros_like(x) if x.grad is None else x.grad).numpy() for x in tensors if x.requires_grad
    ]


def assert_close(ours, theirs):
    """The same shape and type, and the same values to within rounding at the scale of the whole array."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if ours.dtype.kind != "f":
        return np.testing.assert_array_equal(ours, theirs)
    tolerance = 2e-5 if ours.dtype == np.float32 else 1e-10
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1.0)
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * scale)
