"""Keys whose text is no longer kept, though files of changes must still carry their deletion.

A fingerprint stands for such a key: 32 bits of its hash, by which a copy picks candidates among its own keys, and
96 bits of its BLAKE2b digest, which settle the matter.
"""

import hashlib
from collections.abc import Iterator

import numpy as np

from ag.native.hashes import mix
from ag.native.threads.signals import check_interrupt
from storage.engine import access, history
from storage.engine.open_table import KEYSPACES, OpenTable
from storage.engine.session import Session
from storage.format import keys as key_forms
from storage.format.keys import HashedKeys
from storage.format.types import Record

_WORDS = 4  # Of uint32, in a fingerprint.


def _hashes(keys: HashedKeys) -> np.ndarray:
    return np.asarray(mix(keys.tags) >> np.uint64(32), np.uint32)


def _fingerprints(keys: HashedKeys) -> np.ndarray:
    data = keys.data.data
    texts = (data[at : at + n] for at, n in keys.spans.tolist()) if len(keys.spans) else keys.tags[:, None]
    digests = b"".join(hashlib.blake2b(text, digest_size=4 * (_WORDS - 1)).digest() for text in texts)
    return np.column_stack([_hashes(keys), np.frombuffer(digests, np.uint32).reshape(-1, _WORDS - 1)])


def fingerprints_in(entries: list[Record], table: str) -> np.ndarray:
    found = [entry.arrays[name] for entry in entries if (name := f"erased {table}") in entry.arrays]
    return np.unique(np.concatenate([np.empty((0, _WORDS), np.uint32), *found]), axis=0)


def erased_history(reader: Session) -> Iterator[Record]:
    """The entries of the history, with fingerprints in place of the keys that have no row now."""
    entries = list(history.entries(reader.view, history.pages_of(reader.manifest)))
    # From before this entry on, a file of changes has all of the table, and needs no keys.
    last_whole = {
        name: number
        for number, entry in enumerate(entries)
        for name, updates in entry.meta["tables"].items()
        if updates is None
    }
    for number, entry in enumerate(entries):
        check_interrupt()
        arrays: dict[str, np.ndarray] = {}
        for name in entry.meta["tables"]:
            with reader.lock().exclusive:
                table = reader.rows(name) if number > last_whole.get(name, -1) else None
            if table is None:
                continue
            erased = fingerprints_in([entry], name)
            if (keys := history.listed_keys(entry, name)) is not None:
                present = access.contains(table, keys)
                erased = np.concatenate([erased, _fingerprints(keys.take(~present))])
                if present.any():
                    arrays |= history.key_arrays(keys.take(present), name)
            if len(erased):
                arrays[f"erased {name}"] = erased
        yield Record(entry.meta, arrays)


def delete_by_fingerprints(table: OpenTable, fingerprints: np.ndarray) -> None:
    """It has to read all of the table's keys."""
    if fingerprints.dtype != np.uint32 or fingerprints.shape[1:] != (_WORDS,):
        raise ValueError(f"its fingerprints are {fingerprints.dtype}{list(fingerprints.shape)}")
    hashes, wanted, found = np.sort(fingerprints[:, 0]), set(map(bytes, fingerprints)), []
    for part in KEYSPACES:
        for batch in table.scan(part, columns=0)[1]:
            check_interrupt()
            own = _hashes(batch.keys)
            candidates = batch.keys.take(hashes.searchsorted(own, "right") > hashes.searchsorted(own))
            matches = np.array([bytes(each) in wanted for each in _fingerprints(candidates)], np.bool_)
            found.append(key_forms.concatenate([candidates.take(matches)]))
    if found:
        access.delete(table, key_forms.concatenate(found))
