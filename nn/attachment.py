"""Keeps dense Params in a store, in the same commits as its rows."""

import warnings
from collections.abc import Callable

import storage
from ag.native import cell
from ag.native.critical import critical
from nn import tree
from nn.holders import holders_of
from nn.module import Module
from nn.param import Param
from nn.payload import Payload
from nn.sparse.table_param import TableParam
from storage.backend import Record, records_of

_VALUE, _STATE = "value", "state."
_MODEL = "attached:"  # Reserves a model's name. No record is written under it.


class _Kept:
    """One Param under one name. The store has it saved at each commit."""

    def __init__(self, param: Param, store: storage.Store, key: str) -> None:
        self.param, self._store, self._key = param, store, key
        self._saved = -1  # The Param's count of changes when the store last had its value.

    def check(self, record: Record) -> None:
        value, param = record.arrays.get(_VALUE), self.param
        if value is None or (value.shape, value.dtype) != (param.shape, param.dtype):
            found = "something else" if value is None else f"{value.dtype}{list(value.shape)}"
            raise ValueError(
                f"{self._key!r} is {param._plan.spec} here, but the store {self._store.path} has {found} under that "
                "name. Build the model as it was stored, or use another name or another store"
            )

    def prepare_load(self, record: Record) -> Callable[[], None]:
        self.check(record)
        payload = None
        if "label" in record.meta:
            data = {name.removeprefix(_STATE): x for name, x in record.arrays.items() if name != _VALUE}
            payload = Payload(record.meta["label"], record.meta["step"], data)
        memory = self.param._cell
        restore = memory.locked(lambda: self.param._prepare_restore(record.arrays[_VALUE], payload))

        def load() -> None:
            restore()
            self._saved = memory.words[cell.CHANGES]

        return lambda: memory.locked(load)

    def save(self) -> None:
        changes = self.param._cell.words[
            cell.CHANGES
        ]  # Read first, so that a change meanwhile is saved again.
        if changes == self._saved or self.param._stored_as != self._key:
            return
        value, payload = self.param._snapshot()
        record = Record({}, {_VALUE: value})
        if payload:
            record.meta.update(label=payload.label, step=payload.step)
            record.arrays.update({_STATE + name: x for name, x in payload.data.items()})
        records_of(self._store).write(self._key, record)
        self._saved = changes

    def bind(self) -> None:
        records_of(self._store).bind(self._key, self)
        self.param._store, self.param._stored_as = self._store, self._key
        Param._changed()

    def unbind(self) -> None:
        records_of(self._store).unbind(self._key)
        self.param._store = self.param._stored_as = None
        Param._changed()


def _keep(store: storage.Store, params: dict[str, Param]) -> dict[str, _Kept]:
    """Binds all of them, with their stored values where there are some. After an error nothing has changed."""
    if not isinstance(store, storage.Store):
        raise TypeError(f"expected a storage.Store, got {type(store).__name__}")
    records = records_of(store)
    kept = {key: _Kept(param, store, key) for key, param in params.items()}
    for key, param in params.items():
        if param._store is not None and not param._store.closed:
            raise ValueError(
                f"{key!r} is already kept in the store {param._store.path}; close that one first"
            )
        if key in records.bound:
            raise ValueError(f"the name {key!r} is already in use in the store {store.path}; choose another")
        if (record := records.read(key)) is not None:
            kept[key].check(record)
        elif store.readonly:
            error = tree.no_such(f"entry of the read-only store {store.path}", key, records.names())
            raise KeyError(f"{error.args[0]}. Was the model attached, under this name, when it was trained?")
    with store.hold():
        for key, entry in kept.items():
            if (record := records.read(key)) is not None:  # Read again, so as not to hold the model twice.
                entry.prepare_load(record)()
            entry.bind()
    return kept


def keep_named(param: Param, store: storage.Store) -> None:
    if not param.name:
        raise ValueError("a Param needs a name to be kept in a store")
    _keep(store, {param.name: param})


