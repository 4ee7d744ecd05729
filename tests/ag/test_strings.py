"""Strings can be rearranged and compared in a graph, as NumPy does it with arrays of objects."""

import gc
import sys

import numpy as np
import pytest

import ag

WORDS = np.array([["a", "", "é\0x"], ["\udc80", "a", "long" * 99]], object)


@pytest.fixture(params=["eager", "lazy", "no gradients", "compiled"])
def run(request):
    def run(function, *arrays):
        if request.param == "compiled":
            compiled = ag.compile(function, grad=False)
            compiled(*(np.flip(x) for x in arrays))
            return compiled(*arrays)
        g = ag.Graph(lazy=request.param == "lazy", grad=request.param != "no gradients")
        result = function(*(g.constant(x.copy()) for x in arrays))
        gc.collect()
        return result.value

    return run


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: x[:, 1], None),
        (lambda x: x[1, 2], lambda x: np.array(x[1, 2], object)),
        (lambda x: x[::-1, [2, 0, 2]], None),
        (lambda x: x[:0], None),
        (lambda x: x.T.reshape(-1)[1:], None),
        (lambda x: x.unbind(1)[2], lambda x: x[:, 2]),
        (lambda x: ag.cat([x, x[:, :1], [["p"], ["q"]]], 1), lambda x: np.c_[x, x[:, :1], ["p", "q"]]),
        (lambda x: ag.stack([x[1], x[0]], 1), lambda x: x[::-1].T),
        (lambda x: x == "a", None),
        (lambda x: x[:, :1] != x[::-1], None),
        (lambda x: x == "é", None),
        (lambda x: ag.where(x == "", "<none>", x), lambda x: np.where(x == "", "<none>", x)),
        (lambda x: ag.pad(x, (0, 1), value="<pad>"), lambda x: np.c_[x, ["<pad>"] * 2]),
    ],
)
def test_they_give_what_numpy_does(run, ours, theirs):
    np.testing.assert_array_equal(run(ours, WORDS), (theirs or ours)(WORDS), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x,
        lambda x: x < "b",
        lambda x: x == 1,
        lambda x: x.to(np.int64),
        lambda x: x.sum(),
        lambda x: ag.cat([x, np.ones((2, 3), int)]),
        lambda x: ag.where(x == "a", 0, x),
        lambda x: ag.pad(x, (1, 1)),
        lambda x: x.graph.constant([1.0])[x],
    ],
)
def test_they_are_never_taken_for_numbers(run, function):
    with pytest.raises(TypeError):
        run(function, WORDS)


def test_a_leaf_can_be_given_other_strings():
    g = ag.Graph()
    leaf = g.constant(["a", "b"])
    last = leaf[::-1]
    g.replace_value(leaf, ["c", "d"])
    assert last.value.tolist() == ["d", "c"]


def test_a_graph_without_gradients_keeps_text_only_while_a_node_needs_it():
    g, word = ag.Graph(grad=False), "word" * 3
    before = sys.getrefcount(word)
    last = g.constant([word, "other"])[::-1][1:]
    assert sys.getrefcount(word) > before and last.value.tolist() == [word]
    del last
    assert sys.getrefcount(word) == before
