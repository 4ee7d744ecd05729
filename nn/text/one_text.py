"""One text's probabilities in one native call. For a single text, a graph costs several times the arithmetic."""

import math

import numpy as np

from ag.backend import (
    FLOAT32,
    Matrix,
    Native,
    NativeCell,
    Pointer,
    Ref,
    Request,
    RequestHeader,
    Struct,
    acquire,
    add_row,
    address,
    data_of,
    dot,
    fill,
    pointer,
    real,
    release,
    words,
    zero_bytes,
)
from nn.text import hashing
from nn.text.characters import fold
from nn.text.hashing import NativeFeatures, hash_text
from nn.text.model import Model
from storage.backend import NativeTable, access, close_table, copy_sources, find_rows

LONGEST = 4096  # In characters. The sum of a longer text needs the graph's care for rounding.


class _NativeModel(Struct):
    features: Ref[NativeFeatures]
    table: Ref[NativeTable]
    weight: Ref[NativeCell]
    bias: Ref[NativeCell]
    dim: int
    classes: int
    takes_mean: int
    is_multilabel: int
    sharpness: float
    shift: float


class Scorer:
    """It computes `Model.probabilities` for the description that the model had when this was made."""

    def __init__(self, model: Model) -> None:
        self.description = _, classes, settings = model.description
        assert model.out.bias is not None
        self._table, self._params = model.ngrams.table._open_table, (model.out.weight, model.out.bias)
        features = hashing.native(settings.features)
        self._native = _NativeModel.new(
            features=features.address,
            table=self._table.descriptor.address,
            weight=model.out.weight._cell.address,
            bias=model.out.bias._cell.address,
            dim=model.ngrams.embedding_dim,
            classes=len(classes),
            takes_mean=settings.takes_mean,
            is_multilabel=settings.is_multilabel,
            sharpness=settings.sharpness,
            shift=settings.shift,
        )
        self._address, self._shape = self._native.address, (1, len(classes))
        self._version, self._most_keys = (
            settings.features.version,
            features.most_keys,
        )
        self._fixed_words = Request.SIZE // 8 + model.ngrams.embedding_dim

    @staticmethod
    def can_serve(model: Model) -> bool:
        """It cannot serve a shard, since other ranks have some of the rows."""
        return model.store._session.router is None and model.ngrams.weight.dtype == FLOAT32

    def probabilities(self, text: str) -> np.ndarray:
        """Their shape is (1, classes)."""
        text = fold(text, self._version)
        characters = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
        room = (len(text) + 1) * self._most_keys
        scratch, out = np.empty(self._fixed_words + 3 * room, np.int64), np.empty(self._shape, FLOAT32)
        while status := _score[FLOAT32](self._address, address(characters), len(text), address(scratch), out):
            hashing.check_memory(status)
            access.slow_path(self._table, status, RequestHeader.of(scratch))
        return out


@Native
def _score(model: _NativeModel, text: int, length: int, scratch: int, out: Matrix) -> int:
    """The scratch space holds a request, two rows of floats, and then the keys with their slots and sources."""
    request, vector = Request.at(scratch), pointer(scratch + Request.SIZE, real)
    decoded, keys = scratch + Request.SIZE + 4 * model.dim, scratch + Request.SIZE + 8 * model.dim
    count = hash_text(model.features, text, length, words(keys))
    if count < 0:
        return count
    zero_bytes(scratch, RequestHeader.SIZE)
    request.key_count, request.tags = count, words(keys)
    request.slots, request.sources = request.tags + count, request.tags + 2 * count
    status = find_rows(model.table, request, 0)
    if status:
        return status
    present = _add_rows(model, request, vector, decoded)
    status = close_table(model.table)
    if status:
        return status
    scale = 1 / max(present, 1) if model.takes_mean else 1 / math.sqrt(max(count, 1))
    _linear(model, vector, real(scale), data_of(out))
    _activate(model, data_of(out), model.classes)
    return 0


def _add_rows(model: _NativeModel, request: Request, vector: Pointer, decoded: int) -> int:
    """Gives how many keys have a row."""
    dim, decoding, present = model.dim, model.table.decoding, 0
    fill(vector, 0.0, dim)
    for i in range(request.key_count):
        source = request.sources[i]
        if source:
            if decoding:
                copy_sources(request, i, i + 1, decoded - 4 * dim * i, 4 * dim, decoding)
            add_row(vector, 1.0, pointer(decoded if decoding else source, real), dim)
            present += 1
    return present


def _linear(model: _NativeModel, vector: Pointer, scale: float, logits: Pointer) -> None:
    """While a reader holds a Param's latch, nobody writes its current value."""
    dim, classes = model.dim, model.classes
    acquire(model.weight.ref.latch)
    weight = pointer(model.weight.current, real)
    for label in range(classes):
        logits[label] = scale * dot(dim, weight + label * dim, vector)
    release(model.weight.ref.latch)
    acquire(model.bias.ref.latch)
    add_row(logits, 1.0, pointer(model.bias.current, real), classes)
    release(model.bias.ref.latch)


def _activate(model: _NativeModel, logits: Pointer, classes: int) -> None:
    sharpness, shift = real(model.sharpness), real(model.shift)
    if model.is_multilabel:
        for label in range(classes):
            logits[label] = real(1) / (real(1) + math.exp(-(sharpness * logits[label] + shift)))
        return
    largest, total = logits[0], 0.0
    for label in range(classes):
        largest = max(largest, logits[label])
    for label in range(classes):
        logits[label] = math.exp(sharpness * (logits[label] - largest))
        total += logits[label]
    for label in range(classes):
        logits[label] /= real(total)
