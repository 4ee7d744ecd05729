"""The warning for a compiled function whose results come back as ever larger arguments."""

import numpy as np
import pytest

import ag

pytestmark = pytest.mark.filterwarnings("error")


def test_a_past_that_grows_is_reported_once():
    def step(x, past):
        keys = ag.cat([past, x], 1)
        return ag.scaled_dot_product_attention(x, keys, keys), keys

    compiled, x = ag.compile(step, grad=False), np.ones((2, 1, 4), np.float32)
    with pytest.warns(UserWarning, match="key-value cache.*docs/sequences.md") as said:
        for start in (0, 100):
            past = np.ones((2, start, 4), np.float32)
            for _ in range(30):
                _, past = compiled(x, past)
    assert [warning.filename for warning in said] == [__file__]
    assert past.shape == (2, 130, 4)


@pytest.mark.parametrize(
    "lengths", [range(2, 40), range(40, 2, -1), np.random.default_rng(0).permutation(np.arange(2, 40))]
)
def test_batches_of_varying_size_are_not(lengths):
    compiled = ag.compile(lambda x, state: (x * 2, x[:, 1:], x.sum(0), state + 1), grad=False)
    state = np.zeros(3)
    for n in lengths:
        *_, state = compiled(np.ones((8, n)), state)
    assert state[0] == len(lengths)
