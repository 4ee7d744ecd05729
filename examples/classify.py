"""The command line of `nn.text.TextClassifier`, which trains from several threads with its embeddings on disk.

    python examples/classify.py
    python examples/classify.py --train train.csv --test test.csv --store intents.db
    python examples/classify.py --store intents.db --predict "my card has not arrived"
    mpiexec -n 2 python examples/classify.py --distributed --threads 1 --store shards

A CSV file has the columns `text` and `label` (or `category`). Columns may also be chosen by number, with --header or
--no-header. fastText's lines, `__label__a __label__b text`, need no option; a guess is then right if it is
any of a text's labels. Files may be compressed, up to 256 MiB unpacked. With no files, the task is to tell which
package of Python's standard library a line of source comes from.

The same command resumes a run that was stopped. Other texts with the same labels train a stored model further.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter

import nn
import storage
from common import cli, stdlib
from common.labelled import Labelled, each, one_label_each, read_labelled
from nn.text import TextClassifier


def train(
    store: storage.Store, data: Labelled, options: argparse.Namespace, comm: object = None
) -> TextClassifier:
    settings = {name: getattr(options, name) for name in ("dim", "epochs", "lr", "threads", "mode", "seed")}
    model = TextClassifier(**settings, progress=not options.quiet)
    cli.report(model.fit(*one_label_each(data), store=store, comm=comm).history_, "examples")
    return model


def train_on_ranks(data: Labelled, test: Labelled | None, options: argparse.Namespace) -> None:
    """Each rank keeps a shard of the n-grams. `python -m nn.distributed merge` makes one store of them."""
    comm = nn.distributed.world()
    with (
        tempfile.TemporaryDirectory() as folder,
        nn.distributed.Shard(options.store or folder, comm) as store,
    ):
        model = train(store, data, options, comm)
        with store.serving():
            if comm.rank == 0:
                answer(model, test, options.predict)


def accuracy(model: TextClassifier, data: Labelled) -> float:
    texts, labels = data
    guesses = map(str, model.predict(texts))
    return sum(guess in each(label) for guess, label in zip(guesses, labels, strict=True)) / len(labels)


def answer(model: TextClassifier, test: Labelled | None, texts: list[str]) -> None:
    if test:
        counts = Counter(one_label_each(test)[1])
        if unknown := counts.keys() - map(str, model.classes_):
            print(f"test labels that the model never saw: {len(unknown)}, such as {min(unknown)!r}")
        print(f"test accuracy: {accuracy(model, test):.4f}")
        print(f"majority baseline: {max(counts.values()) / len(test[1]):.4f}")
    for row in model.predict_proba(texts):
        print(f"{model.classes_[row.argmax()]}\t{row.max():.4f}")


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
    return read_labelled(path, *columns, label_case=options.label_case, **cli.csv_options(options))


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    add("--train", metavar="CSV", help="labelled texts to learn from")
    add("--test", metavar="CSV", help="labelled texts to measure on (default: a tenth of --train, held out)")
    add("--predict", metavar="TEXT", action="append", default=[], help="print a text's label and probability")
    add("--text-column", metavar="COLUMN", help="a name, or a number from 1 (default: text)")
    add("--label-column", metavar="COLUMN", help="a name, or a number from 1 (default: label or category)")
    add("--label-case", choices=("keep", "fold"), help="for labels that differ only in case")
    cli.add_csv_options(parser)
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
        return answer(TextClassifier.load(options.store), test, options.predict)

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
