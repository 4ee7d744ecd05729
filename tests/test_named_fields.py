"""No structure is read by a hand-numbered field. Declare a `Struct` instead: see `ag/native/structs.py`."""

import ast

import pytest

from tests.interface import ROOT

SOURCES = {
    path: ast.parse(path.read_text()) for x in ("ag", "nn", "storage") for path in (ROOT / x).rglob("*.py")
}
INTEGER_ARRAYS = {"Words", "Integers", "IntegerMatrix"}
# The operands of attention, which are all alike, and a distance to read ahead by.
NOT_FIELDS = {"Q", "K", "V", "PAST_K", "PAST_V", "OUT", "MASK", "SEQUENCE", "AHEAD"}


def is_call(node, name):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == name


def is_integer(node):
    return isinstance(node, ast.Constant) and type(node.value) is int


def numbered_by_hand(tree):
    """The module's constants that are small literals, or that are counted off from `range(n)`."""
    for node in tree.body:
        if isinstance(node, ast.Assign):
            values = getattr(node.value, "elts", [node.value])
            is_small = all(is_integer(value) and value.value < 16 for value in values)
            if is_small or (is_call(node.value, "range") and len(node.value.args) < 3):
                yield from (name.id for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name))


def terms(index):
    if isinstance(index, ast.Tuple):
        return [term for each in index.elts for term in terms(each)]
    if isinstance(index, ast.BinOp) and isinstance(index.op, ast.Add):
        return terms(index.left) + terms(index.right)
    return [index]


def picks_a_word(index):
    """Like `[3]`, `[i, 1]` and `[2 * i + 1]`, but not `[0]` or `[i + 1]`."""
    found = terms(index)
    is_neighbour = isinstance(index, ast.BinOp) and not any(
        isinstance(term, ast.BinOp) and isinstance(term.op, ast.Mult) for term in found
    )
    return not is_neighbour and any(is_integer(term) and term.value > 0 for term in found)


def numbered_fields(tree, constants):
    """The subscripts that use such a constant, or that pick a word of an array of integers by a literal."""
    for function in ast.walk(tree):
        if not isinstance(function, ast.FunctionDef):
            continue
        arrays = {x.arg for x in function.args.args if getattr(x.annotation, "id", None) in INTEGER_ARRAYS}
        for node in ast.walk(function):
            if isinstance(node, ast.Assign) and is_call(node.value, "words"):
                arrays.add(getattr(node.targets[0], "id", ""))
        for node in ast.walk(function):
            if isinstance(node, ast.Subscript):
                names = {getattr(term, "id", getattr(term, "attr", None)) for term in terms(node.slice)}
                is_integers = getattr(node.value, "id", None) in arrays or is_call(node.value, "words")
                if names & constants or (is_integers and picks_a_word(node.slice)):
                    yield ast.unparse(node)


def test_no_field_is_numbered_by_hand():
    numbered = {path: set(numbered_by_hand(tree)) for path, tree in SOURCES.items()}
    found = {}
    for path, tree in SOURCES.items():
        constants = set(numbered[path])
        for node in tree.body:
            if isinstance(node, ast.ImportFrom):
                module = ROOT / node.module.replace(".", "/")
                for name in node.names:  # It is a constant of that module, or a module with constants.
                    constants |= {name.name} & numbered.get(module.with_suffix(".py"), set())
                    constants |= numbered.get(module / f"{name.name}.py", set())
        if fields := list(numbered_fields(tree, constants - NOT_FIELDS)):
            found[str(path.relative_to(ROOT))] = fields
    assert not found, str(found)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("A, B = range(2)\ndef f(x, i): return x[i * 2 + B] + x[i]", ["x[i * 2 + B]"]),
        ("A = 3\ndef f(x): x[:, A] = 0", ["x[:, A]"]),
        ("def f(x: Words, i): return x[2 * i + 1] + x[i + 1] + x[0]", ["x[2 * i + 1]"]),
        ("def f(x: IntegerMatrix, i): return x[i, 1]", ["x[i, 1]"]),
        ("def f(at):\n x = words(at)\n return x[1], words(at)[2]", ["x[1]", "words(at)[2]"]),
    ],
)
def test_the_search_finds_them(source, expected):
    tree = ast.parse(source)
    assert list(numbered_fields(tree, set(numbered_by_hand(tree)))) == expected
