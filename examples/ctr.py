"""Predicts clicks from counts and categorical ids, with a table on disk for each field of ids.

    python examples/ctr.py
    python examples/ctr.py train.txt --store clicks.db
    python examples/ctr.py ads.parquet --label-column clicked --count-columns price,age --id-columns 'site_*,user'

The file is streamed, so it may be larger than memory. It is Parquet, or text with tabs, commas, semicolons or bars
between its cells, which may be compressed. If it starts with a 0 or a 1, it has no header. In Criteo's layout it then
has 40 columns: `label`, the counts I1 to I13, and the ids C1 to C26. Ids are any text, and counts and ids may be
empty. With no file, the clicks are synthetic.

A tenth of the rows is held out to test. Rows are shuffled only within windows of 65,536, so a large file must not be
sorted by its label. The same command resumes a run that was stopped.
"""

import argparse
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ag
import nn
import storage
from common import cli
from common.auc import AUC
from common.clicks import ClickLog
from common.made_up_clicks import write_clicks

HIDDEN = 64


class ClickModel(nn.Module):
    """A perceptron on the counts and on a row for each id. An id gets its row when training has seen it twice."""

    def __init__(self, store: storage.Store, log: ClickLog, dim: int) -> None:
        names = [name.lower() for name in log.id_names]
        if store.tables() and set(store.tables()) != set(names):
            raise ValueError(f"the model in {store.path} has other columns of ids; choose another --store")
        tables = [store.table(name, dim, key_type="str", admit_after=2) for name in names]
        self.fields = [nn.StoredEmbedding(table) for table in tables]
        width = len(tables) * dim + 2 * len(log.count_names)
        self.head = nn.Sequential(nn.Linear(width, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))

    def forward(self, ids: ag.Node, counts: ag.Node) -> ag.Node:
        """Strings of shape (batch, fields), and the counts' features, give each row's logit."""
        rows = [field(ids[:, k]) for k, field in enumerate(self.fields)]
        return self.head(ag.cat([*rows, counts], 1))[:, 0]


def features(counts: np.ndarray) -> np.ndarray:
    """Counts have long tails, so the model takes their logarithms, and whether each is missing."""
    logarithms = np.nan_to_num(np.sign(counts) * np.log1p(np.abs(counts)))
    return np.hstack([logarithms / 4, np.isnan(counts)], dtype=np.float32)


def held_out(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Which of the next rows are for testing. With a new `default_rng(0)`, each pass over a file chooses the same."""
    return rng.random(rows) < 0.1


def batches(log: ClickLog, size: int, seed: int, epoch: int | None) -> Iterator[tuple[np.ndarray, ...]]:
    """The training batches of an epoch, or for None the held-out ones."""
    split, order = np.random.default_rng(0), np.random.default_rng([seed, 1 + (epoch or 0)])
    for window in log:
        is_test = held_out(split, len(window.labels))
        rows = np.flatnonzero(is_test) if epoch is None else order.permutation(np.flatnonzero(~is_test))
        for start in range(0, len(rows), size):
            ids, counts, labels = window.take(rows[start : start + size])
            yield ids, features(counts), labels


def train_and_test(log: ClickLog, options: argparse.Namespace) -> None:
    print(
        f"{len(log.count_names)} columns of counts and {len(log.id_names)} of ids: {', '.join(log.id_names)}"
    )
    of_epoch = functools.partial(batches, log, options.batch_size, options.seed)
    with cli.writable_store(options.store) as store:
        nn.manual_seed(options.seed)
        model = ClickModel(store, log, options.dim)

        def loss(ids: ag.Node, counts: ag.Node, labels: ag.Node) -> ag.Node:
            return nn.binary_cross_entropy_with_logits(model(ids, counts), labels)

        optimizer = nn.optim.RowwiseAdagrad(model, lr=options.lr)
        settings = cli.training(options, [*log.fingerprint, str(options.batch_size)])
        trainer = nn.Trainer(model, loss, optimizer, store=store, **settings)
        cli.report(trainer.fit(of_epoch, options.epochs), "rows")

        # `trainer.predict` would hold every output, and the file may be larger than memory.
        predict, auc = ag.compile(model, training=False, grad=False), AUC()
        for ids, counts, labels in of_epoch(None):
            auc.add(predict(ids, counts), labels)
        print(f"{sum(len(field.table) for field in model.fields):,} ids have rows")
        print(f"test AUC: {auc.value():.4f} on {auc.counts.sum():,} rows")


def parse_options() -> argparse.Namespace:
    def columns(text: str) -> list[str]:
        return text.split(",") if text else []

    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    add("clicks", nargs="?", help="a CSV, tab-separated or Parquet file")
    add(
        "--label-column",
        metavar="COLUMN",
        help="a name, or a number from 1 (default: label, click or clicked)",
    )
    add(
        "--count-columns",
        metavar="A,B",
        type=columns,
        help="names, numbers or patterns (default: I1, I2, ...)",
    )
    add("--id-columns", metavar="A,B", type=columns, help="likewise (default: all the others)")
    cli.add_csv_options(parser)
    add("--rows", type=cli.count, default=200_000, help="of the synthetic file (default: 200000)")
    add("--dim", type=cli.count, default=16, help="the floats for each id (default: 16)")
    add("--batch-size", type=cli.count, default=512, help="(default: 512)")
    add("--epochs", type=cli.count, default=1, help="(default: 1)")
    add("--lr", type=cli.positive, default=0.02, help="(default: 0.02)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if options.clicks:
        columns = options.label_column, options.count_columns, options.id_columns
        log = ClickLog(options.clicks, *columns, **cli.csv_options(options))
        return train_and_test(log, options)
    with tempfile.TemporaryDirectory() as folder:
        path, split, best = Path(folder, "clicks.tsv"), np.random.default_rng(0), AUC()
        for logits, labels in write_clicks(path, options.rows):
            is_test = held_out(split, len(labels))
            best.add(logits[is_test], labels[is_test])
        print(f"{options.rows:,} synthetic rows")
        train_and_test(ClickLog(str(path)), options)
        print(f"best possible AUC: {best.value():.4f} by the chances that the labels were drawn with")


if __name__ == "__main__":
    cli.run(main)
