import builtins
import inspect
import re

import ag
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
