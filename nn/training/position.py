"""Where a run stands. A store commits this with the weights, so that the run can go on from there."""

import dataclasses
import json

import storage
from nn.optim import Optimizer
from storage.backend import Record, records_of


@dataclasses.dataclass
class Position:
    epoch: int = 0  # Finished epochs.
    batch: int = 0  # Batches of the current epoch that steps have used.
    earlier_batches: int = 0  # Of finished epochs. Random draws depend on a batch's number in the run.
    steps: int = 0  # The optimizer's, which schedules count.
    loss_sum: float = 0.0  # Over this epoch's examples, as are the next two.
    examples: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    kept_epoch: int = 0  # The epoch that `keep_best` holds.

    def advance(self, results: list[tuple[float, int]], optimizer: Optimizer) -> None:
        """Counts batches, each given as its loss and its number of examples."""
        for loss, examples in results:
            self.loss_sum += loss * examples if examples else 0.0  # An empty batch's mean is NaN.
            self.examples += examples
        self.batch += len(results)
        self.steps = optimizer.steps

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
    """A named position. While it is entered, every commit of the store includes it, whoever makes the commit."""

    def __init__(self, store: storage.Store | None, name: str, start: Position) -> None:
        """`start` is the position unless the store has one."""
        self._store, self._key = store, f"run:{name}"
        self._records = None if store is None else records_of(store)
        record = self._records.read(self._key) if self._records else None
        self.resumed = bool(record)
        # As text, since a figure may be NaN, which JSON proper does not have.
        self.position = Position(**json.loads(record.meta["position"])) if record else start
        self._saved = self._text()

    def __enter__(self) -> "Run":
        if self._records:
            self._records.bind(self._key, self._dump, self._load)
        return self

    def __exit__(self, *error: object) -> None:
        if self._records and self._store:
            self._records.unbind(self._key)
            if not self._store.closed and (record := self._dump()):
                self._records.write(self._key, record)

    def _text(self) -> str:
        return json.dumps(vars(self.position))

    def _dump(self) -> Record | None:
        before, self._saved = self._saved, self._text()
        return None if before == self._saved else Record({"position": self._saved}, {})

    def _load(self, record: Record) -> None:
        self._saved = record.meta["position"]
        self.position = Position(**json.loads(self._saved))
