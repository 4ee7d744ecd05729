"""A step writes only finite numbers, and a loop that cannot train says so."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ag
import nn
from nn import optim
from storage import Store


class Momentum(optim.Optimizer):
    def __init__(self, params, lr=0.1, weight_decay=0.0):
        self.lr, self.weight_decay = lr, weight_decay
        super().__init__(params)

    def state(self, width):
        return {"mean": width}

    @staticmethod
    def update(value, grad, mean, lr, weight_decay):
        for i in range(len(value)):
            mean[i] += grad[i] + weight_decay * value[i]
            value[i] -= lr * mean[i]


rules = pytest.mark.parametrize(
    ("rule", "settings"),
    [
        (optim.SGD, {}),
        (optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (optim.Adagrad, {}),
        (optim.RowwiseAdagrad, {}),
        (optim.Adadelta, {}),
        (optim.RMSprop, {"momentum": 0.5, "centered": True}),
        (optim.Adam, {}),
        (optim.AdamW, {"amsgrad": True}),
        (optim.RAdam, {}),
        (optim.LAMB, {}),
        (optim.FTRL, {"l1": 0.1}),
        (Momentum, {}),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)


def floats(*values):
    return np.array(values, np.float32)


@rules
@pytest.mark.parametrize("decay", [0, 0.1])
def test_a_mask_stays_and_the_others_train_as_if_it_were_zero(rule, settings, decay, rng):
    start, masks = rng.normal(size=70).astype(np.float32), np.arange(70) % 9 == 0
    masked, plain = nn.Param(np.where(masks, -np.inf, start)), nn.Param(start * ~masks)
    optimizer = rule([masked, plain], lr=0.1, weight_decay=decay, **settings)
    for gradient in rng.normal(size=(8, 70)) * ~masks:
        masked.accumulate_grad(gradient)
        plain.accumulate_grad(gradient)
        optimizer.step()
    assert (plain.value != start).all()
    assert_allclose(masked.value, np.where(masks, -np.inf, plain.value), rtol=1e-6)
    assert all(np.isfinite(state).all() for state in masked.payload.data.values())


@rules
def test_any_finite_input_leaves_finite_numbers_that_are_right_or_an_error(rule, settings, rng):
    """The same step in float64 has the range to show what is right."""
    outcomes = set()
    for _ in range(60):
        start, gradient = (rng.normal(size=(2, 3)) * 10.0 ** rng.choice([0, 0, 15, 25, 37], (2, 3))).astype(
            "f"
        )
        params, lr = [nn.Param(start.astype(dtype)) for dtype in "fd"], 10.0 ** rng.choice([-2, 5, 30])
        for param in params[::-1]:
            param.accumulate_grad(gradient)
            try:
                rule(param, lr=lr, weight_decay=0.1, **settings).step()
            except OverflowError:
                outcomes.add("raised")
                assert param.dtype == np.float32 and not param.has_grad
                break
        else:
            outcomes.add("stepped")
            assert_allclose(params[0].value, params[1].value, rtol=1e-3, atol=1e-6 * abs(start).max())
        assert all(np.isfinite(x).all() for x in (params[0].value, *params[0].payload.data.values()))
    assert outcomes == {"raised", "stepped"}


@pytest.mark.parametrize(("rule", "lr"), [(optim.Adagrad, 10), (Momentum, 10)])
@pytest.mark.parametrize("stored", [False, True])
def test_a_row_that_overflows_stays_and_everything_else_takes_the_step(tmp_path, rule, lr, stored):
    with Store(tmp_path) as store:
        (table := store.table("t", 1)).put([0, 1], [[1.0], [1.0]])
        layer = nn.StoredEmbedding(table) if stored else nn.Embedding.from_pretrained(floats([1], [1]), False)
        later, g = nn.Param(floats(1)), ag.Graph()
        optimizer = rule([layer, later], lr=lr)
        g.backward(layer(g.constant([0, 1])), floats([3e38], [1]))
        later.accumulate_grad([1])
        with pytest.raises(OverflowError, match="table 't'" if stored else "weight"):
            optimizer.step()
        assert optimizer.steps == 1 and later.value == -9
        g.backward(layer(g.constant([0])), floats([1]))
        optimizer.step()
        assert layer(g.constant([0, 1])).value.tolist() == [[-9], [-9]]


def test_an_overflow_in_any_part_of_a_long_row_is_reported():
    param, gradient = nn.Param(np.ones(100_000, np.float32)), np.ones(100_000, np.float32)
    gradient[77_777] = 1e30
    param.accumulate_grad(gradient)
    with pytest.raises(OverflowError):
        optim.Adam(param, lr=1).step()
    assert_allclose(param.value, gradient > 1, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "size"), [("f", 1e-30), ("f", 1e37), ("d", 1e-200), ("d", 1e200), ("d", 1)]
)
def test_a_constraint_leaves_masks_and_holds_at_any_size(dtype, size):
    param = nn.Param(np.array([3 * size, -np.inf, 4 * size], dtype))
    param.accumulate_grad(np.zeros(3))
    optim.SGD(param, constraint=optim.UnitNorm()).step()
    assert_allclose(param.value, [0.6, -np.inf, 0.8], rtol=1e-6)


def test_a_norm_that_overflows_does_not_clip_the_gradients_to_zero():
    param = nn.Param(floats(1))
    optimizer = optim.SGD(param, clip_grad_norm=1, norm_type=20)
    param.accumulate_grad([1e30])
    with pytest.raises(FloatingPointError, match="norm"):
        optimizer.step()
    assert (optimizer.steps, param.value, param.has_grad) == (0, 1, False)


def test_lbfgs_leaves_a_mask():
    logits = nn.Param([0.0, -np.inf, 0.0])
    loss = ag.compile(lambda shares: nn.cross_entropy(logits, shares))
    optim.LBFGS(logits, line_search_fn="strong_wolfe").step(lambda: loss(floats(0.25, 0, 0.75)))
    assert_allclose(logits.value, [-np.log(3) / 2, -np.inf, np.log(3) / 2], atol=1e-3)


@pytest.mark.parametrize("through_the_model", [False, True])
@pytest.mark.parametrize(("trained", "allowed"), [(0, 1), (3, 9)])
def test_zero_grad_may_skip_batches_but_not_all(through_the_model, trained, allowed):
    model = nn.Linear(1, 1)
    optimizer, before = optim.SGD(model, lr=1), model.bias.value

    def step(*order):
        for what in order:
            if what == "zero":
                (model if through_the_model else optimizer).zero_grad()
            else:
                model.bias.accumulate_grad([1.0])
        optimizer.step()

    for _ in range(trained):
        step("backward", "zero", "backward")
        for _ in range(5):
            step("backward", "zero")
        step("zero")
        step("backward")
    for _ in range(allowed):
        step("backward", "zero")
    with pytest.raises(RuntimeError, match="remove zero_grad"):
        step("backward", "zero")
    assert_array_equal(np.round(before - model.bias.value), [2 * trained])


def rebinds_first(value, grad, mean):
    mean, change = mean + grad, grad
    value -= change + mean


def rebinds_second(value, grad, mean):
    change, mean = grad, mean + grad
    value -= change + mean


def rebinds_a_captured_name(value, grad, mean):
    mean = mean + grad
    value -= (lambda: mean)()


@pytest.mark.parametrize("update", [rebinds_first, rebinds_second, rebinds_a_captured_name])
def test_a_rule_that_rebinds_its_state_is_refused(update):
    with pytest.raises(TypeError, match=r"mean\[:\] = "):
        type("Rule", (Momentum,), {"update": staticmethod(update)})(nn.Param([0.0]))


RATE = 1.0


@pytest.mark.parametrize("through", ["step", "Combined", "Trainer"])
def test_a_rule_follows_the_globals_closures_and_arrays_that_it_reads(through, monkeypatch):
    factors, sign = np.ones(1), 1.0

    def signed(x):
        return sign * x

    class Rule(optim.Optimizer):
        def state(self, width):
            return {"count": 1}

        @staticmethod
        def update(value, grad, count):
            count[0] += 1
            value[0] -= RATE * factors[0] * signed(grad[0]) * count[0]

    model = nn.Sequential(nn.PReLU(init=0.0))
    (param,) = model.parameters()
    optimizer = optim.Combined(Rule(model)) if through == "Combined" else Rule(model)
    trainer = nn.Trainer(model, lambda x: -model(x).sum(), optimizer, threads=1)
    moves = []

    def step():
        before = param.value.item()
        if through == "Trainer":
            trainer.fit([(floats(-1),)], epochs=1)
        else:
            param.accumulate_grad([1.0])
            optimizer.step()
        moves.append(before - param.value.item())

    step()
    monkeypatch.setitem(globals(), "RATE", 10.0)
    step()
    factors[0] = 10
    step()
    sign = -1.0
    step()
    assert moves == [1, 20, 300, -400]
