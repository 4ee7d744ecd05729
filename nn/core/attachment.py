"""Keeps dense Params in a store, in the same commits as its rows."""

import reprlib
from collections.abc import Callable

import storage
from ag.backend import critical
from nn.core import tree
from nn.core.holders import living_modules
from nn.core.module import Module
from nn.core.param import Param
from nn.core.stored import StoredParam, keep
from nn.core.table_param import TableParam
from storage.backend import Record

_MODEL = "attached:"  # Reserves a model's name. No record is written under it.


class _Attached:
    """A model under a name. At each commit it follows Params that were added, replaced or removed."""

    def __init__(self, model: Module, store: storage.Store, name: str) -> None:
        self.model, self._store, self._name = model, store, name
        self._kept: dict[str, StoredParam] = {}

    def extend(self, drop_unmatched: bool) -> None:
        """Keeps the Params at new paths. The stored value wins there, unlike over a Param that replaces one."""
        records, params = self._store._session.records, self._params()
        kept = {entry.param for entry in self._kept.values()}
        new = {key: p for key, p in params.items() if key not in self._kept and p not in kept}
        unmatched, fresh = sorted(self._unbound() - params.keys()), sorted(new.keys() - set(records.names()))
        if unmatched and fresh and not drop_unmatched and not self._store.readonly:
            raise ValueError(
                f"{self._store.path} has nothing for {reprlib.repr(fresh)}, while its {reprlib.repr(unmatched)} "
                "match no Param. If a layer was renamed, give it its old name. To delete the stored ones and start "
                "the others afresh, call nn.attach(model, store, drop_unmatched=True)"
            )
        if drop_unmatched:
            self._store._session.check_writable("drop unmatched Params")
        self._kept |= keep(self._store, new)
        if drop_unmatched:
            for key in unmatched:
                records.delete(key)

    def _unbound(self) -> set[str]:
        """The stored entries under the model's name that no Param has."""
        records = self._store._session.records
        return {
            key for key in records.names() if key.startswith(f"{self._name}.") and key not in records.bound
        }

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
        records, params, writes = self._store._session.records, self._params(), not self._store.readonly
        unbound = self._unbound()
        kept = {entry.param for entry in self._kept.values()}
        if late := sorted(key for key in unbound & params.keys() if params[key] not in kept):
            raise ValueError(
                f"{reprlib.repr(late)} joined the model after nn.attach, and would overwrite what {self._store.path} "
                "has under those names. Call nn.attach(model, store) again, which loads the stored values"
            )
        for key in [key for key, entry in self._kept.items() if params.get(key) is not entry.param]:
            if writes:
                records.delete(key)
            self._kept.pop(key).unbind()
        for key, param in params.items():
            if key not in self._kept and (param._store is None or param._store.closed):
                entry = StoredParam(param, self._store, key)
                entry.bind()
                self._kept[key] = entry
                if writes:
                    entry.save()
        if writes:
            records.unmatched[self._name] = sorted(unbound - params.keys())


def check_attached(layer: Module, store: storage.Store) -> None:
    """Raises if a model around the layer still has its initial weights, and the store has trained ones for it."""
    records = store._session.records
    stored = {key.partition(".")[2] for key in records.names() if key not in records.bound} - {""}
    if not stored:
        return
    for model in living_modules():
        members = tree.once(tree.walk(model))
        params = {path: each for path, each in members if isinstance(each, Param)}
        untouched = all(param._store is None and param._version() == 1 for param in params.values())
        if untouched and params.keys() & stored and any(each is layer for _, each in members):
            raise ValueError(
                f"{store.path} holds weights for this {type(model).__name__}, which still has its initial ones; "
                "call nn.attach(model, store). If it is another model, give it a name: nn.attach(model, store, name)"
            )


def has_attached_model(store: storage.Store) -> bool:
    return any(isinstance(owner, _Attached) for owner in list(store._session.records.bound.values()))


def is_attached(model: Module, store: storage.Store) -> bool:
    owners = list(store._session.records.bound.values())
    return any(isinstance(owner, _Attached) and owner.model is model for owner in owners)


def attached_model(store: storage.Store, name: str = "model") -> Module | None:
    bound = store._session.records.bound.get(_MODEL + name)
    return bound.model if isinstance(bound, _Attached) else None


def attach(model: Module, store: storage.Store, name: str = "model", *, drop_unmatched: bool = False) -> None:
    """Keeps every Param, buffer and payload of `model` in `store`, under `name` and its dotted path.

    Values that the store already has win. From then on `store.commit()` writes them with the rows, also those
    of Params that are added or replaced later, and deletes those that leave the model. On a read-only store a
    missing entry is an error, and `store.refresh()` moves Params and rows together.

    drop_unmatched: deletes what the store has under `name` and the model lacks. Without it those entries stay,
        and are an error if the model also has new Params, as after a layer was renamed.
    """
    if not isinstance(model, Module) or not isinstance(store, storage.Store):
        raise TypeError(
            f"attach takes a Module and a Store, got {type(model).__name__} and {type(store).__name__}"
        )
    if not isinstance(name, str) or not name:
        raise ValueError(f"attach: the name must be a str that is not empty, got {name!r}")
    for path, entry in tree.named_state(model):
        if (
            isinstance(entry, TableParam)
            and (own := entry.table.store) is not store
            and own._session.temporary
        ):
            raise ValueError(
                f"the rows of {path!r} are a deep copy's, which {store.path} would not keep. To copy a model "
                "and share its table, use copy.deepcopy(model, {id(table): table})"
            )
    records = store._session.records
    if bound := records.bound.get(_MODEL + name):
        if isinstance(bound, _Attached) and bound.model is model:
            with critical:
                bound.extend(drop_unmatched)
                return bound.save()
        raise ValueError(
            f"another model is attached to {store.path} as {name!r}. Reopen the store, or first give this one "
            "another name with nn.attach(model, store, name)"
        )
    if is_attached(model, store):
        raise ValueError(f"the model is already attached to {store.path} under another name than {name!r}")
    with critical:
        attached = _Attached(model, store, name)
        attached.extend(drop_unmatched)
        records.bind(_MODEL + name, attached)
