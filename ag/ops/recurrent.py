"""A recurrent cell run over whole sequences, as one operator for RNN, LSTM and GRU.

The kernels pack the sequences: longest first, step after step, without padding. The sequences that are still
running at any step are then the first rows of the state. Only the product with the state is taken step by
step. The input's projection, and each weight's gradient, is one product for all steps.
"""

from typing import Any

import numpy as np

from ag.core.definition import FLOAT, INDEX
from ag.core.node import Node, Operand
from ag.core.operator import Operator
from ag.core.stacking import Stacked
from ag.core.vjp import decomposed
from ag.kernels import bfloat16
from ag.kernels.gemm import PACKED, TRANSPOSED, check_sizes, gemm, pack, packed_stride
from ag.kernels.gemm_tiles import PANEL_ROW_BYTES
from ag.kernels.int8 import add_input_gradient, multiply_int8
from ag.kernels.linalg import add_to, copy, fill
from ag.kernels.summation import carry, finish
from ag.native.jit.intrinsics import Pointer, flush_denormals, pointer, set_float_mode
from ag.native.jit.specialize import from_template, out_of_line
from ag.ops.cells import elman, elman_backward, gru, gru_backward, lstm, lstm_backward
from ag.ops.joins import stack
from ag.ops.lengths import check_lengths, explain_lengths, length_of, lengths_fit
from ag.ops.logic import where
from ag.ops.padding import pad
from ag.ops.products import linear
from ag.ops.quantized import Int8Matrix, unpacked
from ag.runtime.plan import Result, Scratch
from ag.runtime.spec import INT64, Shape, Spec

GATES = {"tanh": 1, "relu": 1, "lstm": 4, "gru": 3}
_TANH, _RELU, _LSTM, _GRU = range(4)
_STEPS_TO_REPAY_PACKING = 8


def _plan(
    x: Spec, w_ih: Spec, w_hh: Spec, b_ih: Spec | None, b_hh: Spec | None, h0: Spec | None, c0: Spec | None,
    w_hr: Spec | None, lengths: Spec | None, *, cell: str, reverse: bool, precision: str = "float32",
) -> Result:  # fmt: skip
    if x.ndim != 3 or w_hh.ndim != 2:
        raise ValueError(f"the input must have 3 axes and weight_hh 2, got shapes {x.shape} and {w_hh.shape}")
    (steps, batch, features), p = x.shape, w_hh.shape[1]  # The size of h, which without a projection is n.
    n = w_hr.shape[-1] if w_hr and w_hr.ndim else p
    if w_hr and (cell != "lstm" or not 0 < p < n):
        raise ValueError(f"only an LSTM has weight_hr, which must make h smaller; got shape {w_hr.shape}")
    width, rows, is_lstm, is_gru = GATES[cell] * n, steps * batch, cell == "lstm", cell == "gru"
    for name, given, shape in (
        ("weight_ih", w_ih, (width, features)),
        ("weight_hh", w_hh, (width, p)),
        ("weight_hr", w_hr, (p, n)),
        ("bias_ih", b_ih, (width,)),
        ("bias_hh", b_hh, (width,)),
        ("the initial h", h0, (batch, p)),
        ("the initial c", c0, (batch, n)),
    ):
        if given and given.shape != shape:
            raise ValueError(
                f"for an input of shape {x.shape} and a hidden size of {n}, "
                f"{name} must have shape {shape}, got {given.shape}"
            )
    check_lengths(lengths, batch)
    check_sizes(steps, batch, rows, width, features)
    panel = PANEL_ROW_BYTES // x.dtype.itemsize  # Packing pads each axis of weight_hh by less than this.
    floats = {
        "packed": x.size,
        "panels": (width + panel) * (p + panel) * (steps >= _STEPS_TO_REPAY_PACKING),
        "state": 2 * batch * n,  # h, then c. In backward, their gradients.
        "before": rows * p,  # The h that each step starts from.
        "gates": rows * width,
        "kept": rows * (2 * n * is_lstm + width * is_gru),  # What else the cell's gradient needs.
        "delta": rows * width * (1 + is_gru),  # The gradients of the gates' sums.
        "wide": rows * n * (p < n),  # Each h before its projection.
        "d_wide": batch * n * (p < n),
        "d_narrow": rows * p * (p < n),  # The gradient of each h after its projection.
        "spread": x.size,  # The gradient of `packed`.
    }
    integers = {"order": batch, "running": steps + 1, "places": rows + steps + 1}
    return Result(
        (steps + 1 + is_lstm, batch, n),
        x.dtype,
        cell=list(GATES).index(cell),
        reverse=reverse,
        steps=steps,
        batch=batch,
        features=features,
        n=n,
        p=p,
        width=width,
        routine=bfloat16.routine("multiply", precision),  # One step's product is too small to repay rounding.
        **{name: Scratch(size, x.dtype) for name, size in floats.items()},  # type: ignore[arg-type]
        **{name: Scratch(size, INT64) for name, size in integers.items()},  # type: ignore[arg-type]
    )


