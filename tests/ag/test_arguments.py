"""Nested and static arguments of compiled functions, and their copies."""

import collections
import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ag
import nn

Pair = collections.namedtuple("Pair", "left right")


def random_tree(rng, depth=3):
    kind = rng.integers(6) if depth else 0
    if kind < 2:
        return rng.standard_normal(rng.integers(1, 3), np.float32) if kind == 0 else None
    items = [random_tree(rng, depth - 1) for _ in range(2)]
    return [tuple, list, lambda x: Pair(*x), lambda x: dict(zip("ba", x, strict=True))][kind - 2](items)


def doubled(tree):
    if isinstance(tree, dict):
        return {key: doubled(x) for key, x in tree.items()}
    if isinstance(tree, tuple | list):
        items = [doubled(x) for x in tree]
        return Pair(*items) if isinstance(tree, Pair) else type(tree)(items)
    return None if tree is None else tree * 2


def test_random_trees_go_in_and_come_out(rng):
    function = ag.compile(doubled, grad=False)
    for _ in range(100):
        tree = {"tree": random_tree(rng), "last": np.ones(1, np.float32)}
        assert repr(function(tree)) == repr(function(tree=tree)) == repr(doubled(tree))


def test_an_lstm_is_compiled_as_it_is(rng):
    lstm, x = nn.LSTM(3, 4), rng.standard_normal((6, 2, 3), np.float32)
    function, (whole, (h, c)) = ag.compile(lstm, grad=False), lstm(ag.Graph().constant(x))
    first, state = function(x[:3], None)
    second, state = function(x[3:], state)
    assert type(state) is tuple
    np.testing.assert_allclose(np.concatenate([first, second]), whole.value, atol=1e-6)
    np.testing.assert_allclose(state, (h.value, c.value), atol=1e-6)


@pytest.mark.parametrize("kind", [tuple, list, lambda x: Pair(*x)])
def test_arrays_of_one_shape_stay_apart_with_their_own_types(kind):
    given = kind([np.array([2**60 + 1, 0]), np.ones(2, np.float32)])
    found = ag.compile(lambda x: {"same": x}, grad=False)(given)["same"]
    assert repr(found) == repr(given)


@pytest.mark.parametrize("function", [lambda x: x.sum(), ag.relu, lambda x: x[0] + x])
def test_a_list_of_arrays_that_is_used_as_one_node_is_explained(function):
    with pytest.raises((AttributeError, RuntimeError, TypeError), match=r"Argument 0 is a list.*np.stack"):
        ag.compile(function, grad=False)([np.ones(2), np.ones(2)])


def test_the_loss_of_a_dict_is_found_by_its_name():
    weight = nn.Param(np.ones(1, np.float32))
    results = ag.compile(lambda x: {"other": (x * weight).sum(), "loss": (x * weight * 3).sum()})([2.0])
    assert list(results.items()) == [("other", 2), ("loss", 6)] and weight.grad == 6


def test_each_static_value_is_recorded_once():
    seen = []

    def scale(x, factor, *, unused=None):
        seen.append(factor)
        return x * float(np.sum(factor))

    function, x = ag.compile(scale, grad=False, static=[1, "unused"]), np.ones(1, np.float32)
    factors = [1, 1.0, True, 0.0, -0.0, float("nan"), [1, 2], (1, 2)]
    function(x, 7), function(x, 7), seen.clear()
    for factor in factors + copy.deepcopy(factors):
        assert_array_equal(function(x, factor), np.sum(factor))
    assert repr(seen) == repr(factors)
    assert function(x, unused=len, factor=5) == 5 and "5.0" in function.describe(x, 5)


@pytest.mark.parametrize(
    ("static", "arguments", "error", "message"),
    [
        ("mode", (), ValueError, r"no argument 'mode'; it has \(x, y\)"),
        (2, (), ValueError, "no argument 2"),
        (-1, (), TypeError, "positions from 0"),
        ("y", (1.0, np.ones(2)), TypeError, "static argument 1 must be hashable"),
        ((), (1.0, {"a": len}), TypeError, "name its argument in `static`"),
        ((), (1.0, [[1], [1, 2]]), ValueError, "different lengths"),
        ("y", (1.0, 3), TypeError, "got Node, int"),
    ],
)
def test_bad_arguments_are_named(static, arguments, error, message):
    with pytest.raises(error, match=message):
        ag.compile(lambda x, y: (x, y), grad=False, static=static)(*arguments)


def test_a_value_that_should_have_been_static_is_named():
    for fn, value in ((lambda x, y: x if y else -x, True), (lambda x, y: x[:y], 1)):
        with pytest.raises((RuntimeError, TypeError), match="a node for argument y. .*`static`"):
            ag.compile(fn, grad=False)([1.0], y=value)
    divide = ag.compile(lambda x, y: x / y, grad=False, static="y")
    assert [divide(1.0, np.float32(y)) for y in (0.0, -0.0)] == [np.inf, -np.inf]


class Noisy(nn.Module):
    def __init__(self):
        self.weight = nn.Param(np.ones(64, np.float32))
        self.step = ag.compile(self.loss, params=self, seed=1, static="p")

    def loss(self, x, p):
        return ag.dropout(x * self.weight, p).sum()


