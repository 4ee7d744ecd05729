"""Writing text."""

import dataclasses
import itertools
import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import numpy as np

import ag
import nn
from ag import Node
from nn.pretrained.batches import Tokens, by_tokens, checked_texts, in_chunks, pack
from nn.pretrained.cache import Cache
from nn.pretrained.decoding import Beams, Rules, Search, Single, read_rules
from nn.pretrained.layers import Stack, last_rows
from nn.pretrained.model import Model, Options, Training
from nn.pretrained.settings import Settings
from nn.pretrained.tokenizer import Encoded
from nn.pretrained.weights import Weights

_USUAL_NEW_TOKENS = 64
_SEQUENCES = 16  # So many are written together, counting each beam.


class Generator(Model):
    """Writes an answer to each text with BART or T5, or continues it with GPT-2. The options are those of `Model`."""

    _architecture = "Generator"

    def __init__(self, name: str | os.PathLike[str], **options: Unpack[Options]) -> None:
        super().__init__(name, **options)
        self._begin, self._continue = self._compile(self._read_prompts), self._compile(self._read_tokens)

    def _make_head(self, settings: Settings, weights: Weights, tuned: dict[str, Any]) -> nn.Module:
        head = self.body.words_head(weights)
        own = self._settings(self._folder / "generation_config.json")
        self._rules = read_rules(own if own.values else settings)  # Older models have them in config.json.
        own.check_all_known()
        self._start = own.get("decoder_start_token_id", settings.get("decoder_start_token_id", None))
        if self.body.encoder and self._start is None:
            raise ValueError(f"{settings.path} lacks the setting 'decoder_start_token_id'")
        return head

    @property
    def _decoder(self) -> Stack:
        assert self.body.decoder
        return self.body.decoder

    def forward(self, tokens: Tokens, sources: Tokens | None = None, rows: Node | None = None) -> Node:
        """The logits of the token after each of `tokens`, or after `rows` of them. An encoder reads `sources`."""
        if (sources is None) != (self.body.encoder is None):
            raise TypeError("a Generator takes sources if, and only if, its model has an encoder")
        memory = None if sources is None else self._decoder.remember(self.body.first_stack(sources))
        x = self._decoder(tokens, memory, None if sources is None else sources.offsets)
        return self.head(x if rows is None else x[rows])

    def _read_prompts(self, prompts: Tokens, sources: Tokens | None) -> tuple[Node, Node, Node | None]:
        """The first logits, the prompts' keys and values, and those of the sources."""
        memory = None if sources is None else self._decoder.remember(self.body.first_stack(sources))
        x, kept = self._decoder.read(prompts, memory, None if sources is None else sources.offsets)
        return (
            self.head(x[last_rows(prompts)]),
            _stacked(kept),
            _stacked([*itertools.chain(*memory)]) if memory else None,
        )

    def _read_tokens(
        self, ids: Node, lengths: Node, cache: Node, memory: Node | None, across: dict[str, Node]
    ) -> tuple[Node, Node]:
        x, kept = self._decoder.step(ids, lengths, cache, memory, across)
        return self.head(x), _stacked(kept)

    def generate(
        self, texts: Iterable[str], max_new_tokens: int | None = None, beams: int = 1, *, seed: int | None = None,
        **rules: Any,
    ) -> list[str]:  # fmt: skip
        """The new text for each of the texts. The model's generation_config.json has the defaults, but for `beams`.

        An encoder reads the first `max_length` tokens. With GPT-2, a prompt and its new tokens must fit in so many.

        Args:
            max_new_tokens: If the model sets no limit either, 64.
            beams: More than 1 searches for the likeliest text.
            seed: Fixes the draws of sampling.
            rules: As in transformers: `temperature`, `top_k` (0 for all) and `top_p`, any of which turns `do_sample`
                on; `min_new_tokens`, `repetition_penalty`, `no_repeat_ngram_size`, `length_penalty` and
                `early_stopping`.
        """
        return list(
            map(self.tokenizer.text_of, self.generate_ids(texts, max_new_tokens, beams, seed=seed, **rules))
        )

    def generate_ids(
        self, texts: Iterable[str], max_new_tokens: int | None = None, beams: int = 1, *, seed: int | None = None,
        **rules: Any,
    ) -> list[list[int]]:  # fmt: skip
        """As `generate`, but it gives the ids of the new tokens, with the special ones."""
        texts, chosen = checked_texts("texts", texts), self._choose(max_new_tokens, beams, rules)
        sources = (
            [self._encode(ids) for ids in self.tokenizer.split(texts)] if self.body.encoder is None else []
        )
        for source in sources:  # A prompt that is too long is refused before any work is done.
            self._limit(len(source.ids), chosen)
        # Each text has its own draws, which do not depend on those that are written beside it.
        seeds, results = np.random.SeedSequence(seed), list[list[int]]()
        for chunk in in_chunks(texts, self.progress, size=max(_SEQUENCES // beams, 1)):
            for batch in by_tokens(map(self._encode, self.tokenizer.split(chunk))):
                prompts = [Encoded([self._start])] * len(batch) if self.body.encoder else batch
                limits = [self._limit(len(prompt.ids), chosen) for prompt in prompts]
                if not all(limits):
                    results += [[] for _ in batch]
                    continue
                searches: list[Search] = [
                    Beams(prompt.ids, limit, chosen, beams)
                    if beams > 1
                    else Single(
                        prompt.ids,
                        limit,
                        chosen,
                        np.random.default_rng(*seeds.spawn(1)) if chosen.do_sample else None,
                    )
                    for prompt, limit in zip(prompts, limits, strict=True)
                ]
                self._write(searches, prompts, pack(batch) if self.body.encoder else None, max(limits))
                results += [search.result() for search in searches]
        return results

    def _choose(self, max_new_tokens: int | None, beams: int, given: dict[str, Any]) -> Rules:
        known = [field.name for field in dataclasses.fields(Rules)]
        if unknown := given.keys() - known:
            raise TypeError(f"generate takes no {min(unknown)!r}; it takes beams, seed, {', '.join(known)}")
        if operator.index(beams) < 1:
            raise ValueError(f"beams must be at least 1, got {beams}")
        given = {name: x for name, x in (given | {"max_new_tokens": max_new_tokens}).items() if x is not None}
        if given.keys() & {"temperature", "top_k", "top_p"} and not given.setdefault("do_sample", True):
            raise ValueError("temperature, top_k and top_p are for sampling, but do_sample is False")
        rules = dataclasses.replace(self._rules, **given)
        if rules.do_sample and beams > 1:
            raise ValueError("beam search does not sample: pass beams=1, or do_sample=False")
        return rules

    def _encode(self, ids: list[int]) -> Encoded:
        """Only an encoder's text is cut. A prompt's end is what the model continues."""
        fits = self.body.encoder or len(ids) <= self.tokenizer.room()
        return self.tokenizer.single(ids) if fits else Encoded(ids)

    def _limit(self, prompt: int, rules: Rules) -> int:
        """How many tokens may follow a prompt of this length."""
        most = self._decoder.embeddings.max_length if self.body.encoder else self.tokenizer.max_length
        limit = rules.max_new_tokens
        if limit is None:
            limit = rules.max_length - prompt if rules.max_length else _USUAL_NEW_TOKENS
            limit = min(limit, most - prompt) if most else limit
            if limit < 1:
                raise ValueError(
                    f"a prompt of {prompt} tokens leaves no room: the limit is {prompt + limit} in all"
                )
        if most and prompt + limit > most:
            raise ValueError(
                f"a prompt of {prompt} tokens and {limit} new ones do not fit in the model's {most} positions"
            )
        return limit

    def _write(
        self, searches: Sequence[Search], prompts: Sequence[Encoded], sources: Tokens | None, limit: int
    ) -> None:
        logits, kept, memory = self._begin(pack(prompts), sources)
        lengths = np.array([len(prompt.ids) for prompt in prompts])
        cache, counts = Cache(kept, lengths, lengths.max() + limit), [1] * len(searches)
        while True:
            rows, ids, first = list[int](), list[int](), 0
            for k, (search, count) in enumerate(zip(searches, counts, strict=True)):
                if count and (continued := search.advance(logits[first : first + count])):
                    rows += [first + row for row in continued]
                    ids += [sequence[-1] for sequence in search.sequences]
                    counts[k] = len(continued)
                else:
                    counts[k] = 0
                first += count
            if not rows:
                return
            cache.select(rows)
            starts = np.array([0, *itertools.accumulate(counts[:-1])])  # A finished text has no queries.
            across = {} if sources is None else {"offsets": starts, "key_offsets": sources.offsets}
            logits, kept = self._continue(np.array(ids), cache.lengths, cache.array, memory, across)
            cache.append(kept)

    def fit(self, texts: Iterable[str], targets: Iterable[str], **training: Unpack[Training]) -> nn.History:
        """Teaches it to write each target for its text, and then to stop. Each is cut to the model's limit."""
        texts = checked_texts("texts", texts)
        pairs = list(zip(texts, checked_texts("targets", targets, len(texts)), strict=True))

        def collate(batch: list[tuple[str, str]]) -> tuple[Tokens, Tokens | None, np.ndarray, np.ndarray]:
            sources, wanted = (self.tokenizer.split(side) for side in zip(*batch, strict=True))
            examples = list(map(self._example, sources, wanted))
            tokens = pack([Encoded(ids[:-1]) for ids, _ in examples])
            rows = [
                start + np.arange(first - 1, len(ids) - 1)
                for start, (ids, first) in zip(tokens.offsets, examples, strict=True)
            ]
            answers = [token for ids, first in examples for token in ids[first:]]
            encoded = pack(list(map(self.tokenizer.single, sources))) if self.body.encoder else None
            return tokens, encoded, np.concatenate(rows), np.array(answers)

        return self._fit(
            lambda *batch: nn.cross_entropy(self(*batch[:3]), batch[3]), pairs, collate, **training
        )

    def _example(self, source: list[int], target: list[int]) -> tuple[list[int], int]:
        """What the decoder reads and writes, and where the writing starts."""
        if self.body.encoder:
            return [self._start, *self.tokenizer.single(target).ids], 1
        target = (target + self._rules.ends[:1])[: self.tokenizer.max_length - 1]
        prompt = self.tokenizer.single(source[len(target) - self.tokenizer.max_length :]).ids
        return prompt + target, len(prompt)


def _stacked(kept: Sequence[Node]) -> Node:
    """Keys and values in turn give (blocks, 2, tokens, width)."""
    return ag.stack(kept).unflatten(0, (-1, 2))
