"""A loss, metrics and predictions over batches, from several threads."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import ag
from ag.backend import Precision, interruptible, nested, unwatched
from nn.training.data import check_batch, takes
from nn.training.examples import ExampleCounter, divisor_of, is_empty
from nn.training.group import ProcessGroup
from nn.training.workers import Workers

Metric = Callable[..., ag.Node] | tuple[Callable[..., float], Callable[..., Any]]
Metrics = Mapping[str, Metric]


class Evaluator:
    """All functions are compiled together, so that what they have in common is computed once."""

    def __init__(
        self, loss: Callable[..., Any], metrics: Metrics, static: frozenset[int], precision: Precision
    ) -> None:
        if (
            not isinstance(metrics, Mapping)
            or not all(map(_is_metric, metrics.values()))
            or "loss" in metrics
        ):
            raise TypeError(
                "metrics must be a dict of functions by name, other than 'loss', or of pairs (score, outputs); "
                f"got {metrics!r:.80}"
            )
        self._metrics: Metrics = {"loss": loss, **metrics}
        self._loss, self.has_metrics = loss, bool(metrics)
        self.names = list(self._metrics)
        self._widths: dict[str, int] = {}  # How many of the compiled function's results each metric has.
        self._counters = {name: ExampleCounter(static) for name in self._metrics}
        self._compiled = ag.compile(
            self._nodes, training=False, grad=False, seed=0, static=static, precision=precision
        )
        self._static = static

    def _nodes(self, *batch: ag.Node) -> list[ag.Node]:
        check_batch(self._loss, batch)
        nodes = []
        for name, metric in self._metrics.items():
            if isinstance(metric, tuple):
                own = _outputs(f"the outputs of the metric {name!r}", metric[1](*batch))
            else:
                own = [_node(name, metric, batch)]
                with unwatched():
                    self._counters[name].learn(batch, own[0])
                    own += divisor_of(own[0])
            self._widths[name] = len(own)
            nodes += own
        return nodes

    def _measure(self, *arguments: Any) -> dict[str, list[Any]]:
        """For each metric its outputs, or a sum and the number of its terms."""
        if is_empty(arguments, self._static):
            return {}
        arrays, found = iter(self._compiled(*arguments)), dict[str, list[Any]]()
        for name, metric in self._metrics.items():
            own = [next(arrays) for _ in range(self._widths[name])]
            if isinstance(metric, tuple):
                found[name] = own
            elif own[0].ndim:
                found[name] = [own[0].sum(dtype=np.float64).item(), own[0].size]
            else:
                weight = own[1].item() if len(own) > 1 else self._counters[name].count(arguments)
                found[name] = [weight * own[0].item() if weight else 0.0, weight]  # A mean of nothing is NaN.
        return found

    def run(self, group: ProcessGroup, workers: Workers, batches: Iterable[Any]) -> dict[str, float]:
        results = list(filter(None, group.map(workers, self._measure, batches, self._static)))
        if not any(found["loss"][1] for found in results):
            raise ValueError("there are no examples to evaluate")
        figures = {}
        for name, metric in self._metrics.items():
            own = [found[name] for found in results]
            if isinstance(metric, tuple):
                figures[name] = float(interruptible(metric[0], *_joined(own)))
            else:
                total, count = map(sum, zip(*own, strict=True))
                figures[name] = total / count if count else math.nan
        return figures


def predict(
    function: Callable[..., Any],
    static: frozenset[int],
    precision: Precision,
    group: ProcessGroup,
    workers: Workers,
    batches: Iterable[Any],
) -> Any:
    def checked(*batch: Any) -> Any:
        if not takes(function, len(batch)):
            raise TypeError(
                f"predict passes all {len(batch)} items of a batch, which the model or `outputs` does not take. "
                "To leave the labels out, pass outputs=lambda x, y: model(x)"
            )
        _outputs("the outputs to predict", result := function(*batch))
        return result

    results = group.map(
        workers,
        ag.compile(checked, training=False, grad=False, seed=0, static=static, precision=precision),
        batches,
        static,
    )
    if not results:
        raise ValueError("there are no batches to predict")
    return nested.rebuild(nested.flatten(results[0], []), _joined(list(map(nested.leaves_of, results))))


def _is_metric(metric: object) -> bool:
    return len(metric) == 2 and all(map(callable, metric)) if isinstance(metric, tuple) else callable(metric)


def _node(name: str, function: Callable[..., Any], batch: Sequence[ag.Node]) -> ag.Node:
    try:
        node = nested.loss_of(function(*batch))
        if not isinstance(node, ag.Node):
            raise TypeError(f"the metric {name!r} must return a node, got {type(node).__name__}")
    except Exception as error:
        if name != "loss":
            error.add_note(
                f"The metric {name!r} was given the nodes of one batch. Give a function of whole arrays as a pair "
                "(score, outputs), such as (roc_auc_score, lambda x, y: (y, model(x)))"
            )
        raise
    return node


def _outputs(what: str, result: Any) -> list[ag.Node]:
    nodes = nested.leaves_of(result)
    for node in nodes:
        if not isinstance(node, ag.Node):
            raise TypeError(
                f"{what} must be a node, or tuples, lists and dicts of nodes; got {type(node).__name__}"
            )
        if not node.shape:
            raise ValueError(f"{what} are joined along their first axis, so none can be a single number")
    return nodes


def _joined(batches: Sequence[Sequence[np.ndarray]]) -> tuple[np.ndarray, ...]:
    return tuple(np.concatenate(parts) for parts in zip(*batches, strict=True))
