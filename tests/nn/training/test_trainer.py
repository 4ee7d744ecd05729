import itertools
import threading
import traceback

import numpy as np
import pytest
import threadpoolctl

import ag
import nn
import storage
from tests.nn.training.models import Classifier, assert_same, linear, regression, state_of, texts

MODES = ["sync", "async"]


def trainer_for(model, loss, lr=0.1, **options):
    return nn.Trainer(model, loss, nn.optim.SGD(model, lr=lr), progress=False, **options)


def test_a_whole_program_learns_by_hand_compiled_and_with_a_trainer(tmp_path):
    batches = [
        ([f"w{k}" for k in ks for _ in "ab"], np.arange(0, 14, 2), ks) for ks in np.arange(77).reshape(11, 7)
    ]

    class Classifier(nn.Module):
        def __init__(self, store: storage.Store) -> None:
            self.words = nn.StoredEmbeddingBag(store.table("words", dim=64), mode="mean")
            self.out = nn.Linear(64, 77)

        def forward(self, keys: ag.Node, offsets: ag.Node) -> ag.Node:
            return self.out(self.words(keys, offsets))

    def loss(keys, offsets, labels):
        return nn.cross_entropy(model(keys, offsets), labels)

    def measure():
        g = ag.Graph(training=False)
        return np.mean([loss(*map(g.constant, batch)).item() for batch in batches])

    nn.manual_seed(0)
    with storage.Store(tmp_path / "intents.db") as store:
        model = Classifier(store)
        nn.attach(model, store)
        optimizer = nn.optim.Adam(model, lr=0.01)
        losses = [measure()]

        for batch in batches:
            g = ag.Graph()
            g.backward(loss(*map(g.constant, batch)))
            optimizer.step()
        losses.append(measure())

        step = ag.compile(loss)
        for batch in batches:
            value = step(*batch)
            optimizer.step()
        losses.append(measure())

        history = nn.Trainer(model, loss, optimizer, threads=2, store=store).fit(batches, epochs=5)
        losses.append(measure())
    assert value.shape == () and len(history) == 5
    assert (np.diff(losses) < 0).all()
    with storage.Store(tmp_path / "intents.db", readonly=True) as store:
        model = Classifier(store)
        nn.attach(model, store)
        assert measure() == losses[-1]


@pytest.mark.parametrize(("threads", "accumulate"), [(2, 1), (1, 2), (2, 2), (3, 1)])
def test_sync_training_matches_a_plain_loop_on_the_joined_batches(tmp_path, threads, accumulate):
    def build(store):
        model = Classifier(store, noisy=False)
        return model, nn.optim.Adam(model, lr=0.05, clip_grad_norm=0.3)

    with storage.Store(tmp_path / "a") as a, storage.Store(tmp_path / "b") as b:
        (ours, optimizer), (theirs, by_hand) = build(a), build(b)
        trainer = nn.Trainer(
            ours, ours.loss, optimizer, threads=threads, accumulate=accumulate, progress=False
        )
        history = trainer.fit(texts(88), 2)  # 11 batches, so each epoch's last step has fewer
        for epoch in range(2):
            total = 0.0
            for batch in texts(88, 8 * threads * accumulate)(epoch):
                g = ag.Graph()
                g.backward(loss := theirs.loss(*map(g.constant, batch)))
                by_hand.step()
                total += loss.item() * len(batch[-1])
            assert history["loss"][epoch] == pytest.approx(total / 88)
        assert_same(state_of(ours), state_of(theirs), 1e-9)
        assert history["steps"][-1] == by_hand.steps and history["examples"] == [88, 88]


