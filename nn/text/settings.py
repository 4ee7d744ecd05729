"""What a store says about its classifier, besides the labels and the weights."""

import dataclasses
from typing import Literal

import storage
from nn.text.hashing import Features
from storage.backend import Record

RECORD = "text:settings"

# A text has one label or several. Several were given as collections, or as a matrix of zeros and ones.
Task = Literal["one", "collections", "matrix"]


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults are those of version 1, whose stores have no such record."""

    features: Features = dataclasses.field(default_factory=lambda: Features(version=1))
    task: Task = "one"
    # Probabilities come from `sharpness * logits + shift`.
    sharpness: float = 1.0
    shift: float = 0.0
    calibrated_in: str | None = None  # The name of the run that did it.

    @property
    def is_multilabel(self) -> bool:
        return self.task != "one"

    @property
    def takes_mean(self) -> bool:
        """Later versions divide a text's sum by the root of its number of keys, so that a longer text can be surer."""
        return self.features.version == 1


def read(store: storage.Store) -> Settings:
    if (record := store._session.records.read(RECORD)) is None:
        return Settings()
    try:
        features = Features.checked(**record.meta.pop("features"))
        return Settings(features, **record.meta)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{store.path} holds a classifier of a later release; upgrade ({error})") from None


def write(store: storage.Store, settings: Settings) -> None:
    store._session.records.write(RECORD, Record(dataclasses.asdict(settings), {}))
