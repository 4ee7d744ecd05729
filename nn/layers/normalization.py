"""Batch, instance, layer, group and RMS normalisation."""

import math

import numpy as np
from numpy.typing import DTypeLike

import ag
from ag import Node, Operand
from ag.backend import Sizes, as_nodes, as_shape, effect, normalize_batch
from nn import init
from nn.core.module import Module
from nn.core.param import Buffer, Param


def _affine(shape: Sizes, weight: bool, bias: bool, dtype: DTypeLike) -> tuple[Param | None, Param | None]:
    return (
        Param(init.constant(shape, 1, dtype=dtype), kind="weight") if weight else None,
        Param(init.constant(shape, 0, dtype=dtype), kind="bias") if weight and bias else None,
    )


class _ChannelNorm(Module):
    _shapes: dict[int, str]

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = True,
        track_running_stats: bool = True, *, dtype: DTypeLike = np.float32, bias: bool = True,
    ) -> None:  # fmt: skip
        if momentum is not None and not 0 <= momentum <= 1:
            raise ValueError(f"{type(self).__name__}: momentum must be from 0 to 1, or None; got {momentum}")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight, self.bias = _affine(num_features, affine, bias, dtype)
        self.running_mean = self.running_var = self.num_batches_tracked = None
        if track_running_stats:
            self.running_mean = Buffer(init.constant(num_features, 0, dtype=dtype))
            self.running_var = Buffer(init.constant(num_features, 1, dtype=dtype))
            self.num_batches_tracked = Buffer(np.zeros((), np.int64))

    def _input(self, x: Operand, channel_axis: int) -> Node:
        name = type(self).__name__
        (x,) = as_nodes(name, x)
        if x.ndim not in self._shapes or x.shape[channel_axis] != self.num_features:
            shapes = " or ".join(self._shapes.values()).format(c=self.num_features)
            raise ValueError(f"{name}: the input must have shape {shapes}, got {x.shape}")
        return x


class _BatchNorm(_ChannelNorm):
    def forward(self, x: Operand) -> Node:
        x = self._input(x, 1)
        if not (x.graph.training and self.track_running_stats):
            given = (None, None) if x.graph.training else (self.running_mean, self.running_var)
            return ag.batch_norm(x, *given, self.weight, self.bias, eps=self.eps)
        y, moments = normalize_batch(x, self.weight, self.bias, self.eps)
        if count := x.shape[0] * math.prod(x.shape[2:]):
            effect(self._track, x.graph.constant(count), moments)
        return y

    def _track(self, count: np.ndarray, moments: np.ndarray) -> None:
        means, variances, batches = self.running_mean, self.running_var, self.num_batches_tracked
        if means is None or variances is None or batches is None:
            return
        # One bad batch would spoil the statistics for good, though the optimizer refuses its gradients.
        if not np.isfinite(moments).all():
            return

        def advance(seen: np.ndarray) -> np.ndarray:
            # Under the counter's lock, so that both statistics take the batches in one order.
            share = 1 / (int(seen) + 1) if self.momentum is None else self.momentum
            means.update(lambda old: old + share * (moments[0, 0] - old))
            variances.update(
                lambda old: old + share * (moments[0, 1] * (int(count) / (int(count) - 1)) - old)
            )
            return seen + 1

        batches.update(advance)


class BatchNorm1d(_BatchNorm):
    """`BatchNorm2d` for (batch, num_features) or (batch, num_features, length)."""

    _shapes = {2: "(batch, {c})", 3: "(batch, {c}, length)"}  # noqa: RUF012


