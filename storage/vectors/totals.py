"""Finds the row of sums that a spreadsheet puts below a table."""

import re

import numpy as np

from storage.backend import PackedKeys
from storage.vectors.formats import Batches, Options, excerpt

_TOTAL = re.compile(rb"\W*((grand |sub)?tota(l|ls|le|al)|sum(me|a)?|gesamt\w*|all)?\W*", re.IGNORECASE)
_FEW_ROWS = 4  # Among so few, one row may well be the sum of the others by design.


def without_total(batches: Batches, options: Options) -> Batches:
    """Leaves out a last row that holds the sums of the others and is named so. "total" is also a word."""
    if (last := next(batches, None)) is None:
        return
    sums, count = np.zeros(last[1].shape[1]), 0
    for batch in batches:
        sums, count = _add(sums, last[1]), count + len(last[1])
        yield last
        last = batch
    keys, rows = last
    sums, count = _add(sums, rows[:-1]), count + len(rows) - 1
    with np.errstate(all="ignore"):
        # A spreadsheet saves its numbers as it shows them, rounded.
        is_sum = count > 1 and np.abs(rows[-1] - sums).max() < 0.01 * np.abs(sums).max()
    key = keys.data[keys.offsets[-2] :].tobytes()
    if is_sum and key.isascii() and _TOTAL.fullmatch(key) and (re.search(rb"\w", key) or count > _FEW_ROWS):
        options.warn(f"the last row, {excerpt(key)}, is the sum of the others, and is left out")
        keys, rows = PackedKeys(keys.data[: keys.offsets[-2]], keys.offsets[:-1]), rows[:-1]
    elif is_sum and count > _FEW_ROWS and len(sums) > 1:
        options.warn(f"the last row, {excerpt(key)}, is the sum of the others; delete it if a total")
    if len(rows):
        yield keys, rows


def _add(sums: np.ndarray, rows: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return sums + rows.sum(axis=0)
