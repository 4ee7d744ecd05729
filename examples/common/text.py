"""Opens a text file that an example keeps in memory, and evens out spellings."""

import unicodedata
from contextlib import AbstractContextManager
from typing import TextIO

import storage

MAX_UNPACKED_BYTES = 256 << 20


def open_text(path: str, encoding: str | None = None) -> AbstractContextManager[TextIO]:
    return storage.open_text(path, encoding, max_unpacked=MAX_UNPACKED_BYTES)


def fold(text: str) -> str:
    """Removes differences of case, width, composition and apostrophe."""
    return unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