@out_of_line
def _pack(
    order: Pointer, running: Pointer, places: Pointer, lengths: Pointer, steps: int, batch: int, reverse: int
) -> int:
    """Finds the sequences' order, how many run at each step, and each packed row's place in the input.

    Returns the number of packed rows. This is a counting sort, which borrows `places` for its counts.
    """
    for t in range(steps + 1):
        places[t] = 0
    for b in range(batch):
        places[length_of(lengths, b, steps)] += 1
    longer = 0
    for t in range(steps, -1, -1):
        running[t] = longer
        longer += places[t]
        places[t] = running[t]
    for b in range(batch):
        length = length_of(lengths, b, steps)
        order[places[length]] = b
        places[length] += 1
    rows = 0
    for t in range(steps):
        for k in range(running[t]):
            b = order[k]
            places[rows] = (length_of(lengths, b, steps) - 1 - t if reverse else t) * batch + b
            rows += 1
    return rows


@out_of_line
def _gather(target: Pointer, source: Pointer, places: Pointer, rows: int, n: int, stride: int) -> None:
    """An absent source reads as zeros. `stride` is that of its rows."""
    for row in range(rows):
        for j in range(n):
            target[row * n + j] = source[places[row] * stride + j] if source else 0.0


@out_of_line
def _scatter_add(target: Pointer, source: Pointer, places: Pointer, rows: int, n: int, stride: int) -> None:
    if target:
        for row in range(rows):
            add_to(target + places[row] * stride, source + row * n, n)


@out_of_line
def _start_sums(sums: Pointer, bias: Pointer, other: Pointer, both: bool, rows: int, width: int) -> None:
    for row in range(rows):
        for j in range(width):
            sums[row * width + j] = (bias[j] if bias else 0.0) + (other[j] if both else 0.0)


def _laid_out(w_hh: Pointer, panels: Pointer, steps: int, width: int, p: int) -> tuple[Pointer, int, int]:
    """The weight as every step reads it, with its stride, and its form, which `gemm` takes as `flip_b`."""
    if steps < _STEPS_TO_REPAY_PACKING:
        return w_hh, p, TRANSPOSED
    pack(panels, width, p, w_hh, p, TRANSPOSED)
    return panels, packed_stride(p), PACKED


def _add_weight_gradient(
    d_weight: Pointer, d_sums: Pointer, inputs: Pointer, m: int, n: int, k: int, routine: int
) -> None:
    if d_weight:
        gemm(n, k, m, d_sums, n, True, inputs, k, False, d_weight, k, True, routine)


