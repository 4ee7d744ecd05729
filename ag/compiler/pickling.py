"""Lets a function that a decorator has replaced be pickled by its name, as the function itself would be."""

import sys
from typing import Any


def global_name(wrapper: Any) -> str | None:
    """The wrapped function's qualified name, if its module has the wrapper under that name."""
    name = vars(wrapper).get("__qualname__", "")
    found: Any = sys.modules.get(vars(wrapper).get("__module__", ""))
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None
