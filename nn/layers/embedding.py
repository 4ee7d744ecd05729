"""Embeddings, in memory and on disk. Only the rows that a batch uses get a gradient and an update."""

import operator
from typing import Any, Literal, Self

import numpy as np
import numpy.typing as npt

import storage
from ag import Node, Operand
from ag.backend import reads, recorder_among
from nn import init
from nn.core.attachment import check_attached, has_attached_model
from nn.core.module import Module
from nn.core.param import Param, numbers_of
from nn.core.table_param import TableParam
from nn.sparse.lookup import MODES, look_up, look_up_bags
from nn.sparse.sources import ParamRows, TableRows

Mode = Literal["sum", "mean", "max"]


def _checked(mode: Mode) -> Mode:
    if mode not in MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
    return mode


class _InMemory(Module):
    _shown = ("num_embeddings", "embedding_dim")

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None, dtype: npt.DTypeLike
    ) -> None:
        value = init.normal((num_embeddings, embedding_dim), dtype=dtype)
        self._set_padding(padding_idx, num_embeddings)
        if padding_idx is not None:
            value[padding_idx] = 0
        self.weight = Param(value, kind="weight")
        self.weight._by_rows = True

    def _set_padding(self, index: int | None, rows: int) -> None:
        if index is not None and not -rows <= index < rows:
            raise IndexError(f"padding_idx {index} is out of range for {rows} rows")
        self.padding_idx = None if index is None else operator.index(index) % rows

    @classmethod
    def from_pretrained(
        cls, embeddings: npt.ArrayLike, freeze: bool = True, *, padding_idx: int | None = None, **options: Any
    ) -> Self:
        """A layer over a copy of a matrix (num_embeddings, embedding_dim)."""
        if "dtype" in options:
            embeddings = np.asarray(numbers_of(embeddings), options["dtype"])
        weight = Param(embeddings, kind="weight", requires_grad=not freeze)
        if len(weight.shape) != 2:
            raise ValueError(
                f"embeddings must have shape (num_embeddings, embedding_dim), got {weight.shape}"
            )
        layer = cls(0, 0, **options)
        layer._set_padding(padding_idx, weight.shape[0])
        layer.weight, weight._by_rows = weight, True
        return layer

    @property
    def num_embeddings(self) -> int:
        """The number of rows."""
        return self.weight.shape[0]

    @property
    def embedding_dim(self) -> int:
        """The width of a row."""
        return self.weight.shape[1]


class Embedding(_InMemory):
    """`weight[keys]`: integer keys (...) give (..., embedding_dim). The row `padding_idx` is never trained.

    `sparse` has no effect: only the rows of a batch ever get a gradient.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, dtype)

    def forward(self, keys: Operand) -> Node:
        return look_up(ParamRows("Embedding", self.weight, self.padding_idx), keys)


class EmbeddingBag(_InMemory):
    """The sum, mean or maximum of each bag's rows, without `padding_idx`. An empty bag gives zeros.

    Takes flat keys (n,) with the offset at which each bag starts (bags,), or keys (bags, n) alone, and gives
    (bags, embedding_dim). With `include_last_offset` the offsets end with one more, the end of the last bag.
    `per_sample_weights` have the keys' shape, and need mode "sum". `sparse` has no effect, as for `Embedding`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: Mode = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx, dtype)
        self.mode, self.include_last_offset = _checked(mode), include_last_offset

    def forward(
        self, keys: Operand, offsets: Operand | None = None, per_sample_weights: Operand | None = None
    ) -> Node:
        source = ParamRows("EmbeddingBag", self.weight, self.padding_idx)
        return look_up_bags(source, self.mode, self.include_last_offset, keys, offsets, per_sample_weights)


class _Stored(Module):
    _pickled_version: int | None = None  # That of the rows with which it was pickled.

    _shown = ("embedding_dim",)

    weight: TableParam

    @property
    def table(self) -> storage.Table:
        """The table that has its rows."""
        return self.weight.table

    @property
    def embedding_dim(self) -> int:
        """The width of a row."""
        return self.table.dim

    def _source(self, name: str, count: bool, *operands: Operand | None) -> TableRows:
        training = recorder_among(name, *operands).training
        if self._pickled_version is not None:
            self._check_pickled_version()
        # A new head may be trained on frozen rows, whatever other weights their store has.
        if self not in self.weight._checked_layers and not (training and self.table.frozen):
            with reads.listening(None):
                check_attached(self, self.table.store)
            self.weight._checked_layers.add(self)
        return TableRows(name, self.weight, training, bool(count))

    def _check_pickled_version(self) -> None:
        store, table = self.table.store, self.weight
        reads.report(has_attached_model, store)
        if not has_attached_model(store) and table._version_number() != self._pickled_version:
            raise ValueError(
                f"{table._label} in {store.path} does not have the rows with which this model was pickled. Commit "
                "the store before unpickling, and do not train it on. To follow its commits, call "
                "nn.attach(model, store), or build a new layer on layer.table"
            )

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        if self._pickled_version is None or has_attached_model(self.table.store):
            state["_pickled_version"] = self.weight._version_number()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self.table.store.readonly:  # Only `copy` gives a writable one, whose rows are meant to change.
            self._pickled_version = None


class StoredEmbedding(_Stored):
    """The rows of a table: integer or string keys (...) give (..., table.dim).

    A training graph creates the rows of unknown keys. Any other graph reads them as zeros, as does a table that
    is frozen or left out of the optimizers. If the table has an `unknown_key`, they read as its row.

    With `count=False`, as for sampled negatives, rows are trained, but the keys do not count as seen: no row is
    created, and `counts` and `ages` stay as if there had been no lookup.
    """

    def __init__(self, table: storage.Table) -> None:
        self.weight = TableParam(table)

    def forward(self, keys: Operand, *, count: bool = True) -> Node:
        return look_up(self._source("StoredEmbedding", count, keys), keys)


class StoredEmbeddingBag(_Stored):
    """`EmbeddingBag` over a table: keys (n,) with offsets (bags,), or keys (bags, n), give (bags, table.dim).

    Keys without a row are left out of their bag, also out of a mean, unless the table's `unknown_key` has one.
    `count` is that of `StoredEmbedding`.
    """

    def __init__(
        self, table: storage.Table, mode: Mode = "mean", *, include_last_offset: bool = False
    ) -> None:
        self.weight = TableParam(table)
        self.mode, self.include_last_offset = _checked(mode), include_last_offset

    def forward(
        self,
        keys: Operand,
        offsets: Operand | None = None,
        per_sample_weights: Operand | None = None,
        *,
        count: bool = True,
    ) -> Node:
        source = self._source("StoredEmbeddingBag", count, keys, offsets, per_sample_weights)
        return look_up_bags(source, self.mode, self.include_last_offset, keys, offsets, per_sample_weights)
