"""Modules as text."""

import math
from typing import Any

from nn.core import holders, tree
from nn.core.param import Buffer, Param


def _shape(entry: tree.Entry) -> tuple[int, ...]:
    return entry.shape if isinstance(entry, Param) else (len(entry.table), entry.table.dim)


def count(entry: tree.Entry) -> int:
    return math.prod(_shape(entry))


def columns(rows: list[list[str]], right: frozenset[int]) -> str:
    """Rows of cells as aligned text. The first row is the heading, and columns in `right` are set flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[k]) if k in right else cell.ljust(widths[k]) for k, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def table(entries: list[tuple[str, tree.Entry]]) -> str:
    rows = [["path", "shape", "dtype", "kind", "count", ""]]
    totals = {"trainable": 0, "frozen": 0, "in buffers": 0}
    for path, entry in entries:
        role = "in buffers" if isinstance(entry, Buffer) else "trainable" if entry.requires_grad else "frozen"
        totals[role] += count(entry)
        kind = "buffer" if isinstance(entry, Buffer) else entry.kind
        rows.append(
            [path, str(_shape(entry)), str(entry.dtype), kind, f"{count(entry):,}", role * (role == "frozen")]
        )
    return f"{columns(rows, frozenset([4]))}\n" + ", ".join(
        f"{total:,} {role}" for role, total in totals.items()
    )


def outline(module: Any, above: tuple[Any, ...] = ()) -> str:
    if any(module is other for other in above):
        return f"{type(module).__name__}(...)"
    values = {name: getattr(module, name) for name in getattr(module, "_shown", ())} | vars(module)
    settings = [
        f"{name}={value!r}"
        for name, value in values.items()
        if not name.startswith("_")
        and isinstance(value, int | float | str | tuple)
        and len(repr(value)) <= 30
    ]
    lines = [
        f"{path}: {outline(child, (*above, module))}".replace("\n", "\n  ")
        for path, child in _children(module, "")
    ]
    inner = "".join(f"\n  {line}" for line in lines) + ("\n" if lines else "")
    return f"{type(module).__name__}({', '.join(settings)}{inner})"


def _children(holder: Any, prefix: str, above: tuple[int, ...] = ()) -> list[tuple[str, Any]]:
    found = []
    for key, value in holders.items(holder):
        if isinstance(value, holders.ModuleBase):
            found.append((f"{prefix}{key}", value))
        elif isinstance(value, holders.CONTAINERS) and id(value) not in above:
            found += _children(value, f"{prefix}{key}.", (*above, id(value)))
    return found
