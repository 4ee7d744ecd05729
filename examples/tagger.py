"""Trains a BiLSTM-CRF part-of-speech tagger from several threads, with word and affix embeddings on disk.

    python examples/tagger.py --train train.conllu --dev dev.conllu --test test.conllu --store tagger.db
    python examples/tagger.py --store tagger.db --predict "Time flies like an arrow ."

The files are CoNLL-U, such as any treebank from https://universaldependencies.org, and the tags are their
UPOS column. The same command resumes a run that was stopped.
"""

import argparse
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

import numpy as np

import ag
import nn
import storage
from common import cli
from common.conllu import Sentence, read_conllu

NOTHING = ""  # The padding key. It reads as zeros, as does a word that training never met.
DIM, HIDDEN, DROPOUT, WORDS_PER_BATCH = 64, 128, 0.3, 400


class Tagger(nn.Module):
    """Huang, Xu and Yu, "Bidirectional LSTM-CRF models for sequence tagging", 2015."""

    def __init__(self, store: storage.Store) -> None:
        tags = store.table("tags")  # Each tag's row holds its number.
        self.tags = sorted(tags, key=lambda tag: tags.get(tag).item())
        self.words = nn.StoredEmbedding(store.table("words"))
        self.affixes = nn.StoredEmbeddingBag(store.table("affixes"), mode="sum")
        self.lstm = nn.LSTM(2 * DIM, HIDDEN, batch_first=True, bidirectional=True)
        self.out = nn.Linear(2 * HIDDEN, len(tags))
        self.crf = nn.CRF(len(tags), batch_first=True)
        nn.attach(self, store)

    def forward(self, words: ag.Node, affixes: ag.Node, lengths: ag.Node) -> ag.Node:
        """Words (batch, steps) and their affixes (batch * steps, n) give scores (batch, steps, tags)."""
        x = ag.cat([self.words(words), self.affixes(affixes).unflatten(0, words.shape)], -1)
        states, _ = self.lstm(ag.dropout(x, DROPOUT), lengths=lengths)
        return self.out(ag.dropout(states, DROPOUT))

    def loss(self, words: ag.Node, affixes: ag.Node, lengths: ag.Node, tags: ag.Node) -> ag.Node:
        return -self.crf(self(words, affixes, lengths), tags, lengths=lengths) / WORDS_PER_BATCH

    def decode(self, words: object, affixes: object, lengths: object) -> np.ndarray:
        g = ag.Graph(training=False, grad=False)
        scores = self(*map(g.constant, (words, affixes, lengths)))
        return self.crf.decode(scores, lengths=lengths).value


