"""From texts to the ids of tokens, with `tokenizers` before and after its version 1.

The library only splits and joins text. Special tokens, cutting and windows are done here, alike for every version.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nn.pretrained.folder import optional_package, read_json

FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.txt",
    "vocab.json", "merges.txt",
)  # fmt: skip
_BERT_TOKENS = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Encoded(NamedTuple):
    """A text or a pair of texts as the model reads it, with its special tokens."""

    ids: list[int]
    second: int = 0  # Where the tokens of the second type start, or 0 if there are none.


class Tokenizer:
    """`max_length` counts the special tokens. `start` stands for an empty text where the model adds none."""

    lowers = False  # Whether texts are put in lower case first.

    def __init__(self, folder: Path, max_length: int, start: int | None) -> None:
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._library, self.kind = _load(folder, settings)
        self.max_length, self._start = max_length, start
        self._cuts_left = settings.get("truncation_side") == "left"
        self._tidies = bool(settings.get("clean_up_tokenization_spaces")) and self.kind != "BPE"
        masks = filter(None, [_content(settings.get("mask_token")), "[MASK]", "<mask>"])
        self.mask_token = next((token for token in masks if self.id_of(token) is not None), None)

        # The special tokens are those that the library puts around two short texts.
        a, b = self.split(["a", "b"])
        single, pair = self._library.encode_batch(["a", ("a", "b")])
        self.before, self._after = _around(single.ids, a)
        self._pair_before, rest = _around(pair.ids, a)
        self._between, self._pair_after = _around(rest, b)
        self._second_type = pair.type_ids.count(1) - len(b) if 1 in pair.type_ids else None
        if self.room() < 1:
            raise ValueError(f"max_length={max_length} leaves no room beside the model's special tokens")

    def id_of(self, token: str) -> int | None:
        return self._library.token_to_id(token)

    def name_of(self, token: int) -> str:
        return self._library.id_to_token(token) or ""

    def split(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each whole text, without special tokens."""
        texts = [text if text.isascii() else text.encode(errors="replace").decode() for text in texts]
        if self.lowers:
            texts = [text.lower() for text in texts]
        if len(texts) == 1:  # A batch would wake the library's threads.
            return [self._library.encode(texts[0], add_special_tokens=False).ids]
        return [each.ids for each in self._library.encode_batch(texts, add_special_tokens=False)]

    def text_of(self, ids: Sequence[int]) -> str:
        text = self._library.decode(list(ids), skip_special_tokens=True)
        for spaced in _SPACED if self._tidies else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def room(self, pair: bool = False) -> int:
        """How many tokens fit beside the special ones."""
        special = self._pair_before + self._between + self._pair_after if pair else self.before + self._after
        return self.max_length - len(special)

    def single(self, ids: list[int]) -> Encoded:
        whole = self.before + self.cut(ids, self.room()) + self._after
        if not whole and self._start is None:
            raise ValueError("a text is empty, and this model has no token to start with")
        return Encoded(whole or [self._start or 0])

    def pair(self, a: list[int], b: list[int]) -> Encoded:
        """If the two are too long, the longer one is cut first."""
        room = max(self.room(pair=True), 0)
        if len(a) + len(b) > room:
            shorter = min(len(a), len(b), room // 2)
            first = room - shorter if len(a) > len(b) else shorter
            a, b = self.cut(a, first), self.cut(b, room - first)
        ids = self._pair_before + a + self._between + b + self._pair_after
        if not ids:
            return self.single([])
        return Encoded(ids, 0 if self._second_type is None else len(ids) - len(b) - self._second_type)

    def start_of_second(self, a: list[int]) -> int:
        """Where the second text of a pair starts, if the first one is not cut."""
        return len(self._pair_before) + len(a) + len(self._between)

    def cut(self, ids: list[int], length: int) -> list[int]:
        if len(ids) <= length:
            return ids
        return ids[len(ids) - length :] if self._cuts_left else ids[:length]


def _around(ids: list[int], part: list[int]) -> tuple[list[int], list[int]]:
    start = next(k for k in range(len(ids) + 1) if ids[k : k + len(part)] == part)
    return ids[:start], ids[start + len(part) :]


def _content(token: Any) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _load(folder: Path, settings: dict[str, Any]) -> tuple[Any, str]:
    """The tokenizer, and its kind: "WordPiece", "BPE" or "Unigram"."""
    library = optional_package("tokenizers").Tokenizer
    if (folder / "tokenizer.json").exists():
        try:
            tokenizer = library.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # Before version 1 it raises no narrower type.
            raise ValueError(f"{folder / 'tokenizer.json'} cannot be read: {error}") from None
    elif (folder / "vocab.txt").exists():
        tokenizer = library.from_str(json.dumps(_word_pieces(folder, settings)))
    else:
        raise FileNotFoundError(
            f"{folder} has neither tokenizer.json nor vocab.txt. transformers writes the first with "
            "AutoTokenizer.from_pretrained(name).save_pretrained(folder)"
        )
    # As in transformers, tokenizer_config.json has the last word.
    if type(tokenizer.normalizer).__name__ == "BertNormalizer":
        for theirs in _BERT_OPTIONS.keys() & settings.keys():
            setattr(tokenizer.normalizer, _BERT_OPTIONS[theirs], settings[theirs])
    if type(tokenizer.pre_tokenizer).__name__ == "ByteLevel" and "add_prefix_space" in settings:
        tokenizer.pre_tokenizer.add_prefix_space = bool(settings["add_prefix_space"])
    kind = type(tokenizer.model).__name__
    if hasattr(tokenizer, "compile"):  # From version 1 on.
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile(), kind
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, kind


def _word_pieces(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """What tokenizer.json would hold for BERT's vocab.txt, which has a token on each line."""
    lines = (folder / "vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")
    vocabulary, added = {token: k for k, token in enumerate(lines)}, read_json(folder / "added_tokens.json")
    special = {role: _content(settings.get(f"{role}_token")) or name for role, name in _BERT_TOKENS.items()}
    if missing := [special[role] for role in ("unk", "cls", "sep") if special[role] not in vocabulary]:
        raise ValueError(f"{folder / 'vocab.txt'} lacks {', '.join(missing)}")
    ids = {name: vocabulary[name] for name in special.values() if name in vocabulary} | added
    plain = {"single_word": False, "lstrip": False, "rstrip": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": k, "content": name, "special": name not in added, "normalized": name in added, **plain}
            for name, k in sorted(ids.items(), key=lambda item: item[1])
        ],
        "normalizer": {
            "type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **{r: [special[r], ids[special[r]]] for r in ("sep", "cls")}},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece", "vocab": vocabulary, "unk_token": special["unk"], "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }  # fmt: skip
