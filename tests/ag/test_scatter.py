"""What the cases of the scatter family leave out: ties, zeros, empty segments and errors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ag


def gradients(function, *arrays):
    g = ag.Graph()
    leaves = [g.variable(np.float64(x)) for x in arrays]
    y = function(*leaves)
    g.backward(y.sum())
    return [y.value.tolist(), *(x.grad.tolist() for x in leaves)]


def test_ties_share_the_gradient_and_an_excluded_x_takes_no_share():
    def largest(include_self):
        return lambda x, src: x.scatter_reduce(0, [0, 0, 0], src, "amax", include_self=include_self)

    assert gradients(largest(True), [2, 7], [2, 1, 2]) == [[2, 7], [1 / 3, 1], [1 / 3, 0, 1 / 3]]
    assert gradients(largest(False), [2, 7], [2, 1, 2]) == [[2, 7], [0, 1], [0.5, 0, 0.5]]


def test_a_product_has_its_gradient_at_zeros():
    found = gradients(lambda x, src: x.scatter_reduce(0, [0, 0, 1, 1], src, "prod"), [2, 3], [0, 5, 0, 0])
    assert found == [[0, 0], [0, 0], [10, 0, 0, 0]]


def test_the_last_of_repeated_places_stays():
    assert gradients(lambda x, src: x.scatter(0, [1, 1], src), [1, 2], [3, 4]) == [[1, 4], [1, 0], [0, 1]]


def test_a_number_takes_the_type_of_x():
    mask = ag.Graph().constant([False, False])
    assert_array_equal(mask.scatter(0, [1], 1).value, [False, True], strict=True)


def test_empty_segments_nan_and_other_axes():
    x = ag.Graph().constant(np.array([[1, 2, np.nan, 4]]))
    expected = {"sum": 0, "prod": 1, "mean": np.nan, "max": -np.inf, "min": np.inf}
    for (reduce, empty), first in zip(expected.items(), [3, 2, 1.5, 2, 1], strict=True):
        assert_array_equal(
            ag.segment_reduce(x, reduce, lengths=[2, 0, 2], axis=1).value, [[first, empty, np.nan]]
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: x.index_add(0, [0, 2], x),
            r"index_add: index 2 is out of range for dim 0 of shape \(2, 3\)",
        ),
        (lambda x: x.index_add(0, [0, -1], x), "index -1 is out of range"),
        (lambda x: x.index_add(1, [0, 1], x), r"need a source of shape \(2, 2\), got \(2, 3\)"),
        (lambda x: x.index_add(0, [[0, 1]], x), "the index must have one axis"),
        (lambda x: x.index_add(0, [0.0, 1.0], x), "index must hold integers"),
        (lambda x: x.scatter(1, [[3]], 1.0), "scatter: index 3 is out of range for dim 1"),
        (lambda x: x.scatter(1, [[0]]), "either src or value"),
        (lambda x: x.scatter_add(1, [0], x), r"scatter_add: an index of shape \(1,\) does not fit"),
        (lambda x: x.scatter_add(1, [[0]] * 3, 1.0), "does not fit"),
        (lambda x: x.scatter_add(2, [[0]], x), "dim 2 is out of range"),
        (lambda x: x.scatter_reduce(1, [[0]], x, "max"), "reduce must be"),
        (lambda x: x.masked_scatter([True] * 3, x[0]), "at most the source's 3 elements, got 6"),
        (lambda x: ag.segment_reduce(x, "sum", lengths=[1]), r"add up to 2.*got \[1\]"),
        (lambda x: ag.segment_reduce(x, "sum", lengths=[3, -1]), "lengths must be from 0"),
        (lambda x: ag.segment_reduce(x, "sum", offsets=[0, 2, 1]), "offsets must not fall"),
        (lambda x: ag.segment_reduce(x, "sum", lengths=[[2]]), r"lengths of shape \(segments,\)"),
        (lambda x: ag.segment_reduce(x, "sum"), "either lengths or offsets"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        call(ag.Graph().constant(np.ones((2, 3))))
