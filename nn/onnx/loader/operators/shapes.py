"""Operators that make tensors, or rearrange their elements."""

import math
from typing import Any, Literal

import numpy as np

import ag
from ag import Node
from ag.backend import as_array, broadcast_shapes
from nn.onnx.loader.registry import AsIs, Known, operator, operators
from nn.onnx.loader.sizes import as_node, as_sizes, of_sizes, wide_type

_PADDING_MODES: dict[str, Any] = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}

operators(
    integers=True,
    Concat=lambda *parts, axis: ag.cat(parts, axis),
    Flatten=lambda x, *, axis: x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))),
    Transpose=lambda x, *, perm=None: x.permute(range(x.ndim)[::-1] if perm is None else perm),
)


@operator("If", integers=True)
def choose(condition: Known, x: AsIs = None, y: AsIs = None) -> Any:
    """Only the steps of one branch have run: see `Step.conditions`."""
    return x if condition in (True, [True]) else y


@operator("Shape", integers=True)
def shape_of(x: AsIs, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return of_sizes(x.shape[start:end])


@operator("Size", integers=True)
def size_of(x: AsIs) -> np.ndarray:
    return as_sizes(math.prod(x.shape))


@operator("ConstantOfShape", integers=True)
def filled(shape: Known, *, graph: ag.Graph, value: np.ndarray | None = None) -> Node:
    return ag.expand(graph.constant(np.float32(0) if value is None else as_array(value).reshape(())), shape)


@operator("Range", integers=True)
def steps(start: Known, limit: Known, delta: AsIs, *, graph: ag.Graph) -> Node:
    step = delta.item() if isinstance(delta, np.ndarray) else as_node(graph, delta).value.item()
    dtype = delta.dtype if delta.dtype.kind == "f" else np.int64
    return ag.arange(start, limit if (limit - start) * step >= 0 else start, step, dtype=dtype, device=graph)


@operator("EyeLike", integers=True)
def eye(x: Node, *, k: int, dtype: int | None = None) -> Node:
    return ag.ones_like(x, dtype=x.dtype if dtype is None else wide_type(dtype)).tril(k).triu(k)


@operator("Reshape", integers=True)
def reshape(x: Node, shape: Known, *, allowzero: int = 0) -> Node:
    return x.reshape([x.shape[k] if not allowzero and n == 0 else n for k, n in enumerate(shape)])


@operator("Squeeze", integers=True)
def squeeze(x: Node, axes: Known = None) -> Node:
    gone = [k for k, n in enumerate(x.shape) if n == 1] if axes is None else [range(x.ndim)[k] for k in axes]
    return x.reshape([n for k, n in enumerate(x.shape) if k not in gone])


@operator("Unsqueeze", integers=True)
def unsqueeze(x: Node, axes: Known) -> Node:
    axes = axes if isinstance(axes, list) else [axes]
    shape, places = list(x.shape), range(x.ndim + len(axes))
    for k in sorted(places[k] for k in axes):
        shape.insert(k, 1)
    return x.reshape(shape)


@operator("Expand", integers=True)
def expand(x: Node, shape: Known) -> Node:
    return ag.expand(x, broadcast_shapes(x.shape, tuple(shape)))


@operator("Tile", integers=True)
def tile(x: Node, repeats: Known) -> Node:
    return ag.repeat(x, repeats)


@operator("Split", outputs=None, integers=True)
def split(x: Node, split: Known = None, *, axis: int, outputs: int, num_outputs: int = 0) -> tuple[Node, ...]:
    n = x.shape[axis]
    size = -(-n // outputs)
    return ag.split(x, split or [min(size, max(n - k * size, 0)) for k in range(outputs)], axis)


@operator("Trilu", integers=True)
def triangle(x: Node, k: Known = 0, *, upper: int) -> Node:
    return (ag.triu if upper else ag.tril)(x, k[0] if isinstance(k, list) else k)


@operator("Pad", integers=True)
def pad(
    x: Node, pads: Known, value: Known = None, axes: Known = None,
    *, mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Node:  # fmt: skip
    axes, edges = range(x.ndim) if axes is None else axes, [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        edges[axis] = before, after
    if mode == "constant":
        return padded(x, edges, (value[0] if isinstance(value, list) and value else value) or 0)
    x = padded(x, [(min(before, 0), min(after, 0)) for before, after in edges])  # ONNX crops first.
    amounts = [max(n, 0) for edge in reversed(edges) for n in edge]
    return ag.pad(x, amounts, _PADDING_MODES[mode])


def padded(x: Node, edges: list[tuple[int, int]], value: float = 0) -> Node:
    """With so much added before and after each of the last axes. A negative amount crops."""
    amounts = [n for edge in reversed(edges) for n in edge]
    return ag.pad(ag.pad(x, [max(n, 0) for n in amounts], value=value), [min(n, 0) for n in amounts])


@operator("DepthToSpace", integers=True)
def depth_to_space(x: Node, *, blocksize: int, mode: Literal["DCR", "CRD"]) -> Node:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return ag.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth", integers=True)
def space_to_depth(x: Node, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Node:
    blocks = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).flatten(1, 3)
