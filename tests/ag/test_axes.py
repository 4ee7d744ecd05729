"""Operators on random shapes, empty and 0-d ones too, with axes and sizes that are often wrong."""

import warnings

import numpy as np
import pytest

import ag
from tests.ag.harness import as_tuple, assert_close

# Each takes the library (`ag` or `torch`), a value, and three small integers.
CALLS = {
    "reshape": lambda m, x, a, b, c: x.reshape(a, b, c),
    "flatten": lambda m, x, a, b, c: x.flatten(a, b),
    "unflatten": lambda m, x, a, b, c: x.unflatten(a, (b, c)),
    "squeeze": lambda m, x, a, b, c: x.squeeze((a, b)),
    "unsqueeze": lambda m, x, a, b, c: x.unsqueeze(a),
    "permute": lambda m, x, a, b, c: x.permute((a, b, c)[: x.ndim]),
    "transpose": lambda m, x, a, b, c: x.transpose(a, b),
    "expand": lambda m, x, a, b, c: x.expand(a, b, c),
    "repeat": lambda m, x, a, b, c: x.repeat(a, b, c),
    "repeat_interleave": lambda m, x, a, b, c: x.repeat_interleave(a, b),
    "flip": lambda m, x, a, b, c: x.flip(a, b),
    "roll": lambda m, x, a, b, c: x.roll(a, b),
    "split": lambda m, x, a, b, c: x.split(a if c > 0 else [a, c], b),
    "chunk": lambda m, x, a, b, c: x.chunk(min(a, 9), b),
    "unbind": lambda m, x, a, b, c: x.unbind(a),
    "cat": lambda m, x, a, b, c: m.cat([x, x.unsqueeze(0) if b > 2 else x], a),
    "stack": lambda m, x, a, b, c: m.stack([x, x.flatten() if b > 1 else x], a),
    "pad": lambda m, x, a, b, c: (ag if m is ag else m.nn.functional).pad(x, (a, b, c, 0)),
    "index_select": lambda m, x, a, b, c: x.index_select(
        a, np.array([b, c]) if m is ag else m.tensor([b, c])
    ),
    "gather": lambda m, x, a, b, c: x.gather(a, np.array([[b, c]]) if m is ag else m.tensor([[b, c]])),
    "tril": lambda m, x, a, b, c: x.tril(a),
    "softmax": lambda m, x, a, b, c: x.softmax(a),
    "log_softmax": lambda m, x, a, b, c: x.log_softmax(a),
    "logsumexp": lambda m, x, a, b, c: x.logsumexp((a, b), c > 0),
    "cumsum": lambda m, x, a, b, c: x.cumsum(a),
    "sum": lambda m, x, a, b, c: x.sum((a, b), c > 0),
    "mean": lambda m, x, a, b, c: x.mean(a, c > 0),
    "var": lambda m, x, a, b, c: x.var(a, keepdim=c > 0),
    "amax": lambda m, x, a, b, c: x.amax((a, b), c > 0),
    "min": lambda m, x, a, b, c: x.min(a, c > 0),
    "argmax": lambda m, x, a, b, c: x.argmax(a, c > 0),
    "topk": lambda m, x, a, b, c: x.topk(a, b),
}


def trials(rng):
    for _ in range(100):
        array = np.asarray(rng.standard_normal(rng.choice(4, rng.integers(4), p=[0.1, 0.3, 0.3, 0.3])))
        yield array, rng.choice([-(2**63), -4, -2, -1, -1, 0, 0, 1, 1, 1, 2, 2, 3, 2**62], 3).tolist()


def eager(call, array, numbers):
    g = ag.Graph()
    outputs = as_tuple(call(ag, g.variable(array), *numbers))
    for y in outputs[:1]:
        if y.dtype.kind == "f":
            g.backward(y.sum())
    return [y.value for y in outputs]


def compiled(call, array, numbers):
    return ag.compile(lambda x: (x, *as_tuple(call(ag, x, *numbers))), grad=False)(array)[1:]


def outcome(run, *arguments):
    try:
        return run(*arguments)
    except (ValueError, TypeError, IndexError) as error:
        return error


@pytest.mark.parametrize("name", CALLS)
def test_errors_name_the_operator_and_are_the_same_when_compiled(name, rng):
    errors = []
    for trial in trials(rng):
        first, second = (outcome(run, CALLS[name], *trial) for run in (eager, compiled))
        errors.append(isinstance(first, Exception))
        if errors[-1]:
            assert repr(first) == repr(second)
            assert str(first).startswith(f"{name}: ")
        else:
            np.testing.assert_equal(first, list(second))
    assert any(errors) and not all(errors)


@pytest.mark.parametrize("name", CALLS)
def test_pytorch_accepts_the_same_and_agrees(torch, name, rng):
    for array, numbers in trials(rng):
        if max(map(abs, numbers)) > 4:
            continue
        ours = outcome(eager, CALLS[name], array, numbers)
        # Each library is lenient in its own way about axes of 0-d and empty values.
        ordinary = array.ndim and array.size
        try:
            with warnings.catch_warnings(action="ignore"):
                theirs = as_tuple(CALLS[name](torch, torch.tensor(array), *numbers))
        except (RuntimeError, ValueError, IndexError):
            assert isinstance(ours, Exception) or not ordinary, (array.shape, numbers)
            continue
        if isinstance(ours, Exception):
            assert not ordinary or min(theirs[0].shape) < 0, (array.shape, numbers, ours)
            continue
        for found, expected in zip(ours, theirs, strict=True):
            assert_close(found, expected.numpy())
