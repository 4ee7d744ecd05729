"""Kernels between decimal text and floats. Each takes the common cases and leaves the rest to Python.

A whole number below 2**53 and a power of ten up to 1e22 are both exact in float64, so their product or
quotient is rounded once, correctly (Clinger, "How to read floating point numbers accurately", 1990).
"""

from typing import Any

import numpy as np

from ag.native.jit.builtin import Bytes, Integers, Matrix, Native
from ag.native.jit.specialize import float64_literals

_POWERS = np.array([float(10**n) for n in range(64)])
_SIGNS = np.array([1.0, -1.0])
_TAB, _NEWLINE, _RETURN, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _E, _QUOTE, _APOSTROPHE = b"\t\n\r +-.0e\"'"
# Unsigned positions spare each read Numba's test for a negative index.
_U = np.uint64
_I: Any = np.int64  # Python's `int` would leave an unsigned value unsigned in a kernel.
_ONE, _TEN = _U(1), _U(10)

MAX_NUMBER_BYTES = 26  # It includes the space, and is enough for the repr of any float64.


def _digit(byte: int) -> np.uint64:
    """A digit's value. Any other byte gives ten or more."""
    return _U(byte) - _U(_ZERO)


@Native
@float64_literals
def parse_lines(
    text: Bytes,
    start: int,
    separator: int,
    keyed: bool,
    padded: bool,
    quoted: bool,
    rows: Matrix,
    keys: Bytes,
    offsets: Integers,
    count: int,
) -> tuple[int, int]:
    """Appends lines of the form "key number number ..." to `rows` and `keys`, up to the first unusual one.

    The arguments from `separator` to `quoted` are the fields of `text.Plain`.
    `text` must end with a newline, which stops every scan, and `keys` must be as long as `text`.
    Returns the position of the first unread line and the new count of rows.
    """
    single = rows.itemsize == 4
    while start < len(text) and count < len(rows):
        at, key_end = _U(start), offsets[count]
        if keyed:
            in_quotes = quoted and text[at] == _QUOTE
            closing = _QUOTE if in_quotes else separator
            at += _U(in_quotes)
            if padded and (text[at] == _SPACE or text[at] == _APOSTROPHE):  # These may be no part of the key.
                return start, count
            while text[at] >= _SPACE and text[at] != closing:
                keys[key_end] = text[at]
                key_end += 1
                at += _ONE
            if at == _U(start) or text[at - _ONE] == _SPACE or (in_quotes and text[at] != _QUOTE):
                return start, count
            at += _U(in_quotes)
        elif text[at] == separator and separator != _SPACE:
            return start, count
        for column in range(rows.shape[1]):
            # Spaces and tabs stand for each other between values. This order of tests measured fastest.
            if text[at] == _SPACE and separator <= _SPACE:  # noqa: SIM114
                at += _ONE
            elif text[at] == separator or (text[at] == _TAB and separator == _SPACE):
                at += _ONE
            elif keyed or column:
                return start, count
            while padded and (text[at] == _SPACE or text[at] == _TAB):
                at += _ONE
            negative = _U(text[at] == _MINUS)
            at += negative

            whole, exponent, first = _U(0), 0, at
            while _digit(text[at]) < _TEN:
                whole = whole * _TEN + _digit(text[at])
                at += _ONE
            digits = _I(at - first)
            if text[at] == _POINT:
                at += _ONE
                point = at
                while _digit(text[at]) < _TEN:
                    whole = whole * _TEN + _digit(text[at])
                    at += _ONE
                exponent = -_I(at - point)
                digits -= exponent
            if digits > 19:  # `whole` has wrapped round, unless the excess is leading zeros.
                while text[first] == _ZERO or text[first] == _POINT:
                    digits -= text[first] == _ZERO
                    first += _ONE
                if digits > 19:
                    return start, count
            elif digits == 0:
                return start, count

            if text[at] | 32 == _E:
                at += _ONE
                sign = -1 if text[at] == _MINUS else 1
                at += _U(text[at] == _MINUS or text[at] == _PLUS)
                power, first = 0, at
                while power < 1000 and _digit(text[at]) < _TEN:
                    power = power * 10 + _I(_digit(text[at]))
                    at += _ONE
                if at == first:
                    return start, count
                exponent += sign * power
            if abs(exponent) >= len(_POWERS):
                return start, count

            value = whole / _POWERS[_U(-exponent)] if exponent <= 0 else whole * _POWERS[_U(exponent)]
            if whole > _U(1 << 53) or not -22 <= exponent <= 22 or value > 3e38:
                # Three roundings may be off by 4e-16, which shows only next to a float32 tie.
                near_tie = np.float32(value * (1 - 2e-15)) != np.float32(value * (1 + 2e-15))
                if near_tie or not single or value > 3e38:
                    return start, count
            rows[count, column] = value * _SIGNS[negative]
        while text[at] == _SPACE or text[at] == _TAB or text[at] == _RETURN:
            at += _ONE
        if text[at] != _NEWLINE:
            return start, count
        count += 1
        offsets[count] = key_end
        start = _I(at) + 1
    return start, count


@Native
@float64_literals
def format_rows(rows: Matrix, text: Bytes, ends: Integers) -> None:
    """Writes " number number ...\\n" for each float32 row, with digits enough to give the same bits back.

    Row i ends at `ends[i]`. A row with a huge, tiny or non-finite value is left empty.
    `text` needs MAX_NUMBER_BYTES for each value, and one more for each row.
    """
    at = 0
    for row in range(len(rows)):
        start = at
        for value in rows[row]:
            size = abs(np.float64(value))
            if not (size == 0 or 1e-12 <= size < 1e9):
                at = start
                break
            # Six significant digits always survive in float32, and nine always pin one down.
            places = 1
            while size != 0 and size * _POWERS[places] < 1e5:
                places += 1
            whole = _I(np.rint(size * _POWERS[places]))
            while np.float32(whole / _POWERS[places]) != size:
                places += 1
                whole = _I(np.rint(size * _POWERS[places]))
            while places > 1 and whole % 10 == 0:
                whole //= 10
                places -= 1
            digits = places + 1
            while whole >= _POWERS[digits]:
                digits += 1

            text[at] = _SPACE
            text[at + 1] = _MINUS
            at += 1 + np.signbit(value)
            for place in range(digits):
                text[at + digits - place - (place >= places)] = _ZERO + whole % 10
                whole //= 10
            text[at + digits - places] = _POINT
            at += digits + 1
        else:
            text[at] = _NEWLINE
            at += 1
        ends[row] = at
