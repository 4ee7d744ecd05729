"""Where a run stands. A store commits this with the weights, so that the run can go on from there."""

import copy
import dataclasses
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import storage
from nn.training.figures import Measured, Sums, add_sums
from storage.backend import LOCAL, Record, Records

# A batch's number, its loss (None if it was skipped), its number of examples, its cursor or its checksum, and its
# other figures, if it has any.
BatchResult = tuple[int, float | None, int, Any, Measured | None]

_PAGE = 256  # The history is stored in pages of this many reports, and a full page is never written again.


@dataclasses.dataclass
class Position:
    epoch: int = 0  # Finished epochs.
    batch: int = 0  # The first batch of the current epoch that is not trained yet.
    earlier_batches: int = 0  # In all finished epochs. Random draws depend on a batch's number in the run.
    steps: int = 0  # The optimizer's count of steps, which schedules follow.
    loss_sum: float = 0.0  # Since the last report, as are the next four.
    examples: int = 0
    seconds: float = 0.0
    skipped: int = 0
    sums: Sums = dataclasses.field(default_factory=dict)
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)  # The reports.
    kept_epoch: int = 0  # The number of the report that `keep_best` holds.
    ahead: list[int] = dataclasses.field(default_factory=list)  # Later batches that async steps have used.
    reported_batch: int = 0  # What `batch` was at the current epoch's last report.
    next_report: int = 0  # With `report_every`, the step after which it is due.
    # A stream is one endless epoch. It has a cursor for each rank, as JSON text.
    cursors: list[str] = dataclasses.field(default_factory=list)
    # With a store: the checksum of the epoch's first batch, and the sum of those of all that were trained.
    # There is one such pair, or one for each rank if the ranks have batches of their own.
    checksums: list[list[int]] = dataclasses.field(default_factory=list)
    # What `checksums` and `batch` were at the end of the last finished epoch.
    last_checksums: list[list[int]] = dataclasses.field(default_factory=list)
    last_batches: int = 0
    # The settings that callbacks had changed by the last report. See `Settings.changes`.
    changes: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Position(**state)))  # An older pickle lacks some fields.

    def advance(self, results: Iterable[BatchResult], steps: int) -> None:
        """Counts the batches that a step has used or skipped. Those of a stream must come in their order."""
        for number, loss, examples, mark, measured in results:
            if loss is None:
                self.skipped += 1
            elif examples:  # An empty batch's mean is NaN.
                self.loss_sum += loss * examples
                self.examples += examples
                if measured:
                    add_sums(self.sums, measured.sums)
            if self.is_stream:
                self.cursors[number % len(self.cursors)] = mark
            elif self.checksums:
                place, part = divmod(number, len(self.checksums))
                self.checksums[part][1] += mark
                if place == 0:
                    self.checksums[part][0] = mark
            self.ahead.append(number)
        while self.batch in self.ahead:
            self.ahead.remove(self.batch)
            self.batch += 1
        self.steps = steps

    @property
    def is_stream(self) -> bool:
        return bool(self.cursors)

    @property
    def loss(self) -> float:
        return math.nan if self.skipped and not self.examples else self.loss_sum / max(self.examples, 1)

    @property
    def is_reported(self) -> bool:
        """Whether nothing has been trained since the last report."""
        return self.batch == self.reported_batch and not self.examples

    @property
    def is_report_due(self) -> bool:
        return 0 < self.next_report <= self.steps

    def add_report(self, figures: dict[str, float], next_report: int) -> None:
        self.history.append(figures)
        self.loss_sum, self.examples, self.seconds, self.skipped, self.sums = 0.0, 0, 0.0, 0, {}
        self.reported_batch, self.next_report = self.batch, next_report

    def end_epoch(self) -> None:
        self.epoch += 1
        self.earlier_batches += self.batch
        self.last_checksums, self.last_batches = self.checksums, self.batch
        self.batch, self.reported_batch, self.ahead, self.checksums = 0, 0, [], []