def _forward(
    out: Pointer, x: Pointer, w_ih: Pointer, w_hh: Pointer, b_ih: Pointer, b_hh: Pointer, h0: Pointer,
    c0: Pointer, lengths: Pointer, packed: Pointer, panels: Pointer, state: Pointer, before: Pointer,
    gates: Pointer, kept: Pointer, order: Pointer, running: Pointer, places: Pointer,
    w_hr: Pointer, wide: Pointer, cell: int, reverse: int, steps: int, batch: int, features: int, n: int, p: int,
    width: int, routine: int,
) -> int:  # fmt: skip
    if not lengths_fit(lengths, batch, steps):
        return 1
    rows = _pack(order, running, places, lengths, steps, batch, reverse)
    h, c = state, state + batch * n
    _gather(h, h0, order, batch, p, p)
    _gather(c, c0, order, batch, n, n)
    _gather(packed, x, places, rows, features, features)
    _start_sums(gates, b_ih, b_hh, bool(b_hh) and cell != _GRU, rows, width)
    gemm(rows, width, features, packed, features, False, w_ih, features, True, gates, width, True, routine)

    echo = gates  # Where the state's share of the sums goes.
    if cell == _GRU:
        echo = kept
        _start_sums(echo, b_hh, b_hh, cell != _GRU, rows, width)
    weight, stride, form = _laid_out(w_hh, panels, steps, width, p)
    first_zero = 0 if rows < steps * batch or p < n else steps  # Padding comes out as zeros.
    fill(out + first_zero * batch * n, 0.0, (steps - first_zero + 1 + (cell == _LSTM)) * batch * n)

    row = 0
    for t in range(steps):
        first = row
        copy(before + row * p, h, running[t] * p)
        gemm(running[t], width, p, h, p, False, weight, stride, form, echo + row * width, width, True)
        for k in range(running[t]):
            sums, own = gates + row * width, wide + row * n if w_hr else h + k * n
            if cell == _LSTM:
                lstm(sums, own, c + k * n, kept + 2 * row * n, kept + (2 * row + 1) * n, n)
            elif cell == _GRU:
                gru(sums, sums + 2 * n, own, kept + row * width, n)
            else:
                elman(sums, own, n, cell == _RELU)
            if not w_hr:
                copy(out + places[row] * n, own, n)
            row += 1
        if w_hr:
            gemm(running[t], p, n, wide + first * n, n, False, w_hr, n, True, h, p, False)
            _scatter_add(out, h, places + first, running[t], p, n)
    for part in range(1 + (cell == _LSTM)):
        _scatter_add(
            out + (steps + part) * batch * n, state + part * batch * n, order, batch, n if part else p, n
        )
    return 0


def _backward(
    d_out: Pointer, d_x: Pointer, d_w_ih: Pointer, d_w_hh: Pointer, d_b_ih: Pointer, d_b_hh: Pointer,
    d_h0: Pointer, d_c0: Pointer, w_ih: Pointer, w_hh: Pointer, packed: Pointer, state: Pointer,
    before: Pointer, gates: Pointer, kept: Pointer, delta: Pointer, spread: Pointer, order: Pointer,
    running: Pointer, places: Pointer, w_hr: Pointer, d_w_hr: Pointer, wide: Pointer, d_wide: Pointer,
    d_narrow: Pointer, cell: int, steps: int, batch: int, features: int, n: int, p: int, width: int, routine: int,
) -> None:  # fmt: skip
    mode = flush_denormals()  # Gradients that fade over many steps would be slow.
    rows = 0
    for t in range(steps):
        rows += running[t]
    d_h, d_c = state, state + batch * n
    for part in range(1 + (cell == _LSTM)):
        _gather(
            state + part * batch * n, d_out + (steps + part) * batch * n, order, batch, n if part else p, n
        )
    d_echo = delta + (rows * width if cell == _GRU else 0)

    first, totals = rows, 0
    for t in range(steps - 1, -1, -1):
        first -= running[t]
        if w_hr:
            d_projected = d_narrow + first * p
            _gather(d_projected, d_out, places + first, running[t], p, n)
            add_to(d_projected, d_h, running[t] * p)
            gemm(running[t], n, p, d_projected, p, False, w_hr, n, False, d_wide, n, False)
            fill(d_h, 0.0, running[t] * p)
        for k in range(running[t]):
            row, own = first + k, (d_wide if w_hr else d_h) + k * n
            d, e, values = delta + row * width, d_echo + row * width, gates + row * width
            if not w_hr:
                add_to(own, d_out + places[row] * n, n)
            if cell == _LSTM:
                saved = kept + 2 * row * n
                lstm_backward(d, d + n, d + 2 * n, d + 3 * n, own, d_c + k * n, values, saved, saved + n, n)
            elif cell == _GRU:
                gru_backward(
                    d, d + n, d + 2 * n, e + 2 * n, own, values, kept + row * width, before + row * n, n
                )
                copy(e, d, 2 * n)
            else:
                elman_backward(d, own, values, n, cell == _RELU)
            if d_b_ih:
                add_to(d_b_ih, d, width)
                totals = carry(totals, row, d_b_ih, width)
            if d_b_hh:
                add_to(d_b_hh, e, width)
                totals = carry(totals, row, d_b_hh, width)
        if t or d_h0:
            gemm(running[t], p, width, d_echo + first * width, width, False, w_hh, p, False, d_h, p, True)
    finish(totals)

    _scatter_add(d_h0, d_h, order, batch, p, p)
    if cell == _LSTM:
        _scatter_add(d_c0, d_c, order, batch, n, n)
    _add_weight_gradient(d_w_ih, delta, packed, rows, width, features, routine)
    _add_weight_gradient(d_w_hh, d_echo, before, rows, width, p, routine)
    _add_weight_gradient(d_w_hr, d_narrow, wide, rows, p, n, routine)
    if d_x:
        gemm(
            rows,
            features,
            width,
            delta,
            width,
            False,
            w_ih,
            features,
            False,
            spread,
            features,
            False,
            routine,
        )
        _scatter_add(d_x, spread, places, rows, features, features)
    set_float_mode(mode)


