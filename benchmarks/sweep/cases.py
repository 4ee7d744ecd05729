"""The sweep's cases: the tests' registry, small and large, and the expressions."""

import functools
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

import ag
import nn
from benchmarks.steps import with_state
from benchmarks.sweep.expressions import EXPRESSIONS, LAYERS, RULES, SIZES
from tests.ag import harness

_LARGE = 1 << 16  # The elements that a registered case's largest array grows to.
_SIZE_NAMES = "small", "large"
_OURS = {"T": ag, "F": SimpleNamespace(**vars(nn) | vars(ag))}
_THEIRS = {"T": torch, "F": torch.nn.functional}


class Work(NamedTuple):
    """`ours(*nodes)` and `theirs(*tensors)`, on the arrays. Layers come with their own weights."""

    ours: Callable
    theirs: Callable
    arrays: list[np.ndarray]
    is_random: bool = False


class Step(NamedTuple):
    """One step of an optimizer on each side."""

    ours: Callable[[], object]
    theirs: Callable[[], object]


def _operands(listed: str, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    rng, arrays = np.random.default_rng(0), {}
    for name, shape, bound in re.findall(r"(\w)=([\w ]+)<?(\w*)", listed):
        shape = [sizes.get(word) or int(word) for word in shape.split()]
        if bound:
            arrays[name] = rng.integers(sizes.get(bound) or int(bound), size=shape)
        elif name == "m":
            arrays[name] = rng.random(shape) < 0.5
        elif name in "pqd":
            arrays[name] = rng.uniform(0.05, 0.95, shape).astype(np.float64 if name == "d" else np.float32)
        else:
            arrays[name] = rng.standard_normal(shape, np.float32)
    return arrays


def _expression(text: str, listed: str, sizes: dict[str, int]) -> Work:
    used = {name: x for name, x in _operands(listed, sizes).items() if re.search(rf"\b{name}\b", text)}
    source = f"lambda {', '.join(used)}: {text}"
    return Work(
        eval(source, _OURS | sizes), eval(source, _THEIRS | sizes), list(used.values()), "drop" in text
    )


def _layer(text: str, listed: str, sizes: dict[str, int]) -> Work:
    ours, theirs = (eval(text, vars(library) | sizes) for library in (nn, torch.nn))
    return Work(ours, with_state(theirs, ours.state_dict()), list(_operands(listed, sizes).values()))


def _rule(text: str, listed: str, sizes: dict[str, int]) -> Step:
    """Both sides take a gradient first, since our step uses it up."""
    (x,) = _operands(listed, sizes).values()
    name, settings = text.split("(")[0], eval("dict" + text[text.index("(") :])
    param, tensor, gradient = nn.Param(x), torch.tensor(x, requires_grad=True), x / 7
    fused = {"fused": True} if name in ("SGD", "Adagrad", "Adam", "AdamW") else {}
    our_rule = getattr(nn.optim, name)([param], **settings)
    their_rule = getattr(torch.optim, name)([tensor], **settings, **fused)

    def ours() -> None:
        param.accumulate_grad(gradient)
        our_rule.step()

    def theirs() -> None:
        tensor.grad = torch.tensor(gradient)
        their_rule.step()

    return Step(ours, theirs)


def _registered(case: harness.Case, make: Callable) -> Work:
    return Work(case.ours, functools.partial(case.theirs, torch), case._replace(make=make).arrays(np.float32))


def _enlarged(shapes: tuple[str, ...]) -> list[str] | None:
    """The shapes with one large size for all letters, if they have any."""
    words = [shape.split() for shape in shapes]
    if all(word.isdigit() for shape in words for word in shape):
        return None
    size = 2
    while all(np.prod([int(x) if x.isdigit() else size for x in shape]) < _LARGE for shape in words):
        if size > 1024:  # A result may have the square of it, and an empty array never grows.
            break
        size += 1 + size // 8
    return [" ".join(x if x.isdigit() else str(size) for x in shape) for shape in words]


def all_cases() -> Iterator[tuple[str, Callable[[], Work | Step]]]:
    """Each case's name, and a function that builds it."""
    for case in harness.all_cases():
        if case.theirs:
            yield f"{case.name} small", functools.partial(_registered, case, case.make)
            if shapes := _enlarged(getattr(case.make, "shapes", ())):
                yield f"{case.name} large", functools.partial(_registered, case, harness.normal(*shapes))
    for build, table in (_expression, EXPRESSIONS), (_layer, LAYERS), (_rule, {"x=a b": RULES}):
        for listed, texts in table.items():
            for text in texts:
                for k, size in enumerate(_SIZE_NAMES):
                    sizes: dict[str, Any] = {letter: both[k] for letter, both in SIZES.items()}
                    yield f"{text} [{listed}] {size}", functools.partial(build, text, listed, sizes)
