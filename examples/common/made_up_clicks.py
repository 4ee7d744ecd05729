"""A made-up log of clicks in Criteo's layout."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from common.clicks import CRITEO, WINDOW

COUNTS, FIELDS = 13, 26


def write_clicks(path: Path, rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Writes the file as it is iterated. Yields the true logits of each block of rows, and the labels drawn from them.

    A field has 10 to 100,000 ids, whose frequencies follow Zipf's law. Each id and each count adds to the logit.
    """
    rng = np.random.default_rng(0)
    fields = []
    for size in np.geomspace(10, 100_000, FIELDS).astype(int):
        names = ["", *(f"{id:08x}" for id in rng.choice(1 << 32, size, replace=False))]
        odds = rng.permutation(np.arange(1, size + 2) ** -1.1)
        fields.append((pa.array(names), odds / odds.sum(), rng.normal(0, 0.3, size + 1)))
    slopes = rng.normal(0, 0.2, COUNTS)
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with open(path, "wb") as file:
        for start in range(0, rows, WINDOW):
            size = min(WINDOW, rows - start)
            logits, columns = np.full(size, -1.5), []
            for slope in slopes:
                counts, is_empty = rng.lognormal(1.5, 1.2, size).astype(np.int64), rng.random(size) < 0.2
                logits += slope * np.where(is_empty, 0, np.log1p(counts) - 1.7)
                columns.append(pa.array(counts, mask=is_empty))
            for names, odds, effects in fields:
                chosen = rng.choice(len(odds), size, p=odds)
                logits += effects[chosen] - odds @ effects
                columns.append(names.take(chosen))
            labels = (rng.logistic(size=size) < logits).astype(np.int8)
            pyarrow.csv.write_csv(pa.table([labels, *columns], names=CRITEO), file, options)
            yield logits, labels