@pytest.mark.parametrize("accumulate", [1, 3])
def test_async_training_uses_each_gradient_once(jumpy_threads, accumulate):
    model = nn.Module()
    model.w = nn.Param(np.zeros(()))
    batches = [(np.full(1, float(k)),) for k in range(300)]
    threads = 8 if accumulate == 1 else 1
    trainer = trainer_for(
        model, lambda x: (model.w * x).sum(), accumulate, threads=threads, mode="async", accumulate=accumulate
    )
    assert trainer.fit(batches, 2)["steps"] == [300 // accumulate, 600 // accumulate]
    assert model.w.item() == pytest.approx(-2 * sum(range(300)), abs=1e-6)


@pytest.mark.parametrize("is_stream", [False, True])
def test_async_threads_that_take_turns_step_on_whole_groups_of_batches(jumpy_threads, is_stream):
    model = nn.Module()
    model.w = nn.Param(np.zeros(()))
    batches = [(np.full(1, float(k)),) for k in range(300)]
    options = {"threads": 4, "mode": "async", "accumulate": 3, "skip_nonfinite": True}
    trainer = trainer_for(model, lambda x: (model.w * x).sum(), 3, **options)
    if is_stream:
        history = trainer.fit_stream(lambda cursor: zip(batches, range(300), strict=True), report_every=7)
    else:
        history = trainer.fit(batches, report_every=7)
    assert history["steps"][-1] == 100 and sum(history["examples"]) == 300
    assert model.w.item() == pytest.approx(-sum(range(300)), abs=1e-6)


def test_only_the_optimizers_params_get_gradients():
    model, loss = linear()
    bias = model.bias.value
    nn.Trainer(model, loss, nn.optim.SGD([model.weight], lr=0.1), progress=False).fit([regression()])
    assert model.bias.grad is None and model.bias.value == bias and model.weight.payload


def noisy_run(seed, fits):
    model, _ = linear()
    dropout = nn.Dropout(0.5)
    trainer = trainer_for(model, lambda x, y: nn.mse_loss(model(dropout(x)), y), threads=3, seed=seed)
    for epochs in fits:
        trainer.fit(nn.Batches(*regression(), batch_size=4), epochs)
    return model.weight.value.tobytes()


def test_the_seed_fixes_every_bit(jumpy_threads):
    assert noisy_run(1, [3]) == noisy_run(1, [3]) != noisy_run(2, [3])


def test_another_fit_goes_on_with_new_draws_and_shuffles():
    assert noisy_run(1, [1, 1, 1]) == noisy_run(1, [3])


@pytest.mark.parametrize("mode", MODES)
def test_batches_are_read_as_needed_and_stop_ends_an_endless_stream(mode):
    model, loss = linear()
    optimizer, ahead = nn.optim.SGD(model, lr=0.1), []
    trainer = nn.Trainer(model, loss, optimizer, threads=2, mode=mode, progress=False)

    def stream():
        for k in itertools.count():
            ahead.append(k - optimizer.steps * (2 if mode == "sync" else 1))
            if k == 50:
                trainer.stop()
            yield regression(8)

    assert len(trainer.fit(stream())) == 0
    assert max(ahead) <= 1 and 51 <= len(ahead) <= 52


def test_a_function_of_the_epoch_is_called_with_each_and_schedules_follow():
    model, loss = linear()
    asked, scheduled = [], set()
    lr = nn.optim.schedules.by_epoch(lambda epoch: scheduled.add(epoch) or 0.1)
    trainer_for(model, loss, lr).fit(lambda epoch: asked.append(epoch) or iter([regression()]), 3)
    assert asked == [0, 1, 2] and scheduled == {0, 1, 2}


def test_an_empty_batch_does_not_spoil_the_reported_loss():
    model, loss = linear()
    batches = [regression(0), regression(8)]
    history = trainer_for(model, loss, lr=0).fit(batches, validation=batches)
    assert history["loss"] == pytest.approx(history["val_loss"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("place", ["loss", "stream", "validation"])
def test_a_workers_exception_stops_the_others_and_keeps_its_traceback(mode, place):
    model, plain = linear()

    def faulty_part(x, y):
        if x.shape[0] == 3:
            raise LookupError("three rows")
        return plain(x, y)

    def stream():
        yield from [regression(8)] * 9
        yield faulty_part(*regression(3)) if place == "stream" else regression(3)
        yield from itertools.repeat(regression(8))

    trainer, before = trainer_for(model, faulty_part, threads=4, mode=mode), threading.active_count()
    with pytest.raises(LookupError, match="three rows") as caught:
        trainer.fit([regression(8)], validation=stream()) if place == "validation" else trainer.fit(stream())
    text = "".join(traceback.format_exception(caught.value))
    assert "in faulty_part" in text and (place != "loss" or "in batch 9 (from 0) of epoch 1" in text)
    assert model.weight.grad is None
    assert not [t for t in threading.enumerate()[before:] if t.name.startswith("threadgrad")]
    assert len(trainer.fit([regression(8)])) == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_gradient_that_is_not_finite_changes_nothing(mode):
    model, loss = linear()
    before, (x, y) = model.state_dict(), regression()
    with pytest.raises(FloatingPointError, match="weight|bias"):
        trainer_for(model, loss, threads=2, mode=mode).fit([(x, y * np.nan)] * 4)
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("fails", [False, True])
def test_blas_has_one_thread_during_a_fit_and_its_own_number_after(fails):
    def counts():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    def look(history):
        trainer.evaluate([regression()])  # which limits and restores them too
        seen.append(counts())
        if fails:
            raise LookupError

    trainer, seen = trainer_for(*linear(), threads=2), []
    trainer.fit([regression()])
    with threadpoolctl.threadpool_limits(2, "blas"):
        try:
            trainer.fit([regression()], callbacks=[look])
        except LookupError:
            assert fails
        assert seen == [{1}] and counts() == {2}


def test_the_bar_shows_epochs_and_figures_unless_it_is_off(capsys):
    model, loss = linear()
    trainer_for(model, loss).fit([regression()])
    assert capsys.readouterr() == ("", "")
    nn.Trainer(model, loss, nn.optim.SGD(model, lr=0.1)).fit([regression()] * 3, 2, validation=[regression()])
    out, err = capsys.readouterr()
    assert not out and "epoch 2/2" in err and "3/3" in err and "val_loss=" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads must be at least 1, got 0"),
        ({"accumulate": -1}, "accumulate must be at least 1"),
        ({"commit_every": 0}, "commit_every must be at least 1"),
        ({"mode": "hogwild"}, "'sync' or 'async', got 'hogwild'"),
        ({"store": "a.db"}, "storage.Store, got 'a.db'"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer_for(*linear(), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": iter([]), "epochs": 2}, "batches is an iterator"),
        ({"validation": iter([]), "epochs": 2}, "validation is an iterator"),
        ({"batches": 3}, "got int"),
        ({"batches": []}, "epoch 1 has no batches"),
        ({"batches": [1]}, "a batch must be a tuple of arrays"),
        ({"epochs": -1}, "epochs must not be negative"),
        ({"patience": 2}, "need validation="),
        ({"validation": []}, "no examples to evaluate"),
        ({"monitor": "f1"}, "no 'f1' to monitor"),
        ({"callbacks": [3]}, "callbacks must be functions"),
        ({"callbacks": print}, "callbacks must be functions"),
        ({"validation": [regression()], "metrics": [abs]}, "dict of functions"),
        ({"validation": [regression()], "metrics": {"m": lambda x, y: 1}}, "'m' must return a node"),
    ],
)
def test_bad_arguments_of_fit_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer_for(*linear()).fit(**{"batches": [regression()], **options})
