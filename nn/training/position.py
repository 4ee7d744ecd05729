"""Where a run stands. A store commits this with the weights, so that the run can go on from there."""

import dataclasses
import json
from collections.abc import Callable, Iterable

import storage
from storage.backend import Record, records_of

Result = tuple[int, float, int]  # A batch's number, its loss, and its number of examples.


@dataclasses.dataclass
class Position:
    epoch: int = 0  # Finished epochs.
    batch: int = 0  # Steps have used all batches of the current epoch before this one.
    earlier_batches: int = 0  # Of finished epochs. Random draws depend on a batch's number in the run.
    steps: int = 0  # The optimizer's, which schedules count.
    loss_sum: float = 0.0  # Over this epoch's examples, as are the next two.
    examples: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    kept_epoch: int = 0  # The epoch that `keep_best` holds.
    ahead: list[int] = dataclasses.field(default_factory=list)  # Later batches that async steps have used.

    def advance(self, results: Iterable[Result], steps: int) -> None:
        """Counts the batches that a step has used."""
        for number, loss, examples in results:
            self.loss_sum += loss * examples if examples else 0.0  # An empty batch's mean is NaN.
            self.examples += examples
            self.ahead.append(number)
        while self.batch in self.ahead:
            self.ahead.remove(self.batch)
            self.batch += 1
        self.steps = steps

    @property
    def loss(self) -> float:
        return self.loss_sum / max(self.examples, 1)

    def after_epoch(self, figures: dict[str, float]) -> "Position":
        return Position(
            epoch=self.epoch + 1,
            earlier_batches=self.earlier_batches + self.batch,
            steps=self.steps,
            history=[*self.history, figures],
            kept_epoch=self.kept_epoch,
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

    def _text(self) -> str:
        """The position is stored as text, since a figure may be NaN, which JSON proper does not have."""
        return json.dumps({name: x for name, x in vars(self.position).items() if x or name != "ahead"})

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
