"""Makes layers from the tensors of a checkpoint. Each remembers its name there, so that it can be saved under it."""

import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

import nn
import storage

_ROWS = 2048  # Of the word table, which are imported at a time.


class Origin(NamedTuple):
    """Where a layer stands in transformers' model. The layer has it as its attribute `origin`."""

    name: str
    transposed: bool = False  # The file has the weight as (in, out), as GPT-2's does.
    is_head: bool = False  # It belongs to the task, and goes on training beside LoRA's adapters.
    is_output: bool = False  # It scores the vocabulary.
    is_tied: bool = False  # Its weight is the word table, and is not saved twice.
    bias_name: str | None = None  # If not `name.bias`.


def origin_of(layer: nn.Module) -> Origin | None:
    return vars(layer).get("origin")


class Weights:
    """A checkpoint, seen from one of its dotted paths.

    A file may have the body's tensors under `prefix` or without it. With `store`, the words go to its table `table`.
    """

    def __init__(
        self, checkpoint: nn.Checkpoint, prefix: str = "", *, quantized: bool = False,
        store: storage.Store | None = None, table: str = "",
    ) -> None:  # fmt: skip
        self._checkpoint, self._prefix, self._quantized = checkpoint, f"{prefix}.", quantized
        self._store, self._table = store, table
        self._keys = {self._plain(key): key for key in checkpoint}
        self._read: set[str] = set()
        self._path, self._is_head = "", False

    def under(self, path: str) -> Self:
        below = copy.copy(self)
        below._path = f"{self._path}{path}." if path else self._path
        return below

    def for_head(self) -> Self:
        """Its layers are small, and stay in float32."""
        head = copy.copy(self)
        head._is_head, head._quantized = True, False
        return head

    def _plain(self, name: str) -> str:
        return (
            name.removeprefix(self._prefix)
            .replace("Norm.gamma", "Norm.weight")
            .replace("Norm.beta", "Norm.bias")
        )

    def has(self, name: str) -> bool:
        return self._plain(self._path + name) in self._keys

    def _key(self, name: str) -> str:
        if not self.has(name):
            raise nn.CheckpointError(f"{self._checkpoint.path} lacks the tensor {self._path}{name}")
        self._read.add(plain := self._plain(self._path + name))
        return self._keys[plain]

    def tensor(self, name: str) -> np.ndarray:
        array = self._checkpoint[self._key(name)]
        if array.dtype.kind != "f":
            raise nn.CheckpointError(
                f"{self._checkpoint.path}: {self._path}{name} holds {array.dtype}, not floats"
            )
        return array.astype(np.float32, copy=False)

    def unused(self, name: str) -> dict[str, np.ndarray]:
        """The tensors of a layer that is not needed here, by their full names, or none if the file lacks it."""
        names = [f"{name}.{kind}" for kind in ("weight", "bias")]
        return {self._path + each: self.tensor(each) for each in names if self.has(each)}

    def _named(self, layer: Any, name: str, **details: Any) -> Any:
        layer.origin = Origin(self._path + name, is_head=self._is_head, **details)
        return layer

    def _dense(self, weight: nn.Param, bias: np.ndarray | None) -> nn.Linear:
        layer = nn.Linear(0, 0, bias=False)  # Random values of the full size would take longer than reading.
        layer.weight, layer.bias = weight, None if bias is None else nn.Param(bias.reshape(-1), kind="bias")
        layer.out_features, layer.in_features = weight.shape
        if self._quantized:  # At once, so that the floats of all layers are never in memory together.
            nn.quantize(layer)
        return layer

    def linear(self, name: str, *, bias: bool = True, transposed: bool = False) -> nn.Linear:
        weight = self.tensor(f"{name}.weight")
        param = nn.Param(weight.T if transposed else weight, kind="weight")
        return self._named(
            self._dense(param, self.tensor(f"{name}.bias") if bias else None), name, transposed=transposed
        )

    def new_linear(self, name: str, inputs: int, outputs: int, *, bias: bool = True) -> nn.Linear:
        layer = nn.Linear(inputs, outputs, bias)
        layer.weight.replace_value(nn.init.normal((outputs, inputs), std=0.02))
        if layer.bias is not None:
            layer.bias.replace_value(np.zeros(outputs))
        return self._named(layer, name)

    def linear_or_new(self, name: str, width: int) -> nn.Linear:
        return self.linear(name) if self.has(f"{name}.weight") else self.new_linear(name, width, width)

    def last_linear(self, name: str, inputs: int, new: int | None, *, bias: bool = True) -> nn.Linear:
        """The layer that gives a task's scores: a new one with `new` outputs, or else the file's."""
        if new is not None:
            self._read |= {self._plain(f"{self._path}{name}.{kind}") for kind in ("weight", "bias")}
            return self.new_linear(name, inputs, new, bias=bias)
        if not self.has(f"{name}.weight"):
            raise ValueError(
                f"{self._checkpoint.path} has no trained head for this task ({self._path}{name}). Choose a model that "
                "has, or ask for a new head with labels=[...] (for an Answerer, new_head=True) and call fit"
            )
        return self.linear(name, bias=bias)

    def layer_norm(self, name: str, eps: float) -> nn.LayerNorm:
        weight = self.tensor(f"{name}.weight")
        layer = nn.LayerNorm(len(weight), eps)
        layer.load_state_dict({"weight": weight, "bias": self.tensor(f"{name}.bias")})
        return self._named(layer, name)

    def rms_norm(self, name: str, eps: float) -> nn.RMSNorm:
        weight = self.tensor(f"{name}.weight")
        layer = nn.RMSNorm(len(weight), eps)
        layer.load_state_dict({"weight": weight})
        return self._named(layer, name)

    def embedding(self, name: str) -> nn.Embedding:
        return self._named(nn.Embedding.from_pretrained(self.tensor(f"{name}.weight"), freeze=False), name)

    def words(self, name: str, *aliases: str) -> nn.Embedding | nn.StoredEmbedding:
        """The word table. A file may have it under any of its tied names."""
        found = next((each for each in (name, *aliases) if self.has(f"{each}.weight")), name)
        key = self._key(f"{found}.weight")
        self._read |= {self._plain(f"{self._path}{each}.weight") for each in (name, *aliases)}
        self._keys[self._plain(f"{self._path}{name}.weight")] = key
        if self._store is None:
            return self.embedding(name)
        if self._table not in self._store.tables():
            self._store.import_rows(self._table, self._rows(key))
        return self._named(nn.StoredEmbedding(self._store.table(self._table)), name)

    def _rows(self, key: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        count = self._checkpoint.info(key).shape[0]
        for start in range(0, count, _ROWS):
            stop = min(start + _ROWS, count)
            yield (
                np.arange(start, stop),
                self._checkpoint.rows(key, start, stop).astype(np.float32, copy=False),
            )

    def output(self, name: str, words: Any, tied: bool, bias_name: str | None = None) -> nn.Linear:
        """The layer that scores the vocabulary. Its weight is the word table's, unless the file has another."""
        own, table = f"{name}.weight", f"{words.origin.name}.weight"
        bias = self.tensor(bias_name) if bias_name and self.has(bias_name) else None
        weight = self.tensor(own if self.has(own) or not tied else table)
        is_tied = tied and not (
            self.has(own) and self.has(table) and not np.array_equal(weight, self.tensor(table))
        )
        if is_tied and isinstance(words, nn.Embedding) and not self._quantized:
            layer = self._dense(words.weight, bias)
        else:
            layer = self._dense(nn.Param(weight, kind="weight", requires_grad=not is_tied), bias)
            if is_tied:  # Two copies stay equal only if neither trains.
                words.freeze()
        return self._named(layer, name, is_output=True, is_tied=is_tied, bias_name=bias_name)

    def check_all_read(self, unneeded: str) -> None:
        """The heads of other tasks may be left over, and what the pattern `unneeded` finds. Nothing else may."""
        roots = {name.partition(".")[0] for name in self._read}
        left = [name for name in self._keys.keys() - self._read if name.partition(".")[0] in roots]
        if left := sorted(name for name in left if not re.search(unneeded, name)):
            raise nn.CheckpointError(
                f"{self._checkpoint.path} has {len(left)} tensors for which config.json leaves no place, "
                f"such as {left[0]}"
            )
