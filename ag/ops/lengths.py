"""The `lengths` operand of operators on padded sequences."""

import numpy as np

from ag.native.jit.intrinsics import Pointer
from ag.runtime.spec import Spec


def check_lengths(lengths: Spec | None, batch: int) -> None:
    if lengths and lengths.shape != (batch,):
        raise ValueError(f"{batch} sequences need lengths of shape {(batch,)}, got {lengths.shape}")


def length_of(lengths: Pointer, sequence: int, steps: int) -> int:
    """In a kernel. Without lengths, every sequence has all the steps."""
    return lengths[sequence] if lengths else steps


def lengths_fit(lengths: Pointer, batch: int, steps: int) -> bool:
    fit = True
    for sequence in range(batch):
        fit &= 0 <= length_of(lengths, sequence, steps) <= steps
    return fit


def explain_lengths(lengths: np.ndarray, steps: int) -> ValueError:
    at = np.flatnonzero((lengths < 0) | (lengths > steps))[0]
    return ValueError(f"sequence {at} has the length {lengths[at]}, but lengths must be from 0 to {steps}")
