"""What a lookup reads: a matrix, a stored table that goes into the file with its keys, or rows that are inputs.

Each gives the rows of some keys, and which keys a bag counts. The others have rows of zeros.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import helper

import storage
from ag.backend import BOOL, INT64
from nn.core.param import Param
from nn.core.table_param import TableParam
from nn.onnx.exporter.builder import OPSETS, Tensor, UnsupportedError, op
from nn.onnx.exporter.writing import too_large
from nn.onnx.files import MOST_BYTES
from nn.sparse.sources import ParamRows, RowSource

# Given keys, and whether they are in bags, it gives their rows and which keys count, or None if all do.
RowFinder = Callable[[Tensor, bool], tuple[Tensor, Tensor | None]]
_LEAST_KEY_BYTES = 7  # What a key and its number take in a file with very many.


def weight_of(param: Param, paths: Mapping[Any, str]) -> Tensor:
    return op.once(param, lambda: op.constant(paths.get(param) or param.name or "weight", param.value))


def rows_of(source: RowSource, paths: Mapping[Any, str], as_inputs: bool) -> RowFinder:
    entry: Any = source.trainable
    if isinstance(source, ParamRows):
        return functools.partial(_from_matrix, weight_of(entry, paths), source.padding)
    if as_inputs:
        number = next(op.once((entry.table.name, "lookups"), itertools.count))
        return functools.partial(_from_inputs, entry, f"{entry.table.name}.{number}")
    return functools.partial(_from_table, entry, paths.get(entry, entry.table.name))


def _from_matrix(
    matrix: Tensor, padding: int | None, keys: Tensor, in_bags: bool
) -> tuple[Tensor, Tensor | None]:
    # ONNX counts a negative index from the end, so such a key is moved out of range.
    rows = op.Gather(matrix, op.Where(keys < 0, matrix.shape[0], keys))
    if padding is None or not in_bags:
        return rows, None
    counted = ~op.Equal(keys, padding)
    return op.Where(counted.unsqueeze(-1), rows, 0), counted


def _from_inputs(entry: TableParam, name: str, keys: Tensor, in_bags: bool) -> tuple[Tensor, Tensor | None]:
    op.inputs.append(rows := Tensor(op.fresh(f"{name}.rows"), entry.dtype, (*keys.shape, entry.table.dim)))
    if not in_bags:
        return rows, None
    op.inputs.append(found := Tensor(op.fresh(f"{name}.found"), BOOL, keys.shape))
    return op.Where(found.unsqueeze(-1), rows, 0), found


def _from_table(entry: TableParam, name: str, keys: Tensor, in_bags: bool) -> tuple[Tensor, Tensor | None]:
    table = entry.table
    if not entry._is_on_disk:
        raise UnsupportedError(
            f"the table {table.name!r}, which is spread over ranks; merge its shards first"
        )
    if table.key_type not in (None, "str" if keys.dtype.hasobject else "int"):
        raise TypeError(
            f"export: the table {table.name!r} has keys of the type {table.key_type}, got {keys.dtype}"
        )
    matrix, count, number = op.once(entry, lambda: _write_table(table, name))
    numbers = number(keys)
    return op.Gather(matrix, numbers).to(entry.dtype), numbers < count if in_bags else None


def _write_table(table: storage.Table, name: str) -> tuple[Tensor, int, Callable[[Tensor], Tensor]]:
    """Gives the matrix, its count of keys, and what finds the row of a key. A last row of zeros is for no key."""
    if len(table) * _LEAST_KEY_BYTES > MOST_BYTES:
        raise too_large()
    dtype = np.dtype(table.dtype if np.dtype(table.dtype).kind == "f" else np.float32)
    keys: list[Any] = []

    def parts() -> Iterator[np.ndarray]:
        for some, rows in table.batches():
            keys.extend(some.tolist() if isinstance(some, np.ndarray) else some)
            yield rows.astype(dtype, copy=False)
        yield np.zeros((1, table.dim), dtype)

    matrix = Tensor(op.fresh(name), dtype)
    op.draft.add_rows(matrix.name, parts(), len(table) * table.dim * dtype.itemsize)
    return matrix, len(keys), _numbering(keys, table.padding_key, table.unknown_key)


def _numbering(keys: list[Any], padding: Any, unknown: Any) -> Callable[[Tensor], Tensor]:
    count = len(keys)
    default = keys.index(unknown) if unknown is not None and unknown in keys else count
    if not keys:
        return lambda x: op.Expand(op.tensor(count), op.Shape(x))
    if padding is None and all(key == k for k, key in enumerate(keys)):
        return lambda x: op.Where((x >= 0) & (x < count), x, default)
    numbers = [count if key == padding else k for k, key in enumerate(keys)]
    if padding is not None and padding not in keys:
        keys, numbers = [*keys, padding], [*numbers, count]
    is_text = isinstance(keys[0], str)
    listed = (
        {"keys_strings": [x.encode(errors="surrogateescape") for x in keys]}
        if is_text
        else {"keys_int64s": keys}
    )
    encoder = helper.make_node(
        "LabelEncoder",
        ["keys"],
        ["rows"],
        domain="ai.onnx.ml",
        values_int64s=numbers,
        default_int64=default,
        **listed,
    )
    # As a function, the keys are in the file once, however many lookups there are.
    kind = f"NumberKeys{len(op.functions)}"
    op.functions.append(helper.make_function("threadgrad", kind, ["keys"], ["rows"], [encoder], OPSETS[:2]))
    return lambda x: Tensor(op.add(kind, x, domain="threadgrad").name, INT64)
