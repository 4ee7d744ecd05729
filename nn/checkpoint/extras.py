"""What `save` records beside a state dict: ties, references to stored tables, and optimizer payloads."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from nn.checkpoint.errors import CheckpointError
from storage.backend import parse_object

METADATA_KEY = "threadgrad"
_VERSION = 1


@dataclass(frozen=True)
class TableReference:
    table: str
    version: str


@dataclass(frozen=True)
class PayloadReference:
    label: str
    step: int
    arrays: dict[str, str]  # It maps the optimizer's name for each array to its name in the file.


@dataclass
class Extras:
    # It maps each name that is left out to the one that is kept.
    tied: dict[str, str] = field(default_factory=dict)
    tables: dict[str, TableReference] = field(default_factory=dict)
    payloads: dict[str, PayloadReference] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)})

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any]) -> Self:
        text = metadata.get(METADATA_KEY)
        if not isinstance(text, str):
            return cls()
        match parse_object(text, f"the {METADATA_KEY} metadata"):
            case {"version": int(version)} if version > _VERSION:
                raise CheckpointError(
                    f"the file has format version {version}, and this release reads up to {_VERSION}; "
                    "upgrade threadgrad"
                )
            case {"tied": dict(tied), "tables": dict(tables), "payloads": dict(payloads)} if _all_text(tied):
                return cls(
                    tied,
                    {name: _table(entry) for name, entry in tables.items()},
                    {name: _payload(entry) for name, entry in payloads.items()},
                )
        raise damaged()


def damaged() -> CheckpointError:
    return CheckpointError(f"the {METADATA_KEY} metadata is damaged")


def _all_text(mapping: dict[str, Any]) -> bool:
    return all(isinstance(value, str) for value in mapping.values())


def _table(entry: Any) -> TableReference:
    match entry:
        case {"table": str(table), "version": str(version)}:
            return TableReference(table, version)
    raise damaged()


def _payload(entry: Any) -> PayloadReference:
    match entry:
        case {"label": str(label), "step": int(step), "arrays": dict(arrays)}:
            if 0 <= step < 2**62 and _all_text(arrays):
                return PayloadReference(label, step, arrays)
    raise damaged()
