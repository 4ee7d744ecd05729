"""Means of a loss and metrics over batches, from several threads."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ag
from nn.training.epoch import examples_in
from nn.training.group import ProcessGroup
from nn.training.workers import Workers


class Evaluator:
    def __init__(self, loss: Callable[..., Any], metrics: Mapping[str, Callable[..., ag.Node]]) -> None:
        if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())) or "loss" in metrics:
            raise TypeError(
                f"metrics must be a dict of functions by name, other than 'loss'; got {metrics!r:.80}"
            )
        self._functions = {"loss": loss, **metrics}
        self._compiled = ag.compile(self._means, training=False, grad=False, seed=0)

    def _means(self, *nodes: ag.Node) -> list[ag.Node]:
        means = []
        for name, function in self._functions.items():
            result = function(*nodes)
            node = result[0] if isinstance(result, tuple | list) else result
            if not isinstance(node, ag.Node):
                raise TypeError(f"the metric {name!r} must return a node, got {type(node).__name__}")
            means.append(node.mean())
        return means

    def _measure(self, *arguments: Any) -> tuple[int, list[float]]:
        examples = examples_in(arguments)
        return examples, [mean.item() for mean in self._compiled(*arguments)] if examples else []

    def run(self, group: ProcessGroup, workers: Workers, batches: Iterable[Any]) -> dict[str, float]:
        results = [result for result in group.map(workers, self._measure, batches) if result[0]]
        if not results:
            raise ValueError("there are no examples to evaluate")
        total = sum(examples for examples, _ in results)
        return {
            name: sum(n * means[k] for n, means in results) / total for k, name in enumerate(self._functions)
        }
