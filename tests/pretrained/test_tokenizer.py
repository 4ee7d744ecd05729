"""`make wheel` runs this file too, with the newest tokenizers, and without transformers or any conftest."""

import itertools
import json
from pathlib import Path

import pytest

from nn.pretrained.tokenizer import Encoded, Tokenizer
from nn.pretrained.words import split_words, windows

pytestmark = pytest.mark.parity


@pytest.fixture
def word_pieces(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\ncat\n##s\n,\n")
    return tmp_path


def test_texts_and_pairs_are_cut_to_fit(word_pieces):
    tokenizer = Tokenizer(word_pieces, 7, None)
    long, short, empty = tokenizer.split(["A cats, a [MASK] b", "dog", ""])
    assert (long, short, empty) == ([5, 7, 8, 9, 5, 4, 6], [1], [])
    assert tokenizer.single(long) == Encoded([2, 5, 7, 8, 9, 5, 3])
    assert tokenizer.pair(long, short) == Encoded([2, 5, 7, 8, 3, 1, 3], second=5)
    assert tokenizer.text_of([2, 7, 8, 9, 3]) == "cats," and tokenizer.mask_token == "[MASK]"


def test_the_tokenizers_own_settings_count(word_pieces):
    (word_pieces / "tokenizer_config.json").write_text(
        json.dumps({"do_lower_case": False, "truncation_side": "left"})
    )
    tokenizer = Tokenizer(word_pieces, 4, None)
    assert tokenizer.single(*tokenizer.split(["cat A a"])).ids == [2, 1, 5, 3]


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2", "google-t5/t5-small"]
)
def test_words_are_found_with_each_kind_of_tokenizer(name):

    from huggingface_hub import hf_hub_download

    tokenizer = Tokenizer(Path(hf_hub_download(name, "tokenizer.json")).parent, 99, None)
    text = "Zoë  lives in Heidelbergstadt, (Germany)."
    ids, words = split_words(tokenizer, text)
    assert [ids] == tokenizer.split([text])
    found = [text[word.start : word.end] for word in words]
    assert found[:6] == ["Zoë", "lives", "in", "Heidelbergstadt", ",", "("]
    assert tokenizer.text_of(ids[words[3].first : words[3].last + 1]).strip().lower() == "heidelbergstadt"


def test_windows_decide_each_token_once():
    for count, room in itertools.product(range(40), range(1, 14)):
        found = windows(count, room)
        assert [k for _, middle in found for k in middle] == list(range(count))
        assert all(
            len(whole) <= room and set(middle) <= set(whole) <= set(range(count)) for whole, middle in found
        )
