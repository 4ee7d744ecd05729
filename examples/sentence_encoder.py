"""Ranks sentences by meaning with all-MiniLM-L6-v2, a PyTorch model, without PyTorch.

Its word embeddings are kept in a table on disk. The first sentence is the query. The first run downloads 90 MB, and
needs `pip install "threadgrad[pretrained]"`. nn/pretrained/families/bert.py shows how the model is built.

    python examples/sentence_encoder.py "I lost my card" "My card is missing" "What is the exchange rate?"

The model is by Nils Reimers and the sentence-transformers team, under the Apache 2.0 licence.
"""

import argparse

import numpy as np

import nn
from common import cli

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "I can't find my bank card.",
    "The weather is lovely today.",
    "My credit card has gone missing.",
    "How do I open a savings account?",
    "She dealt the cards to the players.",
]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="a query, then the sentences to rank")
    parser.add_argument(
        "--model", default=MODEL, help="a model on the hub, or a folder (default: %(default)s)"
    )
    options = parser.parse_args()
    if len(options.sentences) < 2:
        parser.error("give a query and at least one sentence to compare it with")
    with cli.writable_store(None) as store:
        try:
            vectors = nn.pretrained.Embedder(options.model, store=store).embed(options.sentences)
        except ModuleNotFoundError as error:
            parser.error(f'{error}; install it with: pip install "threadgrad[pretrained]"')
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    query, *others = options.sentences
    print(f"cosine similarity to: {query}")
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], others, strict=True), reverse=True):
        print(f"{similarity:7.3f}  {sentence}")


if __name__ == "__main__":
    cli.run(main)
