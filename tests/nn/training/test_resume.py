import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nn
import storage
from nn.training import trainer as trainer_module
from tests.nn.training.models import assert_same, contents, linear, regression
from tests.nn.training.resumable import BATCHES, EPOCHS, train


def outcome(path, **options):
    """Finishes the run, and gives all that it leaves but the timings."""
    with storage.Store(path) as store:
        history = train(store, **options)
    with storage.Store(path, readonly=True) as store:
        return contents(store) | {name: history[name] for name in set(history.keys()) - {"seconds"}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(tmp_path_factory.mktemp("unbroken"))


def committed_steps(path):
    with storage.Store(path, readonly=True) as store:
        return int(contents(store)["days.weight:row_steps"].max())


def test_more_epochs_go_on_from_the_last(tmp_path, unbroken):
    outcome(tmp_path, epochs=1)
    assert_same(outcome(tmp_path, seed=5), unbroken)


def test_a_run_that_is_killed_at_random_ends_with_the_same_bits(tmp_path, unbroken, rng):
    steps = []
    for batch in (rng.integers(16, 22), rng.integers(55, 61), rng.integers(94, 100)):
        arguments = map(str, (tmp_path, batch, int(signal.SIGKILL), rng.uniform(0, 0.01)))
        command = [sys.executable, "-m", "tests.nn.training.resumable", *arguments]
        assert (
            subprocess.run(command, cwd=Path(__file__).parents[3], timeout=300).returncode == -signal.SIGKILL
        )
        steps.append(committed_steps(tmp_path))
    assert 0 < steps[0] < steps[1] < steps[2] < unbroken["steps"][-1]
    assert_same(outcome(tmp_path), unbroken)


@pytest.fixture
def ctrl_c():
    """Sends a real SIGINT from a worker, and returns once the trainer has asked the workers to stop."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    made = []

    class Watched(trainer_module.Workers):
        def __enter__(self):
            made.append(self)
            return super().__enter__()

    def press():
        os.kill(os.getpid(), signal.SIGINT)
        while not made[-1].stopping:
            os.sched_yield()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer_module, "Workers", Watched)
        yield press
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_ctrl_c_stops_within_a_step_and_leaves_a_store_that_resumes(tmp_path, unbroken, ctrl_c, mode):
    read = []

    def on_batch(count):
        read.append(count)
        if count == 50:
            ctrl_c()

    with pytest.raises(KeyboardInterrupt), storage.Store(tmp_path) as store:
        train(store, on_batch, mode=mode)
    assert 50 <= read[-1] < 54 and committed_steps(tmp_path) > unbroken["steps"][0]
    resumed = outcome(tmp_path, mode=mode)
    assert resumed["examples"] == [8 * BATCHES] * EPOCHS
    if mode == "sync":
        assert_same(resumed, unbroken)


@pytest.mark.parametrize("store_survives", [False, True])
def test_a_run_resumes_after_an_exception(tmp_path, unbroken, store_survives):
    store = storage.Store(tmp_path)
    with pytest.raises(ZeroDivisionError):
        train(store, lambda count: 1 / (count - 63), commit_every=3)
    store.__exit__(None if store_survives else ZeroDivisionError, None, None)
    assert_same(outcome(tmp_path), unbroken)


def test_commits_come_at_the_chosen_interval(tmp_path, monkeypatch):
    with storage.Store(tmp_path) as store:
        model, loss = linear()
        optimizer, commits = nn.optim.SGD(model, lr=0.1), []
        monkeypatch.setattr(store, "commit", lambda: commits.append(optimizer.steps))
        nn.Trainer(model, loss, optimizer, store=store, commit_every=4, progress=False).fit(
            [regression()] * 10
        )
    assert commits == [4, 8, 10]


def test_a_finished_run_says_so_and_a_new_name_keeps_the_weights(tmp_path, capsys):
    def fit(run):
        with storage.Store(tmp_path) as store:
            model, loss = linear()
            trainer = nn.Trainer(
                model, loss, nn.optim.SGD(model, lr=0.1), store=store, run=run, progress=False
            )
            return trainer.fit([regression()], 2), model.weight.value.tolist()

    first, weights = fit("a")
    assert not capsys.readouterr().err
    again, same_weights = fit("a")
    assert "Run 'a' has finished, after epoch 2" in capsys.readouterr().err
    assert again.epochs == first.epochs and same_weights == weights
    second, _ = fit("b")
    assert second["epoch"] == [1, 2] and second["loss"][0] < first["loss"][-1]


def test_a_read_only_store_evaluates_but_does_not_train(tmp_path):
    def trainer_on(store):
        model, loss = linear()
        return nn.Trainer(model, loss, nn.optim.SGD(model, lr=0.1), store=store, progress=False)

    with storage.Store(tmp_path) as store:
        history = trainer_on(store).fit([regression()], validation=[regression()])
    with storage.Store(tmp_path, readonly=True) as store:
        trainer = trainer_on(store)
        assert [trainer.evaluate([regression()])["loss"]] == history["val_loss"]
        with pytest.raises(ValueError, match="read-only"):
            trainer.fit([regression()])
