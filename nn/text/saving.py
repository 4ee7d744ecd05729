"""Opens a saved classifier, and copies one to a folder, whole or compressed."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

import storage
from nn.distributed.checkpoints import SHARD_RECORD
from nn.text import labels, settings
from nn.text.model import NGRAMS, TABLES, Model, model_in
from storage.backend import copy_table

_RECORDS = (labels.RECORD, settings.RECORD, "model.out.weight", "model.out.bias")


def _check_whole(store: storage.Store) -> None:
    if store._session.records.read(SHARD_RECORD):
        raise ValueError(f"{store.path} is one shard; join them with `python -m nn.distributed merge`")


def opened(path: str | os.PathLike[str]) -> Model:
    """The model in a read-only store, which is closed when the model is no longer used."""
    store = storage.Store(path, readonly=True)
    try:
        _check_whole(store)
        return model_in(store)
    except BaseException:
        store.close()
        raise


def copy(
    model: Model, path: str | os.PathLike[str], dtype: DTypeLike | None = None, max_rows: int | None = None
) -> None:
    """Replaces the classifier at `path`, if there is one, in one commit."""
    source, compresses = model.store, dtype is not None or max_rows is not None
    _check_whole(source)
    # A read-only store may show an earlier classifier than its folder now holds, so it is written again.
    if not source.readonly and Path(path).expanduser().resolve() == source.path:
        if compresses:
            raise ValueError(f"the model is being trained in {source.path}; compress it into another folder")
        return
    with storage.Store(path) as target, source.hold():
        records, replaces = target._session.records, bool(target.tables())
        if (replaces or records.names()) and tuple(target.tables()) != TABLES:
            raise FileExistsError(
                f"{target.path} holds something else than a classifier; choose another folder"
            )
        for name in target.tables():
            target.delete_table(name)
        for name in records.names():
            records.delete(name)
        copy_table(source.table(labels.TABLE), [target])
        rows = model.ngrams.table
        if compresses:
            smaller = target.table(NGRAMS, rows.dim, dtype=rows.dtype if dtype is None else dtype)
            for keys, values in rows.batches() if max_rows is None else _weightiest(model, max_rows):
                smaller.put(keys, values)
        else:
            copy_table(rows, [target])
        for name in _RECORDS:
            if record := source._session.records.read(name):
                records.write(name, record)
    if compresses and replaces:  # The file still has the size of the earlier model.
        with storage.Store(path) as target:
            target.compact(erase=False)


def _weightiest(model: Model, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The keys and rows that sway the answers most: by how far they move the logits, and how often they occur."""
    table, weight = model.ngrams.table, model.out.weight.value
    if not model.follow().settings.is_multilabel:  # A softmax ignores what moves all logits alike.
        weight = weight - weight.mean(0)
    gram = weight.T @ weight
    keys, scores = np.empty(0, np.int64), np.empty(0)
    for more, rows in table.batches(max(count, 1 << 16)):
        squares = ((rows @ gram) * rows).sum(1) * (table.counts(more) + 1.0)
        keys, scores = np.concatenate([keys, more]), np.concatenate([scores, squares])
        best = np.lexsort((keys, -scores))[:count]
        keys, scores = keys[best], scores[best]
    for part in np.array_split(keys, len(keys) // 4096 + 1):
        yield part, table.get(part)
