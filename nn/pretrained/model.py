"""What the classes of all tasks share: loading, running, fine-tuning and saving."""

import json
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypedDict, Unpack

import ag
import nn
import storage
from nn.pretrained import folder as folders
from nn.pretrained import lora, saving, tokenizer
from nn.pretrained.batches import Epochs, Tokens, by_tokens, checked_texts, pack
from nn.pretrained.decoding import GENERATION_SETTINGS
from nn.pretrained.families import FAMILIES
from nn.pretrained.settings import Settings
from nn.pretrained.tokenizer import Encoded, Tokenizer
from nn.pretrained.weights import Weights

Precision = Literal["float32", "bfloat16", "int8"]

# Settings that any config.json may have, and that change no result, or only that of one task, which reads them.
_NOT_NEEDED = """
    architectures transformers_version torch_dtype dtype name_or_path finetuning_task task_specific_params prefix
    initializer_range initializer_factor init_std gradient_checkpointing chunk_size_feed_forward use_cache output_past
    output_attentions output_hidden_states return_dict torchscript use_bfloat16 tf_legacy_loss attn_implementation
    is_encoder_decoder vocab_size tokenizer_class sep_token_id id2label label2id num_labels problem_type directionality
    pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head pooler_type
    sbert_ce_default_activation_function sentence_transformers force_bos_token_to_be_generated eos_token_ids
"""
_USUAL_LENGTH = 512  # For a model with relative positions whose files name no limit.


class Options(TypedDict, total=False):
    """The keywords of `Model`, which every task takes."""

    store: storage.Store | None
    precision: Precision
    max_length: int | None
    revision: str | None
    progress: bool
    ignore_settings: Iterable[str]


class Training(TypedDict, total=False):
    """The keywords of every `fit`.

    epochs: 3 by default. With a store, a run that was stopped goes on until it has had so many in all.
    batch_size: 16 by default.
    lr: AdamW's rate. A number is the peak: the rate rises to it over a tenth of the steps, and then falls to 0.
        By default it is 5e-5, or 5e-4 with LoRA. A schedule is used as it is.
    weight_decay: Of the matrices, 0.01 by default. The gradient is clipped to a norm of 1.
    threads, accumulate, seed, run, commit_every: As for `nn.Trainer`.
    callbacks: As for `nn.Trainer.fit`.
    """

    epochs: int
    batch_size: int
    lr: float | Callable[[int], float]
    weight_decay: float
    threads: int
    accumulate: int
    seed: int
    run: str
    commit_every: int
    callbacks: Iterable[Callable[..., Any]]