class _Attached:
    """A model under a name. At each commit it follows Params that were added or replaced."""

    def __init__(self, model: Module, store: storage.Store, name: str) -> None:
        self.model, self._store, self._name = model, store, name
        self._kept: dict[str, _Kept] = {}
        self.extend()

    def extend(self) -> None:
        """Keeps the Params at new paths. The stored value wins there, unlike over a Param that replaces one."""
        kept = {entry.param for entry in self._kept.values()}
        new = {key: p for key, p in self._params().items() if key not in self._kept and p not in kept}
        names = set(records_of(self._store).names()) if new else set()
        self._kept |= _keep(self._store, new)
        unused = sorted(key for key in names - self._kept.keys() if key.startswith(f"{self._name}."))
        if unused and (fresh := sorted(new.keys() - names)):
            warnings.warn(
                f"{self._store.path} has nothing for {', '.join(fresh[:4])}, which start afresh, while its "
                f"{', '.join(unused[:4])} match no Param. If a layer was renamed, give it its old name",
                stacklevel=4,
            )

    def _params(self) -> dict[str, Param]:
        """By key, without those that the store has under another name."""
        own = {entry.param for entry in self._kept.values()}
        # A tied Param goes under the path that sorts first, whatever order the attributes are set in.
        pairs = sorted(tree.named_state(self.model), key=lambda pair: pair[0])
        return {
            f"{self._name}.{path}": entry
            for path, entry in tree.once(pairs)
            if isinstance(entry, Param) and (entry._store is not self._store or entry in own)
        }

    def prepare_load(self, record: Record) -> Callable[[], None]:
        return lambda: None

    def save(self) -> None:
        params = self._params()
        for key in [key for key, entry in self._kept.items() if params.get(key) is not entry.param]:
            self._kept.pop(key).unbind()
        for key, param in params.items():
            if key not in self._kept and (param._store is None or param._store.closed):
                entry = _Kept(param, self._store, key)
                entry.bind()
                self._kept[key] = entry
                if not self._store.readonly:
                    entry.save()


def warn_if_left_unattached(entry: TableParam) -> None:
    """Serving trained rows through layers that still have their random weights gives nonsense, and no error."""
    store = entry.table.store
    stored = {key.partition(".")[2] for key in records_of(store).names()}
    for model in holders_of([entry]) if stored else ():
        params = {
            path: param for path, param in tree.once(tree.named_state(model)) if isinstance(param, Param)
        }
        untouched = all(p._store is None and p._cell.words[cell.CHANGES] == 1 for p in params.values())
        if params and untouched and params.keys() <= stored:
            return warnings.warn(
                f"{store.path} holds weights for this {type(model).__name__}, which still has its initial ones; "
                "call nn.attach(model, store)",
                stacklevel=2,
            )


def is_attached(model: Module, store: storage.Store) -> bool:
    owners = list(records_of(store).bound.values())
    return any(isinstance(owner, _Attached) and owner.model is model for owner in owners)


def attach(model: Module, store: storage.Store, name: str = "model") -> None:
    """Keeps every Param, buffer and payload of `model` in `store`, under `name` and its dotted path.

    Values that the store already has win. From then on `store.commit()` writes them with the rows, also those
    of Params that are added or replaced later. On a read-only store a missing entry is an error, and
    `store.refresh()` moves Params and rows together.
    """
    if not isinstance(model, Module) or not isinstance(store, storage.Store):
        raise TypeError(
            f"attach takes a Module and a Store, got {type(model).__name__} and {type(store).__name__}"
        )
    if not isinstance(name, str) or not name:
        raise ValueError(f"attach: the name must be a str that is not empty, got {name!r}")
    records = records_of(store)
    if bound := records.bound.get(_MODEL + name):
        if isinstance(bound, _Attached) and bound.model is model:
            with critical:
                bound.extend()
                return bound.save()
        raise ValueError(
            f"another model is attached to {store.path} as {name!r}; pass another name, or reopen the store"
        )
    if is_attached(model, store):
        raise ValueError(f"the model is already attached to {store.path} under another name than {name!r}")
    with critical:
        records.bind(_MODEL + name, _Attached(model, store, name))
