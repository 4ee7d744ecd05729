"""Looks into a store, ships it for serving, and moves word vectors in and out of it."""

import argparse
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from storage import Store, StoreError, Table, export_vectors, import_vectors
from storage.engine.salvage import salvage
from storage.format.settings import DTYPES
from storage.inputs.errors import readable_size
from storage.store import as_path
from storage.vectors import FORMATS

PROGRAM = "python -m storage"
_IMPORT_OPTIONS = (
    *("format", "dim", "dtype", "key_type", "key_file", "member"),
    *("header", "key_column", "value_columns", "encoding", "replace"),
    *("unicode_errors", "delimiter", "quote", "decimal", "skip_lines", "ignore_count"),
)


def _shown(key: str | int) -> str:
    """A key as it is, unless it would be invisible or would act on the terminal."""
    text = str(key)
    return text if text and text.isprintable() and text == text.strip() else repr(text)


def _column(text: str) -> str | int:
    return 0 if text == "0" else text


def _with_tabs(text: str) -> str:
    return text.replace(r"\t", "\t")


def _key_of(table: Table, text: str) -> str | int:
    if table.key_type != "int":
        return text
    if not re.fullmatch(r"-?\d{1,20}", text) or not -(2**63) <= int(text) < 2**64:
        raise ValueError(f"table {table.name!r} has 64-bit integer keys, and {text!r} is not one")
    return int(text)


def _open_to_write(path: str) -> Store:
    Store(path, readonly=True).close()  # Opening to write would create a missing store.
    return Store(path)


def _info(options: argparse.Namespace) -> None:
    with Store(options.store, readonly=True) as store:
        stats = store.stats()
    if options.json:
        print(json.dumps(stats, indent=2))
        return
    print(
        f"{options.store}: {readable_size(stats['file_bytes'])}, commit {stats['commit']}, "
        f"tables: {len(stats['tables'])}, other records: {stats['records']}"
    )
    lines = [["table", "rows", "dim", "dtype", "keys", "size", "optimizer"]]
    for name, table in stats["tables"].items():
        training = (table["optimizer"] or "-") + " (frozen)" * table["frozen"]
        shape = [f"{table['rows']:,}", str(table["dim"]), table["dtype"], table["key_type"] or "-"]
        lines.append([_shown(name), *shape, readable_size(table["live_bytes"]), training])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    if stats["tables"]:
        for line in lines:
            print("  ".join(map(str.ljust, line, widths)).rstrip())


def _import(options: argparse.Namespace) -> None:
    os.stat(options.file)  # A mistyped name should not leave a new, empty store.
    chosen = {name: getattr(options, name) for name in _IMPORT_OPTIONS}
    with Store(options.store) as store:
        print(import_vectors(store, options.table, options.file, **chosen))


def _export(options: argparse.Namespace) -> None:
    with Store(options.store, readonly=True) as store:
        count = export_vectors(store.table(options.table), options.file, format=options.format)
    print(f"{count:,} rows written to {options.file}")


def _nearest(options: argparse.Namespace) -> None:
    with Store(options.store, readonly=True) as store:
        table = store.table(options.table)
        for neighbour, cosine in table.nearest(_key_of(table, options.key), options.k):
            print(f"{cosine:.4f}\t{_shown(neighbour)}")


def _verify(options: argparse.Namespace) -> None:
    with Store(options.store, readonly=True) as store:
        print("intact; " + ", ".join(f"{name}: {count:,}" for name, count in store.verify().items()))


def _salvage(options: argparse.Namespace) -> None:
    with Store(options.store, readonly=True) as store:
        losses = salvage(store._session, as_path(options.copy))
    print(f"all that is intact was written to {options.copy}; {'it lacks' if losses else 'nothing is lost'}")
    for what, keys in losses:
        print(what + ", whose keys read as follows, and may be damaged too" * bool(keys))
        sys.stdout.writelines(f"\t{_shown(key)}\n" for key in keys)


def _delete(options: argparse.Namespace) -> None:
    with _open_to_write(options.store) as store:
        table = store.table(options.table)
        keys = {_key_of(table, key) for key in options.keys}
        count = table.delete(list(keys))
    print(f"{count:,} of {len(keys):,} keys had a row. To erase them from the file, run compact")


def _compact(options: argparse.Namespace) -> None:
    with _open_to_write(options.store) as store:
        before = store.stats()["file_bytes"]
        store.compact(erase=options.erase)
        print(f"{readable_size(before)} before, {readable_size(store.stats()['file_bytes'])} now")


def _tags(options: argparse.Namespace) -> None:
    changes = options.add is not None or options.delete is not None
    with _open_to_write(options.store) if changes else Store(options.store, readonly=True) as store:
        if options.add is not None:
            store.tag(options.add)
        if options.delete is not None:
            store.delete_tag(options.delete)
        for name, commit in store.stats()["tags"].items():
            print(f"{_shown(name)}\tcommit {commit}")


def _rollback(options: argparse.Namespace) -> None:
    with _open_to_write(options.store) as store:
        store.roll_back(options.tag)
        stats = store.stats()
    print(f"commit {stats['commit']} equals commit {stats['tags'][options.tag]}")


def _snapshot(options: argparse.Namespace) -> None:
    with Store(options.store, readonly=True) as store:
        commit = store.snapshot(options.copy, tables=options.tables, dtype=options.dtype, state=options.state)
    print(f"commit {commit} written to {options.copy}")


