"""The order of the source's folders and files. docs/architecture.md explains it."""

import ast
import graphlib
from typing import NamedTuple

import pytest

from tests.interface import MODULES, PACKAGES, ROOT

# Each part of a package imports only the parts before it, except for type checkers.
ORDER = {
    "ag": "version native symbolic kernels runtime sparse batching core guards ops autodiff compiler tools "
    "backend __init__",
    "storage": "errors inputs file format rows engine search table loading store backend vectors "
    "__init__ __main__",
    "nn": "packages core init sparse losses metrics layers optim checkpoint distributed training text "
    "pytorch __init__ pretrained onnx precompile __main__",
}
# A method that hands its work to a later part imports that when it is called.
WHEN_CALLED = {("nn.core.module", "nn.checkpoint")}


class Import(NamedTuple):
    importer: str
    imported: str
    runs: bool


def modules_in(folder):
    paths = (ROOT / folder).rglob("*.py")
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }


SOURCE = {name: path for package in PACKAGES for name, path in modules_in(package).items()}


def imports_in(importer, text):
    """Every import, also inside functions."""
    tree = ast.parse(text)
    conditions = (node for node in ast.walk(tree) if isinstance(node, ast.If))
    guarded = (node for node in conditions if ast.unparse(node.test) == "TYPE_CHECKING")
    for_types = {inner for node in guarded for statement in node.body for inner in ast.walk(statement)}
    for node in ast.walk(tree):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{importer} has a relative import"
            names = [full if (full := f"{node.module}.{name}") in SOURCE else node.module for name in names]
        yield from (Import(importer, name, node not in for_types) for name in names)


def imports_of(modules):
    return {each for name, path in modules.items() for each in imports_in(name, path.read_text())}


def check_for_cycles(imports):
    graph = graphlib.TopologicalSorter()
    for importer, imported, runs in imports:
        if runs:
            graph.add(importer, imported)
    graph.prepare()


def is_in(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


IMPORTS = imports_of(SOURCE) - {Import(*pair, runs=True) for pair in WHEN_CALLED}


def test_there_is_no_import_cycle():
    check_for_cycles(IMPORTS)
    hidden = imports_in("ag.core.node", "def late():\n    from ag.core import graph")
    with pytest.raises(graphlib.CycleError):
        check_for_cycles([*IMPORTS, *hidden])


@pytest.mark.parametrize("package", PACKAGES)
def test_each_part_imports_only_those_before_it(package):
    def rank(module):
        return ORDER[package].split().index([*module.split("."), "__init__"][1])

    inner = [each for each in IMPORTS if is_in(each.importer, package) and is_in(each.imported, package)]
    assert not {each for each in inner if each.runs and rank(each.imported) > rank(each.importer)}


def test_packages_meet_only_where_they_are_meant_to():
    def used(by, package):
        return {
            each.imported for each in IMPORTS if is_in(each.importer, by) and is_in(each.imported, package)
        }

    assert used("nn", "ag") == {"ag", "ag.backend"} and used("nn", "storage") == {
        "storage",
        "storage.backend",
    }
    assert all(
        is_in(name, "ag.version", "ag.native", "ag.kernels.vectors", "ag.sparse.requests")
        for name in used("storage", "ag")
    )
    assert not used("ag", "nn") | used("ag", "storage") | used("storage", "nn") | used("nn", "lmdb")
    assert {each.importer for each in IMPORTS if is_in(each.imported, "torch", "nn.pytorch")} == {
        "nn.pytorch"
    }


def test_numbas_private_parts_are_used_in_one_file():
    users = {each.importer for each in IMPORTS if is_in(each.imported, "numba.core")}
    assert users == {"ag.native.jit.numba_internals"}


def test_examples_use_only_what_is_public():
    used = {each.imported for each in imports_of(modules_in("examples")) if is_in(each.imported, *PACKAGES)}
    assert used and used <= set(MODULES)
