"""Trains word vectors on any text, by skip-gram with negative sampling (Mikolov et al., 2013).

    python examples/word2vec.py
    python examples/word2vec.py book.txt --store book.db --export book.vec --nearest whale

With no file, the text is the source of Python's standard library. gensim opens the export with
`KeyedVectors.load_word2vec_format("book.vec")`. The same command resumes a run that was stopped.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ag
import nn
import storage
from common import cli, stdlib
from common.corpus import read_words
from common.text import fold, open_text

SPAN = 32  # Words of running text in one example.
NOISE = 16  # Noise words that a span shares.
SPANS = 32  # Examples in a batch.
NEGATIVES = 5  # How much the noise weighs, against the true neighbours.


class SkipGram(nn.Module):
    """The tables are keyed by the words themselves."""

    def __init__(self, store: storage.Store, dim: int | None) -> None:
        vectors = store.table("vectors", dim=dim if "vectors" in store else dim or 100)
        self.vectors = nn.StoredEmbedding(vectors)
        self.contexts = nn.StoredEmbedding(store.table("contexts", dim=vectors.dim, init="zeros"))

    def forward(self, words: ag.Node, candidates: ag.Node) -> ag.Node:
        """How likely each candidate is near each word: (batch, n) and (batch, m) give (batch, n, m)."""
        return self.vectors(words) @ self.contexts(candidates).transpose(1, 2)


def pair_weights(window: int) -> tuple[np.ndarray, np.ndarray]:
    """The target and the weight of each pair of a span's word with the span's words and then its noise.

    Scoring a whole span at once is one small matrix product, and looks each word up twice in all.
    """
    distance = abs(np.arange(SPAN)[:, None] - np.arange(SPAN))
    near = np.clip(window + 1 - distance, 0, None) / window * (distance > 0)  # Closer pairs count more.
    noise = near.sum(axis=1, keepdims=True).repeat(NOISE, axis=1) * NEGATIVES / NOISE
    targets = np.hstack([np.ones_like(near), np.zeros_like(noise)], dtype=np.float32)
    return np.tile(targets, (SPANS, 1, 1)), np.hstack([near, noise], dtype=np.float32)


def thinned(text: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The text without most occurrences of its commonest words, which say little about their neighbours."""
    counts = np.bincount(text)
    keep = np.sqrt(max(len(text) / 1000, 50) / counts.clip(1)).astype(np.float32)
    return text[rng.random(len(text), np.float32) < keep[text]]


def train(store: storage.Store, words: np.ndarray, text: np.ndarray, options: argparse.Namespace) -> SkipGram:
    model = SkipGram(store, options.dim)
    targets, weights = pair_weights(options.window)
    noise_bounds = np.cumsum(np.bincount(text) ** 0.75)

    def batches(epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng([options.seed, epoch])
        stream = thinned(text, rng)
        starts = rng.permutation(np.arange(0, len(stream), SPAN) + rng.integers(SPAN))
        for first in np.resize(starts, (-(-len(starts) // SPANS), SPANS, 1)):
            spans = stream.take(first + np.arange(SPAN), mode="wrap")
            noise = noise_bounds.searchsorted(rng.random((SPANS, NOISE)) * noise_bounds[-1])
            yield words[spans], words[np.hstack([spans, noise])]

    def loss(spans: ag.Node, candidates: ag.Node) -> ag.Node:
        return nn.binary_cross_entropy_with_logits(model(spans, candidates), targets, weights)

    falling = nn.optim.schedules.by_epoch(nn.optim.schedules.linear(options.lr, options.epochs))
    optimizer = nn.optim.RowwiseAdagrad(model, lr=falling)
    trainer = nn.Trainer(model, loss, optimizer, store=store, **cli.training(options, words, text))
    cli.report(trainer.fit(batches, options.epochs), "words", per_example=SPAN)
    return model


def neighbour_accuracy(model: SkipGram, words: np.ndarray, text: np.ndarray) -> float:
    """How often the next word outscores nine others drawn from the same text. Guessing gives a tenth."""
    rng = np.random.default_rng(0)
    text = thinned(text, rng)
    places = rng.integers(len(text) - 1, size=(5000, 10))
    g = ag.Graph(training=False, grad=False)
    scores = model(g.constant(words[text[places[:, :1]]]), g.constant(words[text[places + 1]])).value[:, 0]
    best = scores == scores.max(axis=1, keepdims=True)
    return float(np.mean(best[:, 0] / best.sum(axis=1)))  # A tie is shared.


def parse_options() -> argparse.Namespace:
    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    add("text", nargs="?", help="a text file, with spaces between its words")
    cli.add_encoding(parser)
    add("--export", metavar="FILE", help="write the vectors in the format that the suffix names")
    add("--nearest", metavar="WORD", action="append", help="print the words most like this one")
    add("--dim", type=cli.count, help="the width of a vector (default: 100)")
    add("--window", type=cli.count, default=5, help="how far a neighbour may be (default: 5)")
    add("--min-count", type=cli.count, default=5, help="leave out rarer words (default: 5)")
    add("--epochs", type=cli.count, default=5, help="(default: 5)")
    add("--lr", type=cli.positive, default=0.1, help="(default: 0.1)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if options.export:  # Say so now, not after the training.
        if not (folder := Path(options.export).resolve().parent).is_dir():
            raise ValueError(f"there is no folder {folder} to export into")
        if options.text and Path(options.export).resolve() == Path(options.text).resolve():
            raise ValueError(f"--export {options.export} would overwrite the text")
        with tempfile.TemporaryDirectory() as folder, cli.writable_store(None) as store:
            store.table("trial", 1).put("word", [0])
            storage.export_vectors(store.table("trial"), Path(folder, Path(options.export).name))
    if options.text:
        with open_text(options.text, options.encoding) as file:
            words, text = read_words(iter(lambda: file.read(1 << 20), ""), options.min_count)
    else:
        paths = [path for package in stdlib.source_files().values() for path in package]
        words, text = read_words(map(stdlib.read, paths), options.min_count)
    if len(text) < 200 or len(words) < 2:
        raise ValueError(
            f"too little text: {len(text)} words, of {len(words)} kinds that each come --min-count "
            f"{options.min_count} times; at least 200 words of 2 kinds are needed"
        )
    print(f"{len(text):,} words, {len(words):,} distinct")
    stretch = min(1000, len(text) // 20)
    held_out = np.arange(len(text), dtype=np.uint32) // stretch % 20 == 19  # Every twentieth stretch.

    with cli.writable_store(options.store) as store:
        model = train(store, words, text[~held_out], options)
        print(f"next word among 10, on held-out text: {neighbour_accuracy(model, words, text[held_out]):.4f}")
        print("chance baseline: 0.1000")
        vectors = store.table("vectors")
        for word in map(fold, options.nearest or ([] if options.text else ["socket", "float", "thread"])):
            similar = [other for other, _ in vectors.nearest(word, 8)] if word in vectors else ["(unknown)"]
            print(f"{word}: {' '.join(similar)}")
        if options.export:
            print(f"{storage.export_vectors(vectors, options.export):,} vectors written to {options.export}")


if __name__ == "__main__":
    cli.run(main)
