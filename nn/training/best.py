"""Follows one figure from report to report: which was best, when to give up, and keeping the best weights."""

import math
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

import storage
from nn.checkpoint.saving import check_name, save
from nn.core.module import Module
from nn.core.table_param import TableParam
from nn.training.history import PROGRESSIVE

# The names that have one meaning. From any other, such as "score" or "neg_log_loss", no direction is guessed.
_MINIMIZED = {"loss", "mse", "rmse", "mae", "error", "perplexity"}
_MAXIMIZED = {"accuracy", "acc", "auc", "f1", "precision", "recall", "ndcg", "mrr", "r2"}


class Monitor:
    """It is given each report in turn.

    Attributes:
        best: The number of the best report so far, from 1.
    """

    def __init__(self, name: str, maximize: bool | None, patience: int | None, keeps_best: bool) -> None:
        if patience is not None and patience < 1:
            raise ValueError(f"patience must be at least 1, got {patience}")
        self.name, self.patience = name, patience
        self.is_needed = bool(patience) or keeps_best or name != "val_loss"
        if (
            maximize is None
            and (plain := name.removeprefix("val_").removeprefix(PROGRESSIVE)) in _MINIMIZED | _MAXIMIZED
        ):
            maximize = plain in _MAXIMIZED
        self._maximize = maximize
        self.best: int | None = None
        self._best_value, self._count, self._has_seen = math.nan, 0, False

    def check(self, figures: Collection[str]) -> None:
        if self.is_needed and self.name not in figures:
            raise ValueError(f"there is no {self.name!r} to monitor; the epoch has {', '.join(figures)}")

    def check_direction(self) -> None:
        if self._maximize is None:
            raise ValueError(
                f"monitor={self.name!r} needs a direction: pass maximize=True if more of it is better, "
                "or maximize=False if less is"
            )

    def best_with(self, figures: Mapping[str, float]) -> int | None:
        """What `best` would be after one more report."""
        value = figures.get(self.name, math.nan)
        is_better = value > self._best_value if self._maximize else value < self._best_value
        return self._count + 1 if is_better or (self.best is None and not math.isnan(value)) else self.best

    def add(self, figures: Mapping[str, float]) -> None:
        self.best = self.best_with(figures)
        self._count += 1
        self._has_seen |= self.name in figures
        if self.best == self._count:
            self._best_value = figures[self.name]

    def drop(self, index: int) -> None:
        """A report other than the best has left the history."""
        self._count -= 1
        if self.best is not None and index < self.best:
            self.best -= 1

    @property
    def has_given_up(self) -> bool:
        return (
            self.patience is not None and self._has_seen and self._count - (self.best or 0) >= self.patience
        )


def check_place(path: Path, model: Module, store: storage.Store | None, started: bool) -> None:
    """Before training, so that no epoch is spent on a run that cannot keep it, and nothing else is replaced."""
    for entry in model.parameters():
        if isinstance(entry, TableParam) and entry.requires_grad and entry.table.store is not store:
            raise ValueError(
                f"keep_best cannot keep the rows of {entry._label}; pass its store to the Trainer"
            )
        if store is None and not isinstance(entry, TableParam) and entry._share:
            raise ValueError(
                f"keep_best cannot keep {entry._label}, which is split; pass a Shard as the store"
            )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"keep_best: the folder {path.parent} does not exist")
    if store is None:
        if path.is_dir():
            raise IsADirectoryError(f"keep_best: without a store it is a file, but {path} is a folder")
        check_name(path)
    elif path.resolve() in (store.path, *store.path.parents):
        raise ValueError(f"keep_best: {path} holds the store that is being trained; choose another folder")
    elif store.path in path.resolve().parents:
        raise ValueError(f"keep_best: {path} lies in the store that is being trained; choose another folder")
    elif path.exists() and not (started and _is_store(path)):
        raise FileExistsError(
            f"keep_best: {path} exists and is not from this run; remove it, or choose another"
        )


def _is_store(path: Path) -> bool:
    try:
        storage.Store(path, readonly=True).close()
    except (OSError, storage.StoreError):
        return False
    return True


def keep(path: Path, model: Module, store: storage.Store | None) -> None:
    """Writes the store's last commit, or without one the model. What was there goes only once that is whole."""
    if store is None:
        return save(model, path)
    new, old = (path.with_name(f".{path.name}.{word}") for word in ("new", "old"))
    shutil.rmtree(new, ignore_errors=True)
    store.snapshot(new)
    if path.exists():
        shutil.rmtree(old, ignore_errors=True)
        os.rename(path, old)
    os.rename(new, path)
    shutil.rmtree(old, ignore_errors=True)
