"""Ctrl-C while a graph records leaves it usable, with the nodes that it had."""

import contextlib
import itertools

import pytest
from numpy.testing import assert_array_equal

import ag
import nn
from tests.interruption import faults


# Python reports and drops what is raised in a finalizer.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("wrap", [lambda fn: fn, ag.function], ids=["plain", "function"])
@pytest.mark.parametrize(
    "options", [{}, {"lazy": True}, {"batch": True}, {"batch": True, "grad": False}], ids=str
)
def test_at_every_line(options, wrap):
    words, scale = nn.Embedding(4, 2), nn.Param([2.0, 4.0])
    model = wrap(lambda key: words(key) * scale)
    for _ in range(3):  # This compiles the kernels, and settles the recording.
        g = ag.Graph(**options)
        assert ag.stack([model(g.constant(1)), model(g.constant(1))]).value.any()
    for n in itertools.count(1):
        g, countdown = ag.Graph(**options), faults.Countdown(n)
        before = words(g.constant(1))
        with contextlib.suppress(KeyboardInterrupt), faults.signal_at_a_line(countdown):
            model(g.constant(2))
        if not countdown.fired:
            break
        after = model(g.constant(3))
        assert_array_equal(before.value, words.weight.value[1])
        assert_array_equal(after.value, words.weight.value[3] * scale.value)
    assert n > 20
