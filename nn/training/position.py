"""Where a run stands. A store commits this with the weights, so that the run can go on from there."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable

import storage
from storage.backend import Record, records_of

# A batch's number, its loss (None if it was skipped), its number of examples, and in a stream its cursor.
BatchResult = tuple[int, float | None, int, str | None]

# These are stored only where they are in use, so that an ordinary run stays readable for the first release.
_OPTIONAL = ("ahead", "skipped", "reported_batch", "next_report", "cursors")


@dataclasses.dataclass
class Position:
    epoch: int = 0  # Finished epochs.
    batch: int = 0  # Steps have used all batches of the current epoch before this one.
    earlier_batches: int = 0  # Of finished epochs. Random draws depend on a batch's number in the run.
    steps: int = 0  # The optimizer's, which schedules count.
    loss_sum: float = 0.0  # Since the last report, as are the next three.
    examples: int = 0
    seconds: float = 0.0
    skipped: int = 0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)  # The reports.
    kept_epoch: int = 0  # The number of the report that `keep_best` holds.
    ahead: list[int] = dataclasses.field(default_factory=list)  # Later batches that async steps have used.
    reported_batch: int = 0  # What `batch` was at the current epoch's last report.
    next_report: int = 0  # With `report_every`, the step after which it is due.
    # A stream is one endless epoch. It has a cursor for each rank, as JSON text.
    cursors: list[str] = dataclasses.field(default_factory=list)

    def advance(self, results: Iterable[BatchResult], steps: int) -> None:
        """Counts the batches that a step has used or skipped. Those of a stream must come in their order."""
        for number, loss, examples, cursor in results:
            if loss is None:
                self.skipped += 1
            elif examples:  # An empty batch's mean is NaN.
                self.loss_sum += loss * examples
                self.examples += examples
            if cursor is not None:
                self.cursors[number % len(self.cursors)] = cursor
            self.ahead.append(number)
        while self.batch in self.ahead:
            self.ahead.remove(self.batch)
            self.batch += 1
        self.steps = steps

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

    def after_report(self, figures: dict[str, float], next_report: int) -> "Position":
        return dataclasses.replace(
            self,
            loss_sum=0.0,
            examples=0,
            seconds=0.0,
            skipped=0,
            history=[*self.history, figures],
            reported_batch=self.batch,
            next_report=next_report,
        )

    def after_epoch(self) -> "Position":
        earlier = self.earlier_batches + self.batch
        return dataclasses.replace(
            self, epoch=self.epoch + 1, batch=0, earlier_batches=earlier, reported_batch=0, ahead=[]
        )


class Run:
    """A named position. Once it was entered, every commit of the store includes it, whoever makes the commit."""

    def __init__(self, store: storage.Store | None, name: str, start: Position) -> None:
        """`start` is the position unless the store has one."""
        self._key, self.active = f"run:{name}", False
        self._records = None if store is None else records_of(store)
        record = None
        if self._records:
            if isinstance(earlier := self._records.bound.get(self._key), Run):
                if earlier.active:
                    raise ValueError(f"the run {name!r} is already being trained; choose another name")
                earlier.save()
                self._records.unbind(self._key)
            record = self._records.read(self._key)
        self.resumed = bool(record)
        self.position = _position_in(record) if record else start
        self._saved = self._text()

    def __enter__(self) -> "Run":
        if self._records:
            self._records.bind(self._key, self)
        self.active = True
        return self

    def __exit__(self, *error: object) -> None:
        self.active = False

    @property
    def has_moved(self) -> bool:
        """Whether the position differs from the one in the store's last commit."""
        return self._records is not None and (
            self._key in self._records.pending or self._text() != self._saved
        )

    def _text(self) -> str:
        """The position is stored as text, since a figure may be NaN, which JSON proper does not have."""
        return json.dumps({name: x for name, x in vars(self.position).items() if x or name not in _OPTIONAL})

    def save(self) -> None:
        if self._records and (text := self._text()) != self._saved:
            self._records.write(self._key, Record({"position": text}, {}))
            self._saved = text

    def prepare_load(self, record: Record) -> Callable[[], None]:
        def load() -> None:
            self.position, self._saved = _position_in(record), record.meta["position"]

        return load


def _position_in(record: Record) -> Position:
    return Position(**json.loads(record.meta["position"]))
