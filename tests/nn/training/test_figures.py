"""The entries of a dict loss, and progressive metrics, against a loop that computes them itself."""

import numpy as np
import pytest

import ag
import nn
from storage import Store

RNG = np.random.default_rng(0)
BATCHES = [(RNG.integers(12, size=n), RNG.normal(size=n).astype("f4")) for n in RNG.integers(2, 9, 12)]


def source(cursor, end=12):
    return ((BATCHES[k], k + 1) for k in range(cursor or 0, end))


def build(store, **options):
    layer = nn.StoredEmbedding(store.table("t", 1))

    def errors(keys, y):
        return abs(layer(keys)[:, 0] - y)

    def loss(keys, y):
        each = errors(keys, y)
        return {"large": each > 1, "loss": each.square().mean(), "steps": each.mean(), "none": None}

    metrics = {"absolute": errors, "median": (np.median, errors)}
    return nn.Trainer(layer, loss, nn.optim.SGD(layer, 0.5), store=store, progress=False, **options), metrics


def errors_by_hand(folder, together=1):
    """For each batch the errors of evaluation, which reads new keys as zeros, and those of training."""
    with Store(folder / "by hand") as store:
        layer, evaluated, trained = nn.StoredEmbedding(store.table("t", 1)), [], []
        optimizer = nn.optim.SGD(layer, 0.5 / together)
        for k, (keys, y) in enumerate(BATCHES, 1):
            evaluated.append(abs(layer.table.get(keys, default=0)[:, 0] - y))
            g = ag.Graph()
            g.backward((each := layer(g.constant(keys))[:, 0] - y).square().mean())
            trained.append(abs(each.value))
            if k % together == 0:
                optimizer.step()
    return evaluated, trained


def over(batches, function):
    return pytest.approx([function(np.concatenate(batches[k : k + 6])) for k in (0, 6)], 1e-5)


@pytest.mark.parametrize("options", [{}, {"mode": "async"}, {"accumulate": 2}])
def test_each_batch_is_measured_before_it_is_trained(tmp_path, options):
    together = options.get("accumulate", 1)
    evaluated, trained = errors_by_hand(tmp_path, together)
    with Store(tmp_path / "store") as store:
        trainer, metrics = build(store, **options)
        history = trainer.fit_stream(
            source, metrics=metrics, progressive=True, report_every=6 // together, monitor="progressive_loss"
        )
    assert history["progressive_loss"] == over(evaluated, lambda x: np.mean(x**2))
    assert history["progressive_absolute"] == over(evaluated, np.mean) == history["progressive_loss_steps"]
    assert history["progressive_median"] == over(evaluated, np.median)
    assert history["loss_steps"] == over(trained, np.mean) and history["steps"][0] == 6 // together
    assert history["large"] == over(trained, lambda x: np.mean(x > 1)) and "none" not in history


def test_means_survive_a_crash_between_reports(tmp_path):
    def failing(cursor):
        yield from source(cursor, 4)
        raise OSError

    evaluated, trained = errors_by_hand(tmp_path)
    with pytest.raises(OSError), Store(tmp_path / "store") as store:
        trainer, metrics = build(store, commit_every=3)
        trainer.fit_stream(failing, metrics=metrics, progressive=True, report_every=6)
    with Store(tmp_path / "store") as store:
        trainer, metrics = build(store)
        history = trainer.fit_stream(source, metrics=metrics, progressive=True, report_every=6)
    assert history["progressive_absolute"] == over(evaluated, np.mean)
    assert history["loss_steps"] == over(trained, np.mean)
    assert history["progressive_median"][0] == pytest.approx(np.median(np.concatenate(evaluated[3:6])))


def test_a_skipped_batch_is_in_no_figure(tmp_path):
    def spoiled(cursor):
        yield (np.array([1]), np.array([np.nan], "f4")), 0
        yield from source(cursor, 6)

    with Store(tmp_path / "store") as store:
        trainer, metrics = build(store, skip_nonfinite=True)
        (report,) = trainer.fit_stream(spoiled, metrics=metrics, progressive=True).epochs
    assert report["skipped"] == 1 and np.isfinite(list(report.values())).all()


@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"threads": 2, "mode": "async"}])
def test_every_batch_counts_in_the_entries_of_an_epoch(options):
    """Without entries, such short steps would be taken several at a time."""
    model, y = nn.Linear(1, 1), np.arange(2000, dtype="f4")[:, None]

    def loss(y):
        return {"loss": model(y * 0).square().mean(), "y": y, "bias": model.bias}

    trainer = nn.Trainer(model, loss, nn.optim.SGD(model, 0.01), progress=False, **options)
    batches = nn.Batches(y, batch_size=4)
    history = trainer.fit(
        batches, 2, validation=[(y[:3],), (y[3:4],)], monitor="val_y", maximize=True, report_every=500
    )
    assert history["y"] == pytest.approx([999.5] * 2) and history["val_y"] == [1.5] * 2
    assert trainer.evaluate([(y,)])["bias"] == model.bias.value[0]


def test_a_misspelt_entry_is_found_before_the_first_step(tmp_path):
    with Store(tmp_path) as store:
        trainer, _ = build(store)
        with pytest.raises(ValueError, match=r"no 'larger' to monitor; .*large"):
            trainer.fit(BATCHES, monitor="larger", maximize=False)
        assert not len(store.table("t"))
