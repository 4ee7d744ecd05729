"""The error that a faulty file raises, and what its messages share."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class FileError(ValueError):
    """A file is damaged, ambiguous, of another format, or past a limit."""


class OtherFormatError(FileError):
    """A file is of a format that its reader does not take."""


@contextmanager
def prefixed(subject: object, kind: type[ValueError] = FileError) -> Iterator[None]:
    """Names the file or tensor in errors from code that does not know it."""
    try:
        yield
    except FileError as error:
        raise kind(f"{printable(str(subject))}: {error}") from error.__cause__


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Guards a call to `zipfile`, `pickle` or `json`, which raise nearly anything on damaged input."""
    try:
        yield
    except FileError:
        raise
    except Exception as error:
        cause = printable(str(error)[:200]) or type(error).__name__
        raise FileError(f"{what} is damaged or cut short ({cause})") from error


def printable(text: str) -> str:
    """Escapes control characters: a name from a file must not steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def readable_size(count: float) -> str:
    """A number of bytes, such as "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def some(names: Iterable[str], at_most: int = 8) -> str:
    """The first few names, quoted, and a count of the rest."""
    names = list(names)
    rest = f" and {len(names) - at_most:,} more" if len(names) > at_most else ""
    return ", ".join(map(repr, names[:at_most])) + rest


def excerpt(text: str) -> str:
    return repr(text[:60]) + ("..." if len(text) > 60 else "")
