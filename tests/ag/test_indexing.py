"""Random indexing expressions against NumPy."""

import numpy as np
import pytest

import ag


def random_item(rng, shape):
    """One part of a key, often but not always right for a value whose next axes have this shape."""
    n = shape[0] if shape else 1

    def bound():
        return None if rng.random() < 0.4 else int(rng.integers(-n - 2, n + 3))

    def indices(size):
        return rng.integers(-n, n + (n == 0 or rng.random() < 0.05), size)

    choices = [
        lambda: None,
        lambda: ...,
        lambda: int(indices(())),
        lambda: slice(bound(), bound(), rng.choice([None, 1, 2, -1, -3, 10**30, -(10**30)])),
        lambda: slice(None, None, rng.choice([None, -1])),
        lambda: indices([(2,), (1,), (3, 1), (1, 2)][rng.integers(4)]),
        lambda: indices(2).tolist(),
        lambda: np.asarray(rng.random(shape[: rng.integers(3)]) < 0.6),
    ]
    return choices[rng.integers(len(choices))]()


def random_key(rng, shape):
    key = []
    for _ in range(rng.integers(len(shape) + 2)):
        key.append(item := random_item(rng, shape))
        mask = isinstance(item, np.ndarray) and item.dtype == bool
        shape = shape[item.ndim if mask else item is not None :]
    return tuple(key)


def test_random_keys_select_and_differentiate_as_in_numpy(rng):
    selected = refused = 0
    for _ in range(4000):
        array = rng.standard_normal(rng.choice(5, rng.integers(5), p=[0.04, 0.16, 0.2, 0.3, 0.3]))
        key = random_key(rng, array.shape)
        g = ag.Graph()
        x = g.variable(np.asarray(array))
        ours = tuple(g.constant(i) if isinstance(i, np.ndarray) and rng.random() < 0.5 else i for i in key)
        try:
            expected = x.value[key]
        except (IndexError, DeprecationWarning):
            with pytest.raises(IndexError, match=r"^(index|slice)"):
                x[ours]
            refused += 1
            continue
        try:
            y = x[ours]
        except IndexError:
            assert expected.size == 0, key  # NumPy skips some checks where nothing is selected.
            continue
        np.testing.assert_array_equal(y.value, expected, strict=True, err_msg=str(key))
        gradient, total = rng.standard_normal(y.shape), np.zeros(x.shape)
        g.backward(y, gradient)
        np.add.at(total.reshape(-1), np.arange(total.size).reshape(x.shape)[key], gradient)
        np.testing.assert_allclose(total * 0 if x.grad is None else x.grad, total, atol=1e-12)
        selected += expected.size > 0
    assert selected > 1500 and refused > 300


@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (3, IndexError, r"index 3 is out of range for dim 0 of shape \(3, 4\)"),
        ((0, [1, -5]), IndexError, r"index -5 is out of range for dim 1 of shape \(3, 4\)"),
        (np.array([2**64 - 1], np.uint64), IndexError, "out of range"),
        ([2**64 - 1], IndexError, "out of range"),
        (10**30, IndexError, "out of range"),
        ((0, 0, 0), IndexError, "3 indices are too many"),
        (([0, 1], [0, 1, 2]), IndexError, "cannot be broadcast"),
        (np.ones(4, bool), IndexError, r"a mask of shape \(4,\)"),
        (1.0, TypeError, "integers or booleans, got 1.0"),
        ("a", TypeError, "integers or booleans, got 'a'"),
        (slice(0.5), TypeError, "bounds must be Python integers"),
        (slice(None, None, 0), ValueError, "step cannot be zero"),
    ],
)
def test_a_wrong_key_is_named(key, error, message):
    with pytest.raises(error, match=message):
        ag.Graph().constant(np.zeros((3, 4)))[key]


def test_a_compiled_function_checks_each_batch_of_indices():
    pick = ag.compile(lambda x, i: x[i], grad=False)
    assert pick(np.arange(3.0), [2, -3]).tolist() == [2, 0]
    with pytest.raises(IndexError, match="index 3 is out of range"):
        pick(np.arange(3.0), [2, 3])
    assert pick(np.arange(3.0), [1, 1]).tolist() == [1, 1]


def test_a_mask_never_gives_a_stale_shape():
    with pytest.raises(RuntimeError, match="masked_fill"):
        ag.compile(lambda x: x[x > 0], grad=False)(np.ones(3))
    g = ag.Graph()
    x = g.constant(np.array([1.0, -1.0, 2.0]))
    y = x[x > 0]
    g.replace_value(x, [-1.0, 3.0, 4.0])
    assert y.value.tolist() == [3, 4]
    g.replace_value(x, [1.0, 3.0, 4.0])
    with pytest.raises(ValueError, match="selected 2 elements .* now selects 3"):
        g.forward()


def test_assignment_names_the_cure():
    with pytest.raises(TypeError, match="ag.where"):
        ag.Graph().constant([1.0])[0] = 2
