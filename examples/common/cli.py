"""Command-line manners: one-line errors, checked options, and a store that may be temporary."""

import argparse
import csv
import hashlib
import io
import math
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import nn
import storage

_FILE_OPTIONS = ("encoding", "header", "delimiter", "quote", "decimal", "skip_lines")


def run(main: Callable[[], None]) -> None:
    """Calls `main`, and reports a fault of the input in one line. `python -X dev` shows the traceback."""
    program = Path(sys.argv[0]).name
    csv.field_size_limit(1 << 20)  # A text may be a whole article.
    warnings.formatwarning = lambda message, *_, **__: f"{program}: warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may be beyond the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except KeyboardInterrupt:
        print(f"{program}: interrupted", file=sys.stderr)
        sys.exit(130)
    except (OSError, ValueError, KeyError, FloatingPointError, storage.StoreError) as error:
        if sys.flags.dev_mode:
            raise
        sys.exit(f"{program}: error: {_message(error)}")


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    message = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
    # The library's messages name its keywords. Here those are options.
    message = message.replace("give `header`", "give --header or --no-header")
    keywords = "|".join([*_FILE_OPTIONS, r"\w+_column", r"label_\w+"])
    return re.sub(f"`({keywords})`", lambda name: "--" + name[1].replace("_", "-"), message)


def make_parser(doc: str) -> argparse.ArgumentParser:
    """A parser with the options that every example has."""
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--store", metavar="DIR", help="where the model is kept (default: a temporary folder)"
    )
    threads = min(os.cpu_count() or 1, 2)
    parser.add_argument("--threads", type=count, default=threads, help="(default: %(default)s)")
    parser.add_argument("--seed", type=whole, default=0, help="(default: %(default)s)")
    parser.add_argument(
        "--mode",
        choices=("sync", "async"),
        default="sync",
        help="sync (the default) gives the same result each time; async threads wait for nobody",
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress bars")
    return parser


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", help="such as cp1252 (default: UTF-8, or what a byte-order mark says)")


def add_csv_options(parser: argparse.ArgumentParser) -> None:
    add_encoding(parser)
    add = parser.add_argument
    add("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns")
    add("--delimiter", type=lambda text: text.replace(r"\t", "\t"), help="(default: as the rows show)")
    add("--quote", metavar="MARK", help="the quotation mark, or '' for none (default: \")")
    add("--decimal", metavar="MARK", help=". or , (default: as the numbers show)")
    add("--skip-lines", metavar="N", type=whole, default=0, help="pass over a file's first lines")


def csv_options(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in _FILE_OPTIONS}


def whole(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, not {text!r}")
    return int(text)


def count(text: str) -> int:
    return whole(text, least=1)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")
    return float(text)


@contextmanager
def writable_store(path: str | None) -> Iterator[storage.Store]:
    """The store at `path`, or without a path one that is deleted afterwards."""
    with tempfile.TemporaryDirectory() as folder, storage.Store(path or Path(folder, "store")) as store:
        if store.tables():
            print(f"going on from the model in {path}")
        yield store


def training(options: argparse.Namespace, *data: list[str] | np.ndarray) -> dict[str, Any]:
    """A Trainer's options. The run is named after its data, so that only the same data resumes it."""
    digest = hashlib.sha256()
    for part in data:
        is_numbers = isinstance(part, np.ndarray) and part.dtype != object
        digest.update(part.tobytes() if is_numbers else "\0".join(part).encode())
    run = f"data-{digest.hexdigest()[:12]}-seed-{options.seed}"
    chosen = {name: getattr(options, name) for name in ("threads", "mode", "seed")}
    return {**chosen, "run": run, "read_ahead": 4, "progress": not options.quiet}


def report(history: nn.History, unit: str, per_example: int = 1) -> None:
    """Prints the speed of the median epoch: the first one also compiles."""
    rate = np.median(np.divide(history["examples"], history["seconds"])) * per_example
    seconds = sum(history["seconds"])
    print(f"{len(history)} epochs in {seconds:.1f} s, {rate:,.0f} {unit} per second")
