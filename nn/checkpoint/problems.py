"""Collects everything that stands in the way of a load, for one error that lists it all."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from nn.checkpoint.errors import CheckpointError, printable
from nn.checkpoint.source import Entries, Entry
from nn.checkpoint.target import Target, ancestors
from storage.backend import FileError, Tensor

# Suggestions of the nearest name end after this many, since they take quadratic time.
_COMPARISONS = 2_000_000


class Problems:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._lines: dict[str, list[str]] = defaultdict(list)
        self.hints: list[str] = []

    def add(self, heading: str, name: str, text: str) -> None:
        self._lines[heading].append(f"{self._target.describe(name)}: {text}")

    def mismatch(self, heading: str, name: str, entry: Entry, ours: object, theirs: object) -> None:
        origin = "" if entry.origin == name else f" (as {entry.origin})"
        self.add(heading, name, f"the model has {ours}, the file has {theirs}{origin}")

    def collision(self, name: str, first: str, second: str) -> None:
        self._lines["Two keys for one name"].append(f"{first} and {second} both become {name}")

    @contextmanager
    def noting(self, heading: str, name: str) -> Iterator[None]:
        try:
            yield
        except FileError as error:
            self.add(heading, name, str(error))

    def unmatched(
        self, missing: list[str], unexpected: list[str], entries: Entries, explained: set[str]
    ) -> None:
        """`explained` has the names whose cause is listed already. Renaming those would load wrong weights."""
        missing, unexpected = (
            [name for name in names if name not in explained] for names in (missing, unexpected)
        )
        candidates = {name: _trigrams(name) for name in unexpected or entries}
        for count, name in enumerate(missing):
            text = f"shape {self._target.shape_of(name)}"
            if candidates and count * len(candidates) <= _COMPARISONS:
                nearest = _nearest(name, candidates)
                text += f"; the nearest in the file is {_described(nearest, entries[nearest])}"
            self.add("Missing from the file", name, text)
        for name in unexpected:
            self._lines["Not in the model"].append(_described(name, entries[name]))
        if prefix := _common_prefix(unexpected, missing):
            self.hints.append(
                f"The file's names have the prefix {prefix!r}: pass it as key=, or use rename=."
            )
        elif prefix := _common_prefix(missing, unexpected):
            self.hints.append(f"The model's names have the prefix {prefix!r}: load into that part of it.")
        elif (missing or unexpected) and not explained:
            self.hints.append("rename= maps names; exclude= or strict=False loads a part.")

    def raise_any(self, source: str) -> None:
        if not self._lines:
            return
        lines = [f"{source} does not fit {self._target.name}, which is unchanged."]
        for heading, items in self._lines.items():
            lines += [f"{heading} ({len(items)}):", *(f"  {item}" for item in items)]
        raise CheckpointError("\n".join(map(printable, [*lines, *dict.fromkeys(self.hints)])))


def _described(name: str, entry: Entry) -> str:
    what = f"shape {entry.value.shape}" if isinstance(entry.value, Tensor) else "a stored table"
    return (name or '""') + (f" (from {entry.origin})" if entry.origin != name else "") + f", {what}"


def _trigrams(name: str) -> set[str]:
    padded = f"..{name[-200:]}.."
    return {padded[i : i + 3] for i in range(len(padded) - 2)}


def _nearest(name: str, candidates: dict[str, set[str]]) -> str:
    # difflib would take minutes for a large model whose names are all wrong.
    ours = _trigrams(name)
    return max(
        candidates, key=lambda other: len(ours & candidates[other]) / (len(ours) + len(candidates[other]))
    )


def _common_prefix(longer: list[str], shorter: list[str]) -> str:
    """A prefix without which most of the fewer names would match."""
    wanted = set(shorter)
    votes = Counter(
        path
        for name in longer
        if len(name) < 500
        for path in ancestors(name)
        if name[len(path) + 1 :] in wanted
    )
    best = votes.most_common(2)
    clear = len(best) == 1 or (len(best) == 2 and best[0][1] > best[1][1])
    return best[0][0] if clear and 2 * best[0][1] > min(len(longer), len(shorter)) else ""
