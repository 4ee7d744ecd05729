"""Named records that are committed with the rows: dense parameters, and a trainer's position."""

import reprlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from storage import codec
from storage.gate import Gate
from storage.types import Record

if TYPE_CHECKING:
    from storage.session import Session


class Records:
    """Hold `steps` around each optimizer step, so that commits fall between steps.

    With `keep_previous`, each commit keeps the one before it for `roll_back`.
    """

    def __init__(self, session: "Session") -> None:
        self._session = session
        self.steps = Gate("a store cannot be committed, closed or rolled back from inside an optimizer step")
        self.keep_previous = False
        self.pending: dict[str, bytearray | None] = {}  # None deletes
        self.bound: dict[str, tuple[Callable[[], Record | None], Callable[[Record], object]]] = {}

    @property
    def commit_id(self) -> int:
        with self._session.gate():
            return self._session.manifest["commit"]

    def names(self) -> list[str]:
        with self._session.gate():
            self._session.check_open()
            names = {**self._session.manifest["records"], **self.pending}
            return sorted(name for name, content in names.items() if content is not None)

    def read(self, name: str) -> Record | None:
        """A fresh copy of a record, with pending writes counted in."""
        session = self._session
        with session.gate():
            session.check_open()
            if name in self.pending:
                data = self.pending[name]
                return None if data is None else codec.decode(bytearray(data))
            blobs = session.manifest["records"].get(name)
            return (
                None
                if blobs is None
                else codec.decode(session.view.read(blobs, f"record {reprlib.repr(name)}"))
            )

    def write(self, name: str, record: Record) -> None:
        """Copies a record, to go with the next commit."""
        self._set(name, codec.encode(record))

    def delete(self, name: str) -> None:
        self._set(name, None)

    def _set(self, name: str, data: bytearray | None) -> None:
        _check_name(name)
        with self._session.gate().alone:
            self._session.check_writable(f"change the record {reprlib.repr(name)}")
            self.pending[name] = data

    def bind(self, name: str, dump: Callable[[], Record | None], load: Callable[[Record], object]) -> None:
        """Each commit writes `dump()` unless it is None. `refresh` and `roll_back` call `load(record)`."""
        _check_name(name)
        with self._session.gate().alone:
            self._session.check_open()
            if name in self.bound:
                raise ValueError(f"the name {name!r} is already in use in the store {self._session.path}")
            self.bound[name] = (dump, load)

    def unbind(self, name: str) -> None:
        self.bound.pop(name, None)

    def collect(self) -> None:
        """Makes what is bound pending. Steps must be excluded."""
        for name, (dump, _) in list(self.bound.items()):
            if (record := dump()) is not None:
                self.write(name, record)

    def load_bound(self) -> None:
        # Read all before loading any, so that a damaged record does not leave a mixture.
        found = [(load, self.read(name)) for name, (_, load) in list(self.bound.items())]
        for load, record in found:
            if record is not None:
                load(record)

    def roll_back(self) -> None:
        """Returns durably to the commit before the last, and discards all changes.

        A table that is open and did not exist then becomes empty.
        """
        self._session.roll_back()


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a record's name must be a str, got {reprlib.repr(name)}")
