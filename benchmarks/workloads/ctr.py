"""A click-through model with many small tables: training it, and looking up one example."""

import contextlib
import itertools
import tempfile
from pathlib import Path

import numpy as np

import ag
import nn
import storage
from benchmarks import fbgemm
from benchmarks.harness import compare, workload
from benchmarks.steps import check, our_step, with_state
from benchmarks.workloads.bag import zipf_keys

FIELDS, DIM, BATCH, HIDDEN = 26, 16, 512, 64
FEWEST_ROWS, MOST_ROWS = 40, 400_000
BATCHES = 500


class Fields(nn.Module):
    """Keys of shape (batch, fields), or a dict of columns, give (batch, fields * dim)."""

    def __init__(self, tables):
        self.embeddings = [nn.StoredEmbedding(table) for table in tables]

    def forward(self, ids):
        columns = ids.values() if isinstance(ids, dict) else [ids[:, k] for k in range(ids.shape[1])]
        return ag.cat([embedding(keys) for embedding, keys in zip(self.embeddings, columns, strict=True)], 1)


def make_values(fields, dim):
    rng = np.random.default_rng(1)
    sizes = np.geomspace(FEWEST_ROWS, MOST_ROWS, fields).round().astype(int)
    return [rng.standard_normal((rows, dim), np.float32) for rows in sizes]


def make_batches(values, batch, count):
    rng = np.random.default_rng(0)
    ids = np.stack([zipf_keys(rng, len(rows), (count, batch)) for rows in values], axis=-1)
    return list(zip(ids, rng.integers(2, size=(count, batch, 1)).astype(np.float32), strict=True))


def stored_tables(store, values, keys_of=lambda numbers: numbers):
    tables = [store.table(f"field-{k}", rows.shape[1]) for k, rows in enumerate(values)]
    for table, rows in zip(tables, values, strict=True):
        table.put(keys_of(np.arange(len(rows))), rows)
    store.commit()
    return tables


def make_head(library, width):
    return library.Sequential(library.Linear(width, HIDDEN), library.ReLU(), library.Linear(HIDDEN, 1))


def stored_model(tables):
    """The model, its loss and its optimizers."""
    nn.manual_seed(0)
    model = nn.Sequential(Fields(tables), make_head(nn, sum(table.dim for table in tables)))
    nn.attach(model, tables[0].store)

    def loss(ids, labels):
        return nn.binary_cross_entropy_with_logits(model(ids), labels)

    return model, loss, fbgemm.our_optimizers(model[0], model[1])


def race(name, fields, dim, batch):
    import torch

    values = make_values(fields, dim)
    their_tables = fbgemm.their_tables(values)
    batches = make_batches(values, batch, BATCHES)
    offsets = np.arange(fields * batch + 1)
    their_batches = [(ids.T.ravel(), offsets, labels) for ids, labels in batches]  # Laid out ahead of time.
    with tempfile.TemporaryDirectory() as folder, storage.Store(Path(folder, "db")) as store:
        tables = stored_tables(store, values)
        model, loss, optimizers = stored_model(tables)
        head = with_state(make_head(torch.nn, fields * dim), model[1].state_dict())
        criterion = torch.nn.functional.binary_cross_entropy_with_logits
        theirs = fbgemm.their_step(their_tables, head, criterion, their_batches)
        ours = our_step(model, loss, batches, *optimizers)
        fbgemm.check_training(ours, theirs, tables, their_tables)
        return compare(name, ours, theirs, peer="FBGEMM in memory", required=2.5, goal=4, seconds=0.5)


@workload
def ctr():
    yield race("ctr", FIELDS, DIM, BATCH)
    yield race("  21 x 20, batch 400", 21, 20, 400)


def hex_ids(numbers):
    """Eight characters for each number, as in Criteo's logs."""
    digits = (numbers[..., None] * 2_654_435_761 >> np.arange(0, 32, 4)) & 15
    return np.array(list("0123456789abcdef"))[digits].view("U8")[..., 0]


def race_strings(name, fields, dim, batch, form=lambda ids: ids):
    """Both sides get their ids in the same `form`."""
    values = make_values(fields, dim)
    batches, steps = make_batches(values, batch, BATCHES), []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for number, keys_of in enumerate([hex_ids, lambda numbers: numbers]):
            store = stack.enter_context(storage.Store(Path(folder, str(number))))
            model, loss, optimizers = stored_model(stored_tables(store, values, keys_of))
            steps.append(our_step(model, loss, [(form(keys_of(ids)), y) for ids, y in batches], *optimizers))
        check(*steps, 1e-6)
        return compare(name, *steps, peer="integer keys", required=0.65, goal=0.85, seconds=0.5)


@workload
def ctr_strings():
    import pyarrow

    def columns(ids):
        return {f"field-{k}": pyarrow.array(column.tolist()) for k, column in enumerate(ids.T)}

    yield race_strings("ctr-strings", FIELDS, DIM, BATCH)
    yield race_strings("  21 x 20, batch 400", 21, 20, 400)
    yield race_strings("  Arrow columns", FIELDS, DIM, BATCH, columns)


@workload
def request():
    import torch

    values = make_values(FIELDS, DIM)
    examples = [ids for ids, _ in make_batches(values, 1, 20 * BATCHES)]
    our_examples, their_examples = itertools.cycle(examples), itertools.cycle(map(torch.tensor, examples))
    weights = list(map(torch.from_numpy, values))

    def theirs():  # This is what 26 `Embedding` modules do, without the cost of calling a module.
        return torch.cat(list(map(torch.embedding, weights, next(their_examples).unbind(1))), 1)

    with tempfile.TemporaryDirectory() as folder:
        with storage.Store(Path(folder, "db")) as store:
            names = [table.name for table in stored_tables(store, values)]
        with storage.Store(Path(folder, "db"), readonly=True) as store, torch.inference_mode():
            lookup = ag.compile(Fields([store.table(name) for name in names]), training=False, grad=False)

            def ours():
                return lookup(next(our_examples))

            for _ in examples:
                np.testing.assert_array_equal(ours(), theirs())
            yield compare("request", ours, theirs, peer="PyTorch in memory", required=3, goal=10)
