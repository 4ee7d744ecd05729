"""Moves an open store to another commit, with its open tables and the owners of its records."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from storage.engine.open_table import OpenTable, read_root
from storage.errors import StoreError
from storage.format.account import Blobs
from storage.format.blobs import Manifest, View
from storage.format.settings import Settings
from storage.format.types import Record
from storage.format.values import read_type

if TYPE_CHECKING:
    from storage.engine.session import Session

_REPLACED = "was replaced; open it again"


def move_to_commit(session: "Session", view: View, *, load: bool = False, strict: bool = True) -> None:
    """Moves to the commit that a view shows, with every open table. If that fails, nothing moves.

    With `load`, the owners of records move too. With `strict`, a commit that lacks a part of a model is refused.
    """
    prepare_move(session, view, view.commit(), None, load=load, strict=strict)()


def prepare_move(
    session: "Session",
    view: View,
    manifest: Manifest,
    old: Manifest | None,
    *,
    load: bool,
    strict: bool = True,
    keep_absent: bool = False,
) -> Callable[[], None]:
    """Does all that can fail, and gives the function that makes the move.

    `old` is the commit of the same file that is shown now. What the two have in common stays open.
    """
    account = Blobs(view, manifest, session.environment) if old is None else session.blobs
    stored, before = manifest["tables"], {} if old is None else old["tables"]
    # A departed table comes back if a commit has one like it. The open ones go first, to free their names.
    moving = [
        table
        for table in [*session.tables.values(), *session.departed]
        if table.gone or table.name not in stored or stored[table.name] != before.get(table.name)
    ]
    roots = {table: read_root(view, stored.get(table.name), table.name) for table in moving}
    if load and strict:
        for table, root in roots.items():
            _check_layers(table, root, view)
    keyspaces = {
        table: table.open_keyspaces(root, account)
        for table, root in roots.items()
        if root is not None and _is_alike(table.settings, root)
    }
    if old is not None:
        for table, opened in keyspaces.items():
            for name in opened.keys() & table.keyspaces.keys():
                opened[name].inherit_checks(table.keyspaces[name])
    loads = session.records.prepare_loads(view, manifest, old, strict) if load else []
    visibly = bool(loads or keyspaces or any(not table.gone for table in roots))

    def move() -> None:
        with _moving(session, visibly):
            session.roots, session.records.pending = dict(stored), {}
            session.view, session.manifest, session.blobs = view, manifest, account
            for table, root in roots.items():
                if table.gone and (table not in keyspaces or table.name in session.tables):
                    continue
                if root is not None and table in keyspaces:
                    table.adopt(root, keyspaces[table])
                    if table.gone:
                        session.departed.remove(table)
                        session.tables[table.name], table.gone = table, ""
                elif root is None and keep_absent:
                    table.reset()
                    session.roots[table.name] = []
                else:
                    depart(session, table, "is not in this commit" if root is None else _REPLACED)
            account.view = view  # Until now, kernels may have read pages that only the old view pins.
            for take_on in loads:
                take_on()

    return move


def depart(session: "Session", table: OpenTable, reason: str) -> None:
    """Ends an open table, until a move brings it back."""
    del session.tables[table.name]
    session.departed.append(table)
    table.end(reason)


def _check_layers(table: OpenTable, root: Record | None, view: View) -> None:
    """Raises if the layers on a table could not go on with what a commit has in its place."""
    if table.attachment is None or table.gone:
        return
    ours, theirs = table.settings, None if root is None else Settings(**root.meta["settings"])
    if root is None or theirs is None:
        found = "lacks it"
    elif not _is_alike(ours, root):
        found = f"has rows of {theirs.dim} x {theirs.dtype} in place of {ours.dim} x {ours.dtype}"
    elif {ours.key_type, theirs.key_type} == {"int", "str"}:
        found = f"has {theirs.key_type} keys in place of {ours.key_type} keys"
    else:
        return
    raise StoreError(
        f"a layer reads {table.what}, and the new commit of {view.file.path} {found}. Nothing has moved; "
        "to use that commit, open a new Store and build the model on it"
    )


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
    if (table := session.tables.get(name)) is None:
        return
    try:
        root = read_root(session.view, session.roots[name], name)
        if root is not None and _is_alike(table.settings, root):
            keyspaces = table.open_keyspaces(root, session.blobs)
            with _moving(session, True):
                table.adopt(root, keyspaces)
            table.frozen, table = False, None
    finally:
        if table is not None:
            session.tables.pop(name).end(_REPLACED)


def _is_alike(settings: Settings, root: Record) -> bool:
    """Whether a layer that was built on a table can go on with the stored one."""
    stored = root.meta["settings"]
    return settings.dim == stored["dim"] and read_type(settings.dtype) == read_type(stored["dtype"])
