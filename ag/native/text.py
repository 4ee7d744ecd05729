"""Strings in the form that kernels read: their UTF-8 bytes in one array, and a span for each."""

import numpy as np

from ag.native.jit.builtin import Bytes, IntegerMatrix, Native
from ag.native.jit.intrinsics import pointer
from ag.native.memory import address
from ag.native.structs import Struct


class TextSpan(Struct):
    """Python holds many as the rows of a matrix."""

    start: int
    length: int


@Native
def _split_at_zeros(data: Bytes, spans: IntegerMatrix) -> bool:
    """False if there are more pieces than spans."""
    found, count, start = TextSpan.of(spans), 0, 0
    for j in range(len(data)):
        if data[j] == 0:
            if count + 1 == len(spans):
                return False
            found[count].start, found[count].length = start, j - start
            count, start = count + 1, j + 1
    found[count].start, found[count].length = start, len(data) - start
    return True


@Native
def _encode_code_points(codes: int, width: int, data: Bytes, spans: IntegerMatrix) -> bool:
    """NumPy pads each string to `width` code points with zeros. False if one is no code point."""
    found, points, bits, at = TextSpan.of(spans), pointer(codes, np.uint32), np.uint32(0), 0
    for j in range(len(spans) * width):  # Keys are nearly always ASCII, and then this vectorised loop is all.
        data[j], bits = points[j], np.uint32(bits | points[j])
    for i in range(len(spans)):
        length = width
        while length and points[i * width + length - 1] == 0:
            length -= 1
        found[i].start, found[i].length = i * width, length
        if bits > 0x7F:
            start = at
            for j in range(length):
                code = int(points[i * width + j])
                if code > 0x10FFFF:
                    return False
                more = (code > 0x7F) + (code > 0x7FF) + (code > 0xFFFF)  # The bytes after the first.
                data[at] = code >> 6 * more | (0xF80 >> more if more else 0)
                for k in range(more):
                    data[at + 1 + k] = 0x80 | code >> 6 * (more - 1 - k) & 0x3F
                at += 1 + more
            found[i].start, found[i].length = start, at - start
    return True


def encode_array(strings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `encode_all`, for NumPy's strings of a fixed width. It makes no Python object of them."""
    if not (strings.flags.carray and strings.dtype.isnative):
        strings = strings.astype(strings.dtype.newbyteorder("="), "C")
    data, spans = np.empty(strings.nbytes, np.uint8), np.empty((strings.size, 2), np.int64)
    if not _encode_code_points.call(address(strings), strings.itemsize // 4, data, spans):
        raise ValueError("an array of strings holds a number that is no code point of Unicode")
    return data, spans


def spans_of(lengths: np.ndarray) -> np.ndarray:
    return np.stack([np.cumsum(lengths) - lengths, lengths], axis=1)


def _encode(text: str) -> np.ndarray:
    # With surrogatepass every str has its own bytes; surrogateescape gives "\udcc3\udca9" those of "é".
    return np.frombuffer(bytearray(text, "utf-8", "surrogatepass"), np.uint8)


def encode_all(strings: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The bytes and the spans."""
    strings = list(strings)  # The kernel relies on the count, so nobody else may change it.
    data, spans = _encode("\0".join(strings)), np.empty((len(strings), 2), np.int64)
    if strings and not _split_at_zeros.call(data, spans):
        pieces = [_encode(string) for string in strings]
        data, spans = np.concatenate(pieces), spans_of(np.array([len(piece) for piece in pieces]))
    return data, spans
