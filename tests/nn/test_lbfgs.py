import copy

import numpy as np
import pytest

import ag
import nn
from nn.optim import LBFGS


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def bumpy(x):
    return ((3 * x).sin() * 4 + x * x * x * x / 50).sum() + (x[1:] * x[:-1]).sum().cos()


def closure_of(function, *params, seen=None):
    def closure():
        g = ag.Graph()
        x = ag.cat([g.wrap(param) for param in params])
        if seen is not None:
            seen.append(x.value)
        g.backward(loss := function(x))
        return loss

    return closure


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": 0.05, "max_iter": 4},
        {"lr": 0.02, "max_eval": 3, "history_size": 2},
        {"line_search_fn": "strong_wolfe", "max_iter": 5},
        {"line_search_fn": "strong_wolfe", "lr": 30, "max_iter": 4, "max_eval": 20, "history_size": 3},
        {"line_search_fn": "strong_wolfe", "lr": 1e-3, "max_iter": 3, "max_eval": 7},
        {"line_search_fn": "strong_wolfe", "max_iter": 1},
        {"line_search_fn": "strong_wolfe", "max_iter": 4, "tolerance_change": 0.5, "tolerance_grad": 2.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("function", [rosenbrock, bumpy])
def test_it_tries_the_points_that_pytorch_tries(torch, function, settings):
    for seed in range(6):
        start, ours, theirs = np.random.default_rng(seed).uniform(-1.5, 1.5, 5), [], []
        params, tensor = [nn.Param(start[:2]), nn.Param(start[2:])], torch.tensor(start, requires_grad=True)
        optimizer, peer = LBFGS(params, **settings), torch.optim.LBFGS([tensor], **settings)

        def closure(tensor=tensor, theirs=theirs):
            tensor.grad = None
            theirs.append(tensor.detach().numpy().copy())
            (loss := function(tensor)).backward()
            return loss.detach()

        for _ in range(3):
            loss = optimizer.step(closure_of(function, *params, seen=ours))
            assert loss.item() == pytest.approx(peer.step(closure).item(), rel=1e-4)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(
            np.concatenate([p.value for p in params]), tensor.detach(), rtol=1e-4, atol=1e-4
        )


def test_it_finds_the_minimum_and_leaves_no_gradient():
    x, unused = nn.Param(np.full(6, -1.2)), nn.Param([2.0])
    LBFGS([x, unused], max_iter=200, line_search_fn="strong_wolfe").step(closure_of(rosenbrock, x))
    np.testing.assert_allclose(x.value, 1, atol=1e-4)
    assert not x.has_grad and unused.value.tolist() == [2] and unused.dtype == np.float32


def test_the_line_search_backs_away_from_nan_and_without_it_the_step_is_undone():
    x = nn.Param(np.array([3.0, 0.2]))
    closure = closure_of(lambda x: (x - x.log()).sum(), x)
    with pytest.raises(FloatingPointError, match="changed nothing"):
        LBFGS(x, lr=100).step(closure)
    assert x.value.tolist() == [3, 0.2] and not x.has_grad
    LBFGS(x, lr=100, max_eval=200, line_search_fn="strong_wolfe").step(closure)
    np.testing.assert_allclose(x.value, 1, atol=1e-3)


def test_an_interrupted_step_a_copy_and_a_loaded_state_all_go_on_alike():
    x = nn.Param(np.full(4, -1.2))
    optimizer = LBFGS(x, max_iter=5, line_search_fn="strong_wolfe")
    optimizer.step(closure_of(rosenbrock, x))
    (y, copied), z = copy.deepcopy((x, optimizer)), nn.Param(x.value)
    loaded = LBFGS(z, max_iter=5, line_search_fn="strong_wolfe")
    loaded.load_state_dict(optimizer.state_dict())
    seen = []

    def interrupted(x):
        if len(seen) == 4:
            raise KeyboardInterrupt
        return rosenbrock(x)

    with pytest.raises(KeyboardInterrupt):
        optimizer.step(closure_of(interrupted, x, seen=seen))
    for each, param in ((optimizer, x), (copied, y), (loaded, z)):
        each.step(closure_of(rosenbrock, param))
    assert x.value.tolist() == y.value.tolist() == z.value.tolist() != seen[0].tolist()
    assert optimizer.steps == loaded.steps == 2
    with pytest.raises(ValueError, match="for 4 values"):
        LBFGS(nn.Param([1.0])).load_state_dict(optimizer.state_dict())


def test_a_param_that_is_frozen_between_steps_stays():
    x, y = nn.Param(np.full(2, -1.2)), nn.Param(np.full(2, 0.5))
    optimizer, closure = (
        LBFGS([x, y], max_iter=4, line_search_fn="strong_wolfe"),
        closure_of(rosenbrock, x, y),
    )
    optimizer.step(closure)
    x.requires_grad, before = False, (x.value, y.value)
    optimizer.step(closure)
    assert (x.value == before[0]).all() and (y.value != before[1]).all()


def test_mistakes_are_named():
    x = nn.Param([1.0])
    for settings in ({"lr": -1}, {"max_iter": 0}, {"history_size": 1.5}, {"line_search_fn": "wolfe"}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            LBFGS(x, **settings)
    with pytest.raises(TypeError, match="must return the loss"):
        LBFGS(x).step(lambda: None)
    with pytest.raises(RuntimeError, match="no Param a gradient"):
        LBFGS(x).step(lambda: 1.0)
    with pytest.raises(ValueError, match="no Params"):
        LBFGS([])
