"""Fine-tuning, and the folders that `save` writes."""

import numpy as np
import pytest

import ag
import nn
import storage
from nn import pretrained
from tests.pretrained.tiny import ENCODERS, GENERATORS, LONG, TEXTS, Reference, close, generating

CLASSES = "ForSequenceClassification"
EXAMPLES, TARGETS = (
    ["I lost my card", "pay twice", "Anna in Berlin", "a café"],
    ["lost", "pay", "lost", "other"],
)
QUICKLY = {"epochs": 30, "batch_size": 4, "lr": 0.01}
STEADY = {  # No dropout.
    "distilbert": {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    "bart": {"dropout": 0.0},
    "t5": {"dropout_rate": 0.0},
    "flan-t5": {"dropout_rate": 0.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


@pytest.fixture
def steady(model_of):
    usual = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return lambda family, task="", **settings: model_of(family, task, **STEADY.get(family, usual), **settings)


def loaded_whole(folder, task):
    theirs = Reference(folder, task)
    assert not any(theirs.report.values()), theirs.report
    return theirs


def take_steps(torch, model, loss, steps=3):
    """As `fit` does it."""
    groups = [
        {
            "params": [param for param in model.parameters() if (param.ndim > 1) == decays],
            "weight_decay": 0.01 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    for _ in range(steps):
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("family", [*ENCODERS, "bart", "gpt2"])
def test_a_classifier_takes_the_steps_of_transformers(torch, steady, tmp_path, family):
    folder, numbers = steady(family, CLASSES, num_labels=3), [0, 1, 0, 2]
    ours, theirs = pretrained.Classifier(folder), Reference(folder, CLASSES)
    before = ours.logits(EXAMPLES)
    ours.fit(EXAMPLES, [f"LABEL_{k}" for k in numbers], epochs=3, lr=lambda step: 1e-3)
    batches = [
        theirs.inputs(text) | {"labels": torch.tensor([k])} for text, k in zip(EXAMPLES, numbers, strict=True)
    ]
    take_steps(torch, theirs.model, lambda: sum(theirs.model(**batch).loss for batch in batches) / 4)
    after = ours.logits(EXAMPLES)
    close(after, theirs.logits(EXAMPLES), 1e-3)
    assert abs(after - before).max() > 0.05
    ours.save(tmp_path)
    close(loaded_whole(tmp_path, CLASSES).logits(EXAMPLES), after)


@pytest.mark.parametrize("family", GENERATORS)
def test_a_generator_learns_its_targets(steady, tmp_path, family):
    model, wanted = pretrained.Generator(steady(family, generating(family))), [" card", " twice"]
    model.fit(EXAMPLES[:2], wanted, **QUICKLY | {"epochs": 60})
    assert [text.strip() for text in model.generate(EXAMPLES[:2], 12)] == ["card", "twice"]
    model.save(tmp_path)
    theirs = loaded_whole(tmp_path, generating(family))
    for each in (model, pretrained.Generator(tmp_path)):
        assert each.generate_ids(["Berlin"], 8, 2) == [
            theirs.generate("Berlin", max_new_tokens=8, num_beams=2)
        ]


@pytest.mark.parametrize(
    ("labels", "problem_type", "targets"),
    [
        ([10, 20], None, [10, 20, 20, 10]),
        (["a", "b"], "multi_label_classification", [["a"], [], ["a", "b"], ["b"]]),
        (1, "regression", [-1.0, 0.0, 2.0, 1.0]),
    ],
)
def test_a_new_head_learns_and_is_saved(steady, tmp_path, labels, problem_type, targets):
    model = pretrained.Classifier(steady("bert"), labels, problem_type=problem_type)
    model.fit(EXAMPLES, targets, pairs=EXAMPLES[::-1], **QUICKLY | {"epochs": 80})
    model.save(tmp_path)
    found = pretrained.Classifier(tmp_path).predict(EXAMPLES, EXAMPLES[::-1])
    assert list(np.round(found) if labels == 1 else found) == targets
    close(loaded_whole(tmp_path, CLASSES).logits(TEXTS), model.logits(TEXTS))


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_a_tagger_learns_entities_also_past_its_window(steady, tmp_path, family):
    model = pretrained.Tagger(steady(family), ["O", "B-PER", "I-PER", "B-LOC"])
    names = {"of Anna": "PER", "Berlin": "LOC"}
    wanted = [(k, k + len(x), names[x]) for k in range(len(LONG)) for x in names if LONG.startswith(x, k)]
    model.fit([LONG, ["pay", "in", "Berlin"]], [wanted, ["O", "O", "B-LOC"]], **QUICKLY)
    assert [(each["start"], each["end"], each["label"]) for each in model.entities([LONG])[0]] == wanted
    assert model.tags([["pay", "in", "Berlin"], []]) == [["O", "O", "B-LOC"], []]
    model.save(tmp_path)
    logits = ag.compile(model, training=False, grad=False)(model.tokenize(["Anna"]))
    close(logits, loaded_whole(tmp_path, "ForTokenClassification")("Anna").logits[0])


def test_an_answerer_learns_answers_past_its_window(steady, tmp_path):
    model, context = pretrained.Answerer(steady("bert"), new_head=True), f"{LONG} Pay twice. {LONG[:200]}"
    model.fit(
        ["a?", "a?"], ["Pay twice", None], contexts=[context, LONG], epochs=100, batch_size=32, lr=0.005
    )
    model.save(tmp_path)
    loaded_whole(tmp_path, "ForQuestionAnswering")
    found, declined = pretrained.Answerer(tmp_path).answer(
        ["a?", "a?"], [context, LONG], allow_no_answer=True
    )
    assert (found["answer"], found["start"], declined["answer"]) == ("Pay twice", len(LONG) + 1, "")


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_a_mask_filler_learns_words(steady, tmp_path, family):
    model = pretrained.MaskFiller(steady(family, "ForMaskedLM"))
    texts = [f"I lost my {model.mask_token}", f"pay in {model.mask_token} again"]
    model.fit(texts, ["card", ["Berlin"]], **QUICKLY)
    model.save(tmp_path)
    found = pretrained.MaskFiller(tmp_path).fill(texts)
    assert found == model.fill(texts) and [gaps[0][0]["word"].lower() for gaps in found] == ["card", "berlin"]
    best = loaded_whole(tmp_path, "ForMaskedLM")(texts[0]).logits[0, -2].softmax(-1).max()
    close(found[0][0][0]["score"], best)


def test_an_embedder_learns_pairs(steady, tmp_path):
    model, answers = pretrained.Embedder(steady("bert")), ["found", "again", "number 1", "the"]
    model.fit(EXAMPLES, answers, **QUICKLY)
    texts, targets = (
        x / np.linalg.norm(x, axis=1, keepdims=True) for x in map(model.embed, (EXAMPLES, answers))
    )
    assert (texts @ targets.T).argmax(1).tolist() == [0, 1, 2, 3]
    model.save(tmp_path)
    close(loaded_whole(tmp_path, "")("a").last_hidden_state.mean(1), model.embed(["a"]))


def test_wrong_targets_change_nothing(steady):
    model = pretrained.Classifier(steady("bert"), ["lost", "pay"])
    before = model.logits(EXAMPLES)
    for targets, options, complaint in [
        (TARGETS, {}, "'other' is not one of the labels"),
        (TARGETS[:2], {}, "one item for each of the 4 texts"),
        (["pay"] * 4, {"learning_rate": 1}, "takes no 'learning_rate'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=complaint):
            model.fit(EXAMPLES, targets, **options)
    close(model.logits(EXAMPLES), before, 0)


@pytest.mark.parametrize("adapted", [False, True])
def test_a_stopped_run_goes_on_from_its_store(steady, tmp_path, adapted):
    folder, labels = steady("bert", CLASSES, num_labels=3), ["lost", "pay", "other", "long" * 9999]

    def start(store):
        nn.manual_seed(0)
        model = pretrained.Classifier(folder, labels, store=store)
        if adapted:
            pretrained.add_lora(model)
        return model

    def stop(history):
        if len(history) == 2:
            raise KeyboardInterrupt

    options = {"epochs": 4, "batch_size": 2, "lr": 0.01}
    with storage.Store(tmp_path / "whole") as store:
        (whole := start(store)).fit(EXAMPLES, TARGETS, **options)
        wanted = whole.logits(TEXTS)
    with storage.Store(tmp_path / "parts") as store, pytest.raises(KeyboardInterrupt):
        start(store).fit(EXAMPLES, TARGETS, callbacks=[stop], **options)
    with storage.Store(tmp_path / "parts") as store:
        start(store).fit(EXAMPLES, TARGETS, **options)
    with storage.Store(tmp_path / "parts", readonly=True) as store:
        model = pretrained.Classifier(folder, store=store)
        assert model.labels == labels
        close(model.logits(TEXTS), wanted, 0)
        model.save(tmp_path / "saved")
        with pytest.raises(ValueError, match="fine-tuned for the labels"):
            pretrained.Classifier(folder, 2, store=store)
    close(loaded_whole(tmp_path / "saved", CLASSES).logits(TEXTS), wanted)


def test_other_examples_need_a_new_run_on_the_same_store(steady, tmp_path):
    with storage.Store(tmp_path) as store:
        model = pretrained.Classifier(steady("bert"), ["yes", "no"], store=store)
        options = QUICKLY | {"batch_size": 2, "epochs": 15, "threads": 2}
        for label in ("yes", "no"):
            model.fit(EXAMPLES, [label] * 4, run=label, **options)
            assert model.predict(EXAMPLES).tolist() == [label] * 4
        with pytest.raises(ValueError, match="has finished on other batches"):
            model.fit(EXAMPLES, ["yes"] * 4, run="no", **options)
