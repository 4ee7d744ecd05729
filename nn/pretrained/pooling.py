"""The modules that follow the Transformer in a model of sentence-transformers."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

import ag
import nn
from ag import Node
from nn.pretrained.batches import Tokens
from nn.pretrained.folder import weights_in
from nn.pretrained.layers import last_rows
from nn.pretrained.settings import Settings
from nn.pretrained.weights import Weights

# Each mode with its name in older files, in the order in which those join them.
_MODES = {
    "cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens", "lasttoken": "lasttoken",
}  # fmt: skip
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "torch.nn.modules.linear.Identity": nn.Identity,
    "torch.nn.modules.activation.Tanh": nn.Tanh,
    "torch.nn.modules.activation.ReLU": nn.ReLU,
    "torch.nn.modules.activation.GELU": nn.GELU,
    "torch.nn.modules.activation.Sigmoid": nn.Sigmoid,
}
_SAME_VECTOR = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}


class Pooling(nn.Module):
    """One vector for each sequence: those of the `modes`, side by side. Without settings it is the mean."""

    def __init__(self, settings: Settings) -> None:
        settings.allow("word_embedding_dimension embedding_dimension")
        older = [mode for mode, name in _MODES.items() if settings.get(f"pooling_mode_{name}", False)]
        modes = settings.get("pooling_mode", older or "mean")
        self.modes = [modes] if isinstance(modes, str) else modes
        if unknown := set(self.modes) - _MODES.keys():
            raise ValueError(f"{settings.path} has the pooling mode {min(unknown)!r}, which is not supported")
        self.includes_prompt = settings.get("include_prompt", True)
        settings.check_all_known()

    def forward(self, x: Node, tokens: Tokens, skipped: int) -> Node:
        """The first `skipped` tokens of each sequence are its prompt, and are left out."""
        pooled = [self._pool(mode, x, tokens, skipped) for mode in self.modes]
        return ag.cat(pooled, 1) if len(pooled) > 1 else pooled[0]

    def _pool(self, mode: str, x: Node, tokens: Tokens, skipped: int) -> Node:
        lengths = last_rows(tokens) + 1 - tokens.offsets
        if mode == "cls":
            return x[tokens.offsets + (lengths > skipped) * skipped]
        if mode == "lasttoken":
            return x[last_rows(tokens)]
        places = ag.sequence_positions(tokens.offsets, x.shape[0]).unsqueeze(1)
        if mode == "max":
            return ag.segment_reduce(x.masked_fill(places < skipped, -np.inf), "max", lengths=lengths)
        if mode == "mean" and not skipped:
            return ag.segment_reduce(x, "mean", lengths=lengths)
        shares = ((places >= skipped) * (places + 1 if mode == "weightedmean" else 1)).to(x.dtype)
        total = ag.segment_reduce(shares, "sum", lengths=lengths).clamp(1e-9)
        return ag.segment_reduce(x * shares, "sum", lengths=lengths) / (
            total.sqrt() if mode == "mean_sqrt_len_tokens" else total
        )


class Dense(nn.Module):
    def __init__(self, folder: Path, settings: Settings) -> None:
        settings.allow("in_features out_features")
        settings.require(use_residual=False, **_SAME_VECTOR)
        self.activation = _ACTIVATIONS[
            settings.one_of("activation_function", _ACTIVATIONS, "torch.nn.modules.activation.Tanh")
        ]()
        with nn.read_checkpoint(weights_in(folder)) as checkpoint:
            self.linear = Weights(checkpoint).linear("linear", bias=settings.get("bias", True))
        settings.check_all_known()

    def forward(self, x: Node) -> Node:
        return self.activation(self.linear(x))


class Normalize(nn.Module):
    def __init__(self, settings: Settings) -> None:
        settings.require(**_SAME_VECTOR)
        settings.check_all_known()

    def forward(self, x: Node) -> Node:
        return ag.normalize(x)