def keys_of(word: str) -> list[str]:
    """The word, then its shape ("Win95" has "Aa0"), prefixes and suffixes. These say much of a new word."""
    kinds = "".join("A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in word)
    shape, plain = re.sub(r"(.)\1+", r"\1", kinds), re.sub(r"\d", "0", word.lower())
    prefixes, suffixes = [f"<{word[:n]}" for n in (1, 2, 3, 4)], [f">{plain[-n:]}" for n in (1, 2, 3, 4, 5)]
    return [plain, f"={shape}", *prefixes, *suffixes]


class Corpus:
    """Sentences, in padded batches of similar lengths."""

    def __init__(self, sentences: list[Sentence], tags: list[str]) -> None:
        words = [word for sentence in sentences for word in sentence.words]
        word_ids = {word: k for k, word in enumerate(dict.fromkeys(words))}
        tag_ids = {tag: k for k, tag in enumerate(tags)}
        keys = [keys_of(word) for word in word_ids]
        self.keys = np.array([*keys, [NOTHING] * len(keys[0])], object)  # The last row is for padding.
        seen = Counter(key for word in words for key in keys[word_ids[word]])
        self.rarity = np.array([[2 / (2 + seen[key]) for key in row] for row in self.keys])
        self.words = np.array([word_ids[word] for word in words])
        self.tags = np.array([tag_ids.get(tag, -1) for sentence in sentences for tag in sentence.tags])
        self.lengths = np.array([len(sentence.words) for sentence in sentences])
        self.starts = np.cumsum(self.lengths) - self.lengths

    def batches(self, rng: np.random.Generator | None = None) -> Iterator[tuple[np.ndarray, ...]]:
        """With `rng` they are for training: shuffled, and with keys hidden at times, most of all rare ones."""
        # Blurred lengths mix the batches differently in each epoch.
        order = np.argsort(self.lengths * (rng.uniform(1, 1.2, len(self.lengths)) if rng else 1))
        batch_of = np.cumsum(self.lengths[order]) // WORDS_PER_BATCH
        groups = np.split(order, np.flatnonzero(np.diff(batch_of)) + 1)
        for k in rng.permutation(len(groups)) if rng else range(len(groups)):
            lengths = self.lengths[groups[k]]
            steps = np.arange(lengths.max())
            real = steps < lengths[:, None]
            places = (self.starts[groups[k], None] + steps) * real
            words = np.where(real, self.words[places], -1)
            keys = self.keys[words]
            if rng:  # This teaches the model to tag unknown words (Kiperwasser and Goldberg, 2016).
                keys[rng.random(keys.shape) < 0.1 + self.rarity[words]] = NOTHING
            tags = np.where(real, self.tags[places], -1)
            yield keys[..., 0], keys[..., 1:].reshape(words.size, -1), lengths, tags


def accuracy(model: Tagger, corpus: Corpus) -> float:
    """The share of words with the right tag. Padding is -1 in the corpus and -100 when decoded."""
    return sum((model.decode(*inputs) == tags).sum() for *inputs, tags in corpus.batches()) / len(corpus.tags)


def train(
    store: storage.Store, sentences: list[Sentence], dev: list[Sentence] | None, options: argparse.Namespace
) -> Tagger:
    words, tags = ([x for part in parts for x in part] for parts in zip(*sentences, strict=True))
    print(f"{len(sentences):,} sentences, {len(words):,} words, {len(set(tags))} tags")
    create_tables(store, sorted(set(tags)))
    nn.manual_seed(options.seed)
    model = Tagger(store)
    corpus, dev_corpus = Corpus(sentences, model.tags), dev and Corpus(dev, model.tags)

    def validate(history: nn.History) -> dict[str, float] | None:
        return dev_corpus and {"dev_accuracy": accuracy(model, dev_corpus)}

    def batches(epoch: int) -> Iterator[tuple[np.ndarray, ...]]:
        return corpus.batches(np.random.default_rng([options.seed, epoch]))

    rate = nn.optim.schedules.by_epoch(nn.optim.schedules.linear(options.lr, options.epochs))
    optimizer = nn.optim.Adam(model, lr=rate, clip_grad_norm=1.0)
    trainer = nn.Trainer(model, model.loss, optimizer, store=store, **cli.training(options, words, tags))
    cli.report(trainer.fit(batches, options.epochs, callbacks=[validate]), "sentences")
    return model


def create_tables(store: storage.Store, tags: list[str]) -> None:
    if "tags" not in store:
        store.table("tags", dim=1).put(tags, np.arange(len(tags))[:, None])
    elif new := [tag for tag in tags if tag not in store.table("tags")]:
        raise ValueError(f"{store.path} holds a tagger without the tag {new[0]!r}; choose another --store")
    for name in ("words", "affixes"):
        store.table(name, dim=DIM, padding_key=NOTHING)


def answer(model: Tagger, held_out: dict[str, list[Sentence]], texts: list[str]) -> None:
    for name, sentences in held_out.items():
        print(f"{name} accuracy: {accuracy(model, Corpus(sentences, model.tags)):.4f}")
    for text in texts:
        words = unicodedata.normalize("NFC", text).split()
        keys = np.array([keys_of(word) for word in words], object)
        (tags,) = model.decode(keys[None, :, 0], keys[:, 1:], [len(words)])
        print(*(f"{word}/{model.tags[tag]}" for word, tag in zip(words, tags, strict=True)))


def parse_options() -> argparse.Namespace:
    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    add("--train", metavar="CONLLU", help="sentences to learn from")
    add("--dev", metavar="CONLLU", help="sentences to measure on after each epoch")
    add("--test", metavar="CONLLU", help="sentences to measure on at the end")
    add("--predict", metavar="TEXT", action="append", default=[], help="tag words that are split by spaces")
    cli.add_encoding(parser)
    add("--epochs", type=cli.count, default=10, help="(default: %(default)s)")
    add("--lr", type=cli.positive, default=0.004, help="the first learning rate (default: %(default)s)")
    options = parser.parse_args()
    if not options.train and not (options.store and (options.dev or options.test or options.predict)):
        parser.error(
            "give --train with a CoNLL-U file (https://universaldependencies.org has many), "
            "or the --store of a trained tagger with --test or --predict"
        )
    if not all(map(str.strip, options.predict)):
        parser.error("--predict needs at least one word")
    return options


def main() -> None:
    options = parse_options()
    held_out = {
        name: read_conllu(path, options.encoding)
        for name in ("dev", "test")
        if (path := getattr(options, name))
    }
    if options.train:
        sentences = read_conllu(options.train, options.encoding)
        with cli.writable_store(options.store) as store:
            answer(train(store, sentences, held_out.get("dev"), options), held_out, options.predict)
    else:
        with storage.Store(options.store, readonly=True) as store:
            if "tags" not in store:
                raise ValueError(f"{options.store} holds no tagger; train one with --train")
            answer(Tagger(store), held_out, options.predict)


if __name__ == "__main__":
    cli.run(main)
