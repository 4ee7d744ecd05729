"""Operators that rearrange elements."""

from collections.abc import Sequence
from typing import Any

from ag.backend import BOOL, INT64, Spec, is_symbolic, spec
from nn.onnx.exporter.builder import Tensor, UnsupportedError, op
from nn.onnx.exporter.registry import RULES, rule

_PADDING_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}

RULES.update(
    {
        "cat": lambda *parts, dim: op.Concat(*parts, axis=dim),
        "expand": lambda x, *, sizes, out: op.Expand(x, out.shape),
        "flatten": lambda x, *, start, end, out: x.reshape(out.shape),
        "permute": lambda x, *, dims: x.permute([dim % x.ndim for dim in dims]),
        "repeat": lambda x, *, counts: (
            op.Tile(x.unsqueeze(*range(len(counts) - x.ndim)), counts) if counts else x
        ),
        "reshape": lambda x, *, shape, out: x.reshape(out.shape),
        "stack": lambda *parts, dim: op.Concat(*(x.unsqueeze(dim) for x in parts), axis=dim),
        "unflatten": lambda x, *, dim, sizes, out: x.reshape(out.shape),
        "unsqueeze": lambda x, *, dim: x.unsqueeze(dim),
    }
)


def axes_of(x: Tensor, dims: Any) -> tuple[int, ...]:
    return spec(x.shape, x.dtype).axes(dims)


def swapped(x: Tensor, ndim: int, a: int = -2, b: int = -1) -> Tensor:
    order = list(range(ndim))
    order[a], order[b] = order[b], order[a]
    return x.permute(order)


@rule("transpose")
def transpose(x: Tensor, *, dim0: int, dim1: int) -> Tensor:
    return swapped(x, x.ndim, dim0, dim1) if x.ndim else x


@rule("squeeze")
def squeeze(x: Tensor, *, dims: Any, out: Spec) -> Tensor:
    if any(is_symbolic(x.shape[axis]) for axis in axes_of(x, dims)):
        raise UnsupportedError(
            "a squeeze of an axis that varies, which only a size of 1 would lose. Name the other axes"
        )
    return x.reshape(out.shape)


@rule("flip")
def flip(x: Tensor, *, dims: Sequence[int]) -> Tensor:
    axes = axes_of(x, dims)
    return op.Slice(x, [-1] * len(axes), [1 - 2**63] * len(axes), axes, [-1] * len(axes)) if axes else x


@rule("repeat_interleave")
def interleave(x: Tensor, *, count: Any, dim: int | None, out: Spec) -> Tensor:
    x, axis = (x.flat(), 0) if dim is None or not x.ndim else (x, dim % x.ndim)
    counts = [count if k == axis + 1 else 1 for k in range(out.ndim + 1)]
    return op.Expand(x.unsqueeze(axis + 1), counts).reshape(out.shape)


@rule("roll")
def roll(x: Tensor, *, axis: int, cut: Any) -> Tensor:
    return op.Concat(x.part(axis, cut, x.shape[axis]), x.part(axis, 0, cut), axis=axis)


@rule("triangle")
def triangle(x: Tensor, *, diagonal: Any, lower: bool) -> Tensor:
    return op.Trilu(x.to(INT64) if x.dtype == BOOL else x, op.tensor(diagonal), upper=not lower).to(x.dtype)


@rule("pad")
def pad(x: Tensor, value: Any, *, edges: Sequence[tuple[Any, Any]], mode: str) -> Tensor:
    if x.dtype.hasobject:
        raise UnsupportedError("the padding of strings, for which runtimes have no kernel")
    return op.Pad(x, [edge[side] for side in (0, 1) for edge in edges], value, mode=_PADDING_MODES[mode])
