"""Nodes have PyTorch's methods."""

import pickle

import numpy as np
import pytest

import ag
from tests.ag.harness import assert_close

UNARY = "neg ceil floor round reciprocal erf expm1 log1p tan isnan isfinite logical_not"
BINARY = "add sub mul div floor_divide remainder maximum minimum eq ne lt le gt ge logical_and logical_or logical_xor"


def test_every_operator_has_the_method_that_pytorch_has(torch):
    missing = {name for name in ag.__all__ if hasattr(torch.Tensor, name) and not hasattr(ag.Node, name)}
    assert missing == {"index"}  # PyTorch's is undocumented, and means something else.


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_a_method_records_the_operator_of_its_name_with_itself_first(name):
    g = ag.Graph(lazy=True)
    operands = [
        g.constant([True] if "logical" in name else [1.0]) for _ in range(1 + (name in BINARY.split()))
    ]
    y, tape = getattr(ag.Node, name)(*operands), g._recorder.tape
    assert (tape.plans[y.id].name, list(tape.all_operands()[y.id])) == (name, [x.id for x in operands])


def test_a_method_has_its_functions_docstring_and_can_be_pickled():
    for name in set(ag.__all__) & set(vars(ag.Node)) - {"grad", "where"}:
        method, function = getattr(ag.Node, name), getattr(ag, name)
        assert method.__doc__.replace("other", "y") == function.__doc__.replace("other", "y")
        assert pickle.loads(pickle.dumps(method)) is method


@pytest.mark.parametrize("name", BINARY.split())
def test_the_second_operand_of_a_method_is_called_other(name):
    x = ag.Graph(lazy=True).constant([True] if "logical" in name else [1.0])
    assert getattr(x, name)(other=x).operator == name


@pytest.mark.parametrize("name", ["greater", "greater_equal", "less", "less_equal", "not_equal"])
def test_the_long_names_of_comparisons_mean_what_numpys_do(name):
    array = np.array([0, 1, 2, np.nan], np.float32)
    x, expected = ag.Graph().constant(array), getattr(np, name)(array, 1).tolist()
    assert getattr(ag, name)(x, 1).tolist() == getattr(x, name)(1).tolist() == expected


def test_the_other_methods_match_pytorch(torch):
    def results(x, n):
        found = [*x.sort(0, True), x.argsort(), x.where(x > 0, -x), n.type_as(x), x.view_as(n), x.greater(1)]
        return [*found, x.nonzero(), *(x > 0).nonzero(as_tuple=True), x[0, 0].nonzero(), x[:0].nonzero()]

    arrays, g = (np.array([[3.0, 0, -1], [0.5, 2, 4]]), np.arange(6)), ag.Graph()
    for ours, theirs in zip(
        results(*map(g.constant, arrays)), results(*map(torch.tensor, arrays)), strict=True
    ):
        assert_close(ours.value, theirs.numpy())
        assert ours.tolist() == theirs.tolist()


def test_nonzero_cannot_be_compiled():
    with pytest.raises(RuntimeError, match="nonzero: its shape depends on the values"):
        ag.compile(ag.nonzero, grad=False)([1, 0])


@pytest.mark.parametrize(
    "function", [np.nonzero, np.argwhere, np.argsort, np.round, np.sort, np.concatenate, np.where]
)
def test_numpys_functions_of_the_same_names_still_give_numpys_results(function):
    array = np.array([[0.0, 2.6], [-1.5, 0]])
    found, expected = function(ag.Graph().constant(array)), function(array)
    assert type(found) is type(expected)
    np.testing.assert_equal(found, expected)
