"""Command-line manners: one-line errors, checked options, and a store that may be temporary."""

import argparse
import math
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import storage


def run(main: Callable[[], None]) -> None:
    """Calls `main`, and reports a fault of the input in one line. `python -X dev` shows the traceback."""
    program = Path(sys.argv[0]).name
    warnings.formatwarning = lambda message, *_, **__: f"{program}: warning: {message}\n"
    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except KeyboardInterrupt:
        print(f"{program}: interrupted", file=sys.stderr)
        sys.exit(130)
    except (OSError, ValueError, FloatingPointError, storage.StoreError) as error:
        if sys.flags.dev_mode:
            raise
        about_file = isinstance(error, OSError) and error.filename
        sys.exit(
            f"{program}: error: " + (f"{error.filename}: {error.strerror}" if about_file else str(error))
        )


def make_parser(doc: str) -> argparse.ArgumentParser:
    """A parser with the options that every example has."""
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--store", metavar="DIR", help="where the model is kept (default: a temporary folder)"
    )
    threads = min(os.cpu_count() or 1, 2)
    parser.add_argument("--threads", type=count, default=threads, help="(default: %(default)s)")
    parser.add_argument("--seed", type=whole, default=0, help="(default: %(default)s)")
    return parser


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
        yield store
