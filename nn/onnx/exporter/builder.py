"""Builds an ONNX graph. `op.Add(x, y)`, or `x + y`, adds a node to the one that this thread is building."""

import ast
import contextvars
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ag.backend import BOOL, FLOAT64, INT64, PortableScope, is_symbolic, source_of
from nn.onnx.exporter.writing import Draft

OPSETS = [
    helper.make_opsetid("", 20),
    helper.make_opsetid("ai.onnx.ml", 2),
    helper.make_opsetid("threadgrad", 1),
]
IR_VERSION = 9

_RESULT_TYPES = dict.fromkeys(
    ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"), BOOL
)
_RESULT_TYPES |= dict.fromkeys(("Shape", "ArgMax", "ArgMin", "NonZero"), INT64)


class UnsupportedError(ValueError):
    """Its text names what cannot be exported."""


def _binary(name: str, is_reflected: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    return lambda x, y: getattr(op, name)(*((y, x) if is_reflected else (x, y)))


class Tensor:
    """A value of the graph. The operands of a rule have a `shape`, whose sizes may be symbolic."""

    def __init__(self, name: str, dtype: np.dtype, shape: Any = None) -> None:
        self.name, self.dtype, self.shape = name, dtype, shape

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (
        _binary(name, True) for name in ("Add", "Sub", "Mul", "Div")
    )
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))
    __and__, __or__, __matmul__ = map(_binary, ("And", "Or", "MatMul"))

    def __neg__(self) -> "Tensor":
        return op.Neg(self)

    def __invert__(self) -> "Tensor":
        return op.Not(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def shaped(self, shape: Sequence[Any]) -> "Tensor":
        """The same value, whose shape the caller knows."""
        return Tensor(self.name, self.dtype, tuple(shape))

    def to(self, dtype: Any) -> "Tensor":
        if self.dtype == dtype:
            return self
        cast = op.Cast(self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        return Tensor(cast.name, np.dtype(dtype), self.shape)

    def reshape(self, shape: Sequence[Any]) -> "Tensor":
        return op.Reshape(self, shape, allowzero=1).shaped(shape)

    def flat(self) -> "Tensor":
        return op.Reshape(self, [-1])

    def unsqueeze(self, *axes: int) -> "Tensor":
        return op.Unsqueeze(self, axes) if axes else self

    def permute(self, order: Sequence[int]) -> "Tensor":
        if list(order) == sorted(order):
            return self
        turned = op.Transpose(self, perm=list(order))
        return turned if self.shape is None else turned.shaped([self.shape[k] for k in order])

    def part(self, axis: int, start: Any, stop: Any) -> "Tensor":
        return op.Slice(self, [start], [stop], [axis])

    def sum(self, *axes: int, keep: bool = False) -> "Tensor":
        return op.ReduceSum(self, axes, keepdims=keep) if axes else self


class Builder:
    def __init__(self, draft: Draft, scope: PortableScope) -> None:
        self.draft, self.scope = draft, scope
        self.nodes: list[onnx.NodeProto] = []  # Of the graph or the subgraph that is being built.
        self._main = self.nodes
        self.inputs: list[Tensor] = []
        self.functions: list[onnx.FunctionProto] = []
        self.arrays: dict[str, np.ndarray] = {}  # They become initializers if a node reads them.
        self.checks: list[Tensor] = []  # Each is a zero that can be computed only if all is well.
        # For each symbolic size, by name: the input and the axis that have it.
        self.symbols: dict[str, tuple[Tensor, int]] = {}
        self.shared: dict[Any, Any] = {}
        self._names, self._numbers = set[str](), itertools.count()

    def fresh(self, name: str) -> str:
        """The name, with a number after it if it is taken."""
        stem = name
        while name in self._names:
            name = f"{stem}_{next(self._numbers)}"
        self._names.add(name)
        return name

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """Calls `make` once for each key, in the main graph, where every subgraph can see its result."""
        if key not in self.shared:
            inner, self.nodes = self.nodes, self._main
            try:
                self.shared[key] = make()
            finally:
                self.nodes = inner
        return self.shared[key]

    def add(self, kind: str, /, *inputs: Any, outputs: int = 1, name: str = "", **attributes: Any) -> Any:
        """An input is a tensor, None, an array, a list of sizes, or a number, which takes the others' type."""
        tensors = [x for x in inputs[kind == "Where" :] if isinstance(x, Tensor | np.ndarray | np.generic)]
        dtype = tensors[0].dtype if tensors else INT64
        names = ["" if x is None else self.tensor(x, dtype).name for x in inputs]
        results = [Tensor(self.fresh(f"/{kind}"), _RESULT_TYPES.get(kind, dtype)) for _ in range(outputs)]
        name = self.fresh(name) if name else results[0].name
        self.nodes.append(helper.make_node(kind, names, [x.name for x in results], name, **attributes))
        return results[0] if outputs == 1 else results

    def tensor(self, x: Any, dtype: Any = INT64) -> Tensor:
        """`dtype` is for a number."""
        if isinstance(x, Tensor):
            return x
        if is_symbolic(x):
            return self.evaluate(source_of(x)).to(dtype)
        if isinstance(x, list | tuple):
            if any(is_symbolic(each) or isinstance(each, Tensor) for each in x):
                return self.add("Concat", *(self.tensor(each).unsqueeze(0) for each in x), axis=0)
            dtype = INT64
        array = np.asarray(x) if isinstance(x, np.ndarray | np.generic) else np.array(x, dtype)
        if array.size > 16 or array.dtype.hasobject:
            return self.constant("/constant", array)
        return self.once(
            (array.dtype, array.shape, array.tobytes()), lambda: self.constant("/constant", array)
        )

    def constant(self, name: str, array: np.ndarray) -> Tensor:
        self.arrays[name := self.fresh(name)] = array
        return Tensor(name, array.dtype, array.shape)

    def evaluate(self, source: str) -> Tensor:
        """Computes a Python expression in the scope's variables."""
        return self._evaluate(ast.parse(source, mode="eval").body)

    def _evaluate(self, tree: ast.expr) -> Tensor:
        return self.once(ast.dump(tree), lambda: self._translate(tree))

    def _translate(self, tree: ast.expr) -> Tensor:
        match tree:
            case ast.Name(name) if name in self.symbols:
                x, axis = self.symbols[name]
                return op.Gather(op.Shape(x), axis)
            case ast.Name("inf" | "nan" as name):
                return self.tensor(float(name), FLOAT64)
            case ast.Name(name):
                return self.evaluate(self.scope.definitions()[name])
            case ast.Constant(value):
                return self.tensor(np.array(value))
            case ast.UnaryOp(ast.USub(), operand):
                return -self._evaluate(operand)
            case ast.BinOp(left, operator, right):
                return _arithmetic(operator, self._evaluate(left), self._evaluate(right))
            case ast.Compare(left, operators, others):
                pairs = itertools.pairwise(map(self._evaluate, [left, *others]))
                return functools.reduce(
                    op.And, (_arithmetic(x, *pair) for x, pair in zip(operators, pairs, strict=True))
                )
        raise UnsupportedError(f"the size {ast.unparse(tree)}")

    def require(self, holds: Tensor, message: str) -> None:
        """Makes a run fail unless it holds everywhere. ONNX has no assertion, but an index out of range is an error."""
        broken = op.Min(op.ReduceSum((~holds).to(INT64), keepdims=0), 1)
        self.checks.append(op.Gather(np.zeros(1, INT64), broken, name=message))

    def scan(
        self,
        step: Callable[..., Sequence[Tensor]],
        states: Sequence[Tensor],
        sequences: Sequence[Tensor],
        reverse: bool,
    ) -> list[Tensor]:
        """`step` takes the states and a slice of each sequence, and gives the new states and a slice of one result."""
        outer, self.nodes = self.nodes, []
        inputs = [Tensor(self.fresh("/step"), x.dtype) for x in (*states, *sequences)]
        outputs = [op.Identity(x) for x in step(*inputs)]
        body = helper.make_graph(
            self.nodes, self.fresh("step"), [*map(value_info, inputs)], [*map(value_info, outputs)]
        )
        self.nodes = outer
        results = self.add(
            "Scan", *states, *sequences, outputs=len(outputs), body=body, num_scan_inputs=len(sequences),
            scan_input_directions=[int(reverse)] * len(sequences), scan_output_directions=[int(reverse)],
        )  # fmt: skip
        return [Tensor(result.name, x.dtype) for result, x in zip(results, outputs, strict=True)]


def _arithmetic(operator: ast.AST, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype != y.dtype or isinstance(operator, ast.Div | ast.Pow):
        x, y = x.to(FLOAT64), y.to(FLOAT64)
    return _ON_SIZES[type(operator)](x, y)


def remainder(x: Tensor, y: Tensor) -> Tensor:
    """With the sign of y, as in Python."""
    if x.dtype.kind != "f":
        return op.Mod(x, y)
    rest = op.Mod(x, y, fmod=1)
    return op.Where(op.Sign(rest) * op.Sign(y) < 0, rest + y, rest)


def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    quotient = (x - remainder(x, y)) / y
    return op.Where(op.Equal(y, 0), x / y, op.Round(quotient)) if x.dtype.kind == "f" else quotient


def steps(n: Any) -> Tensor:
    """0 to n - 1."""
    return op.Range(0, n, 1)


def value_info(x: Tensor, shape: Sequence[int | str] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)


BUILDER = contextvars.ContextVar[Builder]("builder")


class _Operators:
    """`op.Add` and the like are ONNX's operators. Other attributes are those of the current `Builder`."""

    def __getattr__(self, name: str) -> Any:
        builder = BUILDER.get()
        return functools.partial(builder.add, name) if name[0].isupper() else getattr(builder, name)


op = _Operators()

_ON_SIZES: dict[type, Callable[[Tensor, Tensor], Tensor]] = {
    ast.Add: _binary("Add"),
    ast.Sub: _binary("Sub"),
    ast.Mult: _binary("Mul"),
    ast.Div: _binary("Div"),
    ast.Pow: _binary("Pow"),
    ast.FloorDiv: floor_divide,
    ast.Mod: remainder,
    ast.Lt: _binary("Less"),
    ast.LtE: _binary("LessOrEqual"),
    ast.Gt: _binary("Greater"),
    ast.GtE: _binary("GreaterOrEqual"),
    ast.Eq: _binary("Equal"),
    ast.Is: _binary("Equal"),
    ast.NotEq: lambda x, y: ~op.Equal(x, y),
}
