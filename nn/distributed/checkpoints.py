"""What each shard records about the set that it belongs to, and how a set finds its last whole commit."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import storage
from storage.backend import Record

SHARD_RECORD = "shard:"  # A store with this record has only some of each table's rows.


class Stamp(NamedTuple):
    """Says which commit a shard holds.

    No rank starts a commit before all have finished the last, so shards are at most one commit apart.
    """

    rank: int
    ranks: int
    commit: str  # Random, and the same in every shard of one commit.
    previous: str  # The previous commit, or "" in the first one, which holds no data.

    def write(self, store: storage.Store) -> None:
        store._session.records.write(SHARD_RECORD, Record(self._asdict(), {}))


def new_commit() -> str:
    return os.urandom(8).hex()


def as_folder(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path):
        raise ValueError("the path of a store or of its shards cannot be empty")
    return Path(path).expanduser().resolve()


def shard_path(folder: Path, rank: int) -> Path:
    return folder / f"shard-{rank}"


def stamp_of(store: storage.Store) -> Stamp | None:
    record = store._session.records.read(SHARD_RECORD)
    return Stamp(**record.meta) if record else None


def peek(path: Path) -> Stamp | None:
    """The stamp of a shard, or None if there is no shard yet. Nothing is created."""
    try:
        store = storage.Store(path, readonly=True)
    except FileNotFoundError:
        return None
    with store:
        stamp = stamp_of(store)
        if stamp is None and (store.tables() or store._session.records.names()):
            raise storage.StoreError(f"{path} is an ordinary store, not a shard")
        return stamp


def is_store(path: Path) -> bool:
    try:
        storage.Store(path, readonly=True).close()
    except FileNotFoundError:
        return False
    return True


def last_whole_commit(folder: Path, stamps: Sequence[Stamp | None]) -> str:
    """The newest commit that every rank has or can go back to, or "" if the set has yet to be made."""
    for rank, stamp in enumerate(stamps):
        if stamp and stamp.ranks != len(stamps):
            raise storage.StoreError(
                f"{folder} holds shards for {stamp.ranks} ranks, but there are {len(stamps)}. Use {stamp.ranks}, "
                f"or make new shards: python -m nn.distributed split {folder} NEW --ranks {len(stamps)}"
            )
        if stamp and stamp.rank != rank:
            raise storage.StoreError(
                f"in {folder}, rank {rank} finds the shard of rank {stamp.rank} in place of its own. "
                "Each rank must run on the machine that has its shard"
            )
    reachable = [(stamp.commit, stamp.previous) if stamp else ("",) for stamp in stamps]
    for commit in reachable[0]:
        if all(commit in choices for choices in reachable):
            return commit
    if None in stamps:
        raise storage.StoreError(
            f"{shard_path(folder, stamps.index(None))} is missing, though other ranks have their shards. "
            "Each rank must run on the machine that has its shard"
        )
    raise storage.StoreError(
        f"the shards in {folder} share no commit: they come from different runs or backups"
    )


def go_back(store: storage.Store, commit: str) -> None:
    """Undoes the shard's last commit if the other ranks did not finish it."""
    stamp = stamp_of(store)
    if commit and stamp and stamp.commit != commit:
        if store.readonly:
            raise storage.StoreError(
                f"{store.path} has a commit that other shards lack; open the shards for writing once, to undo it"
            )
        store._session.records.undo_commit()
        if (stamp := stamp_of(store)) is None or stamp.commit != commit:
            raise storage.StoreError(f"{store.path} is ahead of the other shards, and cannot go back to them")
