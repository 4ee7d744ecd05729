"""Matrix products."""

import math
from typing import Any

import numpy as np

from ag.core.broadcast import OuterAxes, broadcast_shapes, locate, strides_within, walk
from ag.core.definition import FLOAT, INDEX
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.core.stacking import Stacked
from ag.kernels import bfloat16
from ag.kernels.gemm import PLAIN, TRANSPOSED, TRANSPOSED_IN_ORDER, check_sizes, gemm, multiply
from ag.kernels.gemm_tiles import INT8_BLOCK
from ag.kernels.int8 import add_input_gradient, multiply_int8
from ag.kernels.linalg import fill
from ag.kernels.rows import add_row, start_or_add_row
from ag.kernels.summation import SHORT, carry, dot, finish
from ag.native.jit import Linked
from ag.native.jit.intrinsics import Pointer, pointer
from ag.native.threads.parallel import parallel_for, rows_per_part
from ag.ops.adjoints import adjoint_rule, linear_in, passed_on
from ag.ops.quantized import Int8Matrix, unpacked
from ag.ops.sparse_products import is_sparse, sparse_matmul
from ag.runtime.packing import multiply_by_weight
from ag.runtime.plan import Result
from ag.runtime.spec import Shape, Spec, spec

_BATCH_PART = 1 << 18  # The multiplications in one part of a batch of small products.
_BIAS_COLUMNS = 256  # Narrower parts would read memory in runs too short for the processor to fetch ahead.


def _as_multiplied(x: Spec, flip: bool) -> Shape:
    return (*x.shape[:-2], x.shape[-1], x.shape[-2]) if flip else x.shape


def _routines(precision: str) -> dict[str, Any]:
    return {"routine": bfloat16.routine("multiply", precision), "packer": bfloat16.routine("pack", precision)}


