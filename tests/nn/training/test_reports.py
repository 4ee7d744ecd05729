"""Reports every n steps, skipped batches, predictions, and metrics of all outputs."""

import numpy as np
import pytest

import ag
import nn
import storage
from tests.nn.training.models import Classifier, assert_same, contents, linear, regression, state_of, texts


def linear_trainer(**options):
    model, loss = linear()
    return model, nn.Trainer(model, loss, nn.optim.SGD(model, lr=0.1), progress=False, **options)


def test_reports_come_every_n_steps_and_at_the_end_of_each_epoch():
    batches, validation = [regression(8, seed) for seed in range(6)], [regression(9, 9)]
    model, trainer = linear_trainer()
    callbacks = [lambda history: {"by hand": np.mean((predict(validation[0][0]) - validation[0][1]) ** 2)}]
    predict = ag.compile(model, grad=False)
    history = trainer.fit(batches, 2, validation=validation, callbacks=callbacks, report_every=4)
    assert (history["steps"], history["epoch"]) == ([4, 6, 8, 12], [1, 1, 2, 2])
    assert history["examples"] == [32, 16, 16, 32]
    assert history["val_loss"] == pytest.approx(history["by hand"])
    plain = linear_trainer()[1].fit(batches, 2)
    assert np.average(history["loss"][2:], weights=[16, 32]) == pytest.approx(plain["loss"][1])
    axis = history.plot().axes[0]
    assert axis.get_xlabel() == "step" and list(axis.lines[0].get_xdata()) == [4, 6, 8, 12]


def test_patience_and_the_best_weights_go_by_reports(tmp_path):
    model, trainer = linear_trainer()
    weights = []

    def score(history):
        weights.append(model.weight.value.copy())
        return {"score": [1, 3, 2, 2][len(history) - 1]}

    options = {
        "callbacks": [score],
        "monitor": "score",
        "maximize": True,
        "patience": 2,
        "keep_best": tmp_path / "best",
    }
    history = trainer.fit([regression()] * 50, report_every=3, **options)
    assert history["steps"] == [3, 6, 9, 12] and history.best_epoch == 2 and history.stopped_early
    nn.load(model, tmp_path / "best")
    np.testing.assert_array_equal(model.weight.value, weights[1])


def test_a_report_that_a_crash_cut_off_is_made_on_resuming(tmp_path):
    def run(path, callback):
        with storage.Store(path) as store:
            model = Classifier(store)
            optimizer = nn.optim.Adam(model)
            trainer = nn.Trainer(model, model.loss, optimizer, threads=2, store=store, progress=False)
            options = {"validation": texts(20, seed=1), "report_every": 2}
            history = trainer.fit(
                texts(8 * 10), 2, callbacks=[lambda history: callback(history, store)], **options
            )
        with storage.Store(path, readonly=True) as store:
            return contents(store) | {name: history[name] for name in ("steps", "loss", "val_loss")}

    def crash(history, store):
        store.commit()
        return {"x": 1 / (len(history) - 2)}

    with pytest.raises(ZeroDivisionError):
        run(tmp_path / "broken", crash)
    assert_same(*(run(tmp_path / name, lambda history, store: None) for name in ("broken", "whole")))


def test_validation_that_can_be_read_only_once_is_refused_for_reports():
    with pytest.raises(ValueError, match="empty after the first report"):
        linear_trainer()[1].fit([regression()], validation=iter([regression()]), report_every=1)
    with pytest.raises(ValueError, match="report_every must be at least 1"):
        linear_trainer()[1].fit([regression()], report_every=0)


def spoilt(batch):
    return np.full_like(batch[0], np.nan), batch[1]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("stream", [False, True])
def test_batches_that_are_not_finite_leave_no_trace(tmp_path, mode, stream):
    """The first has a loss that is not finite. The second has a finite loss, but the root of 0 has no gradient."""

    def train(name, scales, **options):
        with storage.Store(tmp_path / name) as store:
            model = Classifier(store)
            model.noise[1].p = 0.0
            model.users(
                ag.Graph().constant(np.arange(-20, 20) << 40)
            )  # A lookup makes rows, also in a skipped batch.

            def loss(scale, *batch):
                return ag.sqrt(scale * model.loss(*batch))

            trainer = nn.Trainer(model, loss, nn.optim.Adam(model), mode=mode, progress=False, **options)
            batches = [(np.array(scale), *texts(48)(0)[k]) for k, scale in scales.items()]
            pairs = list(zip(batches, scales, strict=True))
            history = trainer.fit_stream(lambda cursor: pairs) if stream else trainer.fit(batches)
            return history.epochs[0] | {"seconds": 0}, state_of(model)

    scales = {0: 1.0, 1: np.nan, 2: 1.0, 3: 0.0, 4: 1.0, 5: np.inf}
    figures, state = train("spoilt", scales, skip_nonfinite=True)
    clean_figures, clean = train("clean", {0: 1.0, 2: 1.0, 4: 1.0})
    assert figures == clean_figures | {"skipped": 3}
    assert_same(state, clean)
    with pytest.raises(FloatingPointError):
        train("refused", scales)


