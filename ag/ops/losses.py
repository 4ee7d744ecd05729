"""The terms of losses that compare element by element. `nn.losses` checks shapes and reduces them."""

from math import inf

import numpy as np

from ag.core.definition import FLOAT
from ag.core.elementwise import Elementwise
from ag.core.operator import Operator
from ag.core.vjp import by_operand
from ag.kernels.scalar import exp, expm1, log, log1p, power, sigmoid, soft_relu
from ag.native.jit.intrinsics import Pointer
from ag.runtime.plan import Result
from ag.runtime.spec import Spec

squared_error = Elementwise(
    "mse_loss",
    lambda prediction, target: (prediction - target) * (prediction - target),
    lambda g, out, prediction, target: 2.0 * g * (prediction - target),
    lambda g, out, prediction, target: 2.0 * g * (target - prediction),
)


def _huber(prediction: float, target: float, delta: float) -> float:
    error = abs(prediction - target)
    return 0.5 * error * error if error < delta else delta * (error - 0.5 * delta)


def _huber_slope(error: float, delta: float) -> float:
    return -delta if error < -delta else delta if error > delta else error


huber = Elementwise(
    "huber_loss",
    _huber,
    lambda g, out, prediction, target, delta: g * _huber_slope(prediction - target, delta),
    lambda g, out, prediction, target, delta: g * _huber_slope(target - prediction, delta),
    lambda g, out, prediction, target, delta: (
        0.0 if abs(prediction - target) < delta else g * (abs(prediction - target) - delta)
    ),
)


def times(share: float, term: float) -> float:
    """In a kernel: the product, which is 0 for a share of 0 even if the term is infinite."""
    return 0.0 if (share == 0.0) & (term == term) else share * term


weighed = Elementwise(
    "weigh",
    times,
    lambda g, out, share, term: 0.0 if (share == 0.0) & (abs(term) == inf) else g * term,
    lambda g, out, share, term: g * share,
)


def _logistic(logits: float, target: float, pos_weight: float) -> float:
    shared = log1p(exp(-abs(logits)))
    if_one, if_zero = shared + (-logits if logits < 0.0 else 0.0), shared + (logits if logits > 0.0 else 0.0)
    return times(pos_weight * target, if_one) + times(1.0 - target, if_zero)


logistic = Elementwise(
    "binary_cross_entropy_with_logits",
    _logistic,
    lambda g, out, x, target, pos_weight: (
        g * ((1.0 - target) * sigmoid(x) - pos_weight * target * sigmoid(-x))
    ),
    lambda g, out, x, target, pos_weight: g * ((pos_weight - 1.0) * soft_relu(-x) - x),
    lambda g, out, x, target, pos_weight: (
        0.0 if (target == 0.0) & (x == -inf) else g * target * soft_relu(-x)
    ),
)


def _plan_binary(probabilities: Spec, target: Spec) -> Result:
    if probabilities.shape != target.shape:
        raise ValueError(f"shapes {probabilities.shape} and {target.shape} differ")
    return Result(target.shape, target.dtype, n=target.size)


def _binary(out: Pointer, probabilities: Pointer, target: Pointer, n: int) -> int:
    valid = True
    for i in range(n):
        p, t = probabilities[i], target[i]
        valid &= (p >= 0.0) & (p <= 1.0) & (t >= 0.0) & (t <= 1.0)
        out[i] = (t - 1.0) * max(log1p(-p), -100.0) - t * max(log(p), -100.0)
    return 0 if valid else 1


def _binary_backward(
    d_out: Pointer,
    probabilities: Pointer,
    target: Pointer,
    d_probabilities: Pointer,
    d_target: Pointer,
    n: int,
) -> None:
    for i in range(n if d_probabilities else 0):
        p = probabilities[i]
        d_probabilities[i] += d_out[i] * (p - target[i]) / max(p * (1.0 - p), 1e-12)
    for i in range(n if d_target else 0):
        d_target[i] += d_out[i] * (log1p(-probabilities[i]) - log(probabilities[i]))


def _explain_binary(probabilities: np.ndarray, target: np.ndarray) -> Exception:
    name, values = "probabilities", probabilities
    if ((values >= 0) & (values <= 1)).all():
        name, values = "targets", target
    wrong = values[~((values >= 0) & (values <= 1))][0]
    return ValueError(f"{name} must be between 0 and 1, got {wrong!s}")


binary = Operator(
    "binary_cross_entropy",
    _plan_binary,
    _binary,
    _binary_backward,
    explain=_explain_binary,
    vjp=by_operand(
        probabilities=lambda g, out, p, target: g * (p - target) / (p * (1 - p)).clamp(min=1e-12),
        target=lambda g, out, p, target: g * ((-p).log1p() - p.log()),
    ),
    probabilities=FLOAT,
    target=FLOAT,
)

# A target of probability 0 gives neither loss nor gradient, so that both sides may mask a class with -inf.
divergence = Elementwise(
    "kl_div",
    lambda log_q, p: times(p, log_q if p == 0.0 else log(p) - log_q),
    lambda g, out, log_q, p: -g * p,
    lambda g, out, log_q, p: 0.0 if p == 0.0 else g * (log(p) + 1.0 - log_q),
)
log_divergence = Elementwise(
    "kl_div of logs",
    lambda log_q, log_p: times(exp(log_p), log_q if log_p == -inf else log_p - log_q),
    lambda g, out, log_q, log_p: -g * exp(log_p),
    lambda g, out, log_q, log_p: g * (out + exp(log_p)),
)


def _focal_gradient(g: float, out: float, log_p: float, gamma: float) -> float:
    rest = -expm1(log_p)
    # The ratio tends to 1 with p. Written as a power of `rest` below 1, it would be 0 times infinity there.
    ratio = 1.0 if rest == 0.0 else times(exp(log_p), -log_p) / rest
    return -g * power(rest, gamma) * (1.0 + gamma * ratio)


focal = Elementwise(
    "focal",
    lambda log_p, gamma: -log_p * power(-expm1(log_p), gamma),
    _focal_gradient,
    lambda g, out, log_p, gamma: 0.0 if log_p == 0.0 else g * out * log(-expm1(log_p)),
)
