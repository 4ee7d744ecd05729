"""Trains a text classifier from several threads, with its n-gram embeddings on disk.

    python examples/classify.py
    python examples/classify.py --train train.csv --test test.csv --store intents.db
    python examples/classify.py --store intents.db --predict "my card has not arrived"
    mpiexec -n 2 python examples/classify.py --distributed --threads 1 --store shards

A CSV file has the columns `text` and `label` (or `category`). For one without a header, give --no-header and the
columns' numbers. fastText's lines, `__label__a __label__b text`, need no option; a guess is then right if it is
any of a text's labels. Files may be compressed, up to 256 MiB unpacked. With no files, the task is to tell which
package of Python's standard library a line of source comes from.

The same command resumes a run that was stopped. Other texts with the same labels train a stored model further.
"""

import argparse
import math
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator

import numpy as np

import ag
import nn
import storage
from common import cli, stdlib
from common.features import NGrams
from common.labelled import Labelled, each, one_label_each, read_labelled


class Classifier(nn.Module):
    """The mean of a text's n-gram embeddings, then a linear layer (Joulin et al., 2017)."""

    def __init__(self, store: storage.Store) -> None:
        labels = store.table("labels")  # Each label's row holds its class number.
        self.labels = sorted(labels, key=lambda label: labels.get(label).item())
        self.ngrams = nn.StoredEmbeddingBag(store.table("ngrams"), mode="mean")
        self.out = nn.Linear(store.table("ngrams").dim, len(labels))
        nn.attach(self, store)  # The linear layer is kept, and found again, with the rows.

    def forward(self, keys: ag.Node, offsets: ag.Node) -> ag.Node:
        return self.out(self.ngrams(keys, offsets))


