"""Computes a plain weight from the tensors that stand for it: weight norm, spectral norm, pruning, scaled float8.

Each gives the weight that PyTorch's layer uses in evaluation mode.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from nn.checkpoint.contents import join
from nn.checkpoint.errors import CheckpointError
from nn.checkpoint.problems import Problems
from nn.checkpoint.source import Entries, Entry
from nn.checkpoint.target import Target
from storage.backend import Computed, Tensor

Compute = Callable[[], np.ndarray]

_SCALES = ("{}_scale", "{}_scale_inv", "scale_{}")  # Despite its name, `scale_inv` multiplies too.
_INPUT_SCALES = ("input_scale", "scale_input")  # These round a layer's input, and leave its weight alone.
_SCALE_BLOCK = 128


def _weight_norm(v: Tensor, g: Tensor) -> Compute | None:
    """w = g v / |v|, with the norm over the axes in which g has one element (Salimans and Kingma, 2016)."""
    shape = g.shape or (1,) * len(v.shape)
    fits = len(shape) == len(v.shape) and all(a in (1, b) for a, b in zip(shape, v.shape, strict=True))
    if not fits or sum(n != 1 for n in shape) > 1 or g.dtype.kind != "f":
        return None

    def fold() -> np.ndarray:
        weight, axes = v.read(), list(range(len(shape)))
        squares = np.einsum(weight, axes, weight, axes, [a for a in axes if shape[a] != 1], dtype=np.float64)
        weight *= (g.read().reshape(shape) / np.sqrt(squares).reshape(shape)).astype(weight.dtype)
        return weight

    return fold


def _spectral_norm(original: Tensor, u: Tensor, v: Tensor) -> Compute | None:
    """w = W / (u' W v), with W as a matrix whose rows lie along the axis of u (Miyato et al., 2018)."""
    size = math.prod(original.shape)
    axes = [axis for axis, n in enumerate(original.shape) if n and (u.shape, v.shape) == ((n,), (size // n,))]
    if not axes or u.dtype.kind != "f" or v.dtype.kind != "f":
        return None

    def fold() -> np.ndarray:
        weight = original.read()
        matrix = np.moveaxis(weight, axes[0], 0).reshape(*u.shape, -1)
        weight /= np.einsum("i,ij,j", u.read(), matrix, v.read(), dtype=np.float64)
        return weight

    return fold


def _pruning(original: Tensor, mask: Tensor) -> Compute | None:
    if mask.shape != original.shape or mask.dtype.kind not in "fiub":
        return None
    return lambda: np.asarray(original.read() * mask.read(original.dtype))


def _scaled(values: Tensor, scale: Tensor, *, in_usual_blocks: bool) -> Compute | None:
    """There is one scale for the tensor, for each row, or for each block."""
    shape = (*scale.shape, *(1,) * (len(values.shape) - len(scale.shape)))
    if math.prod(shape) == 1:
        shape = (1,) * len(values.shape)
    if scale.dtype.kind != "f" or len(shape) != len(values.shape) or 0 in shape:
        return None
    blocks = []
    for n, count in zip(values.shape, shape, strict=True):
        # The file does not say how long a block is, and the last one may be short.
        lengths = {n // count} if n % count == 0 else set()
        if count > 1 and count == math.ceil(n / _SCALE_BLOCK):
            lengths = {_SCALE_BLOCK} if in_usual_blocks else lengths | {_SCALE_BLOCK}
        if len(lengths) != 1:
            return None
        blocks.append(np.arange(n) // lengths.pop() if count > 1 else np.zeros(1, int))

    def fold() -> np.ndarray:
        weight = values.read()
        weight *= scale.read().reshape(shape)[np.ix_(*blocks)]
        return weight

    return fold


class _Fold(NamedTuple):
    """One way to store a weight."""

    heading: str
    role: str  # An error calls the other tensors this. The first has the weight's shape.
    plan: Callable[..., Compute | None]  # It takes the tensors, and gives None if they do not fit.


_WEIGHT_NORM = _Fold("Weight norm", "the magnitude", _weight_norm)
_SPECTRAL_NORM = _Fold("Spectral norm", "the pair of singular vectors", _spectral_norm)
# Each key names the tensors that stand for the weight "{}".
_FOLDS = {
    ("{}_v", "{}_g"): _WEIGHT_NORM,
    ("parametrizations.{}.original1", "parametrizations.{}.original0"): _WEIGHT_NORM,
    ("{}_orig", "{}_u", "{}_v"): _SPECTRAL_NORM,
    ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"): _SPECTRAL_NORM,
    ("{}_orig", "{}_mask"): _Fold("Pruning", "the mask", _pruning),
}
_NESTING = 2  # The tensors of one fold may come from another, as in a pruned layer with weight norm.


def fold_weights(entries: Entries, target: Target, problems: Problems) -> list[str]:
    """Replaces the tensors that stand for a weight of the model by that weight.

    Returns the file's names for those that were dropped with nothing in their place.
    """
    by_origin = {entry.origin: name for name, entry in entries.items()}
    dropped: list[str] = []

    def is_free(name: str) -> bool:
        return name in entries and name not in target.slots and isinstance(entries[name].value, Tensor)

    def replace(name: str, parts: list[str], fold: _Fold) -> None:
        entries[name] = _folded([entries[part] for part in parts], fold)
        for part in set(parts) - {name}:
            del entries[part]

    def fill(name: str, depth: int) -> None:
        for patterns, fold in _FOLDS.items():
            parts = [_sibling(name, pattern) for pattern in patterns]
            for part in parts:
                if depth > 1 and part not in entries and part not in target.slots:
                    fill(part, depth - 1)
            if name not in entries and all(map(is_free, parts)):
                with problems.noting(fold.heading, name):
                    replace(name, parts, fold)

    def complete(name: str, origin: str) -> None:
        """A rename may have moved the first tensor of a fold to the weight's name, and left the others behind."""
        for (first, *rest), fold in _FOLDS.items():
            if stem := _stem(origin, first):
                others = [by_origin.get(_sibling(stem, pattern), "") for pattern in rest]
                if all(map(is_free, others)):
                    with problems.noting(fold.heading, name):
                        replace(name, [name, *others], fold)
                    return

    def scale(name: str, origin: str) -> None:
        siblings = (by_origin.get(_sibling(origin, pattern), "") for pattern in _SCALES)
        if len(scales := list(filter(is_free, siblings))) == 1:
            plan = partial(_scaled, in_usual_blocks=scales[0].endswith("_inv"))
            with suppress(CheckpointError):  # Then `unfoldable` names the weight as quantised.
                replace(name, [name, *scales], _Fold("Scaled float8", "the scale", plan))
                unused = filter(is_free, (_sibling(name, pattern) for pattern in _INPUT_SCALES))
                dropped.extend(entries.pop(each).origin for each in unused)

    for name in target.slots:
        if (entry := entries.get(name)) is None:
            fill(name, _NESTING)
        elif isinstance(entry.value, Tensor):
            complete(name, entry.origin)
            if entry.value.stored_as.startswith("float8"):
                scale(name, entry.origin)
    return dropped


def _sibling(name: str, pattern: str) -> str:
    path, _, last = name.rpartition(".")
    return join(path, pattern.format(last))


def _stem(name: str, pattern: str) -> str | None:
    """The name whose sibling by `pattern` is `name`, if there is one."""
    before, after = pattern.split("{}")
    path, _, last = name.removesuffix(after).rpartition(".")
    stem = join(f"{path}.".removesuffix(before).removesuffix("."), last)
    return stem if _sibling(stem, pattern) == name else None


def _folded(parts: list[Entry], fold: _Fold) -> Entry:
    tensors = [part.value for part in parts if isinstance(part.value, Tensor)]
    compute = fold.plan(*tensors) if tensors[0].dtype.kind == "f" else None
    if compute is None:
        first, *others = (f"{p.origin}, {t.stored_as} {t.shape}" for p, t in zip(parts, tensors, strict=True))
        raise CheckpointError(f"{' and '.join(others)}, is not {fold.role} of {first}")
    origin = " and ".join(sorted(part.origin for part in parts))
    return Entry(origin, Computed(tensors[0].shape, tensors[0].dtype, np.errstate(all="ignore")(compute)))
