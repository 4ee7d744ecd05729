"""Named records that are committed with the rows: dense parameters, and a trainer's position."""

import reprlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from ag.native.threads.rwlock import RWLock
from ag.native.threads.spin_rwlock import SpinRWLock
from storage.errors import StoreError
from storage.format import codec
from storage.format.blobs import Manifest, View
from storage.format.types import Record
from storage.rows.descriptors import NativeStore

if TYPE_CHECKING:
    from storage.engine.session import Session


class Owner(Protocol):
    """Something in memory that a record mirrors."""

    def save(self) -> None:
        """Writes its record, if it has changed. Each commit calls this, between steps."""

    def prepare_load(self, record: Record) -> Callable[[], None]:
        """Checks a record and allocates. Gives the function that takes on its content, which must not fail."""


class Records:
    """Share `commit_lock` around a request or several steps, so that commits and refreshes fall between them.

    The kernel of a single step shares `step_lock` instead, which it finds in `native`.

    With `keep_previous`, each commit keeps the one before it for `undo_commit`.
    """

    def __init__(self, session: "Session") -> None:
        self._session = session
        self.commit_lock = RWLock(
            "a store cannot be committed, copied, refreshed or closed "
            "inside an optimizer step, a compiled call or hold()"
        )
        self.step_lock = SpinRWLock()
        self.native = NativeStore.new(step_lock=self.step_lock.address, refuses_steps=bool(session.readonly))
        self.moves = 0  # It grows before and after the store moves to another commit, so it is odd meanwhile.
        self.keep_previous = self.applies_changes = False
        self.pending: dict[str, bytearray | None] = {}  # None deletes the record.
        self.bound: dict[str, Owner] = {}
        self._required: set[str] = set()
        self.active_runs: set[str] = set()  # The records of the Trainers that are at work.
        self.unmatched: dict[str, list[str]] = {}  # For each attached model, the stored Params that it lacks.

    @property
    def readonly(self) -> bool:
        return self._session.readonly

    @property
    def can_move(self) -> bool:
        """Whether it follows another store's commits, as a reader or as a copy that applies their changes."""
        return self._session.readonly or self.applies_changes or bool(self._session.manifest.get("copy"))

    def hold(self, for_rows: bool) -> AbstractContextManager[None]:
        """Shares `commit_lock`. A forked child moves to the newest commit before it reads rows, so it does that now."""
        if for_rows:
            self._session.reconnect()
        return self.commit_lock.shared

    def names(self) -> list[str]:
        with self._session.lock().shared:
            self._session.check_open()
            names = {**self._session.manifest["records"], **self.pending}
            return sorted(name for name, content in names.items() if content is not None)

    def read(self, name: str) -> Record | None:
        """A fresh copy of a record, with pending writes counted in."""
        session = self._session
        with session.lock().shared:
            session.check_open()
            if name in self.pending:
                data = self.pending[name]
                return None if data is None else codec.decode(bytearray(data))
            return _stored(session.view, session.manifest, name)

    def write(self, name: str, record: Record) -> None:
        """Copies a record, to go with the next commit."""
        self._set(name, codec.encode(record))

    def delete(self, name: str) -> None:
        self._set(name, None)

    def _set(self, name: str, data: bytearray | None) -> None:
        _check_name(name)
        with self._session.lock().exclusive:
            self._session.check_writable(f"change the record {reprlib.repr(name)}")
            self.pending[name] = data

    def bind(self, name: str, owner: Owner, *, required: bool = False) -> None:
        """From now on commits save the owner, and a move to another commit loads it.

        The store does not move on to a commit that lacks a `required` record.
        """
        _check_name(name)
        with self._session.lock().exclusive:
            self._session.check_open()
            if name in self.bound:
                raise ValueError(f"the name {name!r} is already in use in the store {self._session.path}")
            self.bound[name] = owner
            if required:
                self._required.add(name)

    def unbind(self, name: str) -> None:
        self.bound.pop(name, None)
        self._required.discard(name)

    def collect(self) -> None:
        """Makes what is bound pending. Steps must be excluded."""
        for owner in list(self.bound.values()):
            owner.save()

    def prepare_loads(
        self, view: View, manifest: Manifest, old: Manifest | None, strict: bool
    ) -> list[Callable[[], None]]:
        """Functions that bring the owners to a commit, so that a damaged record does not leave a mixture.

        If they show the commit `old`, those whose records are the same are left alone.
        """
        refusal = "Nothing has moved; to use that commit, open a new Store and build the model on it"
        if strict and (missing := sorted(self._required - manifest["records"].keys())):
            raise StoreError(
                f"the new commit of {view.file.path} lacks {reprlib.repr(missing)}, "
                f"which are attached here. {refusal}"
            )
        bound = [
            (name, owner)
            for name, owner in list(self.bound.items())
            if old is None or manifest["records"].get(name) != old["records"].get(name)
        ]
        found = ((owner, _stored(view, manifest, name)) for name, owner in bound)
        try:
            return [owner.prepare_load(record) for owner, record in found if record is not None]
        except ValueError as error:
            raise ValueError(f"the new commit of {view.file.path} does not fit: {error}. {refusal}") from None

    def undo_commit(self) -> None:
        """Returns durably to the commit before the last, and discards all changes.

        A table that is open and did not exist then becomes empty.
        """
        self._session.undo_commit()


def _stored(view: View, manifest: Manifest, name: str) -> Record | None:
    blobs = manifest["records"].get(name)
    return None if blobs is None else codec.decode(view.read(blobs, f"record {reprlib.repr(name)}"))


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a record's name must be a str, got {reprlib.repr(name)}")
