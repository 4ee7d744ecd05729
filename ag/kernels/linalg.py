"""Vector routines for kernels."""

from ag.native.jit.intrinsics import Pointer, address_of, copy_bytes


def fill(target: Pointer, value: float, n: int) -> None:
    for i in range(n):
        target[i] = value


def copy(target: Pointer, source: Pointer, n: int) -> None:
    for i in range(n):
        target[i] = source[i]


def copy_run(target: Pointer, source: Pointer, n: int) -> None:
    """`copy` in steps of 64 bytes, of which the last two overlap. A compiler's loop is slow at the end of a row."""
    to, start = address_of(target), address_of(source)
    last = address_of(source + n) - start - 64
    if last < 0:
        for i in range(n & 63):  # With this bound the loop needs no wide vectors.
            target[i] = source[i]
        return
    for at in range(0, last, 64):
        copy_bytes(to + at, start + at, 64)
    copy_bytes(to + last, start + last, 64)


def add_to(target: Pointer, source: Pointer, n: int) -> None:
    for i in range(n):
        target[i] += source[i]


def pass_on(target: Pointer, source: Pointer, n: int, unset: int) -> None:
    """Adds to a gradient, which may hold nothing yet."""
    if unset:
        copy(target, source, n)
    else:
        add_to(target, source, n)


def add_scaled(target: Pointer, scale: float, source: Pointer, n: int) -> None:
    for i in range(n):
        target[i] += scale * source[i]
