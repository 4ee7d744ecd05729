"""The keys and values of the sequences that are being written."""

import numpy as np


class Cache:
    """`array` is (blocks, 2, sequences, capacity, width), and each sequence uses the first of its `lengths` places."""

    def __init__(self, kept: np.ndarray, lengths: np.ndarray, capacity: int) -> None:
        """`kept` is (blocks, 2, tokens, width), with the tokens of all sequences one after another."""
        self.lengths = lengths
        self.array = np.zeros((*kept.shape[:2], len(lengths), capacity, kept.shape[3]), kept.dtype)
        for row, part in enumerate(np.split(kept, lengths.cumsum()[:-1], axis=2)):
            self.array[:, :, row, : part.shape[2]] = part

    def append(self, kept: np.ndarray) -> None:
        """`kept` has one more token of each sequence."""
        self.array[:, :, np.arange(len(self.lengths)), self.lengths] = kept
        self.lengths = self.lengths + 1

    def select(self, rows: list[int]) -> None:
        """Makes these rows the new sequences. One may be taken twice."""
        old, used = self.array, self.lengths.max()
        if len(rows) != len(self.lengths):
            self.array = np.zeros((*old.shape[:2], len(rows), *old.shape[3:]), old.dtype)
        if moved := [k for k, row in enumerate(rows) if k != row or self.array is not old]:
            self.array[:, :, moved, :used] = old[:, :, [rows[k] for k in moved], :used]
            self.lengths = self.lengths[rows]
