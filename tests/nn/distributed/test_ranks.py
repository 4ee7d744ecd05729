"""Under a real mpiexec. Starting a job is slow, so each does many things."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nn
import storage
from ag.backend import usable_cores
from benchmarks.launch import OWN_WORLD, launcher, mpiexec
from nn import distributed
from nn.distributed import cores
from nn.distributed.checkpoints import peek
from tests.nn.distributed import jobs, split_models
from tests.nn.training.models import assert_same, contents, state_of
from tests.released import shards
from tests.released.test_released import assert_holds
from tests.storage.test_surroundings import require

pytestmark = pytest.mark.parity


def need_hosts():
    if "-launcher" not in launcher():
        pytest.skip("needs MPICH")
    require([*OWN_WORLD, "sh", "-c", "PATH=$PATH:/usr/sbin ip link add type veth"])


def merged(folder):
    target = folder.with_name(folder.name + "-merged")
    distributed.merge(folder, target)
    with storage.Store(target, readonly=True) as store:
        return contents(store)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_train_as_one_process_would(tmp_path, ranks):
    found = jobs.results(ranks, jobs.training, tmp_path)
    for name, options in jobs.SETTINGS.items():
        with storage.Store(tmp_path / f"{name}-alone") as store:
            model, trainer = jobs.trainer_for(
                store, None, **{**options, "threads": ranks * options["threads"]}
            )
            history = jobs.fit(model, trainer)
            assert_same(merged(tmp_path / name), state_of(model), 1e-9)
            np.testing.assert_allclose(found[-1][name]["scores"], jobs.scores(model), atol=1e-9)
            keys = [key for rank in found for key in rank[name]["keys"]]
            assert len(keys) == len(set(keys)) == len(store.table("words")) + len(store.table("users"))
        for ours, theirs in zip(found[0][name]["history"], history.epochs, strict=True):
            assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0})
        for rank in found:
            assert rank[name]["keys"] and rank[name]["history"] == found[0][name]["history"]
            assert_same(rank[name]["dense"], found[0][name]["dense"])

    model, loss, optimizer, batches = jobs.wide()
    nn.Trainer(model, loss, optimizer, threads=ranks, progress=False).fit(batches, 2)
    for rank in found:
        assert_same(rank["wide"], state_of(model), 1e-5)
        assert_same(rank["wide"], found[0]["wide"])
    # Gradients and weights travel in each step, and the momentum once an epoch.
    expected = (2 * optimizer.steps + 2) * (ranks - 1) / ranks * 4 * model.num_parameters()
    assert found[1]["bytes"] == pytest.approx(expected, rel=0.02)
    model, loss, optimizer, batches = jobs.wide()
    optimizer.constraint = nn.optim.MaxNorm(0.5)
    nn.Trainer(model, loss, optimizer, threads=ranks, progress=False).fit(batches, 2)
    assert_same(found[1]["constrained"], state_of(model), 1e-5)
    if "OMP_NUM_THREADS" not in os.environ and not jobs.ON_HOSTS:
        assert {rank["threads per call"] for rank in found} == {max(usable_cores() // ranks, 1)}

    history, figures, weights = found[0]["own"]
    assert [epoch["examples"] for epoch in history] == [8 * 7 * sum(range(ranks))] * 3
    assert [epoch["score"] for epoch in history] == [1, 3, 2]
    assert found[-1]["own"][:2] == (history, figures)
    assert_same(found[-1]["own"][2], weights)
    assert (found[0]["stopped"][0], found[0]["resumed"][0]) == (1, 3)
    assert_same(found[0]["resumed"][1], weights)
    distributed.merge(tmp_path / "best", tmp_path / "best-merged")
    with storage.Store(tmp_path / "best-merged") as store:
        model, trainer = jobs.trainer_for(store, None)
        assert trainer.evaluate(jobs.texts(37, seed=1))["loss"] == pytest.approx(history[1]["val_loss"])


@pytest.mark.parametrize("ranks", [2, 3])
def test_split_layers_train_as_linear_ones_would(tmp_path, ranks):
    with storage.Store(tmp_path / "begun") as store:
        split_models.fit(split_models.trainer_for(store, None, threads=ranks)[1], 1)
    distributed.split(tmp_path / "begun", tmp_path / "resumed", ranks)
    found = jobs.results(ranks, jobs.splitting, tmp_path)
    for name, options in split_models.SETTINGS.items():
        model, trainer = split_models.trainer_for(
            None, None, **options | {"threads": ranks * options["threads"]}
        )
        history, expected = split_models.fit(trainer, 2), state_of(model)
        assert_same(split_models.merged(tmp_path / name), expected, 1e-9)
        for rank in found:
            epochs, outputs, state = rank[name]
            for ours, theirs in zip(epochs, history.epochs, strict=True):
                assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0})
            np.testing.assert_allclose(outputs, trainer.predict(split_models.QUERIES), atol=1e-9)
            np.testing.assert_allclose(
                state["middle.weight:exp_avg"], expected["middle.weight:exp_avg"], atol=1e-9
            )
        assert sum(len(rank[name][2]["out.weight"]) for rank in found) == model.out.out_features
        if name == "plain":
            assert history["skipped"] == [1, 1]
            assert_same(split_models.merged(tmp_path / "resumed"), expected, 1e-9)
    np.testing.assert_allclose(found[0]["saliency"], split_models.saliency(model), atol=1e-9)
    rows = found[0]["rows"].stop
    expected = 10 * 4 * 16 * ((ranks - 1) * (300 + rows) + 1001 - rows)  # Its input needs no gradient.
    assert rows == 1001 // ranks and found[0]["bytes"] == pytest.approx(expected, rel=0.05)


def test_a_killed_job_with_split_layers_ends_with_the_same_bits(tmp_path):
    status, output = jobs.launch(3, jobs.resumable_split, tmp_path, 31)
    assert status != 0, output
    shutil.copytree(tmp_path / "broken", tmp_path / "halfway")
    status, output = jobs.launch(3, jobs.resumable_split, tmp_path)
    assert status == 0, output
    assert ("has 2 threads but 1 of" in output) == (len(cores.allowed_cores()) < (2 if jobs.ON_HOSTS else 6))
    expected = split_models.merged(tmp_path / "unbroken")
    assert_same(split_models.merged(tmp_path / "broken"), expected)
    assert not np.array_equal(split_models.merged(tmp_path / "halfway")["out.weight"], expected["out.weight"])


@pytest.mark.parametrize(("ranks", "hosts"), [(2, False), (3, True)])
def test_all_tables_share_their_exchanges(tmp_path, ranks, hosts):
    if hosts:
        need_hosts()
    # A question and an answer for the keys that are known at the start, the same for the others, and the gradients.
    assert jobs.results(ranks, jobs.routing, tmp_path / "job", hosts=hosts) == [5] * ranks
    with storage.Store(tmp_path / "alone") as store:
        model, trainer, batches = jobs.many_tables(store, threads=ranks)
        trainer.fit(batches)
        expected = state_of(model)
    distributed.merge(tmp_path / "job/shards", tmp_path / "merged")
    with storage.Store(tmp_path / "merged") as store:
        assert_same(state_of(jobs.many_tables(store)[0]), expected, 1e-6)


def test_a_job_that_loses_a_link_or_a_host_says_so_and_resumes_to_the_same_bits(tmp_path):
    need_hosts()
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    history = jobs.results(2, jobs.resumable, unbroken)[0]
    for how, victim, when, message in [
        ("link", 1, 50, "Rank 0 ends the job: it has heard nothing from rank 1 on host1 for 5 s"),
        ("host", 0, 100, "Rank 1 ends the job: it has heard nothing from rank 0 on host0 for 5 s"),
    ]:
        status, output = jobs.launch(2, jobs.resumable, broken, how, victim, when, hosts=True)
        assert status != 0 and message in output, output
    assert jobs.results(2, jobs.resumable, broken, hosts=True) == [history, history]
    status, output = jobs.launch(2, jobs.misplaced, broken, hosts=True)
    assert status != 0 and "rank 0 finds the shard of rank 1 in place of its own" in output
    assert_same(merged(broken / "run"), merged(unbroken / "run"))


def test_released_shards_resume(tmp_path):
    for name in shards.MODELS:
        shutil.copytree(shards.FOLDER / name, tmp_path / name)
    assert jobs.results(2, jobs.released, tmp_path) == [{key: [2, 4] for key in shards.MODELS}] * 2
    for name in shards.MODELS:
        assert_holds(shards.merged(tmp_path / name), tmp_path / name / "resumed.npz", tolerance=1e-3)


def test_training_goes_on_while_a_shard_has_no_row(tmp_path):
    assert sorted(jobs.results(2, jobs.one_key, tmp_path)) == [(0, [1, 2]), (1, [1, 2])]


def test_each_rank_streams_from_a_cursor_of_its_own(tmp_path):
    found = jobs.results(2, jobs.streaming, tmp_path)
    assert [rank[0] for rank in found] == [[None, 6, 12], [None, 7, 11]]
    with storage.Store(tmp_path / "alone") as store:
        model, trainer, batches = jobs.with_a_spoilt_batch(store, None, threads=2)
        assert trainer.fit(batches)["skipped"] == [3]
        assert_same(merged(tmp_path / "stream"), state_of(model), 1e-9)
        expected = trainer.predict([batch[1:-1] for batch in batches])
    for _, history, outputs, refusal in found:
        assert [(report["steps"], report["skipped"]) for report in history] == [(2, 3), (4, 0), (5, 0)]
        np.testing.assert_allclose(outputs, expected, atol=1e-9)
        assert "pass nn.distributed.Own(source)" in refusal
    with (
        storage.Store(tmp_path / "stream-merged") as store,
        pytest.raises(ValueError, match="each of 2 processes"),
    ):
        jobs.with_a_spoilt_batch(store, None, threads=1)[1].fit_stream(lambda cursor: ())


def test_ranks_train_each_example_once_across_a_stop_or_sigterm(tmp_path):
    for found in jobs.results(2, jobs.once, tmp_path):
        assert found["shared"] == found["own"] == found["resumed"] == [1] * 12
        assert found["signal"] == "KeyboardInterrupt()" and 0 < found["committed"] < 12
        assert "do not begin with those that it has trained" in found["other batches"]
        assert "rank 1 has optimizer.lr=2 where rank 0 has optimizer.lr=1" in found["rates"]


def test_an_error_on_one_rank_is_raised_on_all(tmp_path):
    found = jobs.results(2, jobs.errors, tmp_path)
    expected = {
        "label": (("IndexError", "ValueError"), "in batch 3 (from 0) of epoch 2"),
        "evaluation": ("LookupError", "the sixth batch is missing"),
        "batch": ("LookupError", "the sixth batch is missing"),
        "lookup in a batch": ("RuntimeError", "spread over the ranks"),
        "callback": ("ZeroDivisionError", "division by zero"),
        "lone commit": ("RuntimeError", "rank 1 is committing"),
        "lone lookup": ("RuntimeError", "with store.serving():"),
        "epochs": ("ValueError", "rank 1 has epochs=6 where rank 0 has epochs=5"),
        "infinite row": ("FloatingPointError", "table 'one' is not finite"),
        "overflow in one shard": ("OverflowError", "table 't'"),
        "shapes": ("ValueError", "rank 1 has weight (float32[4, 2]"),
        "async": ("ValueError", "must be 'sync'"),
        "plain store": ("ValueError", "nn.distributed.Shard(path, comm)"),
        "plain table": ("ValueError", "table 't' would be trained differently"),
        "not shards": ("StoreError", "is one store"),
        "wrong number": ("StoreError", "holds shards for 2 ranks, but there are 1"),
        "split shapes": ("RuntimeError", "rank 1 is making SplitLinear(2, 4, True)"),
        "split too far": ("ValueError", "an output for each of the 2 ranks"),
        "split alone": ("RuntimeError", "a SplitLinear are spread over the ranks"),
        "split by hand": ("RuntimeError", "only a Trainer with comm="),
        "split input": ("ValueError", "expected the shape (..., 2), got (2, 1)"),
        "split infinite": ("FloatingPointError", "'weight' is not finite"),
        "split penalty": ("ValueError", "outside its SplitLinear"),
        "split rule": ("ValueError", "LAMB or its constraint may need all of it"),
        "split best": ("ValueError", "pass a Shard as the store"),
        "split copy": ("TypeError", "only this rank's rows"),
        "between pauses": ("LookupError", "the sixth batch is missing"),
    }
    model, loss, optimizer, batches = jobs.wide()
    nn.Trainer(model, loss, optimizer, threads=2, progress=False).fit(batches[:2] * 2)
    for rank in found:
        assert_same(rank["state after an error"], state_of(model), 1e-5)
        np.testing.assert_allclose(rank["one split step"], 1, rtol=1e-5)
        assert rank["after an infinite row"] == (1, 0)
        for name, (kinds, message) in expected.items():
            assert rank[name][0] in kinds and message in rank[name][1], (name, rank[name])
    assert "on rank 1" in found[0]["batch"][1] and "in failing" in found[0]["batch"][1]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "on rank 1: rank 1 has no data"),
        ("exit", "rank 1 is exiting"),
        ("barrier", "rank 1 has no data"),
    ],
)
def test_a_rank_that_ends_ends_the_job(tmp_path, how, message):
    status, output = jobs.launch(2, jobs.dying, tmp_path, how)
    assert status != 0 and message in output


def test_a_job_that_is_killed_and_restarted_ends_with_the_same_bits(tmp_path, rng):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    history = jobs.results(2, jobs.resumable, unbroken)[0]

    def kill(*arguments):
        status, output = jobs.launch(2, jobs.resumable, broken, *arguments)
        assert status != 0, output
        return [peek(broken / "run" / f"shard-{rank}") for rank in range(2)], output

    (first, second), _ = kill("after", 1, 3)
    assert first.commit == second.previous
    shutil.copytree(broken / "run", tmp_path / "torn")
    assert merged(tmp_path / "torn")["days.weight:row_steps"].max() == 2
    (first, second), _ = kill("after", 0, 2)
    assert first.previous == second.commit
    kill("batch", rng.integers(2), rng.integers(45, 60), rng.uniform(0.001, 0.02))
    (first, second), output = kill("ctrl-c", 1, 110)
    assert first.commit == second.commit and output.count("KeyboardInterrupt") >= 2
    assert jobs.results(2, jobs.resumable, broken) == [history, history]
    assert_same(merged(broken / "run"), merged(unbroken / "run"))


def test_a_run_goes_on_with_another_number_of_ranks(tmp_path):
    def train(store, epochs):
        model, trainer = jobs.trainer_for(store, None, threads=4)
        jobs.fit(model, trainer, jobs.texts(8 * 41), epochs)
        return state_of(model)

    with storage.Store(tmp_path / "whole") as store:
        expected = train(store, 4)
    with storage.Store(tmp_path / "half") as store:
        train(store, 2)
    distributed.split(tmp_path / "half", tmp_path / "three", 3)
    distributed.split(tmp_path / "three", tmp_path / "run", 2)
    status, output = jobs.launch(2, jobs.resumable, tmp_path)
    assert status == 0 and output.count("epoch 3/4: 0batch") == 1, output  # Only rank 0 draws a bar.
    assert_same(merged(tmp_path / "run"), expected, 1e-8)


def test_the_classifier_on_two_ranks_matches_one_process_and_its_merged_store(tmp_path, data):
    def accuracy(output):
        (line,) = [line for line in output.splitlines() if line.startswith("test accuracy: ")]
        return float(line.split()[-1])

    def run(*arguments):
        return subprocess.check_output([sys.executable, *map(str, arguments)], text=True, timeout=400)

    program = Path(__file__).parents[3] / "examples" / "classify.py"
    test = [program, "--quiet", "--test", data / "banking77" / "test.csv", "--predict", "where is my card"]
    train = [*test, "--train", data / "banking77" / "train.csv", "--epochs", 3]
    job = mpiexec(2, *train, "--distributed", "--threads", 1, "--store", tmp_path / "shards")
    on_ranks = subprocess.check_output(**job, timeout=400)
    assert accuracy(on_ranks) == pytest.approx(accuracy(run(*train, "--threads", 2)), abs=0.005)
    distributed.merge(tmp_path / "shards", tmp_path / "one")
    assert accuracy(on_ranks) > 0.85 and on_ranks.endswith(run(*test, "--store", tmp_path / "one"))
