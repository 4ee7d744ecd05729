"""Each task of each family against transformers."""

import concurrent.futures

import numpy as np
import pytest

import ag
from nn import pretrained
from tests.pretrained.tiny import ENCODERS, LENGTH, LONG, TEXTS, Reference, close

CLASSES, TAGS, ANSWERS, MASKS = (
    "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM"
)  # fmt: skip
TAG_NAMES = ("O", "B-PER", "I-PER", "B-LOC", "I-LOC")


def run(model, *arguments):
    return ag.compile(model, training=False, grad=False)(*arguments)


@pytest.mark.parametrize("family", [*ENCODERS, "bart", "gpt2"])
def test_classes_of_texts_and_of_pairs(model_of, family):
    folder = model_of(family, CLASSES, num_labels=3)
    ours, theirs = pretrained.Classifier(folder), Reference(folder, CLASSES)
    texts = [text for text in TEXTS if text or family != "gpt2"]  # transformers cannot read no tokens.
    logits = theirs.logits(texts)
    close(ours.logits(texts), logits)
    close(ours.predict_proba(texts), np.exp(logits) / np.exp(logits).sum(1, keepdims=True))
    assert ours.predict(texts).tolist() == [f"LABEL_{k}" for k in logits.argmax(1)]
    firsts, seconds = [*texts, LONG], [*texts[::-1], LONG[9:]]
    close(ours.logits(firsts, seconds), theirs.logits(firsts, seconds))
    assert ours.logits([]).shape == (0, 3)


@pytest.mark.parametrize("family", ENCODERS)
def test_masked_words(model_of, family):
    folder = model_of(family, MASKS)
    ours, theirs = pretrained.MaskFiller(folder), Reference(folder, MASKS)
    texts = [f"I lost my {ours.mask_token}.", "no gap", f"{ours.mask_token} моя {ours.mask_token}", ""]
    for text, gaps in zip(texts, ours.fill(texts, top_k=3), strict=True):
        is_mask = theirs.inputs(text).input_ids == theirs.tokenizer.mask_token_id
        best = theirs(text).logits[is_mask].softmax(-1).topk(3)
        assert [[each["token"] for each in gap] for gap in gaps] == best.indices.tolist()
        close([each["score"] for gap in gaps for each in gap], best.values.ravel())
    (far,) = ours.fill([f"{ours.mask_token} {LONG} {ours.mask_token}"])
    assert len(far) == 2


@pytest.mark.parametrize("family", ENCODERS)
def test_each_word_takes_the_label_of_its_first_token(model_of, changed, family):
    folder = changed(model_of(family, TAGS, num_labels=5), id2label=dict(enumerate(TAG_NAMES)), label2id=None)
    ours, theirs = pretrained.Tagger(folder), Reference(folder, TAGS)
    close(run(ours, ours.tokenize(TEXTS)), np.concatenate([theirs(text).logits[0] for text in TEXTS]))

    text = "Anna lost моя card in Berlin"
    spans = theirs.tokenizer(text, return_offsets_mapping=True).offset_mapping
    starts = [0, *(k + 1 for k, character in enumerate(text) if character == " ")]
    firsts = [1, *(next(k for k, (_, end) in enumerate(spans) if end >= start) for start in starts[1:])]
    shares = theirs(text).logits[0, firsts].softmax(-1)
    wanted = [(TAG_NAMES[k][2:], start) for k, start in zip(shares.argmax(1), starts, strict=True) if k]
    found, nothing = ours.entities([text, ""])
    inside = [(each["label"], k) for each in found for k in starts if each["start"] <= k < each["end"]]
    assert inside == wanted and nothing == []
    assert all(each["text"] == text[each["start"] : each["end"]] for each in found)


@pytest.mark.parametrize("family", [*ENCODERS, "bart"])
def test_answers(model_of, family):
    folder = model_of(family, ANSWERS)
    ours, theirs = pretrained.Answerer(folder), Reference(folder, ANSWERS)
    question, context = "a card?", "Anna lost my card in Berlin"
    result = theirs(question, context)
    starts, ends = result.start_logits[0].numpy(), result.end_logits[0].numpy()
    close(run(ours, ours.tokenize([question], [context])), np.stack([starts, ends], 1))

    encoded = theirs.tokenizer(question, context, return_offsets_mapping=True)
    places = [k for k, part in enumerate(encoded.sequence_ids()) if part == 1]
    _, first, last = max((starts[a] + ends[b], a, b) for a in places for b in places if a <= b)
    found, empty, long = ours.answer([question] * 3, [context, "", LONG])
    assert found["start"] == context.rfind(" ", 0, encoded.offset_mapping[first][1]) + 1
    assert found["end"] == f"{context} ".find(
        " ", encoded.offset_mapping[last][1] + (context[encoded.offset_mapping[last][1] - 1] == " ")
    )
    assert empty["answer"] == "" and long["answer"] == LONG[long["start"] : long["end"]] != ""


def test_labels_by_entailment(model_of, changed):
    import transformers

    names = {0: "contradiction", 1: "neutral", 2: "entailment"}
    numbers = {name: k for k, name in names.items()}
    folder = changed(model_of("bart", CLASSES, num_labels=3), id2label=names, label2id=numbers)
    ours, theirs = pretrained.ZeroShot(folder), transformers.pipeline("zero-shot-classification", str(folder))
    texts, labels = [TEXTS[0], LONG], ["card", "Berlin", "pay"]
    for multi_label in (False, True):
        results = theirs(texts, labels, multi_label=multi_label)
        wanted = [[each["scores"][each["labels"].index(label)] for label in labels] for each in results]
        close(ours.scores(texts, labels, multi_label=multi_label), wanted)
    assert ours.classify(texts, labels) == [each["labels"][0] for each in theirs(texts, labels)]
    with pytest.raises(ValueError, match="labels for entailment and contradiction"):
        pretrained.ZeroShot(model_of("bert", CLASSES, num_labels=3)).scores(texts, labels)


def test_threads_share_a_model(model_of, jumpy_threads):
    model = pretrained.Classifier(model_of("bert", CLASSES, num_labels=3))
    jobs = [[LONG[: 3 * k], *TEXTS[: k % 4]] for k in range(LENGTH)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.logits, jobs))
    for texts, result in zip(jobs, results, strict=True):
        np.testing.assert_array_equal(result, model.logits(texts))
