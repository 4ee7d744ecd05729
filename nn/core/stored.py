"""A Param as a record in a store."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

import storage
from ag.backend import Trainable
from nn.core.errors import no_such
from nn.core.payload import Payload
from nn.core.share import Share
from storage.backend import RULE, VALUE, Record

if TYPE_CHECKING:
    from nn.core.param import Param

_STATE = "state."
_SHARE = "share"  # A record with this in its `meta` has only one rank's rows.


def share_in(record: Record) -> Share | None:
    return Share(**record.meta[_SHARE]) if _SHARE in record.meta else None


def cut(record: Record, share: Share) -> Record:
    """One rank's part of a whole Param."""
    arrays = share.cut(record.arrays, record.arrays[VALUE].shape)
    return Record({**record.meta, _SHARE: share._asdict()}, arrays)


def joined(records: Sequence[Record], rows: int) -> Record:
    """A whole Param, from each rank's record. A rank that has not committed since a split still has all rows."""
    shares = Share(0, len(records), rows).of_all_ranks()
    parts = [
        each if share_in(each) else cut(each, share) for each, share in zip(records, shares, strict=True)
    ]
    # A payload that only some ranks have, as after replace_value on one of them, is of no use.
    names = set.intersection(*(set(part.arrays) for part in parts))
    first, has_payload = parts[0], all(RULE in part.meta for part in parts)
    arrays = {
        name: np.concatenate([part.arrays[name] for part in parts])
        if x.shape == first.arrays[VALUE].shape
        else x
        for name, x in first.arrays.items()
        if name in names
    }
    return Record({key: x for key, x in first.meta.items() if key != _SHARE and has_payload}, arrays)


class StoredParam:
    """One Param under one name. The store has it saved at each commit."""

    def __init__(self, param: "Param", store: storage.Store, key: str) -> None:
        self.param, self._store, self._key = param, store, key
        self._saved = -1  # The Param's count of changes when the store last had its value.

    def check(self, record: Record) -> Record:
        """Gives what the Param needs of the record. A share can take its rows from a whole Param."""
        value, param, share = record.arrays.get(VALUE), self.param, self.param._share
        if share and not share_in(record) and value is not None and value.shape[:1] == (share.rows,):
            return self.check(cut(record, share))
        if value is None or (value.shape, value.dtype, share_in(record)) != (param.shape, param.dtype, share):
            found = "something else" if value is None else _form(value.dtype, value.shape, share_in(record))
            raise ValueError(
                f"{self._key!r} is {_form(param.dtype, param.shape, share)} here, and {found} there"
            )
        return record

    def prepare_load(self, record: Record) -> Callable[[], None]:
        is_cut = self.param._share != share_in(record)
        record = self.check(record)
        payload = None
        if RULE in record.meta:
            data = {name.removeprefix(_STATE): x for name, x in record.arrays.items() if name != VALUE}
            payload = Payload(record.meta[RULE], record.meta["step"], data)
        memory = self.param._cell
        restore = memory.locked(lambda: self.param._prepare_restore(record.arrays[VALUE], payload))

        def load() -> None:
            restore()
            self._saved = -1 if is_cut and not self._store.readonly else memory.native.changes

        return lambda: memory.locked(load)

    def save(self) -> None:
        # This is read first, so that a change meanwhile is saved again.
        changes = self.param._cell.native.changes
        if changes == self._saved or self.param._stored_as != self._key:
            return
        value, payload = self.param._snapshot()
        record = Record({_SHARE: share._asdict()} if (share := self.param._share) else {}, {VALUE: value})
        if payload:
            record.meta.update({RULE: payload.label, "step": payload.step})
            record.arrays.update({_STATE + name: x for name, x in payload.data.items()})
        self._store._session.records.write(self._key, record)
        self._saved = changes

    def bind(self) -> None:
        self._store._session.records.bind(self._key, self, required=True)
        self.param._store, self.param._stored_as = self._store, self._key
        Trainable._start_generation()

    def unbind(self) -> None:
        self._store._session.records.unbind(self._key)
        self.param._store = self.param._stored_as = None
        Trainable._start_generation()


def _form(dtype: np.dtype, shape: tuple[int, ...], share: Share | None) -> str:
    return f"a SplitLinear's share of {dtype}{[share.rows, *shape[1:]]}" if share else f"{dtype}{list(shape)}"


def keep(store: storage.Store, params: dict[str, "Param"]) -> dict[str, StoredParam]:
    """Binds all of them, with their stored values where there are some. After an error nothing has changed."""
    if not isinstance(store, storage.Store):
        raise TypeError(f"expected a storage.Store, got {type(store).__name__}")
    records = store._session.records
    kept = {key: StoredParam(param, store, key) for key, param in params.items()}
    for key, param in params.items():
        if param._store is not None and not param._store.closed:
            raise ValueError(
                f"{key!r} is already kept in the store {param._store.path}; close that one first"
            )
        if key in records.bound:
            raise ValueError(f"the name {key!r} is already in use in the store {store.path}; choose another")
        if (record := records.read(key)) is not None:
            try:
                kept[key].check(record)
            except ValueError as error:
                raise ValueError(
                    f"the store {store.path} does not fit: {error}. "
                    "Build the model as it was stored, or use another name or another store"
                ) from None
        elif store.readonly:
            missing = no_such(f"entry of the read-only store {store.path}", key, records.names())
            raise KeyError(
                f"{missing.args[0]}. Was the model attached, under this name, when it was trained?"
            )
    with store.hold():
        for key, entry in kept.items():
            if (record := records.read(key)) is not None:  # Read again, so as not to hold the model twice.
                entry.prepare_load(record)()
            entry.bind()
    return kept
