"""Products, norms and losses."""

from typing import Any, Literal

import ag
import nn
from ag import Node
from nn.onnx.loader.registry import AsIs, operator, operators

Reduction = Literal["none", "sum", "mean"]
_NO_LABEL = -(2**63)

operators(
    Einsum=lambda *operands, equation: ag.einsum(equation, *operands),
    InstanceNormalization=lambda x, scale, bias, *, epsilon: ag.group_norm(
        x, x.shape[1], scale, bias, epsilon
    ),
    MatMul=ag.matmul,
)


@operator("layer")
def call(layer: AsIs, x: Node) -> Node:
    return layer(x)


@operator("dense")
def dense(x: Node, weight: Node, bias: Node | None = None, *, is_transposed: bool) -> Node:
    y = x @ weight if is_transposed else ag.linear(x, weight)
    return y if bias is None else y + bias


@operator("Gemm")
def gemm(
    a: Node, b: Node, c: Node | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Node:
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)


def _scaled(x: Node, scale: Node | None, bias: Node | None) -> Node:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


@operator("LayerNormalization", outputs=3)
def layer_norm(
    x: Node,
    scale: Node | None = None,
    bias: Node | None = None,
    *,
    axis: int,
    epsilon: float,
    outputs: int = 1,
) -> Any:
    shape, axes = x.shape[axis:], list(range(x.ndim)[axis:])
    if all(each is None or each.shape == shape for each in (scale, bias)):
        y = ag.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = _scaled(ag.layer_norm(x, shape, eps=epsilon), scale, bias)
    if outputs == 1:
        return y
    return y, x.mean(axes, True).float(), (x.var(axes, correction=0, keepdim=True) + epsilon).rsqrt().float()


@operator("RMSNormalization")
def rms_norm(x: Node, scale: Node | None = None, *, axis: int, epsilon: float) -> Node:
    if scale is not None and scale.shape == x.shape[axis:]:
        return ag.rms_norm(x, scale.shape, scale, epsilon)
    return _scaled(ag.rms_norm(x, x.shape[axis:], eps=epsilon), scale, None)


@operator("BatchNormalization")
def batch_norm(
    x: Node, scale: Node, bias: Node, mean: Node, var: Node, *, epsilon: float, momentum: float
) -> Node:
    return ag.batch_norm(x, mean, var, scale, bias, eps=epsilon)


@operator("GroupNormalization")
def group_norm(x: Node, scale: Node, bias: Node, *, epsilon: float, num_groups: int, opset: int) -> Node:
    if opset < 21:  # Until then it had a scale and a bias for each group.
        scale, bias = (each.repeat_interleave(x.shape[1] // num_groups) for each in (scale, bias))
    return ag.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LRN")
def local_response_norm(x: Node, *, alpha: float, beta: float, bias: float, size: int) -> Node:
    squares = ag.pad(x.square(), [0, 0] * (x.ndim - 2) + [(size - 1) // 2, size // 2])
    total = ag.stack([squares[:, k : k + x.shape[1]] for k in range(size)]).sum(0)
    return x / (bias + alpha / size * total) ** beta


@operator("NegativeLogLikelihoodLoss")
def nll_loss(
    x: Node, labels: Node, weight: Node | None = None, *, reduction: Reduction, ignore_index: int = _NO_LABEL
) -> Node:
    return nn.nll_loss(x, labels, weight=weight, reduction=reduction, ignore_index=ignore_index)


@operator("SoftmaxCrossEntropyLoss", outputs=2)
def cross_entropy(
    x: Node, labels: Node, weight: Node | None = None, *, reduction: Reduction, ignore_index: int = _NO_LABEL
) -> tuple[Node, Node]:
    logs = x.log_softmax(1)
    return nll_loss(logs, labels, weight, reduction=reduction, ignore_index=ignore_index), logs