def test_a_skipped_batch_does_not_take_the_others_of_its_step():
    good, other = regression(8), regression(8, 1)
    model, trainer = linear_trainer(threads=3, skip_nonfinite=True)
    assert trainer.fit([good, spoilt(good), other])["skipped"] == [1]
    expected, trainer = linear_trainer(threads=2)
    trainer.fit([good, other])
    assert_same(model.state_dict(), expected.state_dict())


def test_skipping_everything_warns_and_a_stream_moves_past_it():
    trainer, cursors = linear_trainer(threads=2, mode="async", skip_nonfinite=True)[1], []
    with pytest.warns(RuntimeWarning, match="all 3 batches"):
        history = trainer.fit_stream(lambda cursor: [(spoilt(regression()), k) for k in range(3)])
    trainer.fit_stream(lambda cursor: cursors.append(cursor) or ())
    assert history["steps"] == [0] and np.isnan(history["loss"][0]) and cursors == [2]


def test_predictions_come_in_the_order_of_the_examples():
    (model, trainer), (x, y) = linear_trainer(threads=3), regression(50)
    expected = x @ model.weight.value.T + model.bias.value
    np.testing.assert_allclose(trainer.predict(nn.Batches(x, batch_size=7, shuffle=False)), expected)
    labelled = nn.Batches(x, y, batch_size=7, shuffle=False)
    ours, labels = trainer.predict(labelled, lambda x, y: (model(x), y))
    np.testing.assert_allclose(ours, expected)
    np.testing.assert_array_equal(labels, y)


def test_predicting_trains_nothing(tmp_path):
    with storage.Store(tmp_path) as store:
        model = Classifier(store, admit_after=1)
        trainer, before = nn.Trainer(model, model.loss, nn.optim.Adam(model)), state_of(model)
        first, second = (trainer.predict([batch[:-1] for batch in texts(20)(0)]) for _ in range(2))
        assert first.shape == (20, 3) and (first == second).all()
        assert_same(state_of(model), before)


@pytest.mark.parametrize(
    ("batches", "outputs", "message"),
    [
        (regression()[0], None, "shuffle=False"),
        (nn.Batches(regression()[0], batch_size=8), None, "shuffle=False"),
        ([], None, "no batches"),
        ([regression()], None, "To leave the labels out"),
        ([regression()], lambda x, y: x.sum(), "none can be a single number"),
        ([regression()], lambda x, y: {"x": 1}, "got int"),
    ],
)
def test_what_cannot_be_predicted_in_order_is_refused(batches, outputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        linear_trainer()[1].predict(batches, outputs)


def test_a_metric_may_take_all_outputs_at_once():
    (model, trainer), (x, y) = linear_trainer(threads=2), regression(50)
    metrics = {
        "median": (np.median, lambda x, y: abs(model(x) - y)),
        "mean": lambda x, y: abs(model(x) - y),
        "correlation": (lambda a, b: np.corrcoef(a, b)[0, 1], lambda x, y: (y[:, 0], model(x)[:, 0])),
    }
    history = trainer.fit([(x, y)], validation=nn.Batches(x, y, batch_size=7), metrics=metrics)
    outputs = x @ model.weight.value.T + model.bias.value
    expected = np.median(abs(outputs - y)), np.mean(abs(outputs - y)), np.corrcoef(y.T, outputs.T)[0, 1]
    assert [history[f"val_{name}"][0] for name in metrics] == pytest.approx(expected)


@pytest.mark.parity
def test_scikit_learns_metrics_plug_in():
    from sklearn.metrics import roc_auc_score

    (model, trainer), (x, y) = linear_trainer(), regression(50)
    batches = nn.Batches(x, y, batch_size=7)
    figures = trainer.evaluate(batches, {"auc": (roc_auc_score, lambda x, y: (y > 0, model(x)))})
    assert figures["auc"] == pytest.approx(roc_auc_score(y > 0, x @ model.weight.value.T))
    with pytest.raises(Exception, match=r"as a pair \(score, outputs\)"):
        trainer.evaluate(batches, {"auc": roc_auc_score})
