"""Validation, callbacks, early stopping, the best epoch, and the history."""

import itertools
import math

import numpy as np
import pytest

import ag
import nn
import storage
from nn.training import best
from tests.nn.training.models import Classifier, assert_same, contents, linear, regression, state_of, texts


def scripted(values, name="score"):
    return lambda history: {name: values[len(history) - 1]}


def trainer_for(model, loss, **options):
    return nn.Trainer(model, loss, nn.optim.Adam(model, lr=0.05), threads=2, progress=False, **options)


def test_validation_weighs_batches_by_their_examples_and_changes_nothing(tmp_path):
    with storage.Store(tmp_path) as store:
        model = Classifier(store)
        trainer, metrics = trainer_for(model, model.loss), {"accuracy": model.accuracy}
        history = trainer.fit(texts(64), 2, validation=texts(29, seed=1), metrics=metrics)
        before = state_of(model)
        *inputs, labels = texts(29, 29, seed=1)(0)[0]
        g = ag.Graph(training=False)
        scores = model(*map(g.constant, inputs))
        expected = {
            "loss": nn.cross_entropy(scores, labels).item(),
            "accuracy": np.mean(scores.value.argmax(1) == labels),
        }
        assert {name: history[f"val_{name}"][-1] for name in expected} == pytest.approx(expected)
        assert trainer.evaluate(texts(29, 5, seed=1), metrics) == pytest.approx(expected)
        assert_same(state_of(model), before)


@pytest.mark.parametrize(
    ("name", "maximize", "values", "best_epoch", "epochs"),
    [
        ("score", True, [1, 3, 2, 3, 9, 9], 2, 4),
        ("val_mse", None, [3, 2, 4, 1, 2, 2], 4, 6),
        ("accuracy", False, [1, 2, 3, 0, 0, 0], 1, 3),
        ("score", True, [math.nan, 1, math.nan, math.nan, 5, 5], 2, 4),
        ("score", True, [math.nan] * 6, None, 2),
    ],
)
@pytest.mark.filterwarnings("ignore:score is NaN")
def test_patience_ends_a_run(name, maximize, values, best_epoch, epochs):
    history = trainer_for(*linear()).fit(
        [regression()], 9, callbacks=[scripted(values, name)], monitor=name, maximize=maximize, patience=2
    )
    assert (history.best_epoch, len(history), history.stopped_early) == (best_epoch, epochs, True)


def test_a_run_that_has_all_its_epochs_did_not_stop_early():
    history = trainer_for(*linear()).fit(
        [regression()], 2, callbacks=[scripted([2, 1])], monitor="score", maximize=True, patience=1
    )
    assert len(history) == 2 and not history.stopped_early


def test_callbacks_run_in_order_and_can_stop():
    trainer = trainer_for(*linear())

    def second(history):
        if history["score"][-1] == 7:
            trainer.stop()
        return {"double": np.float32(2 * history["score"][-1])}

    history = trainer.fit([regression()], 9, callbacks=[scripted([5, 7, 9]), second])
    assert history["double"] == [10, 14] and history["epoch"] == [1, 2] and not history.stopped_early


def test_the_best_epoch_is_kept_as_a_file_without_a_store(tmp_path):
    (model, loss), states = linear(), []
    callbacks = [scripted([1, 3, 2]), lambda history: states.append(model.state_dict())]
    path = tmp_path / "best.safetensors"
    trainer_for(model, loss).fit(
        [regression()], 3, callbacks=callbacks, monitor="score", maximize=True, keep_best=path
    )
    nn.load(model, path)
    assert_same(model.state_dict(), states[1])
    assert not np.array_equal(states[1]["weight"], states[2]["weight"])


