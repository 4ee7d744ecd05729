"""Strings can be rearranged and compared in a graph, as NumPy does it with arrays of objects."""

import gc
import weakref

import numpy as np
import pytest

import ag
from nn.training.resuming import checksum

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
    g = ag.Graph(grad=False)
    leaf = g.constant(["word", "other"])
    text = weakref.ref(leaf._tape.strings[leaf.id])
    last = leaf[::-1][1:]
    del leaf
    assert text() is not None and last.value.tolist() == ["word"]
    del last
    assert text() is None


def random_words(rng, count):
    limits = rng.choice([0x80, 0x800, 0x10000, 0x110000][: rng.integers(1, 5)], count)
    return ["".join(map(chr, rng.integers(0, limit, rng.integers(6)))) for limit in limits]


@pytest.mark.parametrize("seed", range(20))
def test_numpys_strings_of_a_fixed_width_equal_pythons(seed):
    rng = np.random.default_rng(seed)
    fixed = np.array(random_words(rng, 6 * seed), "U5").reshape(3, -1)
    fixed = [fixed, fixed.T, fixed[:, ::2], fixed.astype(">U5")][seed % 4]
    both = ag.compile(lambda x, y: (x, x == y), grad=False)
    for _ in range(3):
        found, equal = both(fixed, fixed.astype(object))
        assert found.tolist() == fixed.tolist() and equal.all()


def test_a_number_that_is_no_character_is_refused():
    with pytest.raises(ValueError, match="argument 0.*no code point"):
        ag.compile(lambda x: x, grad=False)(np.array([0x110000], np.uint32).view("U1"))


@pytest.mark.parity
@pytest.mark.parametrize("form", ["string", "large_string", "sliced", "chunked", "pandas"])
def test_arrows_strings_equal_pythons(form):
    import pandas as pd
    import pyarrow as pa

    words = ["", "é\0", "日本語", "a", "", "long" * 99]
    column = {
        "string": pa.array(words),
        "large_string": pa.array(words, pa.large_string()),
        "sliced": pa.array(["before", *words, "after"])[1:-1],
        "chunked": pa.chunked_array([words[:2], words[2:]]),
        "pandas": pd.Series(words, dtype="string[pyarrow]"),
    }[form]
    same = ag.compile(lambda x: x, grad=False)
    assert [same(column).tolist() for _ in range(3)] == [words] * 3
    with pytest.raises(TypeError, match="missing"):
        same(pa.array(["a", None]))


@pytest.mark.parametrize("words", [["a", "", "日本"], [""], []])
def test_a_batchs_checksum_does_not_depend_on_how_its_strings_are_held(words):
    """A run that an earlier release began resumes only if it stays the same."""
    assert checksum((np.array(words, "U3"),), set()) == checksum((np.array(words, object),), set())
