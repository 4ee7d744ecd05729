"""Embeddings against sentence-transformers."""

import pytest

from nn import pretrained
from tests.pretrained.tiny import ENCODERS, TEXTS, close

MINI = "sentence-transformers/all-MiniLM-L6-v2"
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.fixture
def library(torch):
    import sentence_transformers

    return sentence_transformers


@pytest.mark.parametrize("family", [*ENCODERS, "t5"])
def test_a_plain_model_gives_the_mean_of_its_tokens(library, model_of, family):
    folder = model_of(family)
    close(pretrained.Embedder(folder).embed(TEXTS), library.SentenceTransformer(str(folder)).encode(TEXTS))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_dense_layers_prompts_and_length_also_after_saving(
    library, model_of, tmp_path, include_prompt
):
    from sentence_transformers.sentence_transformer import modules

    parts = [
        modules.Transformer(str(model_of("bert")), max_seq_length=20),
        modules.Pooling(32, MODES, include_prompt=include_prompt),
        modules.Dense(32 * len(MODES), 8),
        modules.Normalize(),
    ]
    prompts = {"query": "my card: ", "document": "Anna "}
    theirs = library.SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="document")
    theirs.save(str(tmp_path / "theirs"), create_model_card=False)
    ours = pretrained.Embedder(tmp_path / "theirs")
    ours.save(tmp_path / "ours")
    saved = library.SentenceTransformer(str(tmp_path / "ours"))
    for options in [{}, {"prompt_name": "query"}, {"prompt": ""}]:
        close(ours.embed(TEXTS, **options), theirs.encode(TEXTS, **options))
        close(ours.embed(TEXTS, **options), saved.encode(TEXTS, **options))
    close(pretrained.Embedder(tmp_path / "ours").embed(TEXTS), ours.embed(TEXTS), 0)
    assert ours.embed([]).shape == (0, ours.dim) == (0, 8)
    with pytest.raises(ValueError, match="no prompt named 'title'"):
        ours.embed(TEXTS, prompt_name="title")


def test_a_model_may_ask_for_lower_case(model_of, changed):
    plain = pretrained.Embedder(model_of("roberta"))
    model = pretrained.Embedder(changed(model_of("roberta"), "sentence_bert_config.json", do_lower_case=True))
    close(model.embed(["Anna"]), plain.embed(["anna"]), 0)
    assert model.tokenize(["Anna"]).ids.tolist() == plain.tokenize(["anna"]).ids.tolist()


def test_minilm_by_its_name(library):
    texts = [*TEXTS, TEXTS[5] * 3]
    close(pretrained.Embedder(MINI).embed(texts), library.SentenceTransformer(MINI).encode(texts), 1e-5)
