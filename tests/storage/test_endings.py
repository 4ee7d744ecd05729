"""A store that is not closed, or whose folder is gone, loses nothing without an error."""

import gc
import shutil
import subprocess
import sys

import numpy as np
import pytest

import ag
import nn
from storage import Store, StoreError
from tests.storage.helpers import contents, in_child

WRITE = "import storage\ndef write():\n    global s\n    s = storage.Store('db')\n    s.table('t', 1).put(1, [2.0])\n"
IN_A_PROCESS = (
    "import multiprocessing\ndef work():\n    write()\n    {1}\nif __name__ == '__main__':\n"
    "    p = multiprocessing.get_context('{0}').Process(target=work)\n"
    "    p.start()\n    p.join()\n    raise SystemExit(p.exitcode)"
)


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("1 / 0", 1)], ids=["clean", "failed"])
@pytest.mark.parametrize("child", [None, "fork", "spawn"])
def test_the_end_of_a_program_commits_unless_it_has_failed(tmp_path, child, ending, status):
    body = IN_A_PROCESS.format(child, ending) if child else f"write()\n{ending}"
    program = tmp_path / "program.py"
    program.write_text(f"{WRITE}import os\nos.chdir({str(tmp_path)!r})\n{body}")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    with Store(tmp_path / "db", readonly=True) as store:
        assert store.tables() == [] if status else contents(store.table("t")) == {1: [2]}


@pytest.mark.parametrize("opened", ["write()", "pass"], ids=["before the end", "in the handler"])
def test_rows_put_by_a_handler_that_runs_after_the_librarys_are_committed(tmp_path, opened):
    handler = (
        "import atexit\natexit.register(lambda: (s or write(), s.table('t', 1).put(2, [3.0])))\ns = None\n"
    )
    program = f"{handler}{WRITE}import os\nos.chdir({str(tmp_path)!r})\n{opened}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    with Store(tmp_path / "db", readonly=True) as store:
        assert contents(store.table("t")) == {1: [2], 2: [3]}


def test_a_last_commit_that_fails_gives_a_status(tmp_path):
    program = f"import os, resource, signal\nos.chdir({str(tmp_path)!r})\nwrite()\n"
    program += (
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\nresource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    )
    done = subprocess.run([sys.executable, "-c", WRITE + program], capture_output=True, text=True)
    assert done.returncode == 1 and "last changes to the store" in done.stderr


def test_a_store_that_is_dropped_with_its_model_commits_rows_and_weights(tmp_path):
    def build(store):
        model = nn.Sequential(nn.StoredEmbedding(store.table("t", 2)), nn.Linear(2, 1))
        nn.attach(model, store)
        return model

    def train():
        model = build(Store(tmp_path, cache_bytes=4096))
        optimizer = nn.optim.SGD(model, lr=0.1)
        for _ in range(2):
            g = ag.Graph()
            g.backward(model(g.constant(np.arange(300))).mean())
            optimizer.step()
        return contents(model[0].table), model[1].weight.value.copy()

    rows, weight = train()
    gc.collect()
    with Store(tmp_path) as store:
        model = build(store)
        assert contents(model[0].table) == rows and (model[1].weight.value == weight).all()


@pytest.mark.parametrize("action", ["commit", "close"])
def test_a_commit_into_a_removed_folder_raises_and_can_be_saved(tmp_path, action):
    with Store(tmp_path / "db") as store:
        store.table("t", 1).put(1, [2.0])
        shutil.rmtree(tmp_path / "db")
        with pytest.raises(StoreError, match=r"removed.*store.snapshot\(new_path\)"):
            getattr(store, action)()
        store.snapshot(tmp_path / "saved")
    with Store(tmp_path / "saved", readonly=True) as saved:
        assert contents(saved.table("t")) == {1: [2]}


def test_a_forked_layer_does_not_answer_from_older_rows(tmp_path):
    def child():
        with pytest.raises(StoreError, match=r"call commit\(\) before the fork"):
            look_up(1)
        store.refresh()
        return look_up(1).tolist()

    with Store(tmp_path) as store:
        (table := store.table("t", 1)).put(1, [1.0])
        look_up = ag.compile(nn.StoredEmbedding(table), training=False, grad=False)
        store.commit()
        table.put(1, [2.0])
        assert look_up(1) == [2] and in_child(child) == [1]
        store.commit()
        assert in_child(lambda: look_up(1).tolist()) == [2]