class Model(nn.Module):
    """A pretrained Transformer: its `body`, the `head` of a task, and its `tokenizer`. Threads may share one.

    Args:
        name: A folder, or a model on the Hugging Face hub.
        store: Keeps the word table on disk. It is imported once. `fit` keeps all that it trains there too, and the
            same class finds that again at its next start.
        precision: "float32", "bfloat16", or "int8", which rounds and freezes the body's dense layers.
        max_length: Longer texts are cut, or read in windows, to so many tokens. By default it is the model's limit.
        revision: A branch, tag or commit on the hub.
        progress: Shows a bar on standard error during long jobs.
        ignore_settings: Names in the model's files of settings to pass over, which would otherwise be an error.
    """

    _architecture: ClassVar[str]  # How the name of the task's class ends in transformers.
    _is_kept = False  # Whether its store has the dense Params too.
    head: nn.Module

    def __init__(
        self, name: str | os.PathLike[str], *, store: storage.Store | None = None, precision: Precision = "float32",
        max_length: int | None = None, revision: str | None = None, progress: bool = True,
        ignore_settings: Iterable[str] = (),
    ) -> None:  # fmt: skip
        if precision not in ("float32", "bfloat16", "int8"):
            raise ValueError(f"precision must be 'float32', 'bfloat16' or 'int8', got {precision!r}")
        if not isinstance(store, storage.Store | None):
            raise TypeError(f"store must be a storage.Store, got {store!r:.80}")
        self._ignored, self.progress, self.precision = list(ignore_settings), progress, precision
        self._root = folders.find(name, revision, progress)
        self._folder = self._find_body()
        if (self._folder / "adapter_config.json").exists():
            raise ValueError(
                f"{name} has an adapter. Load its base model, and then call nn.pretrained.load_adapter"
            )
        if not (self._folder / "config.json").is_file():
            raise FileNotFoundError(f"{self._folder} has no config.json")
        settings = self._settings(self._folder / "config.json")
        family = FAMILIES[settings.one_of("model_type", FAMILIES)]
        settings.allow(_NOT_NEEDED + GENERATION_SETTINGS)
        settings.require(pruned_heads={}, tie_encoder_decoder=False, auto_map={}, quantization_config={})
        self._config = dict(settings.values)
        self._table = f"{type(self).__name__.lower()}-{folders.checksum(self._folder)}" if store else ""
        tuned = self._tuning_in(store)

        with nn.read_checkpoint(folders.weights_in(self._folder)) as checkpoint:
            weights = Weights(
                checkpoint, family.prefix, quantized=precision == "int8", store=store, table=self._table
            )
            prefix = "" if self._architecture == "Model" else family.prefix
            self.body = family(settings, weights.under(prefix), generates=self._architecture == "Generator")
            self.head = self._make_head(settings, weights, tuned)
            settings.check_all_known()
            weights.check_all_read(family.unneeded)
        self.tokenizer = Tokenizer(
            self._folder, self._length_limit(max_length), self._config.get("bos_token_id")
        )
        self._infer = self._compile(self.forward)
        if store and tuned:
            if tuned["adapters"]:
                lora.add_adapters(self, {path: lora.Design(*x) for path, x in tuned["adapters"].items()})
            nn.attach(self, store, self._table)
            self._is_kept = True

    def _find_body(self) -> Path:
        return self._root

    def _make_head(self, settings: Settings, weights: Weights, tuned: dict[str, Any]) -> nn.Module:
        """`tuned` has what `_head_settings` gave when the store's model was fine-tuned, or is empty."""
        raise NotImplementedError

    def _head_settings(self) -> dict[str, Any]:
        """What the head changes in config.json."""
        return {}

    def _settings(self, path: Path) -> Settings:
        return Settings(path, self._ignored)

    def _own_length(self) -> int | None:
        settings = folders.read_json(self._folder / "tokenizer_config.json")
        length = settings.get("model_max_length") or settings.get("max_len")
        return length if length and length < 10**9 else None  # transformers writes 10**30 for no limit.

    def _length_limit(self, asked: int | None) -> int:
        most = self.body.first_stack.embeddings.max_length
        if asked is None:
            return min(filter(None, [self._own_length(), most]), default=_USUAL_LENGTH)
        if most and operator.index(asked) > most:
            raise ValueError(f"max_length is {asked}, but the model has only {most} positions")
        return asked

    @property
    def store(self) -> storage.Store | None:
        """The store that has its word table, or None."""
        words = self.body.first_stack.embeddings.words
        return words.table.store if isinstance(words, nn.StoredEmbedding) else None

    @property
    def _products(self) -> Literal["float32", "bfloat16"]:
        """The precision of the products with float weights."""
        return "bfloat16" if self.precision == "bfloat16" else "float32"

    def _compile(self, function: Callable[..., Any], static: Sequence[str] = ()) -> Callable[..., Any]:
        return ag.compile(function, training=False, grad=False, static=static, precision=self._products)

    def tokenize(self, texts: Iterable[str], pairs: Iterable[str] | None = None) -> Tokens:
        """The texts as `forward` takes them, for a graph or a loss of your own."""
        first = self.tokenizer.split(checked_texts("texts", texts))
        if pairs is None:
            return pack(list(map(self.tokenizer.single, first)))
        return pack(
            list(
                map(
                    self.tokenizer.pair,
                    first,
                    self.tokenizer.split(checked_texts("pairs", pairs, len(first))),
                )
            )
        )

    def _each_token(self, sequences: Iterable[Encoded]) -> Iterator[Any]:
        """For a model with a result for each token: that of each sequence in turn."""
        for batch in by_tokens(sequences):
            tokens = pack(batch)
            result = self._infer(tokens)
            yield from (
                result[start : start + len(x.ids)] for start, x in zip(tokens.offsets, batch, strict=True)
            )

    def _tuning_in(self, store: storage.Store | None) -> dict[str, Any]:
        """How the model in the store was set up for `fit`. That is JSON, and the only key of a small table."""
        if store is None or f"{self._table}-tuning" not in store.tables():
            return {}
        tuned = json.loads(store.table(f"{self._table}-tuning").keys()[0])
        if tuned["int8"] != (self.precision == "int8"):
            raise ValueError(
                f"{store.path} holds this model as fine-tuned {'in' if tuned['int8'] else 'without'} int8. To change "
                "that, open it as it was, call save(folder), and load that folder"
            )
        return tuned

    def _keep_in(self, store: storage.Store) -> None:
        adapters = {path: adapter.design for path, adapter in lora.adapters_in(self).items()}
        tuning = {"int8": self.precision == "int8", "adapters": adapters, **self._head_settings()}
        nn.attach(self, store, self._table)
        self._is_kept = True
        table = store.table(f"{self._table}-tuning", dim=1)
        if list(table.keys()) != [key := json.dumps(tuning)]:
            with store.hold():
                table.delete(table.keys())
                table.put([key], [[0.0]])

    def _note_adapters(self) -> None:
        if self._is_kept and (store := self.store) and not store.readonly:
            self._keep_in(store)

    def _fit(
        self, loss: Callable[..., Any], examples: Sequence[Any], collate: Callable[[list[Any]], Any],
        **training: Unpack[Training],
    ) -> nn.History:  # fmt: skip
        if unknown := training.keys() - Training.__annotations__.keys():
            raise TypeError(f"fit takes no {min(unknown)!r}; it takes {', '.join(Training.__annotations__)}")
        if not examples:
            raise ValueError("fit needs at least one example")
        options: dict[str, Any] = dict(training)
        epochs, callbacks = options.pop("epochs", 3), options.pop("callbacks", ())
        batches = Epochs(examples, collate, options.pop("batch_size", 16), options.get("seed", 0))
        lr = options.pop("lr", 5e-4 if lora.adapters_in(self) else 5e-5)
        if not callable(lr):
            per_step = max(options.get("threads", 1) * options.get("accumulate", 1), 1)
            steps = epochs * math.ceil(len(batches) / per_step)
            rise = steps // 10 + 1
            lr = nn.optim.schedules.warm_up(rise, nn.optim.schedules.linear(lr, max(steps - rise, 1)))
        optimizer = self._optimizer(lr, options.pop("weight_decay", 0.01))
        if store := self.store:
            self._keep_in(store)
            options["run"] = f"{self._table}/{options.get('run', 'default')}"
        trainer = nn.Trainer(
            self, loss, optimizer, store=store, progress=self.progress, precision=self._products, **options
        )
        return trainer.fit(batches, epochs, callbacks=callbacks)

    def _optimizer(self, lr: Callable[[int], float], weight_decay: float) -> nn.optim.Optimizer:
        trained = [param for param in self.parameters() if param.requires_grad]
        if not trained:
            raise ValueError(
                "fit has nothing to train, since every Param is frozen; call unfreeze() or add_lora"
            )
        matrices = [param for param in trained if isinstance(param, nn.Param) and param.ndim > 1]
        groups = (matrices, weight_decay), ([param for param in trained if param not in set(matrices)], 0.0)
        parts = [nn.optim.AdamW(params, lr=lr, weight_decay=decay) for params, decay in groups if params]
        return nn.optim.Combined(*parts, clip_grad_norm=1.0)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that this class and transformers load, in float32 and with any adapters merged."""
        saving.write_folder(Path(folder), self._files())

    def _tensors(self) -> saving.Tensors:
        return saving.tensors_of(self)

    def _files(self) -> dict[str, Any]:
        ends = {"Model": self.body.base_name, "Generator": self.body.generator_name}
        architecture = self.body.name + ends.get(self._architecture, self._architecture)
        stale = ("torch_dtype", "num_labels", "_num_labels", "_name_or_path")
        config = {name: value for name, value in self._config.items() if name not in stale}
        config |= {"architectures": [architecture], "dtype": "float32", **self._head_settings()}
        copied = [*tokenizer.FILES, "generation_config.json"]
        files = {
            name: (self._folder / name).read_bytes() for name in copied if (self._folder / name).exists()
        }
        if not files.keys() & {"tokenizer.json", "vocab.txt"}:
            raise FileNotFoundError(f"save copies the tokenizer from {self._folder}, which no longer has it")
        limit = {"model_max_length": self.tokenizer.max_length}
        files["tokenizer_config.json"] = folders.as_json(
            folders.read_json(self._folder / "tokenizer_config.json") | limit
        )
        return files | {"config.json": folders.as_json(config), "model.safetensors": self._tensors()}
