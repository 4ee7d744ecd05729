"""The update rules, with PyTorch's settings, defaults and names of state.

Each works out its factors in float64, and converts them to the row's type, `real`, before its loop.

No rule writes a number that is not finite. Such an element keeps its value and its state, and the rule returns whether
any has overflowed. An element that was infinite before is a mask, as in a CRF's transitions, and is no overflow.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import numpy as np

from ag.backend import plus
from nn.optim.optimizer import Optimizer, Options, Params
from nn.optim.rule_kernel import elementwise
from nn.optim.schedules import Setting

Row = Any  # A 1-D array in compiled code.
State = Mapping[str, int | tuple[int, float]]


class _Builtin(Optimizer):
    _usual_range = (0, math.inf)
    _ranges: ClassVar = {"beta1": (0, 1), "beta2": (0, 1)}


def _if_used(setting: Setting, width: int) -> int:
    return width if callable(setting) or setting else 0


def _is_finite(x: Any) -> bool:
    return x - x == type(x)(0)


def _are_finite(x: Any, squares: Any) -> bool:
    """It takes two instructions, since `squares` is never negative, and `0 * x` is NaN unless x is finite."""
    return type(x)(0) * x + squares < type(x)(np.inf)


def _pick(fits: bool, new: Any, old: Any) -> Any:
    """Adding 0 keeps LLVM from storing the result under a mask, which is several times as slow on some processors."""
    kept = old + type(old)(0)
    return new if fits else kept


def _move(fits: bool, new: Any, old: Any, moved: Any) -> tuple[Any, Any]:
    """`_pick` for the value, which also counts the elements that have moved. An int32 costs one instruction."""
    return _pick(fits, new, old), plus(moved, np.int32(fits))


def _overflows(value: Row, moved: Any) -> bool:
    """Whether an element that is no mask has had to stay."""
    if moved == np.int32(len(value)):
        return False
    finite = 0
    for i in range(len(value)):
        finite += _is_finite(value[i])
    return moved != np.int32(finite)


def _unmasked(x: Any) -> Any:
    """A value as it counts in the norm of its row."""
    return x if _is_finite(x) else type(x)(0)


class SGD(_Builtin):
    """`b = momentum * b + (1 - dampening) * g; w -= lr * b`, or with `nesterov`, `w -= lr * (g + momentum * b)`.

    Sutskever et al., "On the importance of initialization and momentum in deep learning", 2013.
    """

    def __init__(
        self,
        params: Params,
        lr: Setting = 1e-3,
        momentum: Setting = 0,
        dampening: Setting = 0,
        weight_decay: Setting = 0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ValueError("SGD: nesterov needs a momentum and no dampening")
        self.lr, self.momentum, self.dampening = lr, momentum, dampening
        self.weight_decay, self.nesterov = weight_decay, nesterov
        super().__init__(params, **options)

    def state(self, width: int) -> State:
        return {"momentum_buffer": _if_used(self.momentum, width)}

    @staticmethod
    @elementwise
    def update(
        value: Row, grad: Row, step: int, momentum_buffer: Row,
        lr: float, momentum: float, dampening: float, weight_decay: float, nesterov: float,
    ) -> bool:  # fmt: skip
        real = value.dtype.type
        rate, decay = real(lr), real(weight_decay)
        kept, taken = real(momentum), real(1 - dampening * (step > 1))
        moved = np.int32(0)
        if len(momentum_buffer) == 0 or momentum == 0:
            for i in range(len(value)):
                w = value[i] - rate * (grad[i] + decay * value[i])
                value[i], moved = _move(_is_finite(w), w, value[i], moved)
            return _overflows(value, moved)
        for i in range(len(value)):
            g = grad[i] + decay * value[i]
            b = kept * momentum_buffer[i] + taken * g
            w = value[i] - rate * (g + kept * b if nesterov else b)
            fits = _is_finite(w)
            momentum_buffer[i] = _pick(fits, b, momentum_buffer[i])
            value[i], moved = _move(fits, w, value[i], moved)
        return _overflows(value, moved)


class Adagrad(_Builtin):
    """`s += g**2; w -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)`.

    Duchi, Hazan and Singer, "Adaptive subgradient methods", 2011.
    """

    def __init__(
        self,
        params: Params,
        lr: Setting = 1e-2,
        lr_decay: Setting = 0,
        weight_decay: Setting = 0,
        initial_accumulator_value: float = 0,
        eps: Setting = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        if not initial_accumulator_value >= 0:
            raise ValueError(f"initial_accumulator_value must be at least 0, got {initial_accumulator_value}")
        self.lr, self.lr_decay, self.weight_decay, self.eps = lr, lr_decay, weight_decay, eps
        self.initial_accumulator_value = initial_accumulator_value
        super().__init__(params, **options)

    def state(self, width: int) -> State:
        return {"sum": (width, self.initial_accumulator_value)}

    @staticmethod
    @elementwise
    def update(
        value: Row, grad: Row, step: int, sum: Row,
        lr: float, lr_decay: float, weight_decay: float, eps: float,
    ) -> bool:  # fmt: skip
        real = value.dtype.type
        rate, decay, floor = real(lr / (1 + (step - 1) * lr_decay)), real(weight_decay), real(eps)
        moved = np.int32(0)
        for i in range(len(value)):
            g = grad[i] + decay * value[i]
            s = sum[i] + g * g
            w = value[i] - rate * g / (np.sqrt(s) + floor)
            fits = _are_finite(w, s)
            sum[i] = _pick(fits, s, sum[i])
            value[i], moved = _move(fits, w, value[i], moved)
        return _overflows(value, moved)


class RowwiseAdagrad(Adagrad):
    """Adagrad with one number of state per row: `s += mean(g**2)`. A dense Param is one row.

    Mudigere et al., "Software-hardware co-design for fast and scalable training of deep learning
    recommendation models", 2022.
    """

    def state(self, width: int) -> State:
        return {"sum": (1, self.initial_accumulator_value)}

    @staticmethod
    def update(
        value: Row, grad: Row, step: int, sum: Row,
        lr: float, lr_decay: float, weight_decay: float, eps: float,
    ) -> bool:  # fmt: skip
        real = value.dtype.type
        decay, squares = real(weight_decay), 0.0
        if weight_decay:
            for i in range(len(value)):
                g = grad[i] + decay * _unmasked(value[i])
                squares = plus(squares, np.float64(g * g))
        else:  # The compiler would leave a test of that in the loop.
            for i in range(len(value)):
                squares = plus(squares, np.float64(grad[i] * grad[i]))
        # The next row waits for this chain, so both factors are kept out of it.
        share, rate = 1 / max(len(value), 1), real(lr / (1 + (step - 1) * lr_decay) if lr_decay else lr)
        s, moved = real(sum[0] + squares * share), np.int32(0)
        if not _is_finite(s):
            return True
        sum[0] = s
        rate /= np.sqrt(s) + real(eps)
        for i in range(len(value)):
            w = value[i] - rate * (grad[i] + decay * value[i])
            value[i], moved = _move(_is_finite(w), w, value[i], moved)
        return _overflows(value, moved)


class FTRL(_Builtin):
    """FTRL-Proximal, whose `l1` penalty makes weights exactly 0. `lr` is the paper's alpha.

    `z += g - (sqrt(n + g**2) - sqrt(n)) / lr * w; n += g**2`. Then w is 0 if `|z| <= l1`, and otherwise
    `(sign(z) * l1 - z) / ((beta + sqrt(n)) / lr + l2)`. A weight that does not start at 0 has the z that gives it.

    McMahan et al., "Ad click prediction: a view from the trenches", 2013.
    """

    def __init__(
        self,
        params: Params,
        lr: Setting = 0.1,
        beta: Setting = 1.0,
        l1: Setting = 0,
        l2: Setting = 0,
        weight_decay: Setting = 0,
        **options: Unpack[Options],
    ) -> None:
        self.lr, self.beta, self.l1, self.l2, self.weight_decay = lr, beta, l1, l2, weight_decay
        super().__init__(params, **options)

    def state(self, width: int) -> State:
        return {"z": width, "n": width}

    @staticmethod
    @elementwise
    def update(
        value: Row,
        grad: Row,
        z: Row,
        n: Row,
        lr: float,
        beta: float,
        l1: float,
        l2: float,
        weight_decay: float,
    ) -> bool:
        if lr == 0:  # As at the start of a warm-up.
            return False
        real = value.dtype.type
        per_root, floor, band, decay = real(1 / lr), real(beta / lr + l2), real(l1), real(weight_decay)
        moved, zero = np.int32(0), real(0)
        for i in range(len(value)):
            old = value[i]
            g = grad[i] + decay * old
            squares = n[i] + g * g
            divisor = floor + per_root * np.sqrt(squares)
            # A weight other than 0 determines z. Taking z from it keeps a first value, and follows a schedule.
            pull = g + (z[i] if old == zero else -old * divisor - np.copysign(band, old))
            w = (np.copysign(band, pull) - pull) / divisor if abs(pull) > band else zero
            w = old if (g == zero) | (divisor == zero) else w
            fits = _are_finite(w, squares) & _is_finite(pull)
            z[i], n[i] = _pick(fits, pull, z[i]), _pick(fits, squares, n[i])
            value[i], moved = _move(fits, w, old, moved)
        return _overflows(value, moved)


class Adadelta(_Builtin):
    """`d = sqrt(u + eps) / sqrt(v + eps) * g; w -= lr * d`, where v and u are running means of g**2 and d**2.

    Zeiler, "ADADELTA: an adaptive learning rate method", 2012.
    """

    _ranges: ClassVar = {"rho": (0, 1)}

    def __init__(
        self,
        params: Params,
        lr: Setting = 1.0,
        rho: Setting = 0.9,
        eps: Setting = 1e-6,
        weight_decay: Setting = 0,
        **options: Unpack[Options],
    ) -> None:
        self.lr, self.rho, self.eps, self.weight_decay = lr, rho, eps, weight_decay
        super().__init__(params, **options)

    def state(self, width: int) -> State:
        return {"square_avg": width, "acc_delta": width}

    @staticmethod
    @elementwise
    def update(
        value: Row, grad: Row, square_avg: Row, acc_delta: Row,
        lr: float, rho: float, eps: float, weight_decay: float,
    ) -> bool:  # fmt: skip
        real = value.dtype.type
        rate, decay, kept, taken, floor = real(lr), real(weight_decay), real(rho), real(1 - rho), real(eps)
        moved = np.int32(0)
        for i in range(len(value)):
            g = grad[i] + decay * value[i]
            v = kept * square_avg[i] + taken * g * g
            delta = np.sqrt((acc_delta[i] + floor) / (v + floor)) * g
            u, w = kept * acc_delta[i] + taken * delta * delta, value[i] - rate * delta
            fits = _are_finite(w, max(u, v))
            square_avg[i] = _pick(fits, v, square_avg[i])
            acc_delta[i] = _pick(fits, u, acc_delta[i])
            value[i], moved = _move(fits, w, value[i], moved)
        return _overflows(value, moved)


class RMSprop(_Builtin):
    """`v = alpha * v + (1 - alpha) * g**2; b = momentum * b + g / (sqrt(v) + eps); w -= lr * b`.

    Tieleman and Hinton, 2012. `centered` subtracts the squared mean of g from v (Graves, 2013).
    """

    _ranges: ClassVar = {"alpha": (0, 1)}

    def __init__(
        self,
        params: Params,
        lr: Setting = 1e-2,
        alpha: Setting = 0.99,
        eps: Setting = 1e-8,
        weight_decay: Setting = 0,
        momentum: Setting = 0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self.lr, self.alpha, self.eps, self.weight_decay = lr, alpha, eps, weight_decay
        self.momentum, self.centered = momentum, centered
        super().__init__(params, **options)

    def state(self, width: int) -> State:
        return {
            "square_avg": width,
            "momentum_buffer": _if_used(self.momentum, width),
            "grad_avg": width * self.centered,
        }

    @staticmethod
    @elementwise
    def update(
        value: Row, grad: Row, square_avg: Row, momentum_buffer: Row, grad_avg: Row,
        lr: float, alpha: float, eps: float, weight_decay: float, momentum: float,
    ) -> bool:  # fmt: skip
        real = value.dtype.type
        rate, decay, floor = real(lr), real(weight_decay), real(eps)
        kept, taken = real(alpha), real(1 - alpha)
        centered, has_momentum = len(grad_avg) > 0, len(momentum_buffer) > 0 and momentum > 0
        moved = np.int32(0)
        for i in range(len(value)):
            g = grad[i] + decay * value[i]
            v = kept * square_avg[i] + taken * g * g
            mean, variance = real(0), v
            if centered:
                mean = kept * grad_avg[i] + taken * g
                variance = max(v - mean * mean, real(0))
            move = g / (np.sqrt(variance) + floor)
            if has_momentum:
                move = real(momentum) * momentum_buffer[i] + move
            w = value[i] - rate * move
            fits = _are_finite(w, v)
            square_avg[i] = _pick(fits, v, square_avg[i])
            if centered:
                grad_avg[i] = _pick(fits, mean, grad_avg[i])
            if has_momentum:
                momentum_buffer[i] = _pick(fits, move, momentum_buffer[i])
            value[i], moved = _move(fits, w, value[i], moved)
        return _overflows(value, moved)


class _Moments(_Builtin):
    """Rules on `m` and `v`, the running means of g and g**2. Their bias is corrected by each row's own steps."""

    def __init__(
        self,
        params: Params,
        lr: Setting,
        betas: tuple[Setting, Setting],
        eps: Setting,
        weight_decay: Setting,
        options: Options,
    ) -> None:
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        super().__init__(params, **options)

    @property
    def betas(self) -> tuple[Setting, Setting]:
        """`(beta1, beta2)`, as PyTorch has them."""
        return self.beta1, self.beta2

    @betas.setter
    def betas(self, betas: tuple[Setting, Setting]) -> None:
        self.beta1, self.beta2 = betas

    def state(self, width: int) -> State:
        return {"exp_avg": width, "exp_avg_sq": width}


