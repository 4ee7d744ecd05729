"""Hashes for kernels. Stores and crosses of keys depend on their values, so those must never change."""

from typing import Any

import numpy as np

from ag.native.jit.intrinsics import pointer


def mix(tag: Any) -> np.uint64:
    """The finalizer of SplitMix64 (Steele et al., 2014): each bit of the result depends on every bit of the tag."""
    x = np.uint64(tag)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def text_tag(text: int, length: int) -> np.int64:
    """In a kernel: the FNV-1a hash of the bytes at an address."""
    state = np.uint64(0xCBF29CE484222325)
    for j in range(length):
        state = (state ^ np.uint64(pointer(text, np.uint8)[j])) * np.uint64(0x100000001B3)
    return np.int64(state)
