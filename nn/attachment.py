"""Keeps dense Params in a store, in the same commits as its rows."""

import warnings
from collections.abc import Callable

import storage
from ag.backend import critical, impl_of
from nn.core import tree
from nn.core.holders import holders_of
from nn.core.module import Module
from nn.core.param import Param
from nn.core.param_impl import ParamImpl
from nn.core.stored import StoredParam, keep
from nn.core.table_param import TableParam
from storage.backend import Record, records_of

_MODEL = "attached:"  # Reserves a model's name. No record is written under it.


class _Attached:
    """A model under a name. At each commit it follows Params that were added or replaced."""

    def __init__(self, model: Module, store: storage.Store, name: str) -> None:
        self.model, self._store, self._name = model, store, name
        self._kept: dict[str, StoredParam] = {}
        self.extend()

    def extend(self) -> None:
        """Keeps the Params at new paths. The stored value wins there, unlike over a Param that replaces one."""
        kept = {entry.param for entry in self._kept.values()}
        new = {key: p for key, p in self._params().items() if key not in self._kept and p not in kept}
        names = set(records_of(self._store).names()) if new else set()
        self._kept |= keep(self._store, new)
        unused = sorted(key for key in names - self._kept.keys() if key.startswith(f"{self._name}."))
        if unused and (fresh := sorted(new.keys() - names)):
            warnings.warn(
                f"{self._store.path} has nothing for {', '.join(fresh[:4])}, which start afresh, while its "
                f"{', '.join(unused[:4])} match no Param. If a layer was renamed, give it its old name",
                stacklevel=4,
            )

    def _params(self) -> dict[str, ParamImpl]:
        """By key, without those that the store has under another name."""
        own = {entry.param for entry in self._kept.values()}
        # A tied Param goes under the path that sorts first, whatever order the attributes are set in.
        pairs = sorted(tree.named_state(self.model), key=lambda pair: pair[0])
        return {
            f"{self._name}.{path}": impl_of(entry)
            for path, entry in tree.once(pairs)
            if isinstance(entry, Param) and (impl_of(entry).store is not self._store or impl_of(entry) in own)
        }

    def prepare_load(self, record: Record) -> Callable[[], None]:
        return lambda: None

    def save(self) -> None:
        params = self._params()
        for key in [key for key, entry in self._kept.items() if params.get(key) is not entry.param]:
            self._kept.pop(key).unbind()
        for key, param in params.items():
            if key not in self._kept and (param.store is None or param.store.closed):
                entry = StoredParam(param, self._store, key)
                entry.bind()
                self._kept[key] = entry
                if not self._store.readonly:
                    entry.save()


def warn_if_left_unattached(entry: TableParam) -> None:
    """Serving trained rows through layers that still have their random weights gives nonsense, and no error."""
    store = entry.table.store
    stored = {key.partition(".")[2] for key in records_of(store).names()}
    for model in holders_of([impl_of(entry)]) if stored else ():
        params = {
            path: param for path, param in tree.once(tree.named_state(model)) if isinstance(param, Param)
        }
        untouched = all(p.store is None and p.version() == 1 for p in map(impl_of, params.values()))
        if params and untouched and params.keys() <= stored:
            return warnings.warn(
                f"{store.path} holds weights for this {type(model).__name__}, which still has its initial ones; "
                "call nn.attach(model, store)",
                stacklevel=2,
            )


def is_attached(model: Module, store: storage.Store) -> bool:
    owners = list(records_of(store).bound.values())
    return any(isinstance(owner, _Attached) and owner.model is model for owner in owners)


def attached_model(store: storage.Store, name: str = "model") -> Module | None:
    bound = records_of(store).bound.get(_MODEL + name)
    return bound.model if isinstance(bound, _Attached) else None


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
            f"another model is attached to {store.path} as {name!r}. Reopen the store, or first give this one "
            "another name with nn.attach(model, store, name)"
        )
    if is_attached(model, store):
        raise ValueError(f"the model is already attached to {store.path} under another name than {name!r}")
    with critical:
        records.bind(_MODEL + name, _Attached(model, store, name))
