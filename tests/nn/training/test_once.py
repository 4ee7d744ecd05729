"""Each example is trained once, or the Trainer refuses."""

import re
import threading
from pathlib import Path

import numpy as np
import pytest

import ag
import nn
import storage
from nn.training import position


def counter(store, **options):
    """A step with one batch raises each of its keys' rows by 1."""
    model = nn.StoredEmbedding(store.table("t", 1, init="zeros"))
    options = {"store": store, "progress": False, **options}
    return nn.Trainer(model, lambda keys: -model(keys).sum(), nn.optim.SGD(model, lr=1), **options)


def fit(path, batches, epochs=1, stop_after=None, **options):
    """How often each key has been trained so far."""
    with storage.Store(path) as store:
        trainer = counter(store, **options)
        callbacks = [lambda history: trainer.stop()] if stop_after else []
        trainer.fit(batches, epochs, callbacks=callbacks, report_every=stop_after)
        return {key: store.table("t").get(key).item() for key in store.table("t")}


def keys(start=0, end=40, batch_size=4, **options):
    return nn.Batches(np.arange(start, end), batch_size=batch_size, **options)


ONCE = dict.fromkeys(range(40), 1)
OTHERS = {
    "other data": keys(40, 80),
    "more data": keys(0, 44),
    "less data": keys(0, 8),
    "larger batches": keys(batch_size=8),
    "another shuffle": keys(seed=1),
}
FORMS = {
    "Batches": lambda batches: batches,
    "list": lambda batches: list(batches(0)),
    "function": lambda batches: lambda epoch: ((x.tolist(),) for (x,) in batches(epoch)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    ("stop_after", "message"), [(3, "stopped at batch 3"), (None, "has finished on other")]
)
def test_a_run_takes_up_only_the_batches_that_it_had(tmp_path, form, stop_after, message):
    before = fit(tmp_path, form(keys()), stop_after=stop_after)
    for other in OTHERS.values():
        with pytest.raises(ValueError, match=f"{message}.*name a new run"):
            fit(tmp_path, form(other))
    assert fit(tmp_path, iter([]), epochs=0) == before
    assert fit(tmp_path, keys()) == ONCE
    assert fit(tmp_path, form(keys(40, 80)), run="second") == dict.fromkeys(range(80), 1)


def test_batches_may_be_added_to_an_epoch_until_it_ends(tmp_path):
    fit(tmp_path, keys(0, 20, shuffle=False), stop_after=3)
    assert fit(tmp_path, keys(shuffle=False)) == ONCE
    with pytest.raises(ValueError, match="has finished on other"):
        fit(tmp_path, keys(0, 44, shuffle=False))
    assert fit(tmp_path, keys(batch_size=7), epochs=2) == dict.fromkeys(range(40), 2)


@pytest.mark.parametrize(
    ("first", "second"), [([*range(16)], [0, *range(17, 32)]), (["a", "b", "c"], ["a", "b", "d"])]
)
def test_a_difference_after_the_first_batch_is_found(tmp_path, first, second):
    fit(tmp_path, [([key],) for key in first])
    with pytest.raises(ValueError, match="has finished on other"):
        fit(tmp_path, [([key],) for key in second])


def test_a_queue_is_not_drained(tmp_path):
    queue = iter(keys(shuffle=False))
    fit(tmp_path, queue, stop_after=3)
    with pytest.raises(ValueError, match="already trained 3 batches"):
        fit(tmp_path, queue)
    assert fit(tmp_path, queue, run="second") == ONCE
    with pytest.raises(ValueError, match="already trained 7 batches"):
        fit(tmp_path, iter(keys()), run="second")
    queue = iter(keys(12, 40, shuffle=False))
    with pytest.raises(ValueError, match="do not begin with"):
        fit(tmp_path, lambda epoch: queue)
    assert len(list(queue)) == 6


def test_the_trainer_that_had_an_iterator_goes_on_with_it(tmp_path):
    with storage.Store(tmp_path) as store:
        trainer, queue = counter(store), iter(keys())
        for _ in range(2):
            trainer.fit(queue, callbacks=[lambda history: trainer.stop()], report_every=3)
    assert fit(tmp_path, keys()) == ONCE


def test_batches_that_async_threads_trained_out_of_order_are_skipped(tmp_path):
    later_ones_trained = threading.Event()

    def batches(epoch, key=np.zeros(1, int)):  # noqa: B008  It fills the same array again.
        for k in range(40):
            key[:] = k
            if k == 9:
                later_ones_trained.set()
            yield (key,)

    def fail_late(key):
        if key[0] == 2:
            assert later_ones_trained.wait(60)
            raise LookupError
        return key

    with storage.Store(tmp_path) as store:
        model, failing = nn.StoredEmbedding(store.table("t", 1, init="zeros")), ag.numpy_operator(fail_late)
        options = {"store": store, "progress": False, "mode": "async", "threads": 2}
        optimizer = nn.optim.SGD(model, lr=1)
        with pytest.raises(LookupError):
            nn.Trainer(model, lambda key: -model(failing(key)).sum(), optimizer, **options).fit(batches)
        assert store.table("t").get([2, 8], default=0).ravel().tolist() == [0, 1]
    assert fit(tmp_path, batches) == ONCE


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("call", ["fit", "fit_stream", "evaluate", "predict"])
def test_a_source_may_fill_its_arrays_again(tmp_path, mode, call):
    """Each batch is held back until the next has been made."""
    made = [threading.Event() for _ in range(9)]

    def batches(_, key=np.zeros(1, int), listed=[0]):  # noqa: B006, B008
        for k in range(8):
            key[:] = listed[0] = k
            made[k].set()
            yield key, {"listed": listed}

    def hold_back(key):
        assert made[key[0] | 1].wait(60)
        return key

    def both(key, more):
        return wait(key) + more["listed"]

    with storage.Store(tmp_path) as store:
        model, wait = nn.StoredEmbedding(store.table("t", 1, init="zeros")), ag.numpy_operator(hold_back)
        optimizer = nn.optim.SGD(model, lr=2 if mode == "sync" else 1)
        options = {"store": store, "threads": 2, "mode": mode, "progress": False}
        trainer = nn.Trainer(model, lambda *batch: -model(both(*batch)).sum(), optimizer, **options)
        if call == "evaluate":
            assert trainer.evaluate(batches, {"key": both})["key"] == 7
        elif call == "predict":
            assert trainer.predict(batches, both).tolist() == [*range(0, 16, 2)]
        else:
            source = batches if call == "fit" else lambda _: ((batch, 0) for batch in batches(0))
            getattr(trainer, call)(source)
            assert model.table.get(range(16), default=0).ravel().tolist() == [1, 0] * 8


class Annealed(nn.Module):
    def __init__(self):
        self.a, self.b, self.scale = nn.Param(np.zeros(())), nn.Param(np.zeros(())), 1.0
        self.b.requires_grad = False

    def forward(self, x):
        return -(self.scale * (x * self.a + x * self.b)).sum()


def anneal(path, epochs, lr=1.0, change=None):
    def callback(history):
        optimizer.optimizers[0].lr /= 2
        model.scale = np.float64(3 * model.scale)
        model.b.requires_grad = True

    with storage.Store(path) as store:
        model = Annealed()
        optimizer = nn.optim.Combined(nn.optim.SGD([model.a], lr=lr), nn.optim.SGD([model.b], lr=1))
        trainer = nn.Trainer(model, model, optimizer, store=store, progress=False)
        for total in epochs:
            trainer.fit([(np.ones(1),)], total, callbacks=[callback])
            if change:
                change(optimizer)
        return model.a.item(), model.b.item(), model.scale


@pytest.mark.parametrize("programs", [[[4]], [[1], [2], [4]], [[1, 2], [1, 2, 4]], [[4], [4]]])
def test_what_callbacks_have_changed_is_in_place_after_a_resume(tmp_path, programs):
    for epochs in programs:
        found = anneal(tmp_path, epochs)
    assert found == (1 + 1.5 + 1.5**2 + 1.5**3, 3 + 9 + 27, 81)


def test_a_rate_that_the_program_has_changed_wins(tmp_path):
    assert anneal(tmp_path, [1])[0] == 1
    assert anneal(tmp_path, [2], lr=10.0)[0] == 1 + 10 * 3
    assert anneal(tmp_path, [3], lr=10.0)[0] == 31 + 5 * 9
    found = anneal(tmp_path, [4, 5], lr=10.0, change=lambda optimizer: setattr(optimizer, "lr", 10.0))
    assert found[0] == 76 + 2.5 * 27 + 10 * 81


def test_a_schedule_that_a_callback_assigned_must_be_assigned_again(tmp_path):
    def halved(step):
        return 0.5

    def run(epochs, lr):
        with storage.Store(tmp_path) as store:
            model = Annealed()
            optimizer = nn.optim.SGD(model, lr=lr)
            trainer = nn.Trainer(model, model, optimizer, store=store, progress=False)
            trainer.fit([(np.ones(1),)], epochs, callbacks=[lambda history: setattr(optimizer, "lr", halved)])
            return model.a.item()

    assert run(1, lr=1) == run(1, lr=1) == 1
    with pytest.raises(ValueError, match="has set optimizer.lr to .*halved"):
        run(2, lr=1)
    assert run(2, lr=halved) == 1.5


def test_a_commit_does_not_write_the_whole_history_again(tmp_path, monkeypatch):
    monkeypatch.setattr(position, "_PAGE", 4)
    for epochs in (3, 8, 22, 0):
        with storage.Store(tmp_path) as store:
            history = counter(store).fit(keys(0, 4), epochs)
            assert store._session.records.read("run:default").meta["position"].count('"loss"') < 4
    assert history["epoch"] == [*range(1, 23)] and history["loss"] == [-4 * k for k in range(22)]


@pytest.mark.parametrize("replaced", [False, True])
def test_the_manuals_log_source_notices_a_rotation(tmp_path, monkeypatch, replaced):
    manual = (Path(__file__).parents[3] / "docs" / "training.md").read_text()
    exec(re.search(r"import contextlib, csv.*?(?=def loss)", manual, re.S)[0], names := {})
    monkeypatch.chdir(tmp_path)
    (log := Path("clicks.csv")).write_text("user,click\n" + "ann,1\n" * 300)
    *_, (_, cursor) = names["clicks"](None)
    log.write_text("user,click\n" + "ann,1\n" * 300 + "bo,0\n")
    assert [batch["user"] for batch, _ in names["clicks"](cursor)] == [["bo"]]
    if replaced:
        log.rename("clicks.csv.1")
    log.write_text("user,click\n" + ("ann,1\n" if replaced else "cy,1\n") * 900)
    with pytest.raises(ValueError, match="not the log"):
        next(names["clicks"](cursor))


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"threads": 2}, {"threads": 2, "mode": "async"}, {"accumulate": 3, "skip_nonfinite": True}],
)
def test_a_step_that_overflows_is_not_trained_again(tmp_path, is_stream, options):
    """Batch k has the key k. Batch 4 also has the key 99, whose row cannot grow."""
    batches = [(np.array([k, 99]), np.array([[1], [3e38 * (k == 4)]], np.float32)) for k in range(12)]

    def source(cursor):
        return ((batches[k], k + 1) for k in range(cursor or 0, 12))

    def train(store):
        model = nn.StoredEmbedding(store.table("t", 1, init="zeros"))
        if 99 not in model.table:
            model.table.put([99], [[3e38]])

        def loss(keys, weights):  # Its value is 0, and its gradient is minus the weights.
            return ((rows := model(keys)).detach() - rows).mul(weights).sum()

        trainer = nn.Trainer(model, loss, nn.optim.SGD(model, lr=1), store=store, progress=False, **options)
        return trainer.fit_stream(source) if is_stream else trainer.fit(batches)

    with storage.Store(tmp_path) as store, pytest.raises(OverflowError, match="The step was taken"):
        train(store)
    with storage.Store(tmp_path) as store:
        assert sum(train(store)["examples"]) == 24
        rows = store.table("t").get(range(12))
    assert rows == pytest.approx(np.full((12, 1), rows[0]))
