"""Opens tables for changes by kernels, with room in the cache for the keys that those have."""

from collections.abc import Sequence
from typing import NamedTuple

from storage.engine.table_rows import Rows
from storage.rows.budget import Need, check_key_length
from storage.rows.descriptors import RequestHeader, spans_of


class Demand(NamedTuple):
    rows: Rows
    keys: int
    text: int | None  # It counts the bytes of string keys, and is None for integers.


def demand_of(rows: Rows, request: RequestHeader) -> Demand:
    """What a request that is still in memory asks of a table."""
    count = request.key_count
    if not request.spans:
        return Demand(rows, count, None)
    lengths = spans_of(request)["length"]
    check_key_length(rows.what, lengths.max())
    return Demand(rows, count, int(lengths.sum()))


def make_room(demands: Sequence[Demand]) -> None:
    """For tables of one store, all at once even if they exceed its cache. Nothing changes that a lookup could show."""
    session = demands[0].rows.session
    with session.lock().exclusive:
        needs = []
        for rows, keys, text in demands:
            rows.check_writable()
            for part in ("rows", "sightings") if rows.settings.admit_after > 1 else ("rows",):
                keyspace = rows.keyspace_for(text is not None, part)
                keyspace.loaded_directory()
                needs.append(Need(keyspace, keys, text or 0))
        session.budget.reserve(needs, recurring=True)
        for rows, _, _ in demands:
            rows.descriptor.open_for_changes(rows.settings, rows.keyspaces)
