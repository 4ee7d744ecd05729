import builtins
import inspect
import re

import numpy as np
import pytest

import ag
import nn
import storage
from tests import interface

HINT = "If the change is meant, and breaks no program, run `python -m tests.interface`."


def test_public_signatures_are_the_committed_ones():
    assert interface.listing().splitlines() == interface.LIST.read_text().splitlines(), HINT


def test_the_reference_is_current():
    assert interface.reference().splitlines() == interface.REFERENCE.read_text().splitlines(), HINT


def test_every_public_name_has_a_docstring():
    bare = {name for name, value in interface.everything().items() if not value.__doc__}
    assert bare - set(interface.ALIASES) == set()


def test_a_class_that_hides_a_builtin_type_keeps_its_annotations_as_text():
    # Python 3.14 evaluates them late and among the class's members, where `bool` would be a method.
    types = {name for name, value in vars(builtins).items() if isinstance(value, type) and name[0] != "_"}
    classes = [value for value in interface.everything().values() if isinstance(value, type)]
    hiding = [kind for kind in classes if types & vars(kind).keys()]
    assert ag.Node in hiding
    for kind in hiding:
        for name, method in vars(kind).items():
            if inspect.isfunction(method) and "." in method.__qualname__:  # It was defined in a class.
                evaluated = [a for a in method.__annotations__.values() if not isinstance(a, str)]
                named = set(re.findall(r"\w+", str(evaluated)))
                assert not named & types & vars(kind).keys(), f"{kind.__name__}.{name}"


def test_every_public_method_has_a_docstring():
    classes = {value for value in interface.everything().values() if isinstance(value, type)}
    bare = [
        f"{kind.__name__}.{name}"
        for kind in classes
        for name, member in inspect.getmembers_static(kind)
        if name[0] != "_" and name != "forward"  # A layer's own docstring says what it computes.
        if (inspect.isfunction(member) or isinstance(member, property))
        and not inspect.getdoc(getattr(kind, name))
    ]
    assert bare == []


def test_completion_offers_only_what_works():
    layer = nn.Linear(2, 2)
    layer.cpu = "A user may still have an attribute with the name of a hint."
    for each in (
        ag.Graph().constant([[1.0]]),
        layer,
        layer.weight,
        nn.optim.Adam(layer),
        ag,
        storage,
        nn.init,
    ):
        assert [name for name in dir(each) if name[0] != "_" and not hasattr(each, name)] == []
    assert "cpu" in dir(layer) and {"Linear", "pretrained"} <= set(dir(nn)) and "core" not in dir(nn)
    assert ag.__version__ == nn.__version__ == storage.__version__


def test_axis_is_another_name_for_dim():
    x = ag.Graph().constant(array := np.arange(6.0).reshape(2, 3))
    np.testing.assert_array_equal(x.sum(axis=1, keepdims=True).value, array.sum(axis=1, keepdims=True))
    np.testing.assert_array_equal(ag.cat([x, x], axis=1).value, np.concatenate([array, array], axis=1))
    for name in ag.__all__:
        if (
            inspect.isfunction(function := getattr(ag, name))
            and "dim" in inspect.signature(function).parameters
        ):
            with pytest.raises(TypeError, match=f"{name}: axis is another name for dim"):
                function(x, axis=0, dim=0)


def test_clamp_min_and_int():
    x = ag.Graph().constant([-1.5, 2.7])
    assert (x.clamp_min(0).int().tolist(), x.clamp_max(0).int().tolist()) == ([0, 2], [-1, 0])


def test_reprs_say_what_there_is(tmp_path):
    with storage.Store(tmp_path) as store:
        table = store.table("t", 2)
        assert "no keys yet, 2 x float32" in repr(table)
        table.put(["a", "b"], np.ones((2, 2)))
        assert "2 str keys" in repr(table)
        trainer = nn.Trainer(
            model := nn.StoredEmbedding(table), model, nn.optim.SGD(model, lr=1), store=store
        )
        assert "StoredEmbedding with SGD" in repr(trainer) and str(tmp_path) in repr(trainer)
    assert "closed" in repr(table)
    assert repr(nn.Batches(range(5), batch_size=2)) == "<Batches: 3 of 2 from 5 examples, shuffled>"
    assert repr(nn.Bags([[1], [2, 3]])) == "<Bags of 2 examples and 3 items>"
