import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import ag
import nn
import storage
from nn.training import loop, reports
from tests.nn.training.counting import EVENTS, Counter, log, trainer_for
from tests.nn.training.models import Classifier, assert_same, linear, regression, state_of, texts


def from_list(batches, end=None):
    return lambda cursor: ((batches[k], k + 1) for k in range(cursor or 0, end or len(batches)))


def next_event(trainer):
    cursors = []
    trainer.fit_stream(lambda cursor: cursors.append(cursor) or ())
    return cursors[0]["next"] if cursors[0] else 0


def assert_trained_once(model, end, per_step=1):
    """A step has `per_step` batches, but for the last of a call. Twice or never is no such share."""
    counts = model.counts()
    assert not counts[end:].any() and counts[:end].min() == pytest.approx(1 / per_step)
    assert (counts[:end] != counts[:end].min()).sum() <= 3 * (per_step - 1)


@pytest.mark.parametrize(("mode", "per_step"), [("sync", 3), ("async", 1)])
def test_each_event_is_trained_once_across_kills(tmp_path, mode, per_step):
    ends = []
    for last in (100, 220):
        command = [sys.executable, "-m", "tests.nn.training.counting", tmp_path, mode, str(last)]
        killed = subprocess.run(command, cwd=Path(__file__).parents[3], timeout=300)
        assert killed.returncode == -signal.SIGKILL
        with storage.Store(tmp_path) as store:
            model, trainer = trainer_for(store)
            ends.append(next_event(trainer))
            np.testing.assert_array_equal(model.counts(), (np.arange(EVENTS) < ends[-1]) / per_step)
    assert 0 < ends[0] < ends[1] < EVENTS
    with storage.Store(tmp_path) as store:
        model, trainer = trainer_for(store, threads=3, mode=mode)
        assert trainer.fit_stream(log())["examples"][-1] > 0
        assert_trained_once(model, EVENTS, per_step)


def test_async_threads_step_in_the_order_of_the_batches(tmp_path):
    """The first batch is held back until two later ones are computed."""
    reached, seen = [threading.Event() for _ in range(4)], set()

    def hold_back(events):
        reached[events[0]].set()
        if events[0] == 0:
            assert reached[1].wait(60) and reached[2].wait(60)
            reached[3].wait(0.2)  # No thread may get this far.
            seen.add(model.counts().sum())
        return events

    with storage.Store(tmp_path) as store:
        model = Counter(store)
        held = ag.numpy_operator(hold_back)
        optimizer = nn.optim.SGD(model, lr=1)
        options = {"threads": 3, "mode": "async", "store": store, "progress": False}
        trainer = nn.Trainer(model, lambda events: model.loss(held(events)), optimizer, **options)
        trainer.fit_stream(from_list([(np.array([k]),) for k in range(4)]))
        assert seen == {0}
        assert_trained_once(model, 4)


@pytest.mark.parametrize(("mode", "accumulate"), [("sync", 1), ("async", 1), ("async", 2)])
@pytest.mark.parametrize("ending", ["source", "batch", "stop"])
def test_a_stream_goes_on_after_an_error_or_a_stop(tmp_path, mode, accumulate, ending, jumpy_threads):
    def broken(cursor):
        for (events,), after in log()(cursor):
            if 50 in events and ending == "stop":
                trainer.stop()
            elif 50 in events:
                events = events + EVENTS if ending == "batch" else 1 / 0
            yield (events,), after

    with storage.Store(tmp_path) as store:
        model, trainer = trainer_for(store, threads=3, mode=mode, accumulate=accumulate)
        if ending == "stop":
            trainer.fit_stream(broken)
        else:
            with pytest.raises((IndexError, ZeroDivisionError)):
                trainer.fit_stream(broken)
        before = model.counts()
        end = next_event(trainer)
        assert 30 < end < 70 and before[:end].all() and not before[end:].any()
        assert sum(trainer.fit_stream(log(120))["examples"]) == 120
        np.testing.assert_array_equal(model.counts()[:end], before[:end])
        assert model.counts()[:120].all()


def test_a_stream_in_parts_gives_the_bits_of_one_epoch(tmp_path):
    def train(path, call):
        with storage.Store(path) as store:
            model = Classifier(store)
            optimizer = nn.optim.Adam(model, lr=nn.optim.schedules.cosine(0.05, 10))
            call(nn.Trainer(model, model.loss, optimizer, threads=2, store=store, progress=False))
            return state_of(model)

    batches = texts(8 * 14)(0)
    train(tmp_path / "stream", lambda trainer: trainer.fit_stream(from_list(batches, 6)))
    ours = train(tmp_path / "stream", lambda trainer: trainer.fit_stream(from_list(batches), report_every=3))
    assert_same(ours, train(tmp_path / "epoch", lambda trainer: trainer.fit(batches)))


def test_without_a_store_the_trainer_keeps_the_cursor_and_a_fit_may_come_between():
    model, loss = linear()
    trainer = nn.Trainer(model, loss, nn.optim.SGD(model, lr=0.1), progress=False)
    batches = [regression(size) for size in range(1, 7)]
    trainer.fit_stream(from_list(batches, 2))
    trainer.fit(batches)
    history = trainer.fit_stream(from_list(batches), report_every=5)
    assert (history["steps"], history["examples"]) == ([2, 10, 12], [1 + 2, 3 + 4, 5 + 6])
    assert "epoch" not in history