@pytest.mark.parametrize("broken", [False, True])
def test_the_best_epoch_is_kept_with_its_rows(tmp_path, monkeypatch, broken):
    states = []

    def run():
        with storage.Store(tmp_path / "run") as store:
            model = Classifier(store)
            callbacks = [scripted([1, 3, 2]), lambda history: states.append(state_of(model))]
            trainer_for(model, model.loss, store=store).fit(
                texts(32), 3, callbacks=callbacks, monitor="score", maximize=True, keep_best=tmp_path / "best"
            )

    if broken:  # between the best epoch's commit and its snapshot
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(
                best, "keep", lambda *arguments, keep=best.keep: keep(*arguments) or 1 / (2 - len(states))
            )
            run()
    run()
    with storage.Store(tmp_path / "best", readonly=True) as store:
        assert_same(contents(store), states[1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best", "run"]


def test_a_place_for_the_best_epoch_is_checked_before_training(tmp_path):
    (tmp_path / "mine").mkdir()
    with storage.Store(tmp_path / "run") as store:
        model = Classifier(store)
        for kept_in, place, message in [
            (None, "best", "pass its store"),
            (store, "no/best", "does not exist"),
            (store, "mine", "is not from this run"),
            (store, "run", "holds the store"),
            (store, "run/best", "lies in the store"),
        ]:
            with pytest.raises((ValueError, OSError), match=message):
                trainer_for(model, model.loss, store=kept_in).fit(
                    texts(8), validation=texts(8), keep_best=tmp_path / place
                )
        assert len(store.table("users")) == 0


HISTORY = nn.History(
    [
        {"epoch": 1, "steps": 1200, "loss": 0.9, "val_loss": 1.0, "val_$a$": 0.5},
        {"epoch": 2, "steps": 2400, "loss": 0.25, "val_loss": 1.1},
    ],
    best_epoch=1,
)


def test_a_history_reads_by_name_and_prints_as_a_table():
    assert HISTORY["loss"] == [0.9, 0.25] and math.isnan(HISTORY["val_$a$"][1])
    assert repr(HISTORY).splitlines()[-1].split() == ["2", "2,400", "0.25", "1.1", "nan"]
    with pytest.raises(KeyError, match="no 'f1'; it has epoch, steps, loss"):
        HISTORY["f1"]


def test_a_history_plots_one_panel_per_figure(tmp_path):
    figure = HISTORY.plot(tmp_path / "history.png")
    assert [axis.get_title() for axis in figure.axes] == ["loss", "$a$"]
    lines = {line.get_label(): list(line.get_ydata()) for line in figure.axes[0].lines}
    assert lines["training"] == [0.9, 0.25] and lines["validation"] == [1.0, 1.1] and "best epoch" in lines
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "best_epoch"), [("val_mse", 1), ("mae", 1), ("val_accuracy", 2), ("f1", 2)])
def test_usual_names_have_their_direction(name, best_epoch):
    history = trainer_for(*linear()).fit(
        [regression()], 3, callbacks=[scripted([1, 3, 2], name)], monitor=name
    )
    assert history.best_epoch == best_epoch


@pytest.mark.parametrize("name", ["score", "val_neg_log_loss", "neg_mse", "val_wer"])
def test_no_direction_is_guessed_from_another_name(name):
    model, loss = linear()
    with pytest.raises(ValueError, match="needs a direction: pass maximize="):
        trainer_for(model, loss).fit([regression()], callbacks=[scripted([1], name)], monitor=name)
    assert model.weight.payload is None


@pytest.mark.filterwarnings("ignore:mse is NaN")
def test_a_best_epoch_that_was_not_kept_is_an_error(tmp_path):
    options = {"monitor": "mse", "keep_best": tmp_path / "best"}
    with pytest.raises(ValueError, match="kept nothing, since mse was never a number"):
        trainer_for(*linear()).fit([regression()], callbacks=[scripted([math.nan], "mse")], **options)
    with storage.Store(tmp_path / "run") as store:
        trainer, callbacks = trainer_for(*linear(), store=store), [scripted([1, 2, 3], "mse")]
        trainer.fit([regression()], 2, callbacks=callbacks)
        with pytest.raises(ValueError, match="since report 1 had it"):
            trainer.fit([regression()], 3, callbacks=callbacks, **options)


