"""Vector routines for kernels."""

from ag.native.jit.intrinsics import Pointer


def fill(target: Pointer, value: float, n: int) -> None:
    for i in range(n):
        target[i] = value


def copy(target: Pointer, source: Pointer, n: int) -> None:
    for i in range(n):
        target[i] = source[i]


def add_to(target: Pointer, source: Pointer, n: int) -> None:
    for i in range(n):
        target[i] += source[i]


def add_scaled(target: Pointer, scale: float, source: Pointer, n: int) -> None:
    for i in range(n):
        target[i] += scale * source[i]
