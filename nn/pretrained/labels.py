"""The labels of a head, as config.json has them."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nn.pretrained.settings import Settings

Label = str | int


def checked_labels(labels: Iterable[Label] | int | None) -> list[Label] | None:
    """A number n stands for the labels 0 to n - 1."""
    if labels is None:
        return None
    if isinstance(labels, str | bytes):
        raise TypeError(f"labels must be a list of names, or their number; got {labels!r:.80}")
    given = labels if isinstance(labels, Iterable) else range(operator.index(labels))
    found = [
        x.item() if isinstance(x, np.generic) else x
        for x in (sorted(given) if isinstance(given, set) else given)
    ]
    if not found or len(set(found)) != len(found) or not all(isinstance(x, str | int) for x in found):
        raise ValueError(f"labels must be one or more strings or integers, all different; got {found!r:.200}")
    return found


def choose_labels(
    asked: list[Label] | None, settings: Settings, tuned: dict[str, Any]
) -> tuple[list[Label], int | None]:
    """The labels, and the size of a new head, or None for the one in the file."""
    if tuned:
        labels = _labels_in(tuned)
        if asked not in (None, labels):
            raise ValueError(
                f"the store holds this model as fine-tuned for the labels {labels!r:.200}; use another store"
            )
        return labels, len(labels)
    if asked is not None:
        return asked, len(asked)
    if settings.values.get("id2label"):
        return _labels_in(settings.values), None
    return [f"LABEL_{k}" for k in range(settings.get("num_labels", 2))], None


def _labels_in(config: dict[str, Any]) -> list[Label]:
    names = [config["id2label"][str(k)] for k in range(len(config["id2label"]))]
    return config.get("_labels", names)


def label_settings(labels: Sequence[Label]) -> dict[str, Any]:
    """transformers wants strings, so "_labels" keeps their own types."""
    return {
        "id2label": {str(k): str(label) for k, label in enumerate(labels)},
        "label2id": {str(label): k for k, label in enumerate(labels)},
        "_labels": list(labels),
    }


def numbers_of(found: Iterable[Any], labels: Sequence[Label]) -> list[int]:
    numbers = {label: k for k, label in enumerate(labels)}
    try:
        return [numbers[label] for label in found]
    except KeyError as error:
        raise ValueError(
            f"the target {error.args[0]!r} is not one of the labels {list(labels)!r:.200}"
        ) from None


def check_size(labels: Sequence[Label], outputs: int) -> None:
    if len(labels) != outputs:
        raise ValueError(f"config.json has {len(labels)} labels, but the head has {outputs} outputs")


def softmax(scores: np.ndarray) -> np.ndarray:
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
