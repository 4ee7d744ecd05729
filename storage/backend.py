"""What `nn` and the importer use beyond the public interface."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from numpy.typing import DTypeLike

from storage.engine import access
from storage.engine.copying import Destination, copy_rows
from storage.engine.records import Records
from storage.engine.room import Demand, demand_of, make_room
from storage.file.drafts import drafting
from storage.file.temporary import TemporaryFolder
from storage.format.keys import KeyList, pack
from storage.format.types import LOCAL, RULE, VALUE, Column, PackedKeys, Record
from storage.inputs import limits, magic
from storage.inputs.elements import BY_NAME, BY_STORAGE, Element, convertible
from storage.inputs.errors import FileError, parsing, prefixed, printable, readable_size, some
from storage.inputs.files import Blob, File, Region
from storage.inputs.jsontext import looks_like_json, parse_object, read_json
from storage.inputs.npy import is_npz, read_npy, read_npz
from storage.inputs.safetensors import read_safetensors
from storage.inputs.tensors import Computed, InMemory, Strided, Tensor, Unreadable, sizes
from storage.inputs.zip_archive import Archive
from storage.loading import Load, building
from storage.rows.descriptors import (
    DAMAGED,
    NEEDS_ROOM,
    NOT_READY,
    NativeStore,
    NativeTable,
    SpecialKey,
    new_request,
)
from storage.rows.reading import close_table, copy_sources, find_rows, is_padding
from storage.rows.updates import begin_update, column_of, end_update, slot_bytes
from storage.search.ties import last_ties_of
from storage.store import Store
from storage.table import Table


@contextmanager
def importing(
    store: Store, name: str, dim: int, *, key_type: str, dtype: DTypeLike = "float32", replace: bool = False
) -> Iterator[Load]:
    """`Store.import_rows` as a block, for a caller that knows the table's shape and counts the duplicates."""
    with building(store._session, name, dim, key_type, dtype, replace) as load:
        yield load
    load.table = store.table(name)


def copy_table(source: Table, stores: Sequence[Store], owner: Destination | None = None) -> list[Table]:
    """Copies a table into other stores in bounded memory: values, optimizer state, counts and sightings.

    `owner(keys)` gives the number of the store for each key; without it there must be one store. A store
    that lacks the table gets one with the same settings, and in one that has it equal keys are replaced.
    So splitting is one call, and merging is one call per shard. Nothing is committed.
    """
    if owner is None and len(stores) != 1:
        raise ValueError(f"copying into {len(stores)} stores needs `owner`")
    copy_rows(source._open_table, [store._session for store in stores], owner)
    return [store.table(source.name) for store in stores]
