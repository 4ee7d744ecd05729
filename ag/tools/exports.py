"""The names that a public package offers.

A package exports a name by importing it `as` itself, which is what type checkers take for an export.
"""

import sys
from collections.abc import Mapping
from types import ModuleType


def offer(module: str, *others: str) -> None:
    """Makes completion at a prompt offer a module's `__all__` and some other names, and none of its internals."""
    names = vars(sys.modules[module])
    names["__dir__"] = lambda: [
        *names["__all__"],
        *others,
        *(name for name in names if name.startswith("__")),
    ]


def publish(package: str, *submodules: ModuleType) -> None:
    """Sets `__all__` to what a package has imported. Of modules, only the given ones are public."""
    names = vars(sys.modules[package])
    names["__all__"] = sorted(
        name
        for name, value in names.items()
        if not name.startswith("_") and (not isinstance(value, ModuleType) or value in submodules)
    )
    offer(package)


def keep_importable(moves: Mapping[str, str]) -> None:
    """Pickles name the module of each class. A key is its name in a release, and the value its name today."""
    for old, new in moves.items():
        sys.modules[old] = sys.modules[new]
