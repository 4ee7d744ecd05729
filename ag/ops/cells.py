"""One step of each kind of recurrent cell, for one sequence, after the matrix products.

`n` is the hidden size, and gates lie side by side in PyTorch's order. A step turns the sums in `gates` into
activations and moves the state on in place. Its gradient fills `d_gates` with the gradients of those sums,
and moves the state's gradient back in place, all but the part that passes through the recurrent weights.

Each loop writes through pointers of its own, and keeps few values alive, so that it is vectorised well.
"""

from ag.kernels.linalg import copy, fill
from ag.kernels.scalar import sigmoid, tanh
from ag.native.jit.intrinsics import Pointer


def _apply_sigmoid(x: Pointer, n: int) -> None:
    for j in range(n):
        x[j] = sigmoid(x[j])


def _apply_tanh(x: Pointer, n: int) -> None:
    for j in range(n):
        x[j] = tanh(x[j])


def elman(gates: Pointer, h: Pointer, n: int, relu: bool) -> None:
    if relu:
        for j in range(n):
            gates[j] = 0.0 if gates[j] < 0.0 else gates[j]
    else:
        _apply_tanh(gates, n)
    copy(h, gates, n)


def elman_backward(d_gates: Pointer, d_h: Pointer, gates: Pointer, n: int, relu: bool) -> None:
    for j in range(n):
        h = gates[j]
        d_gates[j] = (0.0 if h <= 0.0 else d_h[j]) if relu else d_h[j] * (1.0 - h * h)
    fill(d_h, 0.0, n)


def lstm(gates: Pointer, h: Pointer, c: Pointer, c_before: Pointer, tanh_c: Pointer, n: int) -> None:
    i, f, g, o = gates, gates + n, gates + 2 * n, gates + 3 * n
    _apply_sigmoid(i, 2 * n)
    _apply_tanh(g, n)
    _apply_sigmoid(o, n)
    for j in range(n):
        c_before[j] = c[j]
        c[j] = f[j] * c[j] + i[j] * g[j]
        tanh_c[j] = tanh(c[j])
        h[j] = o[j] * tanh_c[j]


def lstm_backward(
    d_i: Pointer, d_f: Pointer, d_g: Pointer, d_o: Pointer, d_h: Pointer, d_c: Pointer,
    gates: Pointer, c_before: Pointer, tanh_c: Pointer, n: int,
) -> None:  # fmt: skip
    for j in range(n):
        i, f, g, o, squashed = gates[j], gates[n + j], gates[2 * n + j], gates[3 * n + j], tanh_c[j]
        d = d_c[j] + d_h[j] * o * (1.0 - squashed * squashed)
        d_i[j] = d * g * i * (1.0 - i)
        d_f[j] = d * c_before[j] * f * (1.0 - f)
        d_g[j] = d * i * (1.0 - g * g)
        d_o[j] = d_h[j] * squashed * o * (1.0 - o)
        d_h[j], d_c[j] = 0.0, d * f


def gru(gates: Pointer, new: Pointer, h: Pointer, echo: Pointer, n: int) -> None:
    """`gates` holds r and z. `echo` is the state's share of all three sums, which r needs apart."""
    for j in range(2 * n):
        gates[j] = sigmoid(gates[j] + echo[j])
    for j in range(n):
        new[j] = tanh(new[j] + gates[j] * echo[2 * n + j])
        h[j] = new[j] + gates[n + j] * (h[j] - new[j])


def gru_backward(
    d_r: Pointer, d_z: Pointer, d_new: Pointer, d_echo_new: Pointer, d_h: Pointer,
    gates: Pointer, echo: Pointer, h_before: Pointer, n: int,
) -> None:  # fmt: skip
    for j in range(n):
        r, z, new = gates[j], gates[n + j], gates[2 * n + j]
        d = d_h[j] * (1.0 - z) * (1.0 - new * new)
        d_r[j] = d * echo[2 * n + j] * r * (1.0 - r)
        d_z[j] = d_h[j] * (h_before[j] - new) * z * (1.0 - z)
        d_new[j], d_echo_new[j] = d, d * r
        d_h[j] *= z
