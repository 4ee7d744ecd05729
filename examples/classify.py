"""The command line of `nn.text.TextClassifier`, which trains from several threads with its embeddings on disk.

    python examples/classify.py
    python examples/classify.py --train train.csv --test test.csv --store intents.db
    python examples/classify.py --store intents.db --predict "my card has not arrived"
    mpiexec -n 2 python examples/classify.py --distributed --threads 1 --store shards

A CSV file has the columns `text` and `label` (or `category`). Columns may also be chosen by number, with --header or
--no-header. fastText's lines, `__label__a __label__b text`, need no option. If texts have several labels, each label
gets a probability of its own, and the best guess is right if it is any of a text's labels. Files may be larger than
memory, or compressed, up to 256 MiB unpacked.

With no files, the task is to tell which package of Python's standard library a line of source comes from.

The same command resumes a run that was stopped. Other texts with the same labels train a stored model further.
"""

import argparse
import itertools
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import nn
import storage
from common import cli, stdlib, text
from nn.text import TextClassifier

Row = tuple[Any, ...]  # A text, its label or a tuple of labels, and perhaps a weight.

SETTINGS = ("dim", "epochs", "lr", "word_ngrams", "char_ngrams", "threads", "mode", "seed")
MOST_HELD_OUT = 10_000


def train(
    store: storage.Store, data: Iterable[Row], options: argparse.Namespace, comm: object = None
) -> TextClassifier:
    model = TextClassifier(**{name: getattr(options, name) for name in SETTINGS}, progress=not options.quiet)
    cli.report(model.fit(data, store=store, comm=comm).history_, "examples")
    return model


def train_on_ranks(data: Iterable[Row], test: list[Row], options: argparse.Namespace) -> None:
    """Each rank keeps a shard of the n-grams. `python -m nn.distributed merge` makes one store of them."""
    comm = nn.distributed.world()
    with (
        tempfile.TemporaryDirectory() as folder,
        nn.distributed.Shard(options.store or folder, comm) as store,
    ):
        model = train(store, data, options, comm)
        with store.serving():
            if comm.rank == 0:
                answer(model, test, options)


def labels_of(row: Row) -> tuple[str, ...]:
    return (row[1],) if isinstance(row[1], str) else row[1]


def accuracy(model: TextClassifier, rows: list[Row]) -> float:
    guesses = model.top_labels([row[0] for row in rows], k=1)
    return sum(str(best[0][0]) in labels_of(row) for best, row in zip(guesses, rows, strict=True)) / len(rows)


def answer(model: TextClassifier, test: list[Row], options: argparse.Namespace) -> None:
    if test:
        counts = Counter(label for row in test for label in labels_of(row))
        if unknown := counts.keys() - map(str, model.classes_):
            print(f"test labels that the model never saw: {len(unknown)}, such as {min(unknown)!r}")
        print(f"test accuracy: {accuracy(model, test):.4f}")
        print(f"majority baseline: {max(counts.values(), default=0) / len(test):.4f}")
    most = options.top or (None if options.threshold else 1)
    for best in model.top_labels(options.predict, most, options.threshold):
        print(*(f"{label}\t{probability:.4f}" for label, probability in best), sep="\t")


def hold_out(rows: Iterable[Row], test: list[Row]) -> Iterator[Row]:
    """Moves every tenth text of each label to `test`, so that a rare label keeps all of its texts.

    From a large file it takes every twentieth, then every fortieth and so on, so that `test` stays small.
    """
    seen, every, held = Counter(), 10, []
    for row in rows:
        first = labels_of(row)[:1]
        seen[first] += 1
        if seen[first] % every:
            yield row
            continue
        held.append((seen[first], row))
        if len(held) > MOST_HELD_OUT:
            every *= 2
            yield from (each for number, each in held if number % every)
            held = [(number, each) for number, each in held if not number % every]
    if len(held) < 20:  # So few would measure nothing.
        yield from (row for _, row in held)
    else:
        test.extend(row for _, row in held)


def counted(rows: Iterable[Row], test: list[Row]) -> Iterator[Row]:
    """Says how many there were, once they have been read."""
    count, labels = 0, set()
    for row in rows:
        count += 1
        labels.update(labels_of(row))
        yield row
    print(f"{count:,} texts with {len(labels)} labels, and {len(test):,} to test")


def read(path: str, options: argparse.Namespace, weight_column: str | None = None) -> Iterator[Row]:
    """The first rows are read now, so that a wrong file or column is refused before a store is made."""
    names = "text_column", "label_column", "label_separator", "label_case"
    chosen = {name: getattr(options, name) for name in names} | cli.csv_options(options)
    rows = storage.read_labelled(
        path, weight_column=weight_column, max_unpacked=text.MAX_UNPACKED_BYTES, **chosen
    )
    return itertools.chain([next(rows)], rows)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    add("--train", metavar="CSV", help="labelled texts to learn from")
    add("--test", metavar="CSV", help="labelled texts to measure on (default: a tenth of --train, held out)")
    add("--predict", metavar="TEXT", action="append", default=[], help="print a text's label and probability")
    add("--top", metavar="K", type=cli.count, help="print a text's K best labels")
    add("--threshold", metavar="P", type=float, default=0.0, help="print the labels that are so probable")
    add("--text-column", metavar="COLUMN", help="a name, or a number from 1 (default: text)")
    add("--label-column", metavar="COLUMN", help="a name, or a number from 1 (default: label or category)")
    add("--weight-column", metavar="COLUMN", help="how much each text of --train counts")
    add("--label-separator", metavar="MARK", help="what stands between several labels in a cell")
    add("--label-case", choices=("keep", "fold"), help="for labels that differ only in case")
    cli.add_csv_options(parser)
    add("--epochs", type=cli.count, help="(default: 4 to 30, by the number of texts)")
    add("--dim", type=cli.count, help="the width of an embedding (default: 64)")
    add("--lr", type=cli.positive, default=1.0, help="scales the learning rates (default: 1)")
    add("--word-ngrams", metavar="N", type=cli.count, help="the most words in an n-gram (default: 2)")
    add("--char-ngrams", metavar=("MIN", "MAX"), nargs=2, type=cli.whole, help="(default: by the script)")
    add(
        "--distributed", action="store_true", help="train on all the ranks of mpiexec, with --store in shards"
    )
    options = parser.parse_args(arguments)
    if not 0 <= options.threshold <= 1:
        parser.error("--threshold must be from 0 to 1")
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
    test = list(read(options.test, options)) if options.test else []
    if not options.train and (test or options.predict):
        return answer(TextClassifier.load(options.store), test, options)

    if options.train:
        data = read(options.train, options, options.weight_column)
        data = data if test else hold_out(data, test)
    else:
        print("task: which package of the standard library is a line from? Tested on other files.")
        data, test = (list(zip(*part, strict=True)) for part in stdlib.labelled_lines())
    if options.distributed:
        return train_on_ranks(counted(data, test), test, options)
    with cli.writable_store(options.store) as store:
        answer(train(store, counted(data, test), options), test, options)


if __name__ == "__main__":
    cli.run(main)
