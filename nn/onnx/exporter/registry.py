"""The table of rules, each of which writes one of our operators with ONNX's.

A rule takes the operator's operands as tensors, and all its settings as keywords, so a setting that it does not know is
refused. It may also ask for `out`, the spec of the result, and a lookup's for the `rows` that it reads.
"""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}  # By the names in the registry of operators.


def rule(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
