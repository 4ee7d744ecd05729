"""Several arrays as one message."""

from collections.abc import Iterator, Sequence

import numpy as np

Parcel = Sequence[np.ndarray]  # Arrays of any type, which arrive as flat bytes.

_PADDING = np.zeros(8, np.uint8)


def packed(parcel: Parcel) -> np.ndarray:
    """The number of arrays, the length of each, and then their bytes, each from a multiple of 8."""
    parts = [np.array([len(parcel), *(array.nbytes for array in parcel)], np.int64).view(np.uint8)]
    for array in parcel:
        parts += array.ravel().view(np.uint8), _PADDING[: -array.nbytes % 8]
    return np.concatenate(parts)


def unpacked(data: np.ndarray) -> list[np.ndarray]:
    words = data.view(np.int64)
    arrays, start = [], 8 * (1 + int(words[0]))
    for size in words[1 : start // 8].tolist():
        arrays.append(data[start : start + size])
        start += size + -size % 8
    return arrays


def joined(parts: Sequence[tuple[int, Parcel]]) -> Parcel:
    """Parcels, each with its server's number, as one."""
    index = np.array([(server, len(parcel)) for server, parcel in parts], np.int64)
    return [index, *(array for _, parcel in parts for array in parcel)]


def separated(parcel: list[np.ndarray]) -> Iterator[tuple[int, list[np.ndarray]]]:
    start = 1
    if not parcel:
        return
    for server, count in parcel[0].view(np.int64).reshape(-1, 2).tolist():
        yield server, parcel[start : start + count]
        start += count
