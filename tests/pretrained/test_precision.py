"""Models in int8 and in bfloat16."""

import numpy as np
import pytest

import ag
import nn
import storage
from nn import pretrained
from tests.pretrained.tiny import GENERATORS, TEXTS, Reference, close, generating

CLASSES = "ForSequenceClassification"


def test_minilm_in_int8_keeps_its_directions_whatever_the_batch(torch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = pretrained.Embedder(name, precision="int8")
    dense = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    assert len(dense) == 36 and all(isinstance(layer.weight, nn.QuantizedWeight) for layer in dense)
    vectors = model.embed(TEXTS)
    assert (vectors * pretrained.Embedder(name).embed(TEXTS)).sum(1).min() > 0.98
    assert (vectors * np.concatenate([model.embed([text]) for text in TEXTS])).sum(1).min() > 0.999
    with pytest.raises(ValueError, match="precision must be"):
        pretrained.Embedder(name, precision="int4")


def test_bfloat16_is_that_of_a_compiled_function(model_of):
    exact, rounded = (pretrained.Embedder(model_of("bert"), precision=x) for x in ("float32", "bfloat16"))
    wanted = ag.compile(exact, training=False, grad=False, precision="bfloat16")(exact.tokenize(TEXTS))
    close(rounded.embed(TEXTS), wanted, 0)
    losses = [model.fit(TEXTS[:2], TEXTS[2:4], epochs=1)["loss"] for model in (exact, rounded)]
    close(*losses, 0.1)


@pytest.mark.parametrize("family", GENERATORS)
def test_a_generator_in_int8_writes_what_it_learned_and_is_saved(model_of, tmp_path, family):
    exact, texts = pretrained.Generator(model_of(family, generating(family))), ["I lost my", "pay"]
    exact.fit(texts, [" card", " twice"], epochs=60, lr=0.01)
    exact.save(tmp_path / "exact")
    rounded = pretrained.Generator(tmp_path / "exact", precision="int8")
    assert [text.strip() for text in rounded.generate(texts, 9, beams=2)] == ["card", "twice"]
    rounded.save(tmp_path / "rounded")
    theirs = Reference(tmp_path / "rounded", generating(family))
    assert [theirs.generate(text, max_new_tokens=9) for text in texts] == exact.generate_ids(texts, 9)


def test_adapters_train_over_int8_weights_in_a_store(model_of, tmp_path):
    folder, texts, labels = model_of("bert"), ["I lost my card", "pay twice", "Berlin", "Anna"], [0, 1, 1, 0]
    with storage.Store(tmp_path / "store") as store:
        model = pretrained.Classifier(folder, 2, store=store, precision="int8")
        pretrained.add_lora(model)
        model.freeze("head")
        model.fit(texts, labels, epochs=40, lr=0.01)
        logits = model.logits(texts)
        assert logits.argmax(1).tolist() == labels
    with storage.Store(tmp_path / "store") as store:
        with pytest.raises(ValueError, match="fine-tuned in int8"):
            pretrained.Classifier(folder, store=store)
        model = pretrained.Classifier(folder, store=store, precision="int8")
        close(model.logits(texts), logits, 0)
        model.save(tmp_path / "saved")
        pretrained.merge_lora(model)
        merged = model.logits(texts)
    with storage.Store(tmp_path / "store", readonly=True) as store:
        close(pretrained.Classifier(folder, store=store, precision="int8").logits(texts), merged, 0)
    close(merged, logits, 0.05)
    close(Reference(tmp_path / "saved", CLASSES).logits(texts), logits, 0.05)


def test_the_librarys_own_attention_takes_adapters_in_int8(rng):
    layer, x = (
        nn.quantize(nn.TransformerDecoderLayer(16, 2, 32)),
        rng.standard_normal((2, 5, 3, 16), np.float32),
    )
    run = ag.compile(layer, training=False, grad=False)
    plain = run(*x)
    pretrained.add_lora(layer, rank=2)
    for param in layer.parameters("*.up"):
        param.replace_value(rng.normal(0, 0.05, param.shape).astype(np.float32))
    adapted = run(*x)
    pretrained.merge_lora(layer)
    assert abs(run(*x) - adapted).max() < 0.1 * abs(plain - adapted).max()
