"""NumPy's names for two arguments, which PyTorch accepts beside its own."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def takes_axis(function: F) -> F:
    """Lets a function with `dim` and `keepdim` take them as `axis` and `keepdims`."""

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        if not named:
            return function(*arguments)
        for theirs, ours in (("axis", "dim"), ("keepdims", "keepdim")):
            if theirs in named:
                if ours in named:
                    raise TypeError(
                        f"{function.__name__}: {theirs} is another name for {ours}; give only one"
                    )
                named[ours] = named.pop(theirs)
        return function(*arguments, **named)

    return cast(F, call)
