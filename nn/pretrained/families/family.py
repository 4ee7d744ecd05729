"""What the tasks need from a family of models."""

from typing import ClassVar, NoReturn

import nn
from ag import Node
from nn.pretrained.batches import Tokens
from nn.pretrained.layers import Stack
from nn.pretrained.settings import Settings
from nn.pretrained.weights import Weights


class Family(nn.Module):
    """A model without its head. A family reads its settings and weights in `__init__`, and can make some heads.

    `new` is the number of outputs of a new head, or None for the head in the file.
    """

    name: ClassVar[str]  # How the names of its classes start in transformers.
    prefix: ClassVar[str]  # Its path in a model of transformers that has a head.
    unneeded: ClassVar[str]  # A pattern for tensors that files have and that nothing computes with.
    generator_name: ClassVar[str] = "ForConditionalGeneration"
    base_name: ClassVar[str] = "Model"

    encoder: Stack | None = None
    decoder: Stack | None = None
    width: int

    def __init__(self, settings: Settings, weights: Weights, generates: bool) -> None:
        raise NotImplementedError

    @property
    def first_stack(self) -> Stack:
        """The one that reads the text."""
        stack = self.encoder or self.decoder
        assert stack
        return stack

    def forward(self, tokens: Tokens) -> Node:
        """A vector for each token."""
        return self.first_stack(tokens)

    def summarize(self, tokens: Tokens) -> Node:
        """A vector for each sequence, from which it is classified."""
        return self.first_stack.read(tokens, only_first=True)[0]

    def classes_head(self, weights: Weights, new: int | None) -> nn.Module:
        self._refuse("classifying")

    def tags_head(self, weights: Weights, new: int | None) -> nn.Module:
        self._refuse("tagging")

    def answers_head(self, weights: Weights, new: int | None) -> nn.Module:
        return weights.last_linear("qa_outputs", self.width, new)

    def masks_head(self, weights: Weights) -> nn.Module:
        self._refuse("filling masks")

    def words_head(self, weights: Weights) -> nn.Module:
        self._refuse("generating")

    def _refuse(self, task: str) -> NoReturn:
        raise ValueError(f"{task} is not supported with a {self.name} model")
