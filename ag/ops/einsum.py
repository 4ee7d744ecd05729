"""Einstein's summation, as matrix products of two operands at a time."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ag.core.node import Node, Operand
from ag.core.operands import as_nodes
from ag.ops.constructors import arange
from ag.runtime.spec import Shape

_SUBSCRIPTS = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_FIRST_UNNAMED = 0x100  # The axes under "..." get the characters from here on, counted from the last axis.


class _Term(NamedTuple):
    node: Node
    labels: str  # One for each axis.


def _unnamed(count: int) -> str:
    return "".join(chr(_FIRST_UNNAMED + k) for k in reversed(range(count)))


def _among(labels: Iterable[str], wanted: str | set[str]) -> str:
    return "".join(label for label in labels if label in wanted)


@functools.lru_cache(1024)
def _parse(equation: str, shapes: tuple[Shape, ...]) -> tuple[list[str], str, dict[str, int]]:
    """The labels of each operand, those of the result, and each label's size."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    if not all(map(_SUBSCRIPTS.fullmatch, [*parts, right])):
        raise ValueError("subscripts must be letters, with at most one ... for each operand and the result")
    if len(parts) != len(shapes):
        raise ValueError(f"it has subscripts for {len(parts)} operands, but {len(shapes)} were given")
    inputs, sizes = [], dict[str, int]()
    for k, (part, shape) in enumerate(zip(parts, shapes, strict=True)):
        labels = part.replace("...", _unnamed(len(shape) - len(part) + 3))
        if len(labels) != len(shape):
            raise ValueError(f"the subscripts {part!r} do not fit operand {k}, of shape {shape}")
        own: dict[str, int] = {}
        for label, n in zip(labels, shape, strict=True):
            known = sizes.get(label, 1)
            if own.setdefault(label, n) != n or (n != known and 1 not in (n, known)):
                name = repr(label) if label.isascii() else "an axis under ..."
                raise ValueError(f"{name} has the sizes {known if own[label] == n else own[label]} and {n}")
            sizes[label] = known if n == 1 else n
        inputs.append(labels)
    if not arrow:
        right = "..." + "".join(sorted(x for x, n in Counter(left).items() if n == 1 and x.isalpha()))
    output = right.replace("...", _unnamed(sum(not label.isascii() for label in sizes)))
    if len(set(output)) < len(output) or not set(output) <= set(sizes):
        raise ValueError("each subscript of the result must occur once there, and in an operand")
    return inputs, output, sizes


def _shaped(x: Node, shape: Sequence[int]) -> Node:
    return x if x.shape == tuple(shape) else x.reshape(shape)


def _ordered(term: _Term, labels: str) -> Node:
    return term.node if labels == term.labels else term.node.permute([*map(term.labels.index, labels)])


def _simplified(x: Node, labels: str, sizes: dict[str, int]) -> _Term:
    """Without the axes that are broadcast, and with the diagonal of those that share a label."""
    labels = "".join(label for label, n in zip(labels, x.shape, strict=True) if n == sizes[label])
    x = _shaped(x, [sizes[label] for label in labels])
    distinct = "".join(dict.fromkeys(labels))
    if distinct == labels:
        return _Term(x, labels)
    places = {label: arange(sizes[label]).reshape(-1, *[1] * k) for k, label in enumerate(distinct[::-1])}
    return _Term(x[tuple(places[label] for label in labels)], distinct)


def _summed(term: _Term, needed: str) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Term(term.node.sum(axes), _among(term.labels, needed)) if axes else term


def _contract(a: _Term, b: _Term, needed: str, sizes: dict[str, int]) -> _Term:
    """Their product, summed over the labels that are not needed afterwards."""
    a, b = _summed(a, needed + b.labels), _summed(b, needed + a.labels)
    shared = set(a.labels) & set(b.labels)
    batch, inner = _among(a.labels, shared & set(needed)), _among(a.labels, shared - set(needed))
    rows, columns = _among(a.labels, set(a.labels) - shared), _among(b.labels, set(b.labels) - shared)

    if batch and inner and not (rows or columns):  # Many dot products would be as many matrices of one row.
        return _summed(_Term(a.node * _ordered(b, a.labels), a.labels), batch)

    def grouped(term: _Term, *groups: str) -> Node:
        shape = [math.prod(sizes[label] for label in group) for group in (*batch, *groups)]
        return _shaped(_ordered(term, batch + "".join(groups)), shape)

    x, y = grouped(a, rows, inner), grouped(b, inner, columns)
    if not inner:
        product = x * y
    elif "f" in (x.dtype.kind, y.dtype.kind):
        product = x @ y
    else:  # A matrix product would turn integers into floats.
        product = (x[..., None] * y[..., None, :, :]).sum(-2)
    labels = batch + rows + columns
    return _Term(_shaped(product, [sizes[label] for label in labels]), labels)


def einsum(equation: str, *operands: Operand) -> Node:
    """Sums products over the subscripts that the result lacks, as in `einsum("bij,bjk->bik", x, y)`.

    `...` stands for further axes, and sizes of 1 broadcast. Without `->`, the result has the subscripts that occur
    once, in alphabetical order. Of several operands, the pair that takes the fewest products goes first.
    """
    if not isinstance(equation, str):
        raise TypeError(f"einsum: the equation must be a string, got {type(equation).__name__}")
    given = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    nodes = as_nodes("einsum", *given)
    try:
        inputs, output, sizes = _parse(equation, tuple(x.shape for x in nodes))
    except ValueError as error:
        raise ValueError(f"einsum: in {equation!r}, {error}") from None
    terms = [_simplified(x, labels, sizes) for x, labels in zip(nodes, inputs, strict=True)]

    def cost(pair: tuple[int, int]) -> int:
        return math.prod(sizes[label] for label in {*terms[pair[0]].labels, *terms[pair[1]].labels})

    while len(terms) > 1:
        i, j = min(itertools.combinations(range(len(terms)), 2), key=cost)
        b, a = terms.pop(j), terms.pop(i)
        terms.insert(i, _contract(a, b, output + "".join(term.labels for term in terms), sizes))
    return _ordered(_summed(terms[0], output), output)
