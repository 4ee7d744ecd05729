"""The examples' use of tokenizers. `make wheel` runs this file too, with the newest version and no conftest."""

import argparse
import json

import gpt
import pytest
import sentence_encoder

pytestmark = pytest.mark.parity


@pytest.fixture
def folder(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "cat", "##s"]
    model = {
        "type": "WordPiece",
        "vocab": {word: k for k, word in enumerate(words)},
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    described = {
        "version": "1.0",
        "added_tokens": [],
        "model": model,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(described))
    return tmp_path


def test_sentences_are_padded_and_cut(folder, monkeypatch):
    monkeypatch.setattr(sentence_encoder, "MAX_TOKENS", 5)
    ids, mask = sentence_encoder.tokenize(folder, ["a cats a a", "dog"])
    assert ids.tolist() == [[2, 4, 5, 6, 3], [2, 1, 3, 0, 0]]
    assert mask.tolist() == [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]


def test_a_prompt_is_encoded_and_its_continuation_decoded(folder, monkeypatch, capsys):
    monkeypatch.setattr(gpt, "load_gpt2", lambda folder: (None, 0))
    monkeypatch.setattr(gpt, "generate", lambda model, prompt, *settings: iter([prompt[1], 6, 0, 4]))
    gpt.write_with_gpt2(argparse.Namespace(pretrained=folder, prompt="cat", temperature=0, seed=0, length=9))
    assert capsys.readouterr().out == "[CLS] cat [SEP] cats\n"
