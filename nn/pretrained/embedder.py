"""Texts as vectors."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

import ag
import nn
from ag import Node
from nn.pretrained import folder as folders
from nn.pretrained import saving
from nn.pretrained.batches import Tokens, by_tokens, checked_texts, in_chunks, pack
from nn.pretrained.model import Model, Options, Training
from nn.pretrained.pooling import Dense, Normalize, Pooling
from nn.pretrained.settings import Settings
from nn.pretrained.tokenizer import Encoded
from nn.pretrained.weights import Weights

_PLAIN_MODULES: list[dict[str, Any]] = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
_TEXT_ONLY = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_SHARPNESS = 20.0  # The cosines are multiplied by it in training, as in sentence-transformers.


class Embedder(Model):
    """Gives a vector of `dim` numbers for each text, as sentence-transformers does. The options are those of `Model`.

    A model without that library's files gives the mean of its tokens' vectors.
    """

    _architecture = "Model"

    def __init__(self, name: str | os.PathLike[str], **options: Unpack[Options]) -> None:
        super().__init__(name, **options)
        self.tokenizer.lowers = self._lowers
        self._infer = self._compile(self.forward, static=["skipped"])

    def _find_body(self) -> Path:
        self._modules = folders.read_json(self._root / "modules.json", list) or _PLAIN_MODULES
        kinds = [_kind(module) for module in self._modules]
        if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
            raise ValueError(
                f"{self._root / 'modules.json'} has the modules {', '.join(kinds)}. Supported are a Transformer, a "
                "Pooling, and then any of Dense and Normalize"
            )
        return folders.inside(self._root, self._modules[0]["path"])

    def _make_head(self, settings: Settings, weights: Weights, tuned: dict[str, Any]) -> nn.Module:
        self._pooler = weights.unused("pooler.dense")  # transformers misses it in a saved folder.
        reading = self._settings(self._folder / "sentence_bert_config.json")
        reading.require(
            transformer_task="feature-extraction",
            modality_config=_TEXT_ONLY,
            module_output_name="token_embeddings",
        )
        reading.allow("unpad_inputs")
        self._max_length, self._lowers = (
            reading.get("max_seq_length", None),
            reading.get("do_lower_case", False),
        )
        reading.check_all_known()

        usage = self._settings(self._root / "config_sentence_transformers.json")
        usage.require(model_type="SentenceTransformer")
        usage.allow("similarity_fn_name")
        self.prompts: dict[str, str] = usage.get("prompts", {})
        self._default_prompt, self._cut = (
            usage.get("default_prompt_name", None),
            usage.get("truncate_dim", None),
        )
        usage.check_all_known()

        places = [folders.inside(self._root, module["path"]) for module in self._modules[1:]]
        self.pooling = Pooling(self._settings(places[0] / "config.json"))
        self.dim, layers = self.body.width * len(self.pooling.modes), list[nn.Module]()
        for module, place in zip(self._modules[2:], places[1:], strict=True):
            own = self._settings(place / "config.json")
            layers.append(layer := Dense(place, own) if _kind(module) == "Dense" else Normalize(own))
            self.dim = layer.linear.out_features if isinstance(layer, Dense) else self.dim
        self.dim = min(self.dim, self._cut or self.dim)
        return nn.Sequential(*layers)

    def _own_length(self) -> int | None:
        return self._max_length or super()._own_length()

    def forward(self, tokens: Tokens, skipped: int = 0) -> Node:
        """(texts, dim). The first `skipped` tokens of each text are left out of the pooling."""
        vectors = self.head(self.pooling(self.body(tokens), tokens, skipped))
        return vectors[:, : self._cut] if self._cut else vectors

    def _prompt(self, prompt: str | None, name: str | None) -> tuple[str, int]:
        """The prompt, and how many tokens the pooling skips for it."""
        if prompt is not None and name is not None:
            raise TypeError("give prompt or prompt_name, not both")
        if prompt is None:
            name = self._default_prompt if name is None else name
            if name is not None and name not in self.prompts:
                raise ValueError(f"the model has no prompt named {name!r}; it has {sorted(self.prompts)}")
            prompt = "" if name is None else self.prompts[name]
        if not prompt or self.pooling.includes_prompt:
            return prompt, 0
        return prompt, len(self.tokenizer.before) + len(self.tokenizer.split([prompt])[0])

    def _encode(self, texts: Sequence[str], prompt: str) -> list[Encoded]:
        return [self.tokenizer.single(ids) for ids in self.tokenizer.split([prompt + text for text in texts])]

    def embed(
        self, texts: Iterable[str], *, prompt: str | None = None, prompt_name: str | None = None
    ) -> np.ndarray:
        """(texts, dim). `prompt` is put before each text. `prompt_name` chooses one of the model's own `prompts`."""
        texts, (prompt, skipped) = checked_texts("texts", texts), self._prompt(prompt, prompt_name)
        vectors, done = np.empty((len(texts), self.dim), np.float32), 0
        sequences = (
            each for chunk in in_chunks(texts, self.progress) for each in self._encode(chunk, prompt)
        )
        for batch in by_tokens(sequences):
            vectors[done : done + len(batch)] = self._infer(pack(batch), skipped)
            done += len(batch)
        return vectors

    def fit(self, texts: Iterable[str], targets: Iterable[str], **training: Unpack[Training]) -> nn.History:
        """Moves each text toward its target, and away from the other targets in its batch (Henderson et al., 2017).

        A text is, say, a question, and its target the answer. Both get the default prompt, if the model has one.
        """
        texts = checked_texts("texts", texts)
        targets, (prompt, skipped) = checked_texts("targets", targets, len(texts)), self._prompt(None, None)
        if training.get("batch_size", 2) < 2:
            raise ValueError(
                "an Embedder learns by comparing the pairs of a batch, so batch_size must be at least 2"
            )

        def collate(pairs: list[tuple[str, str]]) -> tuple[Tokens, np.ndarray]:
            # A target is no wrong answer for a text that it is paired with elsewhere in the batch.
            known = set(pairs)
            is_right = np.array([[(a, b) in known or a == b for _, b in pairs] for a, _ in pairs])
            np.fill_diagonal(is_right, False)
            return pack(self._encode([text for pair in pairs for text in pair], prompt)), is_right

        def loss(tokens: Tokens, is_right: Node) -> Node:
            vectors = ag.normalize(self(tokens, skipped)).reshape(is_right.shape[0], 2, self.dim)
            scores = (vectors[:, 0] @ vectors[:, 1].T * _SHARPNESS).masked_fill(is_right, -np.inf)
            return nn.cross_entropy(scores, ag.arange(scores.shape[0], device=scores.device))

        return self._fit(loss, list(zip(texts, targets, strict=True)), collate, **training)

    def _tensors(self) -> saving.Tensors:
        return saving.tensors_of(self.body) | self._pooler

    def _files(self) -> dict[str, Any]:
        modules = [self._modules[0] | {"path": ""}, *self._modules[1:]]
        files = super()._files() | {"modules.json": folders.as_json(modules)}
        reading = {"max_seq_length": self.tokenizer.max_length, "do_lower_case": self._lowers}
        files["sentence_bert_config.json"] = folders.as_json(reading)
        usage = folders.read_json(self._root / "config_sentence_transformers.json") | {
            "prompts": self.prompts
        }
        files["config_sentence_transformers.json"] = folders.as_json(usage)
        mean = {"word_embedding_dimension": self.body.width, "pooling_mode_mean_tokens": True}
        for module, layer in zip(modules[1:], [self.pooling, *self.head], strict=True):  # type: ignore[misc]
            path = module["path"]
            if own := folders.read_json(self._root / path / "config.json") or (
                layer is self.pooling and mean
            ):
                files[f"{path}/config.json"] = folders.as_json(own)
            if isinstance(layer, Dense):
                files[f"{path}/model.safetensors"] = saving.tensors_of(layer)
        return files


def _kind(module: dict[str, Any]) -> str:
    """The class of a module of sentence-transformers, or the whole name of any other."""
    name = module["type"]
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