def _export_changes(options: argparse.Namespace) -> None:
    with Store(options.store, readonly=True) as store:
        commit = store.export_changes(options.file, options.since)
    size = readable_size(options.file.stat().st_size)
    print(f"the changes from commit {options.since} to {commit} written to {options.file}: {size}")


def _apply_changes(options: argparse.Namespace) -> None:
    with _open_to_write(options.store) as store:
        for file in options.files:
            print(f"{file} applied; {options.store} is at commit {store.apply_changes(file)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Callable[[argparse.Namespace], None], purpose: str, *names: str) -> Callable:
        subparser = commands.add_parser(
            function.__name__[1:].replace("_", "-"), help=purpose, description=purpose
        )
        subparser.set_defaults(function=function)
        subparser.add_argument("store", metavar="STORE", help="the store's folder")
        for name in names:
            subparser.add_argument(name, metavar=name.upper(), type=Path if name == "file" else str)
        return subparser.add_argument

    option = command(_info, "list the tables and their sizes")
    option("--json", action="store_true", help="print all statistics, as JSON")

    option = command(_import, "read a word-vector file into a new table", "table", "file")
    option("--format", choices=FORMATS, help="(default: told from the content)")
    option("--dim", type=int, help="values in a row, for text whose keys are or end in numbers")
    option("--dtype", choices=DTYPES, default="float32", help="(default: float32)")
    option(
        "--key-type",
        choices=("str", "int"),
        help="(default: str, or int for row numbers and stored integers)",
    )
    option(
        "--key-file",
        metavar="FILE",
        help="the keys of a matrix that has none, one on each line or in a column",
    )
    option("--member", metavar="NAME", help="which file of an archive, or which matrix, to read")
    option("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    option("--key-column", metavar="COLUMN", type=_column, help="a name, or a number from 1")
    option("--value-columns", metavar="COLUMN", nargs="+", default=(), help="names, globs or numbers from 1")
    option("--encoding", help="of text, such as cp1252 (default: UTF-8, or what a byte-order mark says)")
    option("--unicode-errors", default="strict", help="surrogateescape keeps keys that are not UTF-8")
    option("--delimiter", type=_with_tabs, help="(default: the one that splits the rows alike)")
    option("--quote", metavar="MARK", help="the quotation mark, or '' for none (default: \")")
    option("--decimal", metavar="MARK", help=". or , (default: as the numbers show)")
    option("--skip-lines", metavar="N", type=int, default=0, help="pass over the first lines of text")
    option(
        "--ignore-count", action="store_true", help="allow another number of rows than the header declares"
    )
    option("--replace", action="store_true", help="replace a table of the same name")

    option = command(_export, "write a table to a word-vector file", "table", "file")
    option("--format", choices=FORMATS, help="(default: the one that the suffix names)")

    option = command(_nearest, "list the rows most similar to a key's, by cosine", "table", "key")
    option("-k", type=int, default=10, help="how many (default: 10)")

    option = command(_snapshot, "copy the last commit into a new store", "copy")
    option("--tables", metavar="TABLE", nargs="+", help="(default: all)")
    option("--dtype", choices=DTYPES, help="the type of the copy's rows (default: as they are)")
    option("--no-state", dest="state", action="store_false", help="leave out the optimizer's state")

    option = command(_export_changes, "write what changed after a commit as one file", "file")
    option("--since", metavar="COMMIT", type=int, required=True, help="the commit that the copy is at")

    option = command(_apply_changes, "bring a copy up to date, with one commit for each file")
    option("files", metavar="FILE", nargs="+", help="from export-changes, oldest first")

    option = command(_tags, "list the tags, after adding or deleting one")
    option("--add", metavar="TAG", help="keep the last commit under this name")
    option("--delete", metavar="TAG")

    command(_rollback, "make a new commit that equals a tagged one", "tag")
    command(_verify, "check every checksum of the last commit")
    command(_salvage, "copy all that is intact into a new store, and list what is not", "copy")

    option = command(_delete, "delete the rows of some keys, and commit", "table")
    option("keys", metavar="KEY", nargs="+", help="put -- before keys that start with -")

    option = command(_compact, "reclaim the space of dead rows, and erase deleted ones")
    option("--no-erase", dest="erase", action="store_false", help="succeed even if tags or readers keep them")
    return parser


def _complaint(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return _with_flags(error.args[0] if isinstance(error, KeyError) else str(error))


def _with_flags(message: str) -> str:
    """The library's messages name its keywords. Here those are options."""
    message = message.replace("replace=True", "`replace`").replace("`ignore_count=True`", "`ignore_count`")
    message = message.replace("`header=True`", "--header").replace("`header=False`", "--no-header")
    message = message.replace("erase=False", "--no-erase")
    keyword = rf"`({'|'.join(_IMPORT_OPTIONS)})`"
    return re.sub(keyword, lambda name: "--" + name[1].replace("_", "-"), message)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: print(
                f"warning: {_with_flags(str(text))}", file=sys.stderr
            )
            options.function(options)
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # `head` has closed the pipe, and Python's last flush must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError, KeyError, ImportError, StoreError) as error:
        print(f"{PROGRAM}: error: {_complaint(error)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
