"""Fills the kernel cache by training a tiny model of each kind."""

import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

import ag
import nn
import storage
from ag.backend import PART


def _run(function: Callable[..., Any], dtype: str, *shapes: tuple[int, ...]) -> None:
    """Forward and backward, eagerly and compiled, on Params of these shapes."""
    params = [nn.Param(np.full(shape, 0.5, dtype)) for shape in shapes]

    def loss(anchor: ag.Node) -> ag.Node:
        result = function(*map(anchor.graph.wrap, params))
        return (result[0] if isinstance(result, tuple) else result).mean()

    g = ag.Graph()
    g.backward(loss(g.constant(0)))
    ag.compile(loss)(0)
    params[0].zero_grad()


def _operators(dtype: str) -> None:
    for binary in (ag.add, ag.sub, ag.mul, ag.div):
        for other in ((2, 3), (3,), (2, 1), ()):  # Each way of broadcasting has its own kernel.
            _run(binary, dtype, (2, 3), other)
    for unary in (
        ag.neg,
        ag.exp,
        ag.log,
        ag.sqrt,
        ag.square,
        ag.abs,
        ag.relu,
        ag.tanh,
        ag.sigmoid,
        ag.gelu,
        ag.silu,
    ):
        _run(unary, dtype, (2, 3))
    _run(lambda x: ag.cat([ag.dropout(x * x), x.T.reshape(2, 3)])[1:] @ x.T, dtype, (2, 3))
    _run(lambda x: ag.softmax(x, -1) + ag.log_softmax(x, -1), dtype, (2, 3))
    _run(
        lambda x: nn.cross_entropy(x, [0, 1]) + (x.argmax(-1) == np.zeros(2, int)).to(dtype).mean(),
        dtype,
        (2, 3),
    )
    for loss in (nn.mse_loss, nn.l1_loss, nn.binary_cross_entropy_with_logits):
        _run(loss, dtype, (2, 3), (2, 3))


def _layers(dtype: str) -> None:
    images = nn.Conv2d(2, 2, 3, dtype=dtype), nn.BatchNorm2d(2, dtype=dtype), nn.MaxPool2d(2), nn.AvgPool2d(2)
    _run(nn.Sequential(*images), dtype, (2, 2, 6, 6))
    _run(nn.LSTM(4, 4, dtype=dtype), dtype, (3, 2, 4))
    _run(nn.TransformerEncoderLayer(4, 2, 4, dtype=dtype), dtype, (3, 2, 4))
    _batches(dtype)


def _batches(dtype: str) -> None:
    layer, g = ag.function(nn.Linear(2, 2, dtype=dtype)), ag.Graph(batch=True)
    g.backward(ag.stack([layer(g.constant(np.ones(2, dtype))) for _ in range(2)]).sum())


def _rules(dtype: str) -> None:
    for rule in (nn.optim.SGD, nn.optim.Adagrad, nn.optim.RowwiseAdagrad, nn.optim.RMSprop, nn.optim.Adam):
        param = nn.Param(np.ones(2 * PART, dtype))  # Large gradients have a kernel of their own.
        param.accumulate_grad(param.value)
        rule(param).step()


def _train(model: nn.Module, keys: Any, store: storage.Store | None) -> None:
    def loss(keys: ag.Node, labels: ag.Node) -> ag.Node:
        logits = model(keys)
        return nn.cross_entropy(logits if logits.ndim == 2 else logits.sum(1), labels)

    trainer = nn.Trainer(
        model, loss, nn.optim.Adam(model, clip_grad_norm=1), threads=2, store=store, progress=False
    )
    trainer.fit([(keys, [0])] * 2, epochs=2)


def _tables(dtype: str) -> None:
    _train(nn.Embedding(2, 2, dtype=dtype), [[0, 1]], None)
    for keys in ([[0, 1]], [["a", "b"]]):
        with tempfile.TemporaryDirectory() as folder:
            with storage.Store(Path(folder, "store")) as store:
                bag = nn.StoredEmbeddingBag(store.table("rows", 2, dtype=dtype))
                _train(nn.Sequential(bag, nn.Linear(2, 2, dtype=dtype)), keys, store)
            with storage.Store(Path(folder, "store"), readonly=True) as store:
                store.table("rows").get(keys[0])


PARTS = {"operators": _operators, "layers": _layers, "rules": _rules, "tables": _tables}


def precompile(parts: Iterable[str], dtype: str) -> None:
    for part in parts:
        start = time.perf_counter()
        PARTS[part](dtype)
        print(f"{part}: {time.perf_counter() - start:.1f} s", flush=True)
