"""Turns shards into one store, and a store or shards into shards for any number of ranks. Neither needs MPI."""

import contextlib
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import storage
from nn.core import stored
from nn.core.share import Share
from nn.distributed import checkpoints
from nn.distributed.checkpoints import SHARD_RECORD, Stamp, as_folder, shard_path
from nn.distributed.keys import owners
from storage.backend import KeyList, Record, copy_table, drafting

_CACHE_BYTES = 256 << 20  # For all the new stores together.
_MOST_RANKS = 4096


def merge(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """Writes the shards in the folder `source` as one new store: rows, Params, optimizer state and runs."""
    with (
        _opened(as_folder(source)) as sources,
        _drafted(as_folder(target)) as draft,
        storage.Store(draft, cache_bytes=_CACHE_BYTES) as store,
    ):
        _copy(sources, [store], draft)


def split(source: str | os.PathLike[str], target: str | os.PathLike[str], ranks: int) -> None:
    """Writes a store, or the shards in a folder, as a new folder of shards for `ranks` ranks."""
    if not 1 <= operator.index(ranks) <= _MOST_RANKS:
        raise ValueError(f"ranks must be from 1 to {_MOST_RANKS}, got {ranks}")
    with (
        _opened(as_folder(source)) as sources,
        _drafted(as_folder(target)) as draft,
        contextlib.ExitStack() as stack,
    ):
        paths = [shard_path(draft, rank) for rank in range(ranks)]
        stores = [
            stack.enter_context(storage.Store(path, cache_bytes=_CACHE_BYTES // ranks)) for path in paths
        ]
        _copy(sources, stores, draft)
        commit, previous = checkpoints.new_commit(), checkpoints.new_commit()
        for rank, store in enumerate(stores):
            Stamp(rank, ranks, commit, previous).write(store)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[list[storage.Store]]:
    """A store, or all the shards in a folder at their last whole commit."""
    paths, commit = [folder], None
    if not checkpoints.is_store(folder):
        first = checkpoints.peek(shard_path(folder, 0))
        if first is None:
            raise FileNotFoundError(f"{folder} is not a store, and holds no shard-0")
        paths = [shard_path(folder, rank) for rank in range(first.ranks)]
        stamps = [checkpoints.peek(path) for path in paths]
        if None in stamps:
            raise FileNotFoundError(
                f"{paths[stamps.index(None)]} is missing; copy all {len(paths)} shards here"
            )
        commit = checkpoints.last_whole_commit(folder, stamps)
        for path, stamp in zip(paths, stamps, strict=True):
            if stamp and stamp.commit != commit:  # As a restart would.
                with storage.Store(path) as store:
                    checkpoints.go_back(store, commit)
    with contextlib.ExitStack() as stack:
        stores = [stack.enter_context(storage.Store(path, readonly=True)) for path in paths]
        if {(stamp := checkpoints.stamp_of(store)) and stamp.commit for store in stores} != {commit}:
            raise storage.StoreError(
                f"the shards in {folder} are being trained; try again"
                if commit
                else f"{folder} is one shard; give the folder that holds all of them"
            )
        yield stores


@contextlib.contextmanager
def _drafted(target: Path) -> Iterator[Path]:
    """A path in a scratch folder. It becomes the target, so an interrupted copy never looks whole."""
    if target.exists() and (not target.is_dir() or os.listdir(target)):
        raise FileExistsError(f"{target} is in use; give a new or empty folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    with drafting(target, local=True) as draft:
        yield draft


def _copy(sources: Sequence[storage.Store], targets: Sequence[storage.Store], draft: Path) -> None:
    # If every rank has imported the same vectors, each has rows that it does not own, and never trained.
    with storage.Store(draft.with_name("not owned"), cache_bytes=16 << 20) as not_owned:
        for rank, source in enumerate(sources):

            def destination(keys: KeyList, rank: int = rank) -> np.ndarray:
                return np.where(owners(keys, len(sources)) == rank, owners(keys, len(targets)), len(targets))

            for name in source.tables():
                copy_table(source.table(name), [*targets, not_owned], destination)
                not_owned.delete_table(name)
    for name in sources[0]._session.records.names():
        if name != SHARD_RECORD and (record := sources[0]._session.records.read(name)) is not None:
            if share := stored.share_in(record):
                record = stored.joined([_record(source, name) for source in sources], share.rows)
            for rank, target in enumerate(targets):
                own = (
                    stored.cut(record, Share(rank, len(targets), share.rows))
                    if share and len(targets) > 1
                    else record
                )
                target._session.records.write(name, own)


def _record(store: storage.Store, name: str) -> Record:
    if (record := store._session.records.read(name)) is None:
        raise storage.StoreError(f"{store.path} lacks its rows of {name!r}")
    return record
