"""What a load can draw on, whether from a file or from a mapping in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nn.checkpoint.contents import below, join
from nn.checkpoint.errors import CheckpointError, prefixed
from nn.checkpoint.extras import Extras, TableReference, damaged
from nn.checkpoint.reader import Checkpoint
from nn.checkpoint.target import Target
from nn.core.param import numbers_of
from nn.core.table_param import VERSION_SUFFIX, TableParam
from storage.backend import FileError, InMemory, Tensor, Unreadable, limits


class SavedPayload(NamedTuple):
    label: str
    step: int
    arrays: dict[str, Tensor]


@dataclass(frozen=True)
class Entry:
    origin: str  # Renaming leaves this name alone, so that errors can say what the file calls it.
    value: Tensor | TableReference
    payload: SavedPayload | None = None
    spare: bool = False  # A spare entry is another name for a tied weight, which the model need not have.


Entries = dict[str, Entry]


@dataclass
class LoadSource:
    label: str
    entries: Entries
    groups: list[str] = field(default_factory=list)
    # A state dict in memory need not mention stored tables, which then keep their rows.
    covers_tables: bool = True


def under(entries: Entries, key: str) -> Entries:
    return {rest: entry for name, entry in entries.items() if (rest := below(name, key)) is not None}


def versions_as_references(entries: Entries, target: Target) -> None:
    """Turns the number that `state_dict` has for a stored table into the reference that `save` would write."""
    for name, slot in target.slots.items():
        key = name + VERSION_SUFFIX
        if not isinstance(slot, TableParam) or key not in entries or key in target.slots:
            continue
        origin, number = entries[key].origin, entries.pop(key).value
        if name in entries:  # The rows themselves have been added.
            continue
        version = "unknown"  # Arithmetic on a whole state dict, as in an average, leaves no version.
        if isinstance(number, Tensor) and number.dtype == np.int64 and number.shape == ():
            version = number.read().astype("<i8").tobytes().hex()
        entries[name] = Entry(origin, TableReference(slot.table.name, version))


def source_of(state: Mapping[str, Any]) -> LoadSource:
    if isinstance(state, Checkpoint):
        with prefixed(state.path):
            return _from_file(state)
    source = LoadSource("the state dict", {}, covers_tables=False)
    _add_mapping(source, state, "", 0)
    return source


def _from_file(checkpoint: Checkpoint) -> LoadSource:
    contents, key, chosen = checkpoint._whole, checkpoint._key, checkpoint._contents
    extras, tensors = Extras.from_metadata(contents.metadata), dict(contents.tensors)
    payloads = {}
    for name, saved in extras.payloads.items():
        if not all(stored in tensors for stored in saved.arrays.values()):
            raise damaged()
        arrays = {key: contents.tensors[stored] for key, stored in saved.arrays.items()}
        payloads[name] = SavedPayload(saved.label, saved.step, arrays)
        for stored in set(saved.arrays.values()):
            del tensors[stored]
    entries = {name: Entry(name, tensor, payloads.get(name)) for name, tensor in tensors.items()}
    entries |= {name: Entry(name, reference) for name, reference in extras.tables.items()}
    for alias, name in extras.tied.items():
        if name not in entries or alias in entries:
            raise damaged()
        entries[alias] = Entry(name, entries[name].value, entries[name].payload, spare=True)
    return LoadSource(str(checkpoint.path), under(entries, key), chosen.groups)


def _add_mapping(source: LoadSource, state: Mapping[Any, Any], path: str, depth: int) -> None:
    if depth > limits.NESTING:
        raise CheckpointError(f"the state dict is nested more than the limit of {limits.NESTING} deep")
    for key, value in state.items():
        name = join(path, str(key))
        if isinstance(value, Mapping):
            source.groups.append(name)
            _add_mapping(source, value, name, depth + 1)
        elif name in source.entries:
            raise CheckpointError(f"two arrays in the state dict have the dotted name {name!r}")
        else:
            source.entries[name] = Entry(name, _in_memory(name, value))


def _in_memory(name: str, value: Any) -> Tensor:
    try:
        tensor = InMemory(as_array(name, value))
    except FileError as error:  # It may be metadata that nobody asks for.
        return Unreadable(type(value).__name__, str(error))
    if "float8" in (stored_as := str(getattr(value, "dtype", ""))):  # It was widened, and may have a scale.
        tensor.stored_as = stored_as.removeprefix("torch.")
    return tensor


def as_array(name: str, value: Any) -> np.ndarray:
    """An array from a Param, a PyTorch tensor or anything else that NumPy takes."""
    try:
        if hasattr(value, "cpu"):
            value = value.detach().cpu()
            value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
            return value.numpy(force=True)
        return np.asarray(numbers_of(value))
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{name!r} is not an array ({error})") from error