def test_a_report_looks_at_no_earlier_one(monkeypatch):
    calls, best_with = [], best.Monitor.best_with
    monkeypatch.setattr(
        best.Monitor, "best_with", lambda *arguments: calls.append(1) or best_with(*arguments)
    )
    history = trainer_for(*linear()).fit([regression()] * 200, report_every=1, monitor="loss", patience=1000)
    assert len(calls) == len(history) == 100 and history.best_epoch == np.argmin(history["loss"]) + 1


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_a_batch_counts_by_what_its_loss_averages_over(order):
    """The first batch has as many keys as examples, and its recording may serve for the second."""
    model = nn.EmbeddingBag.from_pretrained(np.ones((1, 1), np.float32), freeze=False, mode="sum")
    bags = [([1, 1], [1, 3]), ([4, 5], [0, 2]), ([9], [5]), ([0, 0, 0], [1, 1, 1])]
    batches = []
    for sizes, labels in bags:
        count, offsets = sum(sizes), np.cumsum([0, *sizes[:-1]])
        arrays = np.zeros(count, int), offsets, np.float32(labels), np.ones(count, np.float32)
        batches.append(tuple(arrays[k] for k in order))

    def errors(*batch):
        keys, offsets, labels, weights = (batch[order.index(k)] for k in range(4))
        return abs(model(keys, offsets, weights)[:, 0] - labels)

    trainer = nn.Trainer(
        model, lambda *batch: errors(*batch).mean(), nn.optim.SGD(model, lr=0), progress=False
    )
    expected = (0 + 2 + 4 + 3 + 4 + 1 + 1 + 1) / 8
    history = trainer.fit(batches, validation=batches, metrics={"each": errors})
    assert history["examples"] == [8]
    assert [history[name][0] for name in ("loss", "val_loss", "val_each")] == pytest.approx([expected] * 3)


def test_each_metric_has_its_own_weights():
    model = nn.Linear(1, 1)
    batches = [
        (np.float32([1]), np.full((9, 1), 2, np.float32)),
        (np.float32([0]), np.zeros((1, 1), np.float32)),
    ]
    trainer = trainer_for(model, lambda right, keys: model(keys).mean())
    metrics = {
        "examples": lambda right, keys: right.mean(),
        "keys": lambda right, keys: keys.mean(),
        "ratio": lambda right, keys: right.sum() / (right >= 0).sum(),
    }
    figures = trainer.evaluate(batches, metrics)
    assert [figures[name] for name in metrics] == pytest.approx([0.5, 1.8, 0.5])


@pytest.mark.parametrize(
    "measure",
    [
        lambda logits, y: nn.cross_entropy(logits, y, ignore_index=2),
        lambda logits, y: nn.cross_entropy(logits, y, [1.0, 5.0, 0.2]),
        lambda logits, y: nn.nll_loss(logits.log_softmax(-1), y, ignore_index=2),
        lambda logits, y: nn.focal_loss(logits, y, [1.0, 5.0, 0.2], ignore_index=0),
        lambda logits, y: ((logits.argmax(-1) == y) & (y == 1)).sum() / (y == 1).sum(),
    ],
)
def test_a_mean_over_some_examples_is_that_of_the_whole_set(measure, rng):
    model, x, y = nn.Linear(4, 3), rng.standard_normal((50, 4), np.float32), np.sort(rng.integers(3, size=50))
    trainer = trainer_for(model, lambda x, y: measure(model(x), y))
    expected = measure(model(ag.Graph().constant(x)), y).item()
    for size in (1, 7, 50):
        found = trainer.evaluate(nn.Batches(x, y, batch_size=size, shuffle=False))
        assert found["loss"] == pytest.approx(expected, rel=1e-5)