class Run:
    """A named position. Once it was entered, every commit of the store includes it, whoever makes the commit."""

    _was_stored: bool

    def __init__(self, store: storage.Store | None, name: str, start: Position) -> None:
        """`start` is the position unless the store has one."""
        self._key, self._start = f"run:{name}", copy.deepcopy(start)
        self._records = None if store is None else store._session.records
        record = None
        if self._records:
            if self._key in self._records.active_runs:
                raise ValueError(f"the run {name!r} is already being trained; choose another name")
            if isinstance(earlier := self._records.bound.get(self._key), Run):
                earlier.save()
                if earlier._was_stored:
                    # If its record is gone, the store has rolled back to before its start.
                    self._start, start = earlier._start, copy.deepcopy(earlier._start)
                self._records.unbind(self._key)
            record = self._records.read(self._key)
        self.resumed = self._was_stored = bool(record)
        self.position = start
        self._pages = 0  # How many full pages of the history the store has.
        self._last_saved: list[dict[str, float]] = []  # Of a stream's reports.
        if record and self._records:
            self.position, self._pages = _position_in(record)
            pages = [self._records.read(self._page_key(k)) for k in range(self._pages)]
            if None in pages:
                raise storage.StoreError(f"a part of the history of the run {name!r} is missing")
            self.position.history[:0] = [
                x for page in pages if page for x in json.loads(page.meta["reports"])
            ]
            if reports := self._records.read(self._page_key("all")):
                self.position.history = json.loads(reports.meta["reports"])
                self._last_saved = self.position.history[-1:]
        self._saved = self._text()

    def __enter__(self) -> "Run":
        if self._records:
            self._records.bind(self._key, self)
            self._records.active_runs.add(self._key)
        return self

    def __exit__(self, *error: object) -> None:
        if self._records:
            self._records.active_runs.discard(self._key)

    @property
    def has_moved(self) -> bool:
        """Whether the position differs from the one in the store's last commit."""
        return self._records is not None and (
            self._key in self._records.pending or self._text() != self._saved
        )

    def _page_key(self, number: int | str) -> str:
        return f"reports:{number}:{self._key}"

    def _full_pages(self) -> int:
        """A stream drops old reports, so its history is one record, which replicas do not need."""
        return 0 if self.position.is_stream else len(self.position.history) // _PAGE

    def _text(self) -> str:
        """The position is stored as text, since a figure may be NaN, which JSON proper does not have."""
        pages, position = self._full_pages(), self.position
        end = [] if position.is_stream else position.history[pages * _PAGE :]
        return json.dumps(vars(position) | {"history": end, "pages": pages})

    def save(self) -> None:
        if self._records and (text := self._text()) != self._saved:
            for k in range(self._pages, self._full_pages()):
                reports = json.dumps(self.position.history[k * _PAGE : (k + 1) * _PAGE])
                self._records.write(self._page_key(k), Record({"reports": reports}, {}))
            self._save_stream_reports(self._records)
            self._records.write(self._key, Record({"position": text}, {}))
            self._saved, self._pages, self._was_stored = text, self._full_pages(), True

    def _save_stream_reports(self, records: Records) -> None:
        history = self.position.history
        if self.position.is_stream and history[-1:] != self._last_saved:
            records.write(self._page_key("all"), Record({"reports": json.dumps(history), LOCAL: True}, {}))
            self._last_saved = history[-1:]

    def prepare_load(self, record: Record) -> Callable[[], None]:
        """The store is moving to another commit. The next `Run` reads that, so this one must only not write again."""

        def load() -> None:
            self._saved = self._text()

        return load


def _position_in(record: Record) -> tuple[Position, int]:
    """The position with the end of its history, and the number of pages that hold the rest."""
    fields = json.loads(record.meta["position"])
    pages = fields.pop("pages", 0)
    return Position(**fields), pages
