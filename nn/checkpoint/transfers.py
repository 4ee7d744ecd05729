"""One Param or table and what goes into it. Each is planned, then verified, and only then applied."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nn.checkpoint.errors import CheckpointError, some
from nn.checkpoint.extras import TableReference
from nn.checkpoint.problems import Problems
from nn.checkpoint.source import Entries, Entry, SavedPayload
from nn.checkpoint.target import Target
from nn.core.param import Param, load_value
from nn.core.payload import Payload
from nn.core.table_param import TableParam
from storage import Table
from storage.backend import Tensor, Unreadable, convertible

RowKeys = Sequence[str] | Sequence[int] | np.ndarray


@dataclass
class DenseTransfer:
    param: Param
    tensor: Tensor
    payload: SavedPayload | None

    @property
    def dtype(self) -> np.dtype:
        return self.param.dtype

    def verify(self) -> None:
        self.tensor.verify(self.dtype)
        if self.payload:
            for array in self.payload.arrays.values():
                if array.dtype.kind not in "fiub":
                    raise CheckpointError(f"its payload has an array of {array.stored_as}")
                array.verify(array.dtype)

    def apply(self) -> None:
        load_value(self.param, self.tensor.read(self.dtype).reshape(self.param.shape))
        if self.payload:
            arrays = {name: array.read() for name, array in self.payload.arrays.items()}
            self.param.set_payload(Payload(self.payload.label, self.payload.step, arrays))


@dataclass
class TableTransfer:
    table: Table
    tensor: Tensor
    keys: RowKeys

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype

    def _padding_row(self) -> int | None:
        keys = self.keys.tolist() if isinstance(self.keys, np.ndarray) else self.keys
        padding: Any = self.table.padding_key
        return keys.index(padding) if padding is not None and padding in keys else None

    def verify(self) -> None:
        self.tensor.verify(self.dtype)
        row = self._padding_row()
        if row is not None and self.tensor.read(rows=slice(row, row + 1)).any():
            raise CheckpointError(
                f"row {row} is not zero, but its key {self.table.padding_key!r} is the table's padding key, "
                "which always reads as zeros; use a table without one"
            )

    def _pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """The first row's number and the rows of each block, less the padding row."""
        start, padding = 0, self._padding_row()
        for rows in self.tensor.blocks(self.dtype):
            if padding is not None and start <= padding < start + len(rows):
                yield start, rows[: padding - start]
                yield padding + 1, rows[padding + 1 - start :]
            else:
                yield start, rows
            start += len(rows)

    def apply(self) -> None:
        for start, rows in self._pieces():
            keys = self.keys[start : start + len(rows)]
            if len(rows):
                self.table.put(np.arange(keys.start, keys.stop) if isinstance(keys, range) else keys, rows)


Transfer = DenseTransfer | TableTransfer


def plan(
    target: Target,
    pairs: Entries,
    problems: Problems,
    payloads: bool,
    table_keys: Mapping[str, RowKeys],
    allow_changed_tables: bool,
) -> dict[str, Transfer]:
    """Checks all that can be checked without reading a tensor."""
    tables = [name for name, slot in target.slots.items() if isinstance(slot, TableParam)]
    if strangers := table_keys.keys() - tables:
        raise ValueError(f"table_keys names {some(strangers)}, but the model's stored tables are {tables}")
    transfers = {}
    for name, entry in pairs.items():
        slot, transfer = target.slots[name], None
        if not isinstance(slot, TableParam):
            transfer = _plan_dense(name, slot, entry, payloads, problems)
        elif not isinstance(entry.value, TableReference):
            keys = next((given for n, given in table_keys.items() if target.slots[n] is slot), None)
            transfer = _plan_table(name, slot.table, entry, keys, problems)
            # A program that loads at its start, and is run again to resume, would lose its training.
            if not allow_changed_tables and (rule := slot.table._open_table.rule):
                problems.add("Stored tables", name, f"{slot._label} has been trained by {rule}")
                problems.hints.append(
                    "To resume training, load only into a new table: `if len(table) == 0`. "
                    "To overwrite the trained rows, pass allow_changed_tables=True."
                )
        elif not allow_changed_tables:
            _check_reference(name, slot.table, entry.value, problems)
        if transfer is not None:
            transfers[name] = transfer
    return transfers


