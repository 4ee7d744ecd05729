"""Strings in the form that kernels read: their UTF-8 bytes in one array, and a span for each."""

import numpy as np

from ag.native.jit.builtin import Bytes, IntegerMatrix, Native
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
