"""Adapters, against PEFT."""

import copy

import numpy as np
import pytest

import ag
import nn
import storage
from nn import pretrained
from tests.pretrained.tiny import TEXTS, Reference, close

CLASSES = "ForSequenceClassification"
SOME = [text for text in TEXTS if text]


def shake(module, rng):
    """A new adapter adds zero, which would prove nothing."""
    for param in module.parameters():
        if param.requires_grad:
            param.replace_value(rng.normal(0, 0.2, param.shape).astype(np.float32))


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "gpt2"])
def test_peft_loads_our_adapters_and_merging_changes_nothing(model_of, rng, tmp_path, family):
    import peft

    folder = model_of(family, CLASSES, num_labels=3)
    ours, theirs = pretrained.Classifier(folder), Reference(folder, CLASSES)
    plain = ours.logits(SOME)
    pretrained.add_lora(ours, rank=2, alpha=3)
    close(ours.logits(SOME), plain, 1e-6)
    shake(ours, rng)
    adapted = ours.logits(SOME)
    pretrained.save_adapter(ours, tmp_path / "adapter")
    theirs.model = peft.PeftModel.from_pretrained(theirs.model, tmp_path / "adapter")
    close(theirs.logits(SOME), adapted)
    ours.save(tmp_path / "whole")
    close(Reference(tmp_path / "whole", CLASSES).logits(SOME), adapted)
    pretrained.merge_lora(ours)
    close(ours.logits(SOME), adapted)
    assert not [name for name, _ in ours.named_parameters() if "low_rank" in name]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"use_rslora": True}),
        ("roberta", {"rank_pattern": {"query": 3}, "alpha_pattern": {"value": 5}}),
        ("gpt2", {"fan_in_fan_out": True}),
    ],
)
def test_we_load_the_adapters_of_peft(torch, model_of, changed, tmp_path, family, settings):
    import peft

    folder = model_of(family, CLASSES, num_labels=3)
    ours, theirs = pretrained.Classifier(folder), Reference(folder, CLASSES)
    theirs.model = peft.get_peft_model(
        theirs.model, peft.LoraConfig(task_type="SEQ_CLS", r=2, **settings)
    ).eval()
    for param in theirs.model.parameters():
        if param.requires_grad:
            torch.nn.init.normal_(param, std=0.2)
    theirs.model.save_pretrained(tmp_path)
    plain = ours.logits(SOME)
    with pytest.raises(ValueError, match="use_dora"):
        pretrained.load_adapter(ours, changed(tmp_path, "adapter_config.json", use_dora=True))
    with pytest.raises(nn.CheckpointError, match="does not fit"):
        pretrained.load_adapter(pretrained.Embedder(model_of("t5")), tmp_path)
    close(ours.logits(SOME), plain, 0)
    pretrained.load_adapter(ours, tmp_path)
    close(ours.logits(SOME), theirs.logits(SOME))


def test_only_the_adapters_and_the_head_train(model_of):
    model = pretrained.Classifier(model_of("bert"), 2)
    with pytest.raises(ValueError, match="'q_proj' matches no"):
        pretrained.add_lora(model, ["query", "q_proj"])
    pretrained.add_lora(model, ["query", "output.dense"])
    before = {name: param.value.copy() for name, param in model.named_parameters()}
    model.fit(SOME[:2], [0, 1], epochs=4)
    moved = {name for name, param in model.named_parameters() if (param.value != before[name]).any()}
    assert moved == {name for name in before if "low_rank" in name or name.startswith("head.")}
    assert sum("low_rank" in name for name in moved) == 2 * 3 * 2


def test_a_store_follows_the_adapters_of_a_model_that_it_keeps(model_of, rng, tmp_path):
    folder = model_of("bert", CLASSES, num_labels=3)

    def train(model):
        model.fit(["a"], ["LABEL_0"])

    def adapt(model):
        pretrained.add_lora(model)
        shake(model, rng)

    wanted = pretrained.Classifier(folder).logits(SOME)
    for change in (train, adapt, pretrained.merge_lora, adapt, adapt):
        with storage.Store(tmp_path) as store:
            model = pretrained.Classifier(folder, store=store)
            close(model.logits(SOME), wanted, 0)
            change(model)
            wanted = model.logits(SOME)


def test_the_librarys_own_attention_takes_adapters(torch, changed, rng, tmp_path):
    import peft

    ours = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)
    theirs = torch.nn.TransformerDecoderLayer(8, 2, 16, batch_first=True).eval()
    ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    other, their_other = copy.deepcopy((ours, theirs))
    pretrained.add_lora(ours, rank=2)
    shake(ours, rng)
    pretrained.save_adapter(ours, tmp_path)
    inputs, run = rng.standard_normal((2, 3, 5, 8), np.float32), ag.compile(ours, training=False, grad=False)
    wanted = peft.PeftModel.from_pretrained(theirs, tmp_path)(*torch.tensor(inputs)).detach()
    close(run(*inputs), wanted)
    pretrained.merge_lora(ours)
    close(run(*inputs), wanted)

    old = changed(tmp_path, "adapter_config.json", peft_version="0.19.1")
    with pytest.warns(UserWarning, match="twice"):
        wanted = peft.PeftModel.from_pretrained(their_other, old)(*torch.tensor(inputs)).detach()
    pretrained.load_adapter(other, old)
    close(ag.compile(other, training=False, grad=False)(*inputs), wanted)
