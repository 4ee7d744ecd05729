"""Several small steps in one native call give what one step after another does."""

import numpy as np
import pytest

import nn
from ag.compiler.frame import Frame
from nn.training import async_epoch
from tests.nn.training.models import assert_same, state_of


@pytest.fixture(autouse=True)
def lengths(monkeypatch):
    """How many steps each native call has taken. Any step counts as short, however slow the machine is."""
    found, run_series = [], Frame.call_series

    def counting(*arguments):
        losses, status = run_series(*arguments)
        found.append(len(losses))
        return losses, status

    monkeypatch.setattr(async_epoch, "SERIES_SECONDS", 1e6)
    monkeypatch.setattr(Frame, "call_series", counting)
    return found


def trainer_and_model(**options):
    nn.manual_seed(0)
    rows, dense = nn.Embedding(9, 4), nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
    model = nn.Sequential(rows, dense)
    optimizer = nn.optim.Adam(model, clip_grad_norm=0.5)

    def loss(keys, x, labels):
        return nn.cross_entropy(dense(rows(keys) + x), labels)

    return nn.Trainer(model, loss, optimizer, progress=False, **options), model, optimizer


def batches(rng, count=150):
    sizes = rng.choice([5, 3], count, p=[0.9, 0.1])
    made = [
        (rng.integers(9, size=n), rng.standard_normal((n, 8), np.float32), rng.integers(3, size=n))
        for n in sizes
    ]
    return [(keys, x[:, ::2] if k % 20 == 7 else x[:, :4].copy(), y) for k, (keys, x, y) in enumerate(made)]


def test_they_give_the_same_bits(rng, lengths):
    data, found = batches(rng), []
    for given in (lambda epoch: iter(data), data):
        assert not lengths
        trainer, model, optimizer = trainer_and_model()
        history = trainer.fit(given, 2, report_every=70)
        found.append((state_of(model), history["loss"], history["steps"], optimizer.grad_norm))
    assert sum(lengths) > 200
    assert_same(found[0][0], found[1][0])
    assert found[0][1:] == found[1][1:]


@pytest.mark.parametrize(
    ("column", "value", "error"), [(2, 3, IndexError), (0, 9, IndexError), (1, np.nan, FloatingPointError)]
)
def test_a_bad_batch_ends_them_with_the_earlier_steps_taken(rng, lengths, column, value, error):
    data = [batch for batch in batches(rng) if len(batch[0]) == 5 and batch[1].flags.c_contiguous]
    (trainer, model, optimizer), (other, expected, _) = trainer_and_model(), trainer_and_model()
    other.fit(iter(data[:30]))
    data[30][column][0] = value
    with pytest.raises(error):
        trainer.fit(data)
    assert max(lengths) > 10 and optimizer.steps == 30
    assert_same(state_of(model), state_of(expected))
    trainer.fit(data[:30])


def test_threads_train_each_batch_once(rng, lengths, jumpy_threads):
    model, counts = nn.Param(np.zeros(500, np.float32)), rng.integers(1, 9, 500).astype(np.float32)
    module = nn.Module()
    module.weight = model
    optimizer = nn.optim.SGD(module, lr=1)
    trainer = nn.Trainer(
        module, lambda x: (x * model).sum(), optimizer, threads=3, mode="async", progress=False
    )
    trainer.fit(list(np.diag(counts)), 3)
    assert sum(lengths) > 750 and optimizer.steps == 1500
    np.testing.assert_array_equal(model.value, -3 * counts)
