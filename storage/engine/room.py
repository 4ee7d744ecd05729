"""Opens tables for changes by kernels, with room in the cache for the keys that those have."""

from collections.abc import Sequence
from typing import NamedTuple

from ag.sparse.requests import RequestHeader, spans_of
from storage.engine.open_table import OpenTable
from storage.rows.budget import Need, check_key_length


class Demand(NamedTuple):
    table: OpenTable
    keys: int
    text: int | None  # It counts the bytes of string keys, and is None for integers.


def demand_of(table: OpenTable, request: RequestHeader) -> Demand:
    """What a request that is still in memory asks of a table."""
    count = request.key_count
    if not request.spans:
        return Demand(table, count, None)
    lengths = spans_of(request)["length"]
    check_key_length(table.what, lengths.max())
    return Demand(table, count, int(lengths.sum()))


def make_room(demands: Sequence[Demand]) -> None:
    """For tables of one store, all at once even if they exceed its cache. Nothing changes that a lookup could show."""
    session = demands[0].table.session
    with session.lock().exclusive:
        needs = []
        for table, keys, text in demands:
            table.check_writable()
            for part in ("rows", "sightings") if table.settings.admit_after > 1 else ("rows",):
                keyspace = table.keyspace_for(text is not None, part)
                keyspace.loaded_directory()
                needs.append(Need(keyspace, keys, text or 0))
        session.budget.reserve(needs, recurring=True)
        for table, _, _ in demands:
            table.descriptor.open_for_changes(table.settings, table.keyspaces)
