"""Labels that a model was never trained on, by asking whether the text entails them (Yin et al., 2019)."""

from collections.abc import Iterable, Iterator

import numpy as np

from nn.pretrained.batches import checked_texts, in_chunks
from nn.pretrained.classifier import Classifier
from nn.pretrained.labels import softmax
from nn.pretrained.tokenizer import Encoded

_TEMPLATE = "This example is {}."


class ZeroShot(Classifier):
    """A `Classifier` of pairs whose own labels include "entailment", such as facebook/bart-large-mnli."""

    def scores(
        self, texts: Iterable[str], labels: Iterable[str], *, template: str = _TEMPLATE, multi_label: bool = False
    ) -> np.ndarray:  # fmt: skip
        """The probabilities (texts, labels). Each label takes the place of {} in the template.

        A row adds up to 1. With `multi_label`, or with a single label, each is judged by itself.
        """
        texts, labels = checked_texts("texts", texts), checked_texts("labels", labels)
        if not labels or "{}" not in template:
            raise ValueError(
                f"ZeroShot needs at least one label, and a template with {{}}; got {labels} and {template!r}"
            )
        yes, no = self._entailment_and_contradiction()
        claims = self.tokenizer.split([template.replace("{}", label) for label in labels])
        room = self.tokenizer.room(pair=True)
        if max(map(len, claims)) >= room:
            raise ValueError(f"a label with its template must be shorter than {room} tokens")

        def sequences() -> Iterator[Encoded]:
            for chunk in in_chunks(texts, self.progress, size=8):
                for ids in self.tokenizer.split(chunk):
                    yield from (
                        self.tokenizer.pair(self.tokenizer.cut(ids, room - len(x)), x) for x in claims
                    )

        logits = self._score(sequences()).reshape(len(texts), len(labels), len(self.labels))
        if multi_label or len(labels) == 1:
            return softmax(logits[..., [no, yes]])[..., 1]
        return softmax(logits[..., yes])

    def classify(
        self, texts: Iterable[str], labels: Iterable[str], *, template: str = _TEMPLATE
    ) -> list[str]:
        """The likeliest of the labels for each text."""
        labels = checked_texts("labels", labels)
        return [labels[k] for k in self.scores(texts, labels, template=template).argmax(1)]

    def _entailment_and_contradiction(self) -> tuple[int, int]:
        names = [str(label).lower() for label in self.labels]
        yes = [k for k, name in enumerate(names) if name.startswith("entail")]
        no = [
            k
            for k, name in enumerate(names)
            if name.startswith("contradict") or (len(names) == 2 and k not in yes)
        ]
        if len(yes) != 1 or len(no) != 1:
            raise ValueError(
                f"ZeroShot needs a model with labels for entailment and contradiction; it has {self.labels!r:.200}"
            )
        return yes[0], no[0]
