"""A loss, metrics and predictions over batches, from several threads."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import ag
from ag.backend import Precision, nested, unwatched
from nn.training.data import check_batch, takes
from nn.training.examples import ExampleCounter, divisor_of, is_empty
from nn.training.figures import Measured, Outputs, Sums, add_sums, entries_of, joined, means_of, score_of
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
        self._metrics = dict(metrics)
        self._loss, self.has_metrics = loss, bool(metrics)
        self.names = ["loss", *metrics]
        self._counters = dict[str, ExampleCounter]()
        self._compiled = ag.compile(
            self._nodes, training=False, grad=False, seed=0, static=static, precision=precision
        )
        self._static = static

    def _nodes(self, *batch: ag.Node) -> dict[str, list[ag.Node]]:
        """For each figure its outputs, or its terms and perhaps what their mean was divided by."""
        check_batch(self._loss, batch)
        result, nodes = self._loss(*batch), {}
        terms = {"loss": _node("loss", lambda: result, ())}
        terms |= {name: x for name, x in entries_of(result).items() if name not in self._metrics}
        for name, metric in self._metrics.items():
            if isinstance(metric, tuple):
                nodes[name] = _outputs(f"the outputs of the metric {name!r}", metric[1](*batch))
            else:
                terms[name] = _node(name, metric, batch)
        with unwatched():
            for name, node in terms.items():
                self._counters.setdefault(name, ExampleCounter(self._static)).learn(batch, node)
                nodes[name] = [node, *divisor_of(node)]
        return nodes

    def measure(self, *arguments: Any) -> Measured | None:
        """None for an empty batch."""
        if is_empty(arguments, self._static):
            return None
        sums, outputs = found = Measured({}, {})
        for name, own in self._compiled(*arguments).items():
            if isinstance(self._metrics.get(name), tuple):
                outputs[name] = own
            elif own[0].ndim:
                sums[name] = [own[0].sum(dtype=np.float64).item(), own[0].size]
            else:
                weight = own[1].item() if len(own) > 1 else self._counters[name].count(arguments)
                sums[name] = [weight * own[0].item() if weight else 0.0, weight]  # A mean of nothing is NaN.
        return found

    def figures(self, sums: Sums, outputs: list[Outputs]) -> dict[str, float]:
        """The loss, its entries, and then the metrics in their order."""
        figures = means_of(sums)
        for name, metric in self._metrics.items():
            figures[name] = (
                score_of(metric[0], name, outputs)
                if isinstance(metric, tuple)
                else figures.pop(name, math.nan)
            )
        return figures

    def run(self, group: ProcessGroup, workers: Workers, batches: Iterable[Any]) -> dict[str, float]:
        results, sums = list(filter(None, group.map(workers, self.measure, batches, self._static))), Sums()
        if not any(found.sums["loss"][1] for found in results):
            raise ValueError("there are no examples to evaluate")
        for found in results:
            add_sums(sums, found.sums)
        return self.figures(sums, [found.outputs for found in results])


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
    return nested.rebuild(nested.flatten(results[0], []), joined(list(map(nested.leaves_of, results))))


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
