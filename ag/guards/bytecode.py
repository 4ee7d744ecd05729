"""Which globals, attributes and closure variables each line of some code reads."""

import dis
import functools
from collections import defaultdict
from types import CodeType
from typing import Literal, NamedTuple, TypeAlias

Scope: TypeAlias = Literal["attribute", "global", "cell", "import"]
# The constant subscripts that are read of a value, as in `weights["kl"]`. None stands for the whole value.
Keys: TypeAlias = frozenset[int | str] | None

_SCOPES: dict[str, Scope] = {
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"), "attribute"),
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "global"),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), "cell"),
    "IMPORT_NAME": "import",
}
_STORES = frozenset(("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF"))
_WRITING_METHODS = frozenset(("append", "extend", "clear"))


class Load(NamedTuple):
    scope: Scope
    name: str
    keys: Keys


@functools.lru_cache(4096)
def loads_by_line(code: CodeType) -> dict[int | None, list[Load]]:
    """A value that is loaded only to be changed, as in `calls += 1` or `log.append(x)`, has an empty set of keys."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    # The loads that lead to the target of an assignment begin at the same place in the source as the target.
    targets = {_start(each) for each in instructions if _writes(each)} - {None}
    loads = defaultdict(list)
    for k, each in enumerate(instructions):
        line = each.positions.lineno if each.positions else None
        if scope := _SCOPES.get(each.opname):
            keys = frozenset() if _start(each) in targets else _subscript(instructions[k + 1 : k + 3])
            loads[line].append(Load(scope, each.argval, keys))
        elif each.opname == "MATCH_CLASS":  # A class pattern reads attributes as `getattr` does.
            loads[line].append(Load("global", "getattr", None))
    return dict(loads)


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    place = instruction.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def _writes(instruction: dis.Instruction) -> bool:
    if _SCOPES.get(instruction.opname) == "attribute":
        return instruction.argval in _WRITING_METHODS
    return instruction.opname in _STORES


def _subscript(following: list[dis.Instruction]) -> Keys:
    match following:
        case [key, get] if key.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(key.argval) in (int, str):
            # Python 3.14 has made the subscript one of the binary operators.
            if get.opname == "BINARY_SUBSCR" or (get.opname, get.argrepr) == ("BINARY_OP", "[]"):
                return frozenset((key.argval,))
    return None
