"""Ranks sentences by meaning with all-MiniLM-L6-v2, a PyTorch model, without PyTorch.

The model is rebuilt from our layers, and its word embeddings are streamed into a table on disk. The first
sentence is the query. The first run downloads 90 MB, and needs `pip install "threadgrad[examples]"`.

    python examples/sentence_encoder.py "I lost my card" "My card is missing" "What is the exchange rate?"

The model is by Nils Reimers and the sentence-transformers team, under the Apache 2.0 licence.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import ag
import nn
import storage
from common import cli

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256
BATCH = 32
SENTENCES = [
    "I can't find my bank card.",
    "The weather is lovely today.",
    "My credit card has gone missing.",
    "How do I open a savings account?",
    "She dealt the cards to the players.",
]

# From the names of Hugging Face's BertModel to ours. Each rule sees the result of the one before.
RENAME = {
    r"^bert\.": "",
    r"^embeddings\.word_embeddings": "words",
    r"^embeddings\.position_embeddings": "positions",
    r"^embeddings\.token_type_embeddings": "segments",
    r"^embeddings\.LayerNorm": "norm",
    r"^encoder\.layer": "layers",
    r"attention\.self": "self_attn",
    r"attention\.output\.dense": "self_attn.out_proj",
    r"attention\.output\.LayerNorm": "norm1",
    r"intermediate\.dense": "linear1",
    r"output\.dense": "linear2",
    r"output\.LayerNorm": "norm2",
}


def join_projections(layer: nn.MultiheadAttention, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """BERT has a layer each for queries, keys and values, where MultiheadAttention has one for all."""
    for kind in ("weight", "bias"):
        arrays[f"in_proj_{kind}"] = np.concatenate(
            [arrays.pop(f"{p}.{kind}") for p in ("query", "key", "value")]
        )
    return arrays


class SentenceEncoder(nn.Module):
    """BERT (Devlin et al., 2019), and the mean of its tokens' vectors, scaled to length 1."""

    def __init__(self, config: dict, table: storage.Table) -> None:
        width, eps = config["hidden_size"], config["layer_norm_eps"]
        self.words = nn.StoredEmbedding(table)
        self.positions = nn.Embedding(config["max_position_embeddings"], width)
        self.segments = nn.Embedding(config["type_vocab_size"], width)
        self.norm = nn.LayerNorm(width, eps=eps)
        self.layers = [
            nn.TransformerEncoderLayer(
                width,
                config["num_attention_heads"],
                config["intermediate_size"],
                activation=config["hidden_act"],
                layer_norm_eps=eps,
                batch_first=True,
            )
            for _ in range(config["num_hidden_layers"])
        ]

    def tokens(self, ids: ag.Node, mask: ag.Node) -> ag.Node:
        """Ids (batch, length), and a float mask that is 0 at padding, give (batch, length, width)."""
        places, segment = ag.arange(ids.shape[1], device=ids.device), ids.graph.constant(0)
        x = self.norm(self.words(ids) + (self.positions(places) + self.segments(segment)))
        padding = ag.eq(mask, 0)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        return x

    def forward(self, ids: ag.Node, mask: ag.Node) -> ag.Node:
        return ag.normalize((self.tokens(ids, mask) * mask.unsqueeze(-1)).sum(1))


def fetch(model: str) -> Path:
    """The folder with the model's files, from the Hugging Face hub unless `model` is a folder."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(model, name) for name in ("config.json", "tokenizer.json", "model.safetensors")]
    return Path(paths[-1]).parent


def load_encoder(folder: Path, store: storage.Store) -> SentenceEncoder:
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") != "bert":
        raise ValueError(f"{folder} holds a {config.get('model_type')} model, and this example builds BERT")
    encoder = SentenceEncoder(config, store.table("words", dim=config["hidden_size"]))
    with nn.read_checkpoint(folder) as checkpoint:
        # Sentence vectors need neither of these, and not every file has them.
        unused = [
            name for name in ("pooler", "embeddings.position_ids") if any(name in key for key in checkpoint)
        ]
        nn.load(
            encoder,
            checkpoint,
            rename=RENAME,
            adapters={nn.MultiheadAttention: join_projections},
            exclude=unused,
        )
    return encoder


def load_tokenizer(folder: Path, **settings: Any) -> Any:
    """`settings` replace those in the file, whose format is the same for all versions of tokenizers."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(
        json.dumps(json.loads((folder / "tokenizer.json").read_bytes()) | settings)
    )
    return (
        tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    )  # It is needed from version 1.0.


def tokenize(folder: Path, sentences: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Ids and a mask, both (sentences, length of the longest)."""
    truncation = {"max_length": MAX_TOKENS, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
    padding = {
        "strategy": "BatchLongest",
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "",
    }
    tokenizer = load_tokenizer(folder, truncation=truncation, padding=padding)
    encoded = tokenizer.encode_batch([text.encode(errors="replace").decode() for text in sentences])
    return np.array([e.ids for e in encoded]), np.array([e.attention_mask for e in encoded], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="a query, then the sentences to rank")
    parser.add_argument(
        "--model", default=MODEL, help="a BERT model on the hub, or a folder (default: %(default)s)"
    )
    options = parser.parse_args()
    if len(options.sentences) < 2:
        parser.error("give a query and at least one sentence to compare it with")
    try:
        folder = fetch(options.model)
        ids, mask = tokenize(folder, options.sentences)
    except ModuleNotFoundError as error:
        parser.error(f'{error}; install it with: pip install "threadgrad[examples]"')

    with cli.writable_store(None) as store:
        encode = ag.compile(load_encoder(folder, store), training=False, grad=False)
        vectors = np.concatenate(
            [encode(ids[i : i + BATCH], mask[i : i + BATCH]) for i in range(0, len(ids), BATCH)]
        )
    query, *others = options.sentences
    print(f"cosine similarity to: {query}")
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], others, strict=True), reverse=True):
        print(f"{similarity:7.3f}  {sentence}")


if __name__ == "__main__":
    cli.run(main)