def _explain(x: np.ndarray, *others: Any, **settings: object) -> Exception:
    return explain_lengths(others[-1], len(x))


def _steps_of(x: Node) -> list[Node]:
    """It cuts by halves, since the gradient of each slice is as large as what it was cut from."""
    half = len(x) // 2
    return _steps_of(x[:half]) + _steps_of(x[half:]) if half else list(x)


def _step(cell: str, sums: Node, echo: Node, h: Node, c: Node) -> tuple[Node, Node]:
    """The next h and c, from the input's and the state's shares of the gates."""
    if cell == "lstm":
        i, f, g, o = (sums + echo).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c
    if cell == "gru":
        (r, z, new), (echo_r, echo_z, echo_new) = sums.chunk(3, -1), echo.chunk(3, -1)
        new = (new + (r + echo_r).sigmoid() * echo_new).tanh()
        return new + (z + echo_z).sigmoid() * (h - new), c
    return (sums + echo).tanh() if cell == "tanh" else (sums + echo).relu(), c


def _unrolled(
    x: Node, w_ih: Any, w_hh: Any, b_ih: Node | None, b_hh: Node | None, h0: Node | None, c0: Node | None,
    w_hr: Any, lengths: Node | None, *, cell: str, reverse: bool, precision: str = "float32",
) -> Node:  # fmt: skip
    (steps, batch, _), p = x.shape, w_hh.shape[1]
    n = p if w_hr is None else w_hr.shape[1]
    h, c = x.new_zeros(batch, p) if h0 is None else h0, x.new_zeros(batch, n) if c0 is None else c0
    running = None if lengths is None else lengths.unsqueeze(-1) > np.arange(steps).reshape(-1, 1, 1)
    outputs = _steps_of(linear(x if running is None else where(running, x, 0), w_ih, b_ih))
    for t in reversed(range(steps)) if reverse else range(steps):
        new_h, new_c = _step(cell, outputs[t], linear(h, w_hh, b_hh), h, c)
        outputs[t] = new_h = new_h if w_hr is None else linear(new_h, w_hr)
        if running is None:
            h, c = new_h, new_c
        else:
            runs = running[t]
            outputs[t], h, c = where(runs, new_h, 0), where(runs, new_h, h), where(runs, new_c, c)
    return stack([*(pad(y, (0, n - p)) for y in (*outputs, h)), *([c] if cell == "lstm" else [])])


def _stack(n: int, x: Spec, *others: Spec | None, **settings: object) -> Stacked:
    (steps, batch, features), (h0, c0, _, _) = x.shape, others[4:]
    h, c = ((n * batch, state.shape[1]) if state else None for state in (h0, c0))
    return Stacked(x=(steps, n * batch, features), h0=h, c0=c, lengths=(n * batch,))


_RECURRENCE = Operator(
    "recurrence", _plan, _forward, _backward, explain=_explain, vjp=decomposed(_unrolled), batch=_stack,
    rounds=True,
    x=FLOAT, w_ih=FLOAT, w_hh=FLOAT, b_ih=FLOAT, b_hh=FLOAT, h0=FLOAT, c0=FLOAT, w_hr=FLOAT, lengths=INDEX,
)  # fmt: skip