def _fits(
    name: str, entry: Entry, dtype: np.dtype, shape: object, same_shape: bool, problems: Problems
) -> bool:
    tensor = entry.value
    assert isinstance(tensor, Tensor)
    if isinstance(tensor, Unreadable):
        problems.add("Cannot be read", name, tensor.reason)
        return False
    if not same_shape:
        problems.mismatch("Wrong shape", name, entry, shape, tensor.shape)
    if not (same_kind := convertible(tensor.dtype, dtype)):
        problems.mismatch(
            "Wrong dtype", name, entry, f"{dtype} {shape}", f"{tensor.stored_as} {tensor.shape}"
        )
    return same_shape and same_kind


def _plan_dense(name: str, param: Param, entry: Entry, payloads: bool, problems: Problems) -> Transfer | None:
    tensor = entry.value
    if isinstance(tensor, TableReference):
        theirs = f"only a reference to the stored table {tensor.table!r}"
        problems.mismatch("Stored tables", name, entry, param.shape, theirs)
        return None
    # PyTorch had no 0-d tensors before 0.4, and still loads a single element into one.
    same_shape = tensor.shape == param.shape or (tensor.shape, param.shape) == ((1,), ())
    if tensor.shape[::-1] == param.shape != tensor.shape and len(tensor.shape) == 2:
        problems.hints.append("For weights that are stored as (in, out), pass transpose=nn.Linear.")
    if not _fits(name, entry, param.dtype, param.shape, same_shape, problems):
        return None
    try:
        param._check_writable()
    except ValueError as error:
        problems.add("Cannot be written", name, str(error))
    return DenseTransfer(param, tensor, entry.payload if payloads else None)


def _check_reference(name: str, table: Table, reference: TableReference, problems: Problems) -> None:
    if table.version != reference.version:
        problems.add(
            "Stored tables",
            name,
            f"the file was saved with table {reference.table!r} at version {reference.version}, "
            f"but table {table.name!r} in {table.store.path} is at version {table.version}",
        )
        problems.hints.append(
            "The rows have changed since the save. Open a snapshot of the store from that time, or to pair "
            "these weights with the present rows, call nn.load with allow_changed_tables=True."
        )


def _plan_table(
    name: str, table: Table, entry: Entry, keys: RowKeys | None, problems: Problems
) -> Transfer | None:
    tensor = entry.value
    assert isinstance(tensor, Tensor)
    if not _fits(name, entry, table.dtype, f"(any, {table.dim})", tensor.shape[1:] == (table.dim,), problems):
        return None
    if table.store.closed or table.store.readonly:
        problems.add("Cannot be written", name, f"its store {table.store.path} is closed or read-only")
    with problems.noting("Stored tables", name):
        return TableTransfer(table, tensor, _row_keys(table, keys, tensor.shape[0]))
    return None


def _row_keys(table: Table, given: RowKeys | None, count: int) -> RowKeys:
    keys: RowKeys
    if given is None:
        keys, kind = range(count), "int"
    elif isinstance(given, (str, dict, set)):
        cure = "; for a dict from keys to rows, pass sorted(d, key=d.get)" * isinstance(given, dict)
        raise CheckpointError(
            f"table_keys needs a list in the order of the rows, got a {type(given).__name__}{cure}"
        )
    elif len(given) != count:
        raise CheckpointError(f"table_keys has {len(given):,} keys for {count:,} rows")
    else:
        if all(isinstance(key, str) for key in given):
            keys, kind = [str(key) for key in given], "str"
        else:
            keys, kind = np.asarray(given), "int"
            if keys.dtype.kind not in "iu" or keys.ndim != 1 or int(keys.max()) >= 2**63:
                raise CheckpointError(
                    "table_keys must be all str or all int64; pass unsigned ids as ids.view(np.int64)"
                )
            keys = keys.astype(np.int64, copy=False)
        if repeats := count - len(set(keys) if isinstance(keys, list) else np.unique(keys)):
            raise CheckpointError(f"table_keys has {repeats:,} repeated keys, whose rows would be lost")
    if count and table.key_type not in (None, kind):
        raise CheckpointError(
            f"table {table.name!r} has {table.key_type} keys; give one for each row with table_keys="
        )
    return keys


def same_values(first: Tensor, second: Tensor, dtype: np.dtype) -> bool:
    if first is second:
        return True
    return first.shape == second.shape and all(
        np.array_equal(a, b, equal_nan=True)
        for a, b in zip(first.blocks(dtype), second.blocks(dtype), strict=True)
    )
