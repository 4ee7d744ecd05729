import numpy as np
import pytest
import sentence_encoder

import ag
import nn
import storage
from tests.nn.checkpoint.hub import download


@pytest.fixture(scope="module")
def folder():
    return download(sentence_encoder.MODEL, "config.json", "tokenizer.json", "model.safetensors")


def test_agrees_with_pytorch_which_loads_what_we_save(torch, folder, tmp_path):
    from safetensors.torch import load_file
    from transformers import BertModel

    ids, mask = sentence_encoder.tokenize(folder, [*sentence_encoder.SENTENCES, "", "Größe 😀 " * 9])
    bert = BertModel.from_pretrained(folder).eval().requires_grad_(False)
    theirs = bert(torch.tensor(ids), attention_mask=torch.tensor(mask), output_hidden_states=True)
    expected = theirs.last_hidden_state.numpy()
    mean = (expected * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)

    with storage.Store(tmp_path / "store") as store:
        encoder = sentence_encoder.load_encoder(folder, store)
        assert len(store.table("words")) == 30522
        tokens = ag.compile(encoder.tokens, training=False, grad=False)(ids, mask)
        vectors = ag.compile(encoder, training=False, grad=False)(ids, mask)
        nn.save(encoder, tmp_path / "ours.safetensors")
    real = mask == 1  # Outputs at padding are never used, and rounding errors grow in them on both sides.
    np.testing.assert_allclose(tokens[real], expected[real], rtol=0, atol=1e-4)
    np.testing.assert_allclose(vectors, mean / np.linalg.norm(mean, axis=1, keepdims=True), rtol=0, atol=1e-4)

    layer = torch.nn.TransformerEncoderLayer(
        384, 12, 1536, activation="gelu", layer_norm_eps=1e-12, batch_first=True
    )
    twin = torch.nn.TransformerEncoder(layer, 6, enable_nested_tensor=False).eval()
    twin.positions, twin.segments = torch.nn.Embedding(512, 384), torch.nn.Embedding(2, 384)
    twin.norm = torch.nn.LayerNorm(384)
    twin.load_state_dict(load_file(tmp_path / "ours.safetensors"), strict=True)
    twin.norm = None  # ours comes before the layers, and is in their input already
    again = twin(theirs.hidden_states[0], src_key_padding_mask=torch.tensor(mask == 0))
    np.testing.assert_allclose(again.detach().numpy()[real], tokens[real], rtol=0, atol=1e-4)


@pytest.mark.parity  # for its download
def test_ranks_by_meaning(example, folder):
    lines = example("sentence_encoder", "--model", folder).splitlines()
    assert "gone missing" in lines[1] and "weather" in lines[-1]


def test_needs_two_sentences(example):
    assert "at least one sentence" in example("sentence_encoder", "alone", status=2)
