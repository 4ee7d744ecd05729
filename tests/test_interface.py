import ast

import pytest

from tests import interface

HINT = "If the change is meant, and breaks no program, run `python -m tests.interface`."


def test_public_signatures_are_the_committed_ones():
    assert interface.listing().splitlines() == interface.LIST.read_text().splitlines(), HINT


def test_the_reference_is_current():
    assert interface.reference().splitlines() == interface.REFERENCE.read_text().splitlines(), HINT


def test_every_public_name_has_a_docstring():
    bare = {name for name, value in interface.everything().items() if not value.__doc__}
    assert bare - set(interface.ALIASES) == set()


def imports(folder):
    """(file, module) for every import, also inside functions."""
    for path in (interface.ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path, node.module


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("ag", ["nn", "storage", "torch"]),
        ("storage", ["nn", "ag", "torch"]),
        ("nn", ["torch", "lmdb"]),
        ("nn/layers", ["ag.native", "nn.native", "numba", "ctypes"]),
    ],
)
def test_imports_go_one_way(folder, forbidden):
    found = list(imports(folder))
    assert found
    if folder == "storage":  # It shares the native layer, which knows nothing of graphs.
        found = [pair for pair in found if not f"{pair[1]}.".startswith("ag.native.")]
    assert [pair for pair in found for name in forbidden if f"{pair[1]}.".startswith(f"{name}.")] == []


def test_nn_uses_storage_through_its_backend_and_examples_use_only_what_is_public():
    def used(folder, packages):
        return {module for _, module in imports(folder) if module.split(".")[0] in packages}

    assert used("nn", ["storage"]) == {"storage", "storage.backend"}
    assert used("examples", interface.PACKAGES) <= set(interface.MODULES)