# With int8 weights the same kernels run, with these in the place of the products.


def _int8_product(
    m: int, n: int, k: int, a: Pointer, lda: int, flip_a: int, weight: Pointer, ldb: int, flip_b: int,
    c: Pointer, ldc: int, add: int, routine: int = 0,
) -> None:  # fmt: skip
    multiply_int8(m, n, k, a, weight, c, c if add else pointer(0, c), n if add else 0, 0)


def _int8_gradient(
    m: int, n: int, k: int, a: Pointer, lda: int, flip_a: int, weight: Pointer, ldb: int, flip_b: int,
    c: Pointer, ldc: int, add: int, routine: int = 0,
) -> None:  # fmt: skip
    fill(c, 0.0, 0 if add else m * n)
    add_input_gradient(m, k, n, a, weight, c)


def _as_packed(w_hh: Pointer, panels: Pointer, steps: int, width: int, p: int) -> tuple[Pointer, int, int]:
    return w_hh, p, TRANSPOSED


def _frozen(
    d_weight: Pointer, d_sums: Pointer, inputs: Pointer, m: int, n: int, k: int, routine: int
) -> None:
    pass


def _plan_int8(
    x: Spec, w_ih: Spec, w_hh: Spec, b_ih: Spec | None, b_hh: Spec | None, h0: Spec | None, c0: Spec | None,
    w_hr: Spec | None, lengths: Spec | None, *, shapes: tuple[Shape, ...], **settings: Any,
) -> Result:  # fmt: skip
    w_ih, w_hh, w_hr = (
        unpacked(x, w_ih, shapes[0]),
        unpacked(x, w_hh, shapes[1]),
        w_hr and unpacked(x, w_hr, shapes[2]),
    )
    result = _plan(x, w_ih, w_hh, b_ih, b_hh, h0, c0, w_hr, lengths, **settings)
    result.arguments["panels"] = Scratch(0, x.dtype)
    return result


def _unrolled_int8(*operands: Any, shapes: tuple[Shape, ...], **settings: Any) -> Node:
    given = list(operands)
    for k, shape in zip((1, 2, 7), shapes, strict=False):
        given[k] = Int8Matrix(given[k], shape)
    return _unrolled(*given, **settings)


_INT8_RECURRENCE = Operator(
    "int8 recurrence", _plan_int8,
    from_template(_forward, "int8_forward", gemm=_int8_product, _laid_out=_as_packed),
    from_template(_backward, "int8_backward", gemm=_int8_gradient, _add_weight_gradient=_frozen),
    explain=_explain, vjp=decomposed(_unrolled_int8), batch=_stack,
    x=FLOAT, w_ih=INDEX, w_hh=INDEX, b_ih=FLOAT, b_hh=FLOAT, h0=FLOAT, c0=FLOAT, w_hr=INDEX, lengths=INDEX,
)  # fmt: skip


def recurrence(
    x: Operand,
    w_ih: Operand | Int8Matrix,
    w_hh: Operand | Int8Matrix,
    b_ih: Operand | None = None,
    b_hh: Operand | None = None,
    h0: Operand | None = None,
    c0: Operand | None = None,
    w_hr: Operand | Int8Matrix | None = None,
    *,
    lengths: Operand | None = None,
    cell: str,
    reverse: bool = False,
) -> Node:
    """Runs a cell ("tanh", "relu", "lstm" or "gru") over `x` (steps, batch, features).

    The result stacks each step's h (batch, hidden), then the last h, then an LSTM's last c. With `w_hr`
    (projected, hidden) an LSTM projects each h, which then fills only the first columns of its rows.
    """
    if isinstance(w_ih, Int8Matrix):
        weights: list[Any] = [w_ih, w_hh] if w_hr is None else [w_ih, w_hh, w_hr]
        ih, hh, hr, *_ = *(weight.packed for weight in weights), None
        shapes = tuple([weight.shape for weight in weights])
        return _INT8_RECURRENCE(
            x, ih, hh, b_ih, b_hh, h0, c0, hr, lengths, shapes=shapes, cell=cell, reverse=reverse
        )
    return _RECURRENCE(x, w_ih, w_hh, b_ih, b_hh, h0, c0, w_hr, lengths, cell=cell, reverse=reverse)
