"""A classifier's labels. They are the keys of a table, and each one's row holds its class number."""

from typing import Any

import numpy as np

import storage
from storage.backend import Record

TABLE = "labels"
RECORD = "text:labels"  # It names the type of labels that are stored as integers without being integers.


def as_labels(labels: Any, count: int) -> np.ndarray:
    """An array of `str` objects, integers, booleans or whole floats, with one label for each of `count` texts."""
    given = np.array(
        labels if hasattr(labels, "__array__") or isinstance(labels, str) else list(labels), object
    )
    if given.shape != (count,):
        raise ValueError(f"expected one label for each of the {count:,} texts, got the shape {given.shape}")
    if all(isinstance(label, str) for label in given):
        return np.array(list(map(str, given)), object)
    for number, label in enumerate(given):
        is_number = isinstance(label, int | float | np.integer | np.floating | np.bool_)
        if not (is_number and -(2**63) <= label < 2**63 and label == int(label)):
            if isinstance(label, str) or isinstance(given[0], str):
                number = [isinstance(each, str) for each in given].index(False)
            raise ValueError(
                "labels must all be str, or all be whole numbers or booleans; "
                f"label {number} (from 0) is {given[number]!r:.80}"
            )
    return np.array(given.tolist())


def create(store: storage.Store, classes: np.ndarray) -> None:
    if len(classes) < 2:
        raise ValueError(
            f"every text has the label {classes.tolist()[0]!r}; a classifier needs two labels or more"
        )
    keys = classes.tolist() if classes.dtype == object else classes.astype(np.int64)
    store.table(TABLE, dim=1).put(keys, np.arange(len(classes))[:, None])
    if classes.dtype.kind in "bf":
        store._session.records.write(RECORD, Record({"dtype": classes.dtype.name}, {}))


def gather(store: storage.Store, comm: Any) -> None:
    """Every rank needs all labels, but splitting a store deals them out."""
    table = store.table(TABLE)
    for part in comm.allgather(list(table.batches(1 << 20))):
        for keys, rows in part:
            table.put(keys, rows)


def read(store: storage.Store) -> np.ndarray:
    """The labels in the order of their classes."""
    table, record = store.table(TABLE), store._session.records.read(RECORD)
    dtype = record.meta["dtype"] if record else object if table.key_type == "str" else np.int64
    # Classes are numbered in this order. The rows cannot say it, since a float16 copy rounds them from 2,049 on.
    return np.sort(np.array(table.keys(), dtype))