def test_a_stream_follows_a_fit_and_an_empty_call_commits_nothing(tmp_path):
    with storage.Store(tmp_path) as store:
        model, trainer = trainer_for(store)
        trainer.fit([(np.arange(10, 20),)])
        assert trainer.fit_stream(log(10))["examples"] == [10]
        commit = store.stats()["commit"]
        assert len(trainer.fit_stream(log(10))) == 1 and store.stats()["commit"] == commit
        assert_trained_once(model, 20)


def test_what_was_trained_is_committed_while_the_source_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "COMMIT_SECONDS", 0.0)

    def source(cursor):
        try:
            yield from log(5)(cursor)
            with storage.Store(tmp_path, readonly=True) as reader:
                for _ in range(600):
                    reader.refresh()
                    if "events" in reader and len(reader.table("events")) == 5:
                        seen.append("committed")
                        break
                    threading.Event().wait(0.1)
            trainer.stop()
            yield from log()({"next": 5})
        finally:
            seen.append("closed")

    seen = []
    with storage.Store(tmp_path) as store:
        trainer = trainer_for(store, commit_every=1000)[1]
        trainer.fit_stream(source)
        assert seen == ["committed", "closed"]


def test_a_long_stream_keeps_its_best_and_its_latest_reports(tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "STREAM_HISTORY", 3)
    scores = [1, 2, 1, 1, 1, 1, 9, 3, 4, 5, 6, 7]
    with storage.Store(tmp_path / "run") as store:
        trainer = trainer_for(store)[1]
        history = trainer.fit_stream(
            from_list([(np.array([k]),) for k in range(12)]),
            callbacks=[lambda history: {"score": scores[history["steps"][-1] - 1]}],
            monitor="score",
            maximize=True,
            keep_best=tmp_path / "best",
            report_every=1,
        )
    assert (history["score"], history.best_epoch) == ([9, 5, 6, 7], 1)
    with storage.Store(tmp_path / "best", readonly=True) as best:
        assert sorted(best.table("events")) == list(range(7))


def test_a_streams_history_resumes_but_stays_out_of_files_of_changes(tmp_path):
    batches, sizes = [(np.array([k % 12]),) for k in range(300)], []
    for end in (2, 3, 299, 300):
        with storage.Store(tmp_path / "run") as store:
            since = store.snapshot(tmp_path / f"copy-{end}")
            history = trainer_for(store)[1].fit_stream(from_list(batches, end), report_every=1)
            assert history["steps"] == list(range(1, end + 1))
            store.export_changes(tmp_path / "changes", since)
        sizes.append((tmp_path / "changes").stat().st_size)
    assert sizes[3] < sizes[1] + 100
    with storage.Store(tmp_path / "copy-300") as copy:
        copy.apply_changes(tmp_path / "changes")
        cursors = []
        trainer_for(copy)[1].fit_stream(lambda cursor: cursors.append(cursor) or ())
        assert cursors == [300]


def test_patience_ends_a_stream_for_good(tmp_path, capsys):
    options = {
        "callbacks": [lambda history: {"score": 0}],
        "monitor": "score",
        "maximize": True,
        "patience": 2,
        "report_every": 2,
    }
    with storage.Store(tmp_path) as store:
        trainer = trainer_for(store)[1]
        for _ in range(2):
            history = trainer.fit_stream(log(), **options)
            assert history.stopped_early and history["steps"] == [2, 4, 6]
    assert capsys.readouterr().err.count("has finished, after step 6") == 1


EVENT = (np.array([0]),)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([(EVENT, 1)], "must be a function of the cursor"),
        (lambda cursor: None, "it returned None"),
        (lambda cursor: [EVENT], r"must yield \(batch, cursor\)"),
        (lambda cursor: [(*EVENT, *EVENT)], "must be a JSON value, got ndarray"),
        (lambda cursor: [(EVENT, [{0: 15}])], "keys of a cursor must be str"),
    ],
)
def test_a_wrong_source_is_refused_before_it_is_trained(tmp_path, source, message):
    with storage.Store(tmp_path) as store:
        model, trainer = trainer_for(store)
        with pytest.raises(TypeError, match=message):
            trainer.fit_stream(source)
        assert not model.counts().any()


@pytest.mark.parametrize("form", [np.asarray, list, lambda x: {"x": x}])
def test_labels_in_the_place_of_the_cursor_are_named_as_the_cause(form):
    (model, loss), (x, y) = linear(), regression(5)
    optimizer = nn.optim.SGD(model)
    trainer = nn.Trainer(model, loss, optimizer, progress=False)
    with pytest.raises(TypeError, match="left out the cursor, and the labels were taken for that"):
        trainer.fit_stream(lambda cursor: [(form(x), y.tolist())])
    assert optimizer.steps == 0 and trainer.fit_stream(from_list([(x, y)]))["examples"] == [5]
    with pytest.raises(TypeError, match="one for a dict\n"):
        trainer.fit([form(x)])
