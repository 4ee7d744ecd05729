"""Errors that suggest what was meant."""

import difflib


def no_such(what: str, path: str, known: list[str]) -> KeyError:
    near = difflib.get_close_matches(path, known, 3, 0.5) or known[:8]
    return KeyError(
        f"no {what} matches {path!r}" + (f"; there are {', '.join(map(repr, near))}" if near else "")
    )