def _plan_matmul(
    x: Spec, y: Spec, *, flip_x: bool = False, flip_y: bool = False, precision: str = "float32"
) -> Result:
    """The compiler sets a flip for an operand whose last two axes are to be read swapped."""
    if not x.ndim or not y.ndim:
        raise ValueError(
            f"both operands need an axis, got shapes {x.shape} and {y.shape}; use * for a number"
        )
    left, right = _as_multiplied(x, flip_x), _as_multiplied(y, flip_y)
    m, k = (1, *left)[-2:]
    rows, n = right[-2:] if y.ndim > 1 else (right[0], 1)
    if k != rows:
        raise ValueError(f"shapes {x.shape} and {y.shape} cannot be multiplied: {k} columns meet {rows} rows")
    if x.ndim == y.ndim == 1:
        return Result((), x.dtype, kernels=(_dot, _dot_backward), k=k)
    batch = broadcast_shapes(left[:-2], right[:-2])
    shape, counts = batch + left[-2:-1] + right[1:][-1:], [math.prod(z[:-2]) for z in (left, right)]
    sizes: dict[str, Any] = {
        "n": n,
        "k": k,
        "flip_x": flip_x,
        "form": TRANSPOSED_IN_ORDER if flip_y else PLAIN,
        **_routines(precision),
    }
    if counts[1] == 1:  # One tall product is faster than many.
        check_sizes(m * counts[0], n, k)
        return Result(shape, x.dtype, kernels=(_matmul, _matmul_backward), m=m * counts[0], **sizes)
    count, _, _, outer = walk(batch, [strides_within(z[:-2], batch) for z in (left, right)], runs=False)
    check_sizes(m, n, k)
    grain = max(_BATCH_PART // max(m * n * k, 1), 1)
    return Result(
        shape, x.dtype, kernels=(_batch, _batch_backward), m=m, count=count, outer=outer, grain=grain,
        x_count=counts[0], y_count=counts[1], **sizes,
    )  # fmt: skip


def _dot(out: Pointer, x: Pointer, y: Pointer, k: int) -> None:
    out[0] = dot(k, x, y)


def _dot_backward(
    d_out: Pointer, x: Pointer, y: Pointer, d_x: Pointer, d_y: Pointer, unset_x: int, unset_y: int, k: int
) -> None:
    if d_x:
        start_or_add_row(d_x, unset_x != 0, d_out[0], y, k)
    if d_y:
        start_or_add_row(d_y, unset_y != 0, d_out[0], x, k)


def _matmul(
    out: Pointer,
    x: Pointer,
    y: Pointer,
    y_is_param: int,
    m: int,
    n: int,
    k: int,
    flip_x: int,
    form: int,
    epilogue: int,
    routine: int,
    packer: int,
) -> None:
    lda, ldb = m if flip_x else k, k if form else n
    multiply_by_weight(
        m, n, k, x, lda, flip_x, y, ldb, form, y_is_param, out, pointer(0, out), epilogue, routine, packer
    )


@Linked
def _gradients(
    g: Pointer, x: Pointer, y: Pointer, d_x: Pointer, d_y: Pointer, sets_x: int, sets_y: int,
    m: int, n: int, k: int, flip_x: int, flip_y: int, epilogue: int, routine: int,
) -> None:  # fmt: skip
    """Of one product, each stored as its operand is. The epilogue may use both, so that of x comes last."""
    lda, ldb, nothing = m if flip_x else k, k if flip_y else n, pointer(0, g)
    if bool(d_y) & (flip_y != 0):
        gemm(n, k, m, g, n, True, x, lda, flip_x, d_y, k, not sets_y, routine)
    elif d_y:
        gemm(k, n, m, x, lda, not flip_x, g, n, False, d_y, n, not sets_y, routine)
    before, stride = (nothing, 0) if sets_x else (d_x, lda)
    if bool(d_x) & (flip_x != 0):
        multiply(k, m, n, y, ldb, flip_y, g, n, TRANSPOSED, d_x, m, before, stride, epilogue, routine)
    elif d_x:
        multiply(
            m,
            k,
            n,
            g,
            n,
            False,
            y,
            ldb,
            PLAIN if flip_y else TRANSPOSED,
            d_x,
            k,
            before,
            stride,
            epilogue,
            routine,
        )


def _matmul_backward(
    d_out: Pointer, x: Pointer, y: Pointer, d_x: Pointer, d_y: Pointer, unset_x: int, unset_y: int,
    m: int, n: int, k: int, flip_x: int, form: int, epilogue: int, routine: int,
) -> None:  # fmt: skip
    _gradients(d_out, x, y, d_x, d_y, unset_x, unset_y, m, n, k, flip_x, form, epilogue, routine)


def _batch_part(
    start: int, stop: int, out: Pointer, x: Pointer, y: Pointer, outer: OuterAxes, m: int, n: int, k: int,
    flip_x: int, form: int, epilogue: int, routine: int,
) -> None:  # fmt: skip
    for i in range(start, stop):
        left, right = x + locate(outer, 0, i) * m * k, y + locate(outer, 1, i) * k * n
        lda, ldb = m if flip_x else k, k if form else n
        multiply(
            m,
            n,
            k,
            left,
            lda,
            flip_x,
            right,
            ldb,
            form,
            out + i * m * n,
            n,
            pointer(0, out),
            0,
            epilogue,
            routine,
        )


def _batch(
    out: Pointer, x: Pointer, y: Pointer, count: int, grain: int, outer: OuterAxes, m: int, n: int, k: int,
    flip_x: int, form: int, epilogue: int, routine: int,
) -> None:  # fmt: skip
    parallel_for(count, grain, _batch_part, out, x, y, outer, m, n, k, flip_x, form, epilogue, routine)


def _batch_part_backward(
    start: int, stop: int, d_out: Pointer, x: Pointer, y: Pointer, d_x: Pointer, d_y: Pointer, sets_x: int,
    sets_y: int, outer: OuterAxes, m: int, n: int, k: int, flip_x: int, form: int, repeated: bool, routine: int,
) -> None:  # fmt: skip
    totals = 0
    for i in range(start, stop):
        left, right = locate(outer, 0, i) * m * k, locate(outer, 1, i) * k * n
        to_x, to_y = d_x + left if d_x else d_x, d_y + right if d_y else d_y
        _gradients(
            d_out + i * m * n,
            x + left,
            y + right,
            to_x,
            to_y,
            sets_x,
            sets_y,
            m,
            n,
            k,
            flip_x,
            form,
            0,
            routine,
        )
        if repeated & bool(d_x):
            totals = carry(totals, i, to_x, m * k)
        if repeated & bool(d_y):
            totals = carry(totals, i, to_y, k * n)
    finish(totals)


def _batch_backward(
    d_out: Pointer, x: Pointer, y: Pointer, d_x: Pointer, d_y: Pointer, unset_x: int, unset_y: int, count: int,
    x_count: int, y_count: int, grain: int, outer: OuterAxes, m: int, n: int, k: int, flip_x: int, form: int,
    routine: int,
) -> None:  # fmt: skip
    """A gradient that several products add to keeps them in one thread."""
    shares_x, shares_y = bool(d_x) & (x_count != count), bool(d_y) & (y_count != count)
    fill(d_x, 0.0, x_count * m * k if shares_x and unset_x else 0)
    fill(d_y, 0.0, y_count * k * n if shares_y and unset_y else 0)
    parallel_for(
        count, max(count, 1) if shares_x | shares_y else grain, _batch_part_backward, d_out, x, y, d_x, d_y,
        0 if shares_x else unset_x, 0 if shares_y else unset_y, outer, m, n, k, flip_x, form,
        (shares_x | shares_y) & (count > SHORT * min(x_count, y_count)), routine,
    )  # fmt: skip


def _left_gradient(g: Node, out: Node, x: Node, y: Node, **settings: Any) -> Node:
    """Unlike an adjoint, `linear` can be fused with what follows it."""
    return linear(g, y) if y.ndim == 2 else adjoint_rule("x", "y")(g, out, x, y)


def _stack_products(n: int, x: Spec, y: Spec, precision: str = "float32", **flips: bool) -> Stacked | None:
    """A matrix that multiplies a vector or a column is taken for the weight, and otherwise the right operand."""
    if any(flips.values()):
        return None
    if x.ndim == 2 and x.shape[0] > 1 and y.shape in ((x.shape[1],), (x.shape[1], 1)):
        return Stacked(y=(n, *y.shape[::-1]), swapped=True, settings={"flip_x": False, "flip_y": True})
    return Stacked(x=(n, *x.shape)) if y.ndim <= 2 else None


_MATMUL = Operator(
    "matmul", _plan_matmul, reads={"x": ("y",), "y": ("x",)}, vjp=linear_in("x", "y", x=_left_gradient),
    batch=_stack_products, rounds=True, x=FLOAT, y=FLOAT,
)  # fmt: skip


def matmul(x: Operand, y: Operand) -> Node:
    """`x @ y`: (..., m, k) and (..., k, n) give (..., m, n). Batch axes broadcast, and either may be a vector.

    One of them may be a SciPy sparse matrix. It is copied in the type of the other, and gets no gradient.
    """
    if is_sparse(x) or is_sparse(y):
        return sparse_matmul(x, y)
    return _MATMUL(x, y)


def _shapes(*operands: Any) -> list[Shape]:
    return [np.shape(x) for x in operands]


def mm(x: Operand, y: Operand) -> Node:
    """`matmul` for two matrices."""
    left, right = _shapes(x, y)
    if not len(left) == len(right) == 2:
        raise ValueError(f"mm: expected two matrices, got shapes {left} and {right}; @ takes others")
    return matmul(x, y)


def bmm(x: Operand, y: Operand) -> Node:
    """`matmul` for two batches of as many matrices."""
    left, right = _shapes(x, y)
    if not len(left) == len(right) == 3 or left[0] != right[0]:
        raise ValueError(
            f"bmm: expected shapes (batch, m, k) and (batch, k, n), got {left} and {right}; @ takes others"
        )
    return matmul(x, y)


def _plan_linear(x: Spec, weight: Spec, bias: Spec | None, *, precision: str = "float32") -> Result:
    if weight.ndim != 2:
        raise ValueError(f"the weight must have shape (out_features, in_features), got {weight.shape}")
    n, k = weight.shape
    if x.shape[-1:] != (k,):
        raise ValueError(
            f"the input has shape {x.shape}, but a weight of shape {weight.shape} takes {k} features"
        )
    if bias and bias.shape != (n,):
        raise ValueError(f"a weight of shape {weight.shape} needs a bias of shape {(n,)}, got {bias.shape}")
    m = math.prod(x.shape[:-1])
    check_sizes(m, n, k)
    return Result((*x.shape[:-1], n), x.dtype, m=m, n=n, k=k, **_routines(precision))


def _linear(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    weight_is_param: int,
    m: int,
    n: int,
    k: int,
    epilogue: int,
    routine: int,
    packer: int,
) -> None:
    multiply_by_weight(
        m, n, k, x, k, False, weight, k, TRANSPOSED, weight_is_param, out, bias, epilogue, routine, packer
    )


def _sum_columns(start: int, stop: int, d_bias: Pointer, d_out: Pointer, m: int, n: int) -> None:
    totals = 0
    for i in range(m):
        add_row(d_bias + start, 1.0, d_out + (i * n + start), stop - start)
        totals = carry(totals, i, d_bias + start, stop - start)
    finish(totals)


def _add_bias_gradient(d_bias: Pointer, d_out: Pointer, m: int, n: int) -> None:
    if d_bias:
        parallel_for(n, max(rows_per_part(m), _BIAS_COLUMNS), _sum_columns, d_bias, d_out, m, n)


def _linear_backward(
    d_out: Pointer, x: Pointer, weight: Pointer, d_x: Pointer, d_weight: Pointer, d_bias: Pointer,
    unset_x: int, unset_weight: int, m: int, n: int, k: int, epilogue: int, routine: int,
) -> None:  # fmt: skip
    _add_bias_gradient(d_bias, d_out, m, n)
    _gradients(
        d_out, x, weight, d_x, d_weight, unset_x, unset_weight, m, n, k, False, True, epilogue, routine
    )


def _stack_rows(count: int, x: Spec, *others: Spec | None, **settings: Any) -> Stacked:
    return Stacked(x=(count, *x.shape))


_LINEAR = Operator(
    "linear", _plan_linear, _linear, _linear_backward, reads={"x": ("weight",), "weight": ("x",), "bias": ()},
    vjp=linear_in("x", "weight", x=lambda g, out, x, weight, bias, **settings: g @ weight, bias=passed_on),
    batch=_stack_rows, rounds=True, x=FLOAT, weight=FLOAT, bias=FLOAT,
)  # fmt: skip


def _plan_int8_linear(
    x: Spec, packed: Spec, bias: Spec | None, *, shape: Shape, start: int, n: int
) -> Result:
    """It takes n of the weight's rows, from the first of a block on."""
    weight = spec((n, unpacked(x, packed, shape).shape[1]), x.dtype)
    result = _plan_linear(x, weight, bias)
    result.arguments["offset"] = start // INT8_BLOCK * math.prod(packed.shape[1:])
    return result


def _int8_linear(
    out: Pointer, x: Pointer, packed: Pointer, bias: Pointer, offset: int, m: int, n: int, k: int, epilogue: int
) -> None:  # fmt: skip
    multiply_int8(m, n, k, x, packed + offset, out, bias, 0, epilogue)


def _int8_linear_backward(
    d_out: Pointer, packed: Pointer, d_x: Pointer, d_bias: Pointer, offset: int, m: int, n: int, k: int
) -> None:
    _add_bias_gradient(d_bias, d_out, m, n)
    if d_x:
        add_input_gradient(m, n, k, d_out, packed + offset, d_x)


_INT8_LINEAR = Operator(
    "int8 linear", _plan_int8_linear, _int8_linear, _int8_linear_backward, vjp=linear_in("x", bias=passed_on),
    batch=_stack_rows, x=FLOAT, packed=INDEX, bias=FLOAT,
)  # fmt: skip


def _quantized_linear(x: Operand, weight: Int8Matrix, bias: Operand | None, rows: range) -> Node:
    if extra := rows.start % INT8_BLOCK:
        y = _quantized_linear(x, weight, None, range(rows.start - extra, rows.stop))[..., extra:]
        return y if bias is None else y + bias
    return _INT8_LINEAR(x, weight.packed, bias, shape=weight.shape, start=rows.start, n=len(rows))


def linear(x: Operand, weight: Operand | Int8Matrix, bias: Operand | None = None) -> Node:
    """`x @ weight.T + bias`: (..., in), (out, in) and (out,) give (..., out).

    The weight may be an `nn.QuantizedWeight`.
    """
    if isinstance(weight, Int8Matrix):
        return _quantized_linear(x, weight, bias, weight.rows)
    return _LINEAR(x, weight, bias)
