"""Compiled functions and optimizers follow a module's structure, at a cost that does not grow with its data."""

import collections
import dataclasses
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ag
import nn
from nn.optim import SGD
from tests.ag.test_compile import counting


@dataclasses.dataclass
class Affine(nn.Module):
    """Any two are equal."""

    def __post_init__(self):
        self.w = nn.Param(next(WEIGHTS))

    def forward(self, x):
        return x * self.w + 1


WEIGHTS = iter(np.arange(2, 1000, dtype=np.float32) / 8)


def layers_in(value):
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [layer for item in list(items) for layer in layers_in(item)]
    return [value] if isinstance(value, Affine) else []


class Chain(nn.Module):
    def __init__(self, parts):
        self.first, self.parts = Affine(), parts

    def forward(self, x):
        for layer in (self.first, *layers_in(self.parts)):
            x = layer(x)
        return x


def put(key):
    return lambda m: m.parts.__setitem__(key, Affine())


def assign(make):
    return lambda m: setattr(m, "parts", make(m.parts))


def append(m):
    m.parts.append(Affine())


CASES = {
    "an equal module": (Affine, assign(lambda _: Affine())),
    "in a list": (lambda: [Affine()], put(0)),
    "in a dict": (lambda: {"a": Affine()}, put("a")),
    "in a tuple": (lambda: (Affine(),), assign(lambda _: (Affine(),))),
    "equal modules swapped": (lambda: [Affine(), Affine()], lambda m: m.parts.reverse()),
    "an equal list": (lambda: [Affine()], assign(list), append),
    "an equal empty list": (list, assign(list), append),
    "a dict reordered": (
        lambda: {"a": Affine(), "b": Affine()},
        lambda m: m.parts.update(a=m.parts.pop("a")),
    ),
    "move_to_end": (
        lambda: collections.OrderedDict(a=Affine(), b=Affine()),
        lambda m: m.parts.move_to_end("a"),
    ),
    "a defaultdict": (lambda: collections.defaultdict(Affine, a=Affine()), lambda m: m.parts.clear()),
    "64 slots": (lambda: [None] * 64, put(3)),
    "5000 slots": (lambda: [None] * 5000, put(4000)),
    "slots of zeros": (lambda: [0] * 100, put(3)),
    "slots in a dict": (lambda: dict.fromkeys(range(100)), put(3)),
    "empty lists": (lambda: [[] for _ in range(100)], lambda m: m.parts[3].append(Affine())),
    "the end of a log": (lambda: list(range(100)), lambda m: m.parts.append(1), append),
    "the end of a vocabulary": (lambda: {k: k for k in range(100)}, put("new")),
    "a log that was emptied": (
        lambda: list(range(100)),
        lambda m: m.parts.__delitem__(slice(1, None)),
        put(0),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_change_is_followed(case):
    parts, *changes = CASES[case]
    model = Chain(parts())
    f, optimizer = ag.compile(model, grad=False), SGD(model)
    for change in (lambda m: None, *changes):
        change(model)
        layers, expected = [model.first, *layers_in(model.parts)], 1.0
        for layer in layers:
            expected = expected * layer.w.item() + 1
        assert_allclose(f(1.0), expected, rtol=1e-6)
        assert [p.id for p in optimizer.parameters()] == [layer.w.id for layer in layers]


class Vocabulary(dict):
    """Counts the passes over it."""

    passes = 0

    def values(self):
        self.passes += 1
        return super().values()


def test_a_vocabulary_is_not_read_again_by_steps_or_new_shapes():
    model = nn.Linear(2, 1)
    model.words, model.log = Vocabulary({f"w{k}": k for k in range(100)}), []
    (loss, recordings), optimizer = counting(lambda x: model(x).sum()), SGD(model)
    loss(np.ones((9, 2), np.float32))
    passes = model.words.passes
    for k in range(100):
        model.last, model.recent = loss(np.ones((9 - k % 3, 2), np.float32)), [k]
        model.log.append(k)
        optimizer.step()
    assert (model.words.passes, len(recordings)) == (passes, 5)


def test_recording_is_linear_in_a_list_of_modules():
    def calls(count):
        layers, events = [nn.Linear(1, 1) for _ in range(count)], []
        f = ag.compile(lambda x: [x := layer(x) for layer in layers][-1], grad=False)
        before = sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            f([1.0])
        finally:
            sys.setprofile(before)
        return len(events)

    calls(1)
    assert calls(800) < 4.5 * calls(200)
