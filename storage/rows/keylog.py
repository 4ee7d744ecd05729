"""The keys of a table that changed since the last commit without a new date: put, created, deleted or uncounted."""

import dataclasses

from storage.format import keys as key_forms
from storage.format.keys import HashedKeys
from storage.format.layout import COUNT_BITS

MOST_BYTES = 64 << 20  # Of memory, for all logs of a store together.


@dataclasses.dataclass
class LoggedBytes:
    total: int = 0


def first_usage_after(updates: int) -> int:
    """A row with at least this usage has changed since its table's first `updates` steps."""
    return (updates + 1) << (COUNT_BITS + 1)


class KeyLog:
    """`updates` is the table's count at the last commit. `parts` becomes None when there are too many keys."""

    def __init__(self, updates: int, logged: LoggedBytes) -> None:
        self.updates, self.bytes, self._logged = updates, 0, logged
        self.parts: list[HashedKeys] | None = []

    def add(self, keys: HashedKeys) -> None:
        if self.parts is None or not len(keys.tags):
            return
        size = keys.tags.nbytes + keys.spans.nbytes + keys.text_bytes()
        if self._logged.total + size > MOST_BYTES:
            self.parts, size = None, -self.bytes
        else:
            self.parts.append(key_forms.concatenate([keys]))
        self.bytes += size
        self._logged.total += size
