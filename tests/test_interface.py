from tests import interface

HINT = "If the change is meant, and breaks no program, run `python -m tests.interface`."


def test_public_signatures_are_the_committed_ones():
    assert interface.listing().splitlines() == interface.LIST.read_text().splitlines(), HINT


def test_the_reference_is_current():
    assert interface.reference().splitlines() == interface.REFERENCE.read_text().splitlines(), HINT


def test_every_public_name_has_a_docstring():
    bare = {name for name, value in interface.everything().items() if not value.__doc__}
    assert bare - set(interface.ALIASES) == set()