def train(
    store: storage.Store, data: Labelled, options: argparse.Namespace, comm: object = None
) -> Classifier:
    texts, labels = one_label_each(data)
    create_tables(store, sorted(set(labels)), options.dim)
    nn.manual_seed(options.seed)
    model = Classifier(store)
    classes = {label: number for number, label in enumerate(model.labels)}
    ngrams, targets = NGrams(texts), np.array([classes[label] for label in labels])

    # A small set needs smaller batches and more passes, to get enough steps.
    batch_size = min(128, max(4, len(texts) // 32))
    epochs = options.epochs or min(30, max(4, math.ceil(80_000 / len(texts))))

    def batches(epoch: int) -> Iterator[tuple[np.ndarray, ...]]:
        rng = np.random.default_rng([options.seed, epoch])
        for which in np.array_split(rng.permutation(len(texts)), math.ceil(len(texts) / batch_size)):
            yield *ngrams.take(which, keep=0.5, seed=rng.integers(2**63)), targets[which]

    def loss(keys: ag.Node, offsets: ag.Node, targets: ag.Node) -> ag.Node:
        return nn.cross_entropy(model(keys, offsets), targets)

    def falling(rate: float) -> object:
        return nn.optim.schedules.by_epoch(nn.optim.schedules.linear(rate * options.lr, epochs))

    optimizer = nn.optim.Combined(
        nn.optim.RowwiseAdagrad(model.ngrams, lr=falling(1.0)), nn.optim.Adam(model.out, lr=falling(0.01))
    )
    trainer = nn.Trainer(
        model, loss, optimizer, store=store, comm=comm, **cli.training(options, texts, labels)
    )
    cli.report(trainer.fit(batches, epochs), "examples")
    return model


def train_on_ranks(data: Labelled, test: Labelled | None, options: argparse.Namespace) -> None:
    """Each rank keeps a shard of the n-grams. `python -m nn.distributed merge` makes one store of them."""
    comm = nn.distributed.world()
    with (
        tempfile.TemporaryDirectory() as folder,
        nn.distributed.Shard(options.store or folder, comm) as store,
    ):
        if "labels" in store:  # Every rank needs them all, but splitting a store deals them out.
            for part in comm.allgather(
                {label: store.table("labels").get(label) for label in store.table("labels")}
            ):
                store.table("labels").put(list(part), list(part.values()))
        model = train(store, data, options, comm)
        with store.serving():
            if comm.rank == 0:
                answer(model, test, options.predict)


def create_tables(store: storage.Store, labels: list[str], dim: int | None) -> None:
    if "labels" not in store:
        if len(labels) < 2:
            raise ValueError(f"every text has the label {labels[0]!r}; a classifier needs two labels or more")
        store.table("labels", dim=1).put(labels, np.arange(len(labels))[:, None])
    elif new := [label for label in labels if label not in store.table("labels")]:
        raise ValueError(f"{store.path} holds a model without the label {new[0]!r}; choose another --store")
    store.table("ngrams", dim=dim if "ngrams" in store else dim or 64)


def probabilities(model: Classifier, texts: list[str]) -> Iterator[np.ndarray]:
    """Each text's probability of each label."""
    ngrams = NGrams(texts)
    for which in np.array_split(np.arange(len(texts)), math.ceil(len(texts) / 512)):
        g = ag.Graph(training=False, grad=False)
        yield from ag.softmax(model(*map(g.constant, ngrams.take(which))), -1).value


def accuracy(model: Classifier, data: Labelled) -> float:
    texts, labels = data
    guesses = (model.labels[row.argmax()] for row in probabilities(model, texts))
    return sum(guess in each(label) for guess, label in zip(guesses, labels, strict=True)) / len(labels)


def answer(model: Classifier, test: Labelled | None, texts: list[str]) -> None:
    if test:
        counts = Counter(one_label_each(test)[1])
        if unknown := counts.keys() - model.labels:
            print(f"test labels that the model never saw: {len(unknown)}, such as {min(unknown)!r}")
        print(f"test accuracy: {accuracy(model, test):.4f}")
        print(f"majority baseline: {max(counts.values()) / len(test[1]):.4f}")
    for row in probabilities(model, texts) if texts else ():
        print(f"{model.labels[row.argmax()]}\t{row.max():.4f}")


def hold_out(data: Labelled) -> tuple[Labelled, Labelled | None]:
    """Splits off every tenth text of each label, so that a rare label keeps all of its texts."""
    parts, seen = (([], []), ([], [])), Counter()
    for text, label in zip(*data, strict=True):
        first = each(label)[0]
        seen[first] += 1
        texts, labels = parts[seen[first] % 10 == 0]
        texts.append(text)
        labels.append(label)
    return parts if len(parts[1][0]) >= 20 else (data, None)  # Fewer would measure nothing.


def read(path: str, options: argparse.Namespace) -> Labelled:
    columns = options.text_column, options.label_column
    return read_labelled(path, *columns, header=not options.no_header, encoding=options.encoding)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    add("--train", metavar="CSV", help="labelled texts to learn from")
    add("--test", metavar="CSV", help="labelled texts to measure on (default: a tenth of --train, held out)")
    add("--predict", metavar="TEXT", action="append", default=[], help="print a text's label and probability")
    add("--text-column", metavar="COLUMN", help="a name, or a number from 1 (default: text)")
    add("--label-column", metavar="COLUMN", help="a name, or a number from 1 (default: label or category)")
    add("--no-header", action="store_true", help="the first line is a row like the others")
    cli.add_encoding(parser)
    add("--epochs", type=cli.count, help="(default: 4 to 30, by the number of texts)")
    add("--dim", type=cli.count, help="the width of an embedding (default: 64)")
    add("--lr", type=cli.positive, default=1.0, help="scales the learning rates (default: 1)")
    add(
        "--distributed", action="store_true", help="train on all the ranks of mpiexec, with --store in shards"
    )
    options = parser.parse_args(arguments)
    if options.distributed and (options.predict or options.test) and not options.train:
        parser.error(
            "--distributed is for training; to answer from shards, use python -m nn.distributed merge"
        )
    if (options.predict or options.test) and not (options.train or options.store):
        parser.error("--predict and --test need a model: give --store with a trained one, or --train")
    return options


def main() -> None:
    options = parse_options()
    if options.distributed and nn.distributed.world().rank > 0:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (rank 0 speaks for all)
    test = read(options.test, options) if options.test else None
    if not options.train and (test or options.predict):
        with storage.Store(options.store, readonly=True) as store:
            if "labels" not in store:
                raise ValueError(f"{options.store} holds no classifier; train one with --train")
            return answer(Classifier(store), test, options.predict)

    if options.train:
        data = read(options.train, options)
        data, test = (data, test) if test else hold_out(data)
    else:
        print("task: which package of the standard library is a line from? Tested on other files.")
        data, test = stdlib.labelled_lines()
    labels = set(one_label_each(data)[1])
    print(f"{len(data[0]):,} texts with {len(labels)} labels, and {len(test[0]) if test else 0:,} to test")
    if options.distributed:
        return train_on_ranks(data, test, options)
    with cli.writable_store(options.store) as store:
        answer(train(store, data, options), test, options.predict)


if __name__ == "__main__":
    cli.run(main)
