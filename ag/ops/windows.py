"""Settings of the windows that convolution and pooling slide over one or two axes."""

import operator
from collections.abc import Sequence

from ag.runtime.spec import Spec

Sizes = int | Sequence[int]


def per_axis(name: str, value: Sizes, axes: int, least: int = 1) -> tuple[int, ...]:
    """A setting as one checked integer for each axis. `name` starts the message of an error."""
    if type(value) is int and least <= value < 2**31:
        return (value,) * axes
    try:
        sizes = tuple(map(operator.index, value if isinstance(value, (tuple, Sequence)) else [value]))
    except TypeError:
        raise TypeError(f"{name} must be an integer, or one for each axis; got {value!r}") from None
    if len(sizes) not in (1, axes):
        raise ValueError(f"{name} must be one integer{f' or {axes}' if axes > 1 else ''}, got {value!r}")
    if min(sizes) < least or max(sizes) >= 2**31:
        raise ValueError(f"{name} must be at least {least} and below 2**31, got {value!r}")
    return sizes * (axes // len(sizes))


def spatial_shape(x: Spec, axes: int) -> tuple[int, ...]:
    """The last axes of an input with channels, which may or may not have a batch axis."""
    if x.ndim - axes not in (1, 2):
        names = "length" if axes == 1 else "height, width"
        raise ValueError(
            f"the input must have shape (batch, channels, {names}) or (channels, {names}), got {x.shape}"
        )
    if 0 in x.shape[-axes:]:
        raise ValueError(f"only the batch can be empty, got an input of shape {x.shape}")
    return x.shape[-axes:]
