"""Gives a dotted name to each tensor in an unpickled state dict, training checkpoint or whole model."""

from collections.abc import Iterable
from typing import Any

from nn.checkpoint.contents import Contents, join
from nn.checkpoint.errors import CheckpointError, prefixed
from nn.checkpoint.formats.torch_objects import ORDERED_DICT, SETS, UNDERSTOOD, as_tensor
from nn.checkpoint.formats.unpickle import StandIn, safe_key
from storage.backend import Strided, Tensor, limits

# These are the names below a value. None marks a container that could be a whole model's weights.
_Entries = list[tuple[str, Tensor | None]]
_PLAIN = (str, int, float, bool, type(None))


def contents_of(root: Any, names: list[str], format: str) -> Contents:
    contents = Contents(format, {}, stand_ins=[name for name in names if name not in UNDERSTOOD])
    for name, tensor in _Walk().entries(root):
        if tensor is None:
            contents.groups.append(name)
        elif name in contents.tensors:
            raise CheckpointError(f"two tensors have the dotted name {name!r}")
        else:
            contents.tensors[name] = tensor
    contents.groups = [name for name in dict.fromkeys(contents.groups) if name]
    repeated = sum(t.repeated_bytes for t in contents.tensors.values() if isinstance(t, Strided))
    if repeated > limits.EXPANSION_BYTES:
        raise CheckpointError(
            f"its expanded tensors declare {repeated:,} bytes more than are stored; "
            f"the limit is {limits.EXPANSION_BYTES:,}"
        )
    if (top := _items(root)) is not None:
        contents.metadata = {k: v for k, v in top.items() if type(k) is str and type(v) in _PLAIN}
    return contents


def _items(value: Any) -> dict[Any, Any] | None:
    items = value.items if isinstance(value, StandIn) else value
    return items if type(items) is dict else None


def _label(key: Any, position: int) -> str:
    return str(key) if type(key) in _PLAIN else f"<{position}>"


def _is_module(state: Any) -> bool:
    items = _items(state)
    return items is not None and "_parameters" in items and "_modules" in items


class _Walk:
    """Visits each container once, however often it is shared, and counts the work against the limits."""

    def __init__(self) -> None:
        self._seen: dict[int, _Entries] = {}
        self._path: list[str] = []
        self._names = self._name_bytes = self._steps = 0

    def entries(self, value: Any, label: str = "") -> _Entries:
        if type(value) not in (dict, list, tuple, StandIn):
            return []
        if id(value) not in self._seen:
            if len(self._path) > limits.NESTING:
                raise CheckpointError(f"the pickle is nested more than the limit of {limits.NESTING} deep")
            self._seen[id(value)] = []  # A reference back to this value finds nothing, which ends a cycle.
            self._path.append(label[:200])
            self._seen[id(value)] = self._record(value) if isinstance(value, StandIn) else self._plain(value)
            self._path.pop()
        return self._seen[id(value)]

    def _plain(self, value: Any) -> _Entries:
        return self._gather(value.items() if type(value) is dict else enumerate(value))

    def _record(self, record: StandIn) -> _Entries:
        with prefixed(f"tensor {'.'.join(filter(None, self._path))!r}"):
            if (tensor := as_tensor(record)) is not None:
                return [("", tensor)]
        if _is_module(record.state):
            return self._module(_items(record.state) or {})
        children = [*record.items.items(), *enumerate(record.elements)]
        if record.maker == ORDERED_DICT:
            match record.args:
                case (list(pairs),):  # Python 2 passed the items as a list of pairs.
                    self._step(len(pairs))
                    children += [
                        (safe_key(p[0]), p[1]) for p in pairs if type(p) in (list, tuple) and len(p) == 2
                    ]
        elif record.state is not None:
            children.append(("", record.state))
        elif not children:
            children.append(("", record.args))  # A named tuple keeps its items there.
        return self._gather(children)

    def _module(self, state: dict[Any, Any]) -> _Entries:
        """What `state_dict()` would list: no plain attributes, hooks or buffers that are not persistent."""
        transient = []
        match state.get("_non_persistent_buffers_set"):
            case StandIn(maker=maker, args=args, elements=elements) if maker in SETS:
                transient = args[0] if args and type(args[0]) is list else elements
        buffers = self.entries(state.get("_buffers"))
        self._step(len(transient) + len(buffers))
        hidden = {name for name in transient if type(name) is str}
        found = [
            *self.entries(state["_parameters"]),
            *(entry for entry in buffers if entry[0] not in hidden),
            *self.entries(state["_modules"]),
        ]
        self._step(len(found))
        tensors: _Entries = [entry for entry in found if entry[1] is not None]
        return [("", None), *tensors] if tensors else []

    def _gather(self, children: Iterable[tuple[Any, Any]]) -> _Entries:
        found: _Entries = []
        for position, (key, child) in enumerate(children):
            if type(child) in _PLAIN:
                continue
            label = _label(key, position)
            for name, tensor in self.entries(child, label):
                self._names += 1
                self._name_bytes += len(label) + len(name)
                if self._names > limits.NAMES or self._name_bytes > limits.NAME_BYTES:
                    raise CheckpointError(
                        f"the pickle spells out more than the limit of {limits.NAMES:,} names, "
                        f"or of {limits.NAME_BYTES:,} bytes of names"
                    )
                found.append((join(label, name), tensor))
        return [("", None), *found] if found else []

    def _step(self, count: int) -> None:
        """Counts work on a container that many records may share."""
        self._steps += count
        if self._steps > limits.PICKLE_INSTRUCTIONS:
            raise CheckpointError(
                f"the pickle repeats more than the limit of {limits.PICKLE_INSTRUCTIONS:,} items"
            )