@ag.compile
def decorated(x):
    return x.sum()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_its_own_params_and_goes_on_with_the_draws(duplicate, rng):
    model, x = Noisy(), rng.standard_normal(64, np.float32)
    first = model.step(x, 0.5)
    model.zero_grad()
    twin = duplicate(model)
    second = twin.step(x, 0.5)
    assert model.weight.grad is None and twin.weight.grad is not None
    assert second == model.step(x, 0.5) != first
    assert duplicate(decorated) is decorated


class Scale(nn.Module):
    total = ag.compile(lambda x: x.sum(), grad=False)

    def __init__(self, factor):
        self.factor = nn.Param(factor)

    @ag.compile
    def step(self, x):
        return (x * self.factor).sum()

    def shifted(self, x, negate):
        return (-x if negate else x) + self.factor

    shifted = ag.compile(shifted, grad=False, static=2)


class Doubled(Scale):
    def step(self, x):
        return super().step(x) + Scale.step(self, x)


def test_a_method_is_compiled_for_each_object():
    two, three = Scale(2.0), Doubled(3.0)
    assert (two.step([5.0]), three.step([5.0])) == (10, 30)
    assert (two.factor.grad, three.factor.grad) == (5, 10)
    assert two.step is two.step and "mul" in two.step.describe([5.0])
    assert (two.shifted(1.0, True), two.shifted(1.0, negate=False), two.total([1, 2])) == (1, 3, 3)
    for twin in (copy.copy(two), copy.deepcopy(two), pickle.loads(pickle.dumps(two))):
        twin.factor = nn.Param(7.0)
        assert (twin.step([1.0]), two.step([1.0])) == (7, 2)
    assert pickle.loads(pickle.dumps(two.step))([1.0]) == 2
    assert nn.Trainer(two, two.step, nn.optim.SGD(two), progress=False).evaluate([([4.0],)])["loss"] == 8
    gone = weakref.ref(three)
    del three
    gc.collect()
    assert gone() is None


def test_a_method_needs_a_place_for_its_recordings():
    class Slotted:
        __slots__ = ()

        @ag.compile
        def step(self, x):
            return x

    with pytest.raises(TypeError, match=r"call ag.compile\(x.step\) once for each object"):
        Slotted().step(1.0)


class Tasks(nn.Module):
    def __init__(self):
        self.heads = {"a": nn.Linear(2, 1), "bb": nn.Linear(2, 1)}

    def forward(self, batch, task):
        return {"scores": [self.heads[task](batch["x"])]}

    def loss(self, batch, task):
        scores = self(batch, task)["scores"][0]
        return {"scores": scores, "loss": nn.mse_loss(scores, batch["y"])}


def test_the_trainer_takes_nested_and_static_batches_and_can_be_copied(rng):
    arrays = [rng.standard_normal((n, 3), np.float32) for n in (4, 5, 6)]
    batches = [
        ({"x": a[:, :2], "y": a[:, 2:]}, task) for a, task in zip(arrays, ["a", "bb", "a"], strict=True)
    ]
    model = Tasks()
    trainer = nn.Trainer(model, model.loss, nn.optim.SGD(model, 0.1), static="task", progress=False)
    trainer.fit(batches)
    by_hand, copied = copy.deepcopy(model), pickle.loads(pickle.dumps(trainer))
    optimizer = nn.optim.SGD(by_hand, 0.1)
    for batch, task in batches:
        g = ag.Graph()
        g.backward(by_hand.loss({key: g.constant(x) for key, x in batch.items()}, task)["loss"])
        optimizer.step()
    assert trainer.fit(batches)["loss"] == copied.fit(batches)["loss"]
    for name, value in by_hand.state_dict().items():
        assert_array_equal(model.state_dict()[name], value)
    (scores,) = trainer.predict(batches)["scores"]
    errors = scores - np.concatenate(arrays)[:, 2:]
    assert trainer.evaluate(batches)["loss"] == pytest.approx(np.mean(errors**2), rel=1e-5)
    by_dict = nn.Trainer(model, lambda batch: model.loss(batch, "a"), nn.optim.SGD(model), progress=False)
    assert by_dict.evaluate([batches[0][0]]) == trainer.evaluate(batches[:1])


@pytest.mark.parametrize(
    ("column", "place"),
    [
        (["ann", None], "[1]"),
        ([None, "ann"], "[0]"),
        ([0.5, None], "[1]"),
        ([[7, 8], [None, 9]], "[1, 0]"),
        (["ann", float("nan")], "[1]"),
        (np.array([np.nan, "ann"], object), "[0]"),
    ],
)
def test_a_missing_value_is_named_with_its_argument(column, place):
    function = ag.compile(lambda name, batch: batch["x"], grad=False, static="name")
    with pytest.raises(TypeError) as caught:
        function("a", batch={"x": [1.0], "more": [{"user": column}]})
    assert "in argument batch['more'][0]['user'], " in str(caught.value)
    assert f"the value at {place} is missing" in str(caught.value)
    assert not hasattr(caught.value, "__notes__")


def test_a_tuple_may_hold_none_beside_a_number():
    assert ag.compile(lambda pair: pair[0] * (2 if pair[1] is None else 3), grad=False)((1.5, None)) == 3


def test_numbers_that_were_read_as_text_are_named():
    with pytest.raises(TypeError, match="cat: strings are mixed with float32"):
        ag.compile(lambda x, y: ag.cat([x, y]), grad=False)([1.0], ["2"])