def _moments(m: Any, v: Any, g: Any, beta1: float, beta2: float) -> tuple[Any, Any]:
    real = type(g)
    return m + real(1 - beta1) * (g - m), real(beta2) * v + real(1 - beta2) * g * g


def _powers(beta1: float, beta2: float, step: int) -> tuple[float, float]:
    """By squaring, without the branches of `**`: each row of a table has its own step, so they are mispredicted."""
    first = second = 1.0
    while step:
        odd, step = step & 1, step >> 1
        first, second = first * (odd * beta1 + (1 - odd)), second * (odd * beta2 + (1 - odd))
        beta1, beta2 = beta1 * beta1, beta2 * beta2
    return first, second


class Adam(_Moments):
    """`w -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)`. `weight_decay` is added to the gradient.

    Kingma and Ba, "Adam: a method for stochastic optimization", 2015. With `amsgrad`, the largest v so far
    takes the place of v (Reddi, Kale and Kumar, 2018).
    """

    _decoupled = False
    amsgrad = False  # For optimizers that were pickled without it.

    def __init__(
        self,
        params: Params,
        lr: Setting = 1e-3,
        betas: tuple[Setting, Setting] = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self.amsgrad = bool(amsgrad)
        super().__init__(params, lr, betas, eps, weight_decay, options)

    def state(self, width: int) -> State:
        return {**super().state(width), "max_exp_avg_sq": width * self.amsgrad}

    @staticmethod
    @elementwise
    def update(
        value: Row, grad: Row, step: int, exp_avg: Row, exp_avg_sq: Row, max_exp_avg_sq: Row,
        lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, _decoupled: float,
    ) -> bool:  # fmt: skip
        real = value.dtype.type
        first, second = _powers(beta1, beta2, step)
        root = math.sqrt(1 - second)
        rate, floor = real(lr * root / (1 - first)), real(eps * root)
        decay, shrink = real(weight_decay * (1 - _decoupled)), real(1 - lr * weight_decay * _decoupled)
        moved = np.int32(0)
        if len(max_exp_avg_sq):  # A test inside the other loop would slow it down.
            for i in range(len(value)):
                m, v = _moments(exp_avg[i], exp_avg_sq[i], grad[i] + decay * value[i], beta1, beta2)
                most = max(max_exp_avg_sq[i], v)
                w = shrink * value[i] - rate * m / (np.sqrt(most) + floor)
                fits = _are_finite(w, v)
                exp_avg[i] = _pick(fits, m, exp_avg[i])
                exp_avg_sq[i] = _pick(fits, v, exp_avg_sq[i])
                max_exp_avg_sq[i] = _pick(fits, most, max_exp_avg_sq[i])
                value[i], moved = _move(fits, w, value[i], moved)
            return _overflows(value, moved)
        for i in range(len(value)):
            m, v = _moments(exp_avg[i], exp_avg_sq[i], grad[i] + decay * value[i], beta1, beta2)
            w = shrink * value[i] - rate * m / (np.sqrt(v) + floor)
            fits = _are_finite(w, v)
            exp_avg[i] = _pick(fits, m, exp_avg[i])
            exp_avg_sq[i] = _pick(fits, v, exp_avg_sq[i])
            value[i], moved = _move(fits, w, value[i], moved)
        return _overflows(value, moved)


class AdamW(Adam):
    """Adam with `w *= 1 - lr * weight_decay` in place of decay in the gradient.

    Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.
    """

    _decoupled = True

    def __init__(
        self,
        params: Params,
        lr: Setting = 1e-3,
        betas: tuple[Setting, Setting] = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class RAdam(_Moments):
    """Adam whose first steps use momentum alone, until the variance of v is small enough to rectify.

    Liu et al., "On the variance of the adaptive learning rate and beyond", 2020.
    """

    def __init__(
        self,
        params: Params,
        lr: Setting = 1e-3,
        betas: tuple[Setting, Setting] = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, options)

    @staticmethod
    @elementwise
    def update(
        value: Row, grad: Row, step: int, exp_avg: Row, exp_avg_sq: Row,
        lr: float, beta1: float, beta2: float, eps: float, weight_decay: float,
    ) -> bool:  # fmt: skip
        real = value.dtype.type
        power, most = beta2**step, 2 / (1 - beta2) - 1
        length = most - 2 * step * power / (1 - power)
        factor = lr / (1 - beta1**step)
        if length > 5:
            factor *= math.sqrt(
                (1 - power) * (length - 4) * (length - 2) * most / ((most - 4) * (most - 2) * length)
            )
        rate, decay, floor = real(factor), real(weight_decay), real(eps)
        moved = np.int32(0)
        for i in range(len(value)):
            m, v = _moments(exp_avg[i], exp_avg_sq[i], grad[i] + decay * value[i], beta1, beta2)
            w = value[i] - rate * (m / (np.sqrt(v) + floor) if length > 5 else m)
            fits = _are_finite(w, v)
            exp_avg[i] = _pick(fits, m, exp_avg[i])
            exp_avg_sq[i] = _pick(fits, v, exp_avg_sq[i])
            value[i], moved = _move(fits, w, value[i], moved)
        return _overflows(value, moved)


class LAMB(_Moments):
    """`u = Adam's step + weight_decay * w; w -= lr * |w| / |u| * u`, with the norms of a dense Param or a row.

    The ratio is 1 if either norm is 0. You et al., "Large batch optimization for deep learning", 2020.
    """

    def __init__(
        self,
        params: Params,
        lr: Setting = 1e-3,
        betas: tuple[Setting, Setting] = (0.9, 0.999),
        eps: Setting = 1e-6,
        weight_decay: Setting = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, options)

    @staticmethod
    def update(
        value: Row, grad: Row, step: int, exp_avg: Row, exp_avg_sq: Row,
        lr: float, beta1: float, beta2: float, eps: float, weight_decay: float,
    ) -> bool:  # fmt: skip
        real = value.dtype.type
        first, second = real(1 / (1 - beta1**step)), real(1 / (1 - beta2**step))
        value_squares, move_squares, overflows = 0.0, 0.0, False
        for i in range(len(value)):
            m, v = _moments(exp_avg[i], exp_avg_sq[i], grad[i], beta1, beta2)
            corrected = second * v
            move = first * m / (np.sqrt(corrected) + real(eps)) + real(weight_decay) * value[i]
            fits = _are_finite(move, corrected)
            exp_avg[i] = _pick(fits, m, exp_avg[i])
            exp_avg_sq[i] = _pick(fits, v, exp_avg_sq[i])
            overflows |= _is_finite(value[i]) != fits
            grad[i] = move if fits else real(0)
            value_squares = plus(value_squares, np.float64(_unmasked(value[i])) * _unmasked(value[i]))
            move_squares = plus(move_squares, np.float64(grad[i]) * grad[i])
        if not _are_finite(value_squares, move_squares):
            return True
        rate = real(
            lr * math.sqrt(value_squares / move_squares) if value_squares > 0 and move_squares > 0 else lr
        )
        moved = np.int32(0)
        for i in range(len(value)):
            w = value[i] - rate * grad[i]
            value[i], moved = _move(_is_finite(w), w, value[i], moved)
        return overflows or _overflows(value, moved)
