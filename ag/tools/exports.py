"""The names that a public package offers.

A package exports a name by importing it `as` itself, which is what type checkers take for an export.
"""

import sys
from collections.abc import Mapping
from types import ModuleType


def publish(package: str, *submodules: ModuleType) -> None:
    """Sets `__all__` to what a package has imported. Of modules, only the given ones are public."""
    names = vars(sys.modules[package])
    names["__all__"] = sorted(
        name
        for name, value in names.items()
        if not name.startswith("_") and (not isinstance(value, ModuleType) or value in submodules)
    )


def keep_importable(moves: Mapping[str, str]) -> None:
    """Pickles name the module of each class. A key is its name in a release, and the value its name today."""
    for old, new in moves.items():
        sys.modules[old] = sys.modules[new]
