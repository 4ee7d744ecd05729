"""What is refused, the layouts of folders, and the word table in a store."""

import copy
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import nn
import storage
from nn import pretrained
from tests.pretrained.tiny import TEXTS, Reference, close

CLASSES = "ForSequenceClassification"


def test_importing_nn_loads_none_of_it():
    program = (
        "import sys, nn; assert 'nn.pretrained' not in sys.modules; nn.pretrained.Embedder;"
        "assert not {'tokenizers', 'huggingface_hub', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"model_type": "llama"}, "model_type='llama'"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type='relative_key'"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"is_decoder": True}, "is_decoder=True"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ({"rope_theta": 10000}, "rope_theta"),
        ({"num_hidden_layers": 1}, "no place, such as encoder.layer.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor encoder.layer.2"),
    ],
)
def test_a_setting_is_never_passed_over(model_of, changed, settings, complaint):
    with pytest.raises((ValueError, nn.CheckpointError), match=complaint):
        pretrained.Embedder(changed(model_of("bert"), **settings))


def test_wrong_names_and_inputs(model_of, changed, tmp_path):
    folder = model_of("bert")
    model = pretrained.Embedder(changed(folder, note="mine"), ignore_settings=["note"])
    for wrong in ["one text", [None], [b"bytes"], {"a", "b"}, 3]:
        with pytest.raises(TypeError, match="texts must be"):
            model.embed(wrong)
    close(model.embed(np.array(["a \ud800"])), model.embed(text for text in ["a ?"]), 0)
    for kind, name, options, complaint in [
        (pretrained.Embedder, changed(folder, "adapter_config.json", r=8), {}, "has an adapter"),
        (pretrained.Embedder, tmp_path / "absent", {}, "is not a folder"),
        (pretrained.Embedder, tmp_path, {}, "has no config.json"),
        (pretrained.Embedder, folder, {"max_length": 41}, "only 40 positions"),
        (pretrained.Embedder, folder, {"max_length": 2}, "leaves no room"),
        (pretrained.Classifier, folder, {}, "no trained head"),
        (pretrained.Classifier, folder, {"labels": ["a", "a"]}, "all different"),
        (pretrained.Generator, folder, {}, "generating is not supported with a Bert model"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=complaint):
            kind(name, **options)


@pytest.mark.parametrize("family", ["bert", "bart", "gpt2"])
def test_texts_in_place_of_tokens_are_refused_with_what_to_call(model_of, tmp_path, family):
    model = pretrained.Classifier(model_of(family, CLASSES, num_labels=3))
    with pytest.raises(TypeError, match=r"model.tokenize\(texts\)"):
        model(TEXTS)
    with pytest.raises(TypeError, match=r"model.tokenize\(texts\)"):
        nn.onnx.export(model, [TEXTS], tmp_path / "model.onnx")


def test_older_and_other_layouts(torch, model_of, tmp_path):
    folder = model_of("bert", CLASSES, num_labels=3)
    theirs, wanted = Reference(folder, CLASSES), pretrained.Classifier(folder).logits(TEXTS)
    old, shards = (shutil.copytree(folder, tmp_path / name) for name in ("old", "shards"))
    for each in (old, shards):
        (each / "model.safetensors").unlink()

    tensors = theirs.model.state_dict()
    names = {
        name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for name in tensors
    }
    torch.save({names[name]: tensor for name, tensor in tensors.items()}, old / "pytorch_model.bin")
    vocabulary = json.loads((old / "tokenizer.json").read_text())["model"]["vocab"]
    (old / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)) + "\n")
    (old / "tokenizer.json").unlink()
    close(pretrained.Classifier(old).logits(TEXTS), wanted, 0)

    theirs.model.to(torch.bfloat16).save_pretrained(shards, max_shard_size="30KB")
    close(
        pretrained.Classifier(shards).logits(TEXTS), Reference(shards, CLASSES, dtype="float32").logits(TEXTS)
    )
    pretrained.Classifier(folder).save(shards)
    close(pretrained.Classifier(shards).logits(TEXTS), wanted, 0)
    close(Reference(shards, CLASSES).logits(TEXTS), wanted)


def test_a_tied_table_may_have_any_of_its_names(model_of, changed):
    folder = changed(model_of("bart", "ForSeq2SeqLM"))
    wanted = pretrained.Generator(folder).generate_ids(TEXTS, 5)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.decoder.embed_tokens.weight"] = tensors.pop("model.shared.weight")
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert pretrained.Generator(folder).generate_ids(TEXTS, 5) == wanted


def test_a_second_start_imports_nothing(model_of, tmp_path, monkeypatch):
    folder = shutil.copytree(model_of("bert"), tmp_path / "model")
    wanted = pretrained.Embedder(folder).embed(TEXTS)
    with storage.Store(tmp_path / "store") as store:
        close(pretrained.Embedder(folder, store=store).embed(TEXTS), wanted, 0)
    with monkeypatch.context() as patch, storage.Store(tmp_path / "store", readonly=True) as store:
        patch.delattr(nn.Checkpoint, "rows")
        close(pretrained.Embedder(folder, store=store).embed(TEXTS), wanted, 0)

    # Other weights under the same name get a table of their own.
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"] *= -1
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with storage.Store(tmp_path / "store") as store:
        close(
            pretrained.Embedder(folder, store=store).embed(TEXTS), pretrained.Embedder(folder).embed(TEXTS), 0
        )
        assert len(store.tables()) == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_computes_with_its_own_weights(model_of, clone):
    model = pretrained.Classifier(model_of("bert", CLASSES, num_labels=3))
    before, other = model.logits(TEXTS), clone(model)
    other.head[-1].bias.update(lambda bias: bias + 1)
    close(other.logits(TEXTS), before + 1)
    close(model.logits(TEXTS), before, 0)
