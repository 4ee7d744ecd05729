"""What a Trainer says of wrong arguments and bad data."""

import itertools

import numpy as np
import pytest

import ag
import nn
import storage
from tests.nn.training.models import linear, regression


def trainer_for(model, loss, **options):
    return nn.Trainer(model, loss, nn.optim.Adam(model), progress=False, **options)


def pairs(count=8):
    return list(nn.Batches(*regression(4 * count), batch_size=4)(0))


@pytest.mark.parametrize("order", list(itertools.permutations(["keys", "offsets", "labels"])))
def test_the_order_of_a_dict_does_not_change_how_its_examples_count(order):
    model = nn.EmbeddingBag(5, 1)
    trainer = trainer_for(model, lambda b: nn.mse_loss(model(b["keys"], b["offsets"])[:, 0], b["labels"]))
    batches = [
        {"keys": [1, 2, 3, 4, 1], "offsets": [0, 2], "labels": [1.0, 1.0]},
        {"keys": [], "offsets": [0], "labels": [4.0]},
    ]
    batches = [{name: batch[name] for name in order} for batch in batches]
    assert trainer.evaluate(batches, {"label": lambda b: b["labels"]})["label"] == 2
    assert trainer.fit(batches)["examples"] == [3]


ROW = np.ones(2, np.float32)


@pytest.mark.parametrize("last", [[ROW] * 3, (ROW, np.ones(4)), (ROW, None), {"row": ROW}])
def test_under_a_sum_the_last_array_outside_any_container_counts(last):
    model = nn.Linear(1, 1)
    trainer = trainer_for(model, lambda x, last: model(x).sum())
    assert trainer.fit([(np.ones((7, 1), np.float32), last)])["examples"] == [7]


def test_a_list_with_an_array_for_each_example_counts_by_its_items():
    model = nn.Linear(2, 1)
    trainer = trainer_for(model, lambda rows: model(ag.stack(rows)).mean())
    assert trainer.fit([([ROW] * n,) for n in (2, 3, 5)])["examples"] == [10]


class Series:
    """What a Trainer sees of pandas' Series, or with two axes of its data frame."""

    def __init__(self, items, ndim=1):
        self.iloc, self.ndim = items, ndim

    def __iter__(self):
        return iter(self.iloc)

    def __len__(self):
        return len(self.iloc)

    def __getitem__(self, label):
        raise KeyError(label)  # Its labels need not be positions.


def test_a_series_may_hold_batches_and_a_data_frame_may_not():
    trainer = trainer_for(*linear())
    history = trainer.fit(Series(pairs()), epochs=2, validation=Series(pairs()))
    assert history["examples"] == [32, 32]
    assert history["val_loss"][-1] == trainer.evaluate(pairs())["loss"]
    with pytest.raises(TypeError, match="must hold batches"):
        trainer.fit(Series(pairs(), ndim=2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.fit({"x": [1.0]}), r"must hold batches, got a dict.*nn.Batches"),
        (
            lambda t: t.fit(pairs(), validation=lambda: pairs()),
            "validation is a function, so it must take one",
        ),
        (lambda t: t.fit_stream(lambda: iter([])), "function of the cursor"),
        (lambda t: t.fit([{"x": [1.0]}]), r"takes \(x, y\), but the batch gives 1 argument:"),
        (lambda t: t.evaluate([(1.0, 2.0, 3.0)]), r"takes \(x, y\), but the batch gives 3 arguments"),
        (
            lambda t: t.fit(
                pairs(), validation=pairs(), metrics={"top": lambda x, y: y}, monitor="top", maximize=True
            ),
            "no 'top' to monitor.*val_top",
        ),
    ],
)
def test_a_wrong_argument_is_named_before_any_step(call, message):
    model, loss = linear()
    with pytest.raises((TypeError, ValueError), match=message):
        call(trainer_for(model, loss))
    assert model.weight.payload is None


@pytest.mark.parametrize(("mode", "threads"), [("sync", 1), ("sync", 2), ("async", 2)])
@pytest.mark.parametrize("stream", [False, True])
def test_a_step_that_is_not_finite_names_its_batch(mode, threads, stream):
    batches = pairs(200)
    batches[150][0][1, 2] = np.nan
    trainer = trainer_for(*linear(), mode=mode, threads=threads)
    with pytest.raises(FloatingPointError) as caught:
        trainer.fit_stream(lambda _: zip(batches, itertools.count(1000))) if stream else trainer.fit(batches)
    first, advice = caught.value.__notes__
    assert "detect_anomaly" in advice
    if stream:
        assert first == "The loss was nan in batch 150 (from 0) of the stream, up to the cursor 1150."
    elif mode == "sync":  # An async thread may step on the gradient of another's batch.
        assert first == "The loss was nan in batch 150 (from 0) of epoch 1."


def test_a_monitored_figure_that_is_nan_gives_a_warning():
    validation = pairs(1)
    validation[0][0][0, 0] = np.nan
    with pytest.warns(RuntimeWarning, match="val_loss is NaN"):
        assert trainer_for(*linear()).fit(pairs(), 5, validation=validation, patience=1).stopped_early


def test_ctrl_c_says_where_the_run_is_committed(tmp_path):
    def interrupt(history):
        raise KeyboardInterrupt

    with storage.Store(tmp_path) as store, pytest.raises(KeyboardInterrupt) as caught:
        trainer_for(*linear(), store=store).fit(pairs(), callbacks=[interrupt], report_every=3)
    assert caught.value.__notes__ == ["Run 'default' is committed at step 3, and will resume there."]


@pytest.mark.parametrize("call", ["fit", "evaluate", "predict"])
def test_numpy_draws_are_new_in_every_batch(rng, call):
    model, _ = linear()

    def noisy(x, y):
        return model(x + rng.standard_normal(x.shape).astype(x.dtype))

    trainer = nn.Trainer(model, lambda x, y: noisy(x, y).sum(), nn.optim.SGD(model), progress=False)
    batch, twin = regression(4), np.random.default_rng(0)
    getattr(trainer, call)([batch] * 40, *[noisy] * (call == "predict"))
    twin.standard_normal((40, *batch[0].shape))
    assert rng.random() == twin.random()
