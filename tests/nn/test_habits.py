"""Mistakes that come from PyTorch's habits, or that would otherwise go without a word."""

import numpy as np
import pytest

import ag
import nn
from storage import Store


@pytest.mark.parametrize(
    ("habit", "cure"),
    [
        (lambda: nn.Linear(1, 1).eval(), "training=False"),
        (lambda: setattr(nn.Linear(1, 1), "training", False), "training=False"),
        (lambda: ag.Graph().variable(1.0).backward(), "g.backward"),
        (lambda: nn.Param(1.0).data, "replace_value"),
        (lambda: nn.optim.SGD(nn.Param(1.0)).param_groups, "Combined"),
        (lambda: nn.ParameterList, "plain list"),
        (lambda: ag.Graph().constant(1.0).scatter_add_, "without its underscore"),
        (lambda: ag.long, "np.int64"),
        (lambda: ag.no_grad, "grad=False"),
        (lambda: nn.init.xavier_uniform_, "return arrays"),
        (lambda: nn.optim.lr_scheduler, "schedules"),
        (lambda: nn.nonsense, "has no attribute 'nonsense'$"),
    ],
)
def test_a_name_of_pytorchs_says_what_to_write(habit, cure):
    with pytest.raises(AttributeError, match=cure):
        habit()


def test_a_model_can_still_use_those_names():
    model = nn.Module()
    model.train = nn.Linear(1, 1)
    assert list(model.state_dict()) == ["train.weight", "train.bias"]


def test_nodes_format_as_numbers_and_compiled_functions_take_keywords():
    assert f"{ag.Graph().constant(0.25):.1%}" == "25.0%"
    f = ag.compile(lambda x, y=None, z=None: x - y if z is None else x + z, grad=False)
    assert (f(3.0, 1.0), f(3.0, y=1.0), f(3.0, z=1.0), f(y=3.0, x=1.0)) == (2, 2, 4, -2)


def build(store, head="out"):
    return nn.Sequential({"words": nn.StoredEmbedding(store.table("words", 2)), head: nn.Linear(2, 1)})


@pytest.fixture
def trained(tmp_path):
    with Store(tmp_path / "db") as store:
        nn.attach(model := build(store), store)
        ag.compile(lambda keys: model(keys).sum())([0, 1])
        nn.optim.SGD(model, lr=1).step()
    with Store(tmp_path / "db") as store:
        yield store


def test_a_checkpoint_does_not_overwrite_trained_rows_unasked(trained):
    model, state = build(trained).words, {"weight": np.zeros((2, 2), np.float32)}
    with pytest.raises(nn.CheckpointError, match="has been trained"):
        nn.load(model, state)
    assert model.table.get([0, 1]).all()
    nn.load(model, state, allow_changed_tables=True)
    assert not model.table.get([0, 1]).any()


def test_a_criterion_in_place_of_the_loss_is_an_error():
    model = nn.Linear(2, 2)
    trainer = nn.Trainer(model, nn.cross_entropy, nn.optim.SGD(model), progress=False)
    with pytest.raises(ValueError, match="must call the model"):
        trainer.fit([(np.ones((1, 2), np.float32), [0])])
