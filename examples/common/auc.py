"""The area under the ROC curve, for any number of examples in constant memory."""

import numpy as np

LARGEST_LOGIT, BINS_PER_UNIT = 32, 1 << 14


class AUC:
    """The chance that a positive example scores above a negative one, where a tie counts as half.

    It counts logits in bins, so those that round to the same multiple of 2 ** -14 are tied, as are those beyond 32.
    """

    def __init__(self) -> None:
        self.counts = np.zeros((2, 2 * LARGEST_LOGIT * BINS_PER_UNIT + 1), np.int64)

    def add(self, logits: np.ndarray, labels: np.ndarray) -> None:
        if np.isnan(logits).any():
            raise FloatingPointError("a score is NaN")
        shifted = np.clip(logits, -LARGEST_LOGIT, LARGEST_LOGIT).astype(np.float64) + LARGEST_LOGIT
        np.add.at(self.counts, (labels.astype(np.intp), np.rint(shifted * BINS_PER_UNIT).astype(np.intp)), 1)

    def value(self) -> float:
        negatives, positives = self.counts.astype(np.float64)
        if not (negatives.any() and positives.any()):
            raise ValueError(
                f"AUC needs both labels, and the {self.counts.sum():,} held-out rows do not have both; use more rows"
            )
        beaten = np.cumsum(negatives) - negatives / 2
        return float(positives @ beaten / (positives.sum() * negatives.sum()))
