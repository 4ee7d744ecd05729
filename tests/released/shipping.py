"""Writes what serving needs in today's formats: `python -m tests.released.shipping shipping-N`.

That is a store with a history, an int8 snapshot of it, and a file of changes. Run it once for each new format of
any of them, and never again for an old one.
"""

import sys
from pathlib import Path

import numpy as np

import nn
import storage
from tests.released.make import IDS, model_on, train


def served(store):
    """Everything that a copy for serving holds, as arrays by name."""
    nn.attach(model := model_on(store), store)
    found = {name: x for name, x in model.state_dict().items() if not name.endswith("_version")}
    for table in map(store.table, store.tables()):
        keys = sorted(table)
        parts = {"keys": np.array(keys), "rows": table.get(keys), "counts": table.counts(keys)}
        found |= {f"{table.name}:{part}": array for part, array in parts.items()}
    return found


if __name__ == "__main__":
    folder = Path(__file__).parent / sys.argv[1]
    folder.mkdir()
    nn.manual_seed(0)
    with storage.Store(folder / "source") as store:
        store.table("ids", 3).put([*IDS, 5], np.arange(15).reshape(5, 3))
        store.table("gone", 1)
        train(model := model_on(store), store, 1)
        since = store.snapshot(folder / "int8", dtype="int8", state=False)
        store.table("ids").delete([5])
        store.table("words").delete([""])
        store.delete_table("gone")
        train(model, store, 2)
        store.export_changes(folder / "changes", since)
        store.snapshot(folder / "work", dtype="int8")
        store.compact()
    for name, expected in (("int8", "before.npz"), ("work", "after.npz")):
        with storage.Store(folder / name, readonly=True) as store:
            np.savez_compressed(folder / expected, **served(store))
    for path in [*folder.glob("*/lock.mdb"), folder / "work" / "data.mdb"]:
        path.unlink()
    (folder / "work").rmdir()
