"""Moves an open store to another commit, with its open tables and the owners of its records."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from storage.engine.table_rows import read_root
from storage.format.blobs import Blobs, Manifest, View
from storage.format.settings import Settings
from storage.format.types import Record

if TYPE_CHECKING:
    from storage.engine.session import Session

_REPLACED = "was replaced; open it again"


def move_to_commit(session: "Session", view: View, *, load: bool = False, keep_absent: bool = False) -> None:
    """Moves to the commit that a view shows, with every open table. If that fails, nothing moves.

    With `load`, the owners of records move too.
    """
    prepare_move(session, view, manifest_of(view), None, load=load, keep_absent=keep_absent)()


def manifest_of(view: View) -> Manifest:
    if (manifest := view.manifest()) is None:
        raise view.damaged("its manifest is missing")
    return manifest


def prepare_move(
    session: "Session",
    view: View,
    manifest: Manifest,
    old: Manifest | None,
    *,
    load: bool,
    keep_absent: bool = False,
) -> Callable[[], None]:
    """Does all that can fail, and gives the function that makes the move.

    `old` is the commit of the same file that is shown now. What the two have in common stays open.
    """
    account = Blobs(view, manifest) if old is None else session.blobs
    stored, before = manifest["tables"], {} if old is None else old["tables"]
    moving = [name for name in session.tables if name not in stored or stored[name] != before.get(name)]
    roots = {name: read_root(view, stored.get(name), name) for name in moving}
    keyspaces = {
        name: session.tables[name].open_keyspaces(root, account)
        for name, root in roots.items()
        if root is not None and _is_alike(session.tables[name].settings, root)
    }
    loads = session.records.prepare_loads(view, manifest, old) if load else []

    def move() -> None:
        with _moving(session, bool(roots or loads)):
            session.roots, session.records.pending = dict(stored), {}
            session.view, session.manifest, session.blobs = view, manifest, account
            for name, root in roots.items():
                rows = session.tables[name]
                if root is not None and name in keyspaces:
                    rows.adopt(root, keyspaces[name])
                elif root is None and keep_absent:
                    rows.reset()
                    session.roots[name] = []
                else:
                    session.tables.pop(name).end("is not in this commit" if root is None else _REPLACED)
            account.view = view  # Until now, kernels may have read pages that only the old view pins.
            for take_on in loads:
                take_on()

    return move


@contextmanager
def _moving(session: "Session", visibly: bool) -> Iterator[None]:
    with session.view_lock.exclusive:
        session.records.moves += visibly
        try:
            yield
        finally:
            session.records.moves += visibly


def take_over(session: "Session", name: str) -> None:
    """An open table goes on with the rows that were imported under its name, if they are like its own."""
    if (rows := session.tables.get(name)) is None:
        return
    try:
        root = read_root(session.view, session.roots[name], name)
        if root is not None and _is_alike(rows.settings, root):
            rows.adopt(root, rows.open_keyspaces(root, session.blobs))
            rows.frozen, rows = False, None
    finally:
        if rows is not None:
            session.tables.pop(name).end(_REPLACED)


def _is_alike(settings: Settings, root: Record) -> bool:
    """Whether a layer that was built on a table can go on with the stored one."""
    stored = root.meta["settings"]
    return (settings.dim, settings.dtype) == (stored["dim"], stored["dtype"])
