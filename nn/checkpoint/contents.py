"""What the reader of any format returns."""

from dataclasses import dataclass, field
from typing import Any

from nn.checkpoint.errors import CheckpointError, some
from storage.backend import Tensor


@dataclass
class Contents:
    format: str
    tensors: dict[str, Tensor]
    # These name the nested containers that might be a model's weights, such as "state_dict".
    groups: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    # The pickle names these classes and functions, and each got a stand-in.
    stand_ins: list[str] = field(default_factory=list)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def below(name: str, key: str) -> str | None:
    """The rest of a dotted name under `key`, or None if it lies elsewhere."""
    if not key:
        return name
    return name[len(key) + 1 :] if name == key or name.startswith(key + ".") else None


def no_such_key(key: str, names: list[str], groups: list[str]) -> CheckpointError:
    candidates = groups or dict.fromkeys(name.partition(".")[0] for name in names)
    advice = f"the candidates are {some(candidates, 20)}" if candidates else "the file has no tensors"
    return CheckpointError(f"there are no tensors under the key {key!r}; {advice}")
