"""Pickles name the module that each class and function was in. These are the modules that have moved since."""

import sys
from collections.abc import Mapping


def keep_importable(moves: Mapping[str, str]) -> None:
    """Each key is a module's name in an earlier release, and its value the present name of that module."""
    for old, new in moves.items():
        sys.modules[old] = sys.modules[new]