class BatchNorm2d(_BatchNorm):
    """`y = (x - mean) / sqrt(var + eps) * weight + bias` for each channel of (batch, num_features, h, w).

    A training graph uses the batch's statistics, and moves `running_mean` and `running_var` by the share
    `momentum` towards them; with None they are the plain average of all batches. Any other graph uses the running
    statistics. Threads may share the layer. A batch that is empty or not finite is left out of the statistics.
    Ioffe and Szegedy, "Batch normalization", 2015.
    """

    _shapes = {4: "(batch, {c}, height, width)"}  # noqa: RUF012


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1, affine: bool = False,
        track_running_stats: bool = False, *, dtype: DTypeLike = np.float32, bias: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype=dtype, bias=bias)

    def forward(self, x: Operand) -> Node:
        unbatched = min(self._shapes)
        x = self._input(x, -unbatched)
        return self._normalize(x[None])[0] if x.ndim == unbatched else self._normalize(x)

    def _normalize(self, x: Node) -> Node:
        if self.track_running_stats and not x.graph.training:
            return ag.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        if math.prod(x.shape[2:]) == 1:
            raise ValueError(
                f"{type(self).__name__}: a channel needs more than one value, got shape {x.shape}"
            )
        if self.track_running_stats and self.momentum and x.numel():
            values = x.detach().flatten(2)
            effect(self._track, ag.stack([values.mean(2), values.var(2)]).mean(1))
        return ag.group_norm(x, self.num_features, self.weight, self.bias, self.eps)

    def _track(self, moments: np.ndarray) -> None:
        means, variances, share = self.running_mean, self.running_var, self.momentum
        if means is not None and variances is not None and np.isfinite(moments).all():
            means.update(lambda old: old + share * (moments[0] - old))
            variances.update(lambda old: old + share * (moments[1] - old))


class InstanceNorm1d(_InstanceNorm):
    """`InstanceNorm2d` for ([batch,] num_features, length)."""

    _shapes = {3: "(batch, {c}, length)", 2: "({c}, length)"}  # noqa: RUF012


class InstanceNorm2d(_InstanceNorm):
    """`y = (x - mean) / sqrt(var + eps) * weight + bias` for each channel of each ([batch,] num_features, h, w).

    With `track_running_stats`, a training graph moves the running statistics by the share `momentum` towards the
    mean of its samples' statistics, and any other graph uses them. Ulyanov et al., "Instance normalization", 2016.
    """

    _shapes = {4: "(batch, {c}, height, width)", 3: "({c}, height, width)"}  # noqa: RUF012


class LayerNorm(Module):
    """`y = (x - mean) / sqrt(var + eps) * weight + bias`, over the last axes, which have `normalized_shape`.

    (..., *normalized_shape) keeps its shape. Ba, Kiros and Hinton, "Layer normalization", 2016.
    """

    def __init__(
        self, normalized_shape: Sizes, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True,
        *, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self.elementwise_affine = elementwise_affine
        self.weight, self.bias = _affine(self.normalized_shape, elementwise_affine, bias, dtype)

    def forward(self, x: Operand) -> Node:
        return ag.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`y = x / sqrt(mean(x**2) + eps) * weight`, over the last axes. `eps` defaults to that of the float type.

    (..., *normalized_shape) keeps its shape. Zhang and Sennrich, "Root mean square layer normalization", 2019.
    """

    def __init__(
        self, normalized_shape: Sizes, eps: float | None = None, elementwise_affine: bool = True,
        *, dtype: DTypeLike = np.float32,
    ) -> None:  # fmt: skip
        self.normalized_shape, self.eps = as_shape(normalized_shape), eps
        self.elementwise_affine = elementwise_affine
        self.weight, _ = _affine(self.normalized_shape, elementwise_affine, False, dtype)

    def forward(self, x: Operand) -> Node:
        return ag.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """`y = (x - mean) / sqrt(var + eps) * weight + bias`, over each group of channels in each sample.

    x is (batch, num_channels, ...), and `weight` and `bias` are per channel. With one channel in each group this is
    instance normalisation. Wu and He, "Group normalization", 2018.
    """

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True,
        *, dtype: DTypeLike = np.float32, bias: bool = True,
    ) -> None:  # fmt: skip
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels cannot be split into {num_groups} groups")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.weight, self.bias = _affine(num_channels, affine, bias, dtype)

    def forward(self, x: Operand) -> Node:
        return ag.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
