"""A classifier's labels. They are the keys of a table, and each one's row holds its class number."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import storage
from storage.backend import Record

TABLE = "labels"
RECORD = "text:labels"  # It names the type of labels that are stored as integers without being integers.
_COLLECTIONS = (list, tuple, set, frozenset, np.ndarray)


def as_labels(labels: Sequence[Any], owners: Sequence[int] | None = None) -> np.ndarray:
    """An array of `str` objects, integers, booleans or whole floats. An error gives a label its number in `owners`."""
    if set(map(type, labels)) == {str}:
        return np.array(labels, object)
    if all(isinstance(label, str) for label in labels):
        return np.array(list(map(str, labels)), object)
    for place, label in enumerate(labels):
        is_number = isinstance(label, int | float | np.integer | np.floating | np.bool_)
        if not (is_number and -(2**63) <= label < 2**63 and label == int(label)):
            if isinstance(label, str) or isinstance(labels[0], str):
                place = [isinstance(each, str) for each in labels].index(False)
            which = "one" if owners is None else f"label {owners[place]} (from 0)"
            raise ValueError(
                f"labels must all be str, or all be whole numbers or booleans; {which} is {labels[place]!r:.80}"
            )
    return np.array([label.item() if isinstance(label, np.generic) else label for label in labels])


def as_tuples(labels: Sequence[Any], first: int = 0) -> tuple[list[tuple[Any, ...]], bool]:
    """The labels of each text, checked, and whether any were given as a collection. The texts count from `first`."""
    if not any(issubclass(kind, _COLLECTIONS) for kind in set(map(type, labels))):
        checked = as_labels(labels, range(first, first + len(labels))).tolist()
        # A tuple for each text would wake the garbage collector.
        shared = {label: (label,) for label in set(checked)}
        return list(map(shared.__getitem__, checked)), False
    groups = [list(each) if isinstance(each, _COLLECTIONS) else [each] for each in labels]
    owners = [number for number, group in enumerate(groups, first) for _ in group]
    flat = iter(as_labels([label for group in groups for label in group], owners).tolist())
    return [tuple(sorted(set(itertools.islice(flat, len(group))))) for group in groups], True


def columns_of(y: Any) -> tuple[Iterable[Any], int | None]:
    """If `y` is a matrix of zeros and ones, each row's columns with a one, and the width. Otherwise `y` and None."""
    if isinstance(y, str | bytes) or not isinstance(y, Iterable):
        raise ValueError(f"expected one label for each of the texts, got {y!r:.80}")
    if getattr(y, "ndim", 1) != 1:
        matrix = np.asarray(y.toarray() if hasattr(y, "toarray") else y)
        if matrix.ndim != 2 or matrix.shape[1] < 2 or not np.isin(matrix, (0, 1)).all():
            raise ValueError(
                "expected one label for each of the texts, a collection for each, or a matrix of zeros and ones "
                f"with a column for each label; got the shape {matrix.shape}"
            )
    elif isinstance(y, Sequence) and _has_rows_of_bits(y):
        matrix = np.array(y)
    else:
        return y, None
    return [np.flatnonzero(row).tolist() for row in matrix], matrix.shape[1]


def _has_rows_of_bits(y: Sequence[Any]) -> bool:
    """As collections, such rows could only be the labels 0 and 1, over and over."""
    return bool(y) and all(
        isinstance(row, list | tuple | np.ndarray)
        and len(row) == len(y[0]) > 1
        and all(x in (0, 1) for x in row)
        for row in y
    )


def create(store: storage.Store, classes: np.ndarray) -> None:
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
