"""Published models against transformers. They take 8 GB, so they run only by name:

THREADGRAD_REAL_MODELS=1 pytest tests/pretrained/test_real_models.py
"""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import ag
import nn
from nn import pretrained
from nn.pretrained.words import split_words
from tests.pretrained import tiny
from tests.pretrained.tiny import Reference, close

pytestmark = [
    pytest.mark.usefixtures("torch"),
    pytest.mark.skipif(
        "THREADGRAD_REAL_MODELS" not in os.environ, reason="THREADGRAD_REAL_MODELS is not set"
    ),
]
LONG = tiny.LONG * 7  # More than 1,024 tokens.
TEXTS = [*tiny.TEXTS, LONG]
STORY = (
    "Ada Lovelace was born in London in 1815. She worked with Charles Babbage on the Analytical Engine, and "
    "wrote the first program for it. The Royal Society later honoured her work. She died in 1852."
)


def logits_of(model, *columns):
    return ag.compile(model, training=False, grad=False)(model.tokenize(*columns))


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_embeddings(name):
    from sentence_transformers import SentenceTransformer

    close(pretrained.Embedder(name).embed(TEXTS), SentenceTransformer(name).encode(TEXTS, batch_size=1))


@pytest.mark.parametrize(
    "name",
    ["cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"],
)
def test_classes(name):
    ours, theirs = pretrained.Classifier(name), Reference(name, "ForSequenceClassification")
    close(ours.logits(TEXTS), theirs.logits(TEXTS), 1e-3)
    close(ours.logits(TEXTS, TEXTS[::-1]), theirs.logits(TEXTS, TEXTS[::-1]), 1e-3)


def test_labels_by_entailment():
    import transformers

    name, labels = "facebook/bart-large-mnli", ["banking", "history"]
    ours, theirs = pretrained.ZeroShot(name), transformers.pipeline("zero-shot-classification", name)
    # Their pipeline refuses an empty text, so the logits are compared for that.
    empty = theirs.model(**theirs.tokenizer([""], ["a"], return_tensors="pt")).logits.detach()
    close(ours.logits([""], ["a"]), empty, 1e-3)
    texts = [TEXTS[2], STORY, LONG]
    scores, results = ours.scores(texts, labels), theirs(texts, labels)
    close(scores, [[each["scores"][each["labels"].index(x)] for x in labels] for each in results], 1e-3)


def test_the_manuals_code_for_larger_models():
    page = (Path(__file__).parents[2] / "docs" / "pretrained.md").read_text()
    (block,) = re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    exec(block, {"nn": nn})


def test_entities():
    import transformers

    name = "dslim/bert-base-NER"
    ours, theirs = pretrained.Tagger(name), Reference(name, "ForTokenClassification")
    close(logits_of(ours, TEXTS), np.concatenate([theirs(text).logits[0] for text in TEXTS]), 1e-3)
    texts, find = [STORY, *TEXTS[2:6]], transformers.pipeline("ner", name, aggregation_strategy="first")
    for found, wanted in zip(ours.entities(texts), find(texts), strict=True):
        assert [(x["start"], x["end"], x["label"]) for x in found] == [
            (x["start"], x["end"], x["entity_group"]) for x in wanted
        ]
        close([x["score"] for x in found], [x["score"] for x in wanted], 1e-3)
    assert [x["text"] for x in ours.entities([LONG])[0]].count("Berlin") == LONG.count("Berlin")


def test_answers():
    name, question = "distilbert/distilbert-base-cased-distilled-squad", "Who worked with Lovelace?"
    ours, theirs = pretrained.Answerer(name), Reference(name, "ForQuestionAnswering")
    for text in TEXTS:
        result = theirs(question, text)
        close(logits_of(ours, [question], [text]).T, [result.start_logits[0], result.end_logits[0]], 1e-3)
    found = ours.answer([question] * 2, [STORY, f"{LONG} {STORY} {LONG}"])
    assert [each["answer"] for each in found] == ["Charles Babbage"] * 2


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_masked_words(name):
    ours, theirs = pretrained.MaskFiller(name), Reference(name, "ForMaskedLM")
    run = ag.compile(ours, training=False, grad=False)
    for text in TEXTS:
        text = f"Paris is the {ours.mask_token} of France. {text}"
        close(run(ours.tokenize([text]), np.arange(8)), theirs(text).logits[0, :8], 1e-3)
    assert ours.fill([f"Paris is the {ours.mask_token} of France. {LONG}"])[0][0][0]["word"] == "capital"
    for text in [STORY, *TEXTS]:
        ids, words = split_words(ours.tokenizer, text)
        encoded = theirs.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        assert ids == encoded.input_ids
        assert all(encoded.offset_mapping[word.last][1] == word.end for word in words), text


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"]
)
def test_generation(name):
    ours, theirs = pretrained.Generator(name), Reference(name, tiny.generating(name[-4:]))
    theirs.tokenizer.model_max_length = ours.tokenizer.max_length  # BART's files name none.
    texts = [f"summarize: {STORY}", TEXTS[2]] + ["", LONG] * ("gpt2" not in name)
    for beams in (1, 3):
        wanted = [theirs.generate(text, max_new_tokens=20, num_beams=beams) for text in texts]
        assert ours.generate_ids(texts, 20, beams) == wanted
    assert ours.tokenizer.text_of(wanted[0]) == theirs.tokenizer.decode(wanted[0], skip_special_tokens=True)
