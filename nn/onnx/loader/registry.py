"""The table of ONNX's operators. Each is a function, whose signature says what it supports.

Its positional parameters are the operator's inputs, and its keywords the attributes, whose defaults come from ONNX's
schema. A `Literal` lists the values that an attribute may have. An input arrives as a node, unless it is annotated as
`Known` or `AsIs`. A function may also ask for the `graph`, the file's `opset`, and the number of its `outputs`.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Python numbers in nested lists, such as a shape. They are needed at recording, and may be symbolic sizes.
Known = Annotated[Any, "known"]
# Whatever the model has: a node, a Param, a layer, or an array.
AsIs = Annotated[Any, "as is"]

Ranks = list[int | None]  # Of a node's inputs, where the file shows them.
# Given a node's attributes and ranks, it says whether the node asks for something unsupported.
Limit = Callable[[Mapping[str, Any], Ranks], Any]


class Operator(NamedTuple):
    function: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    inputs: tuple[Any, ...]  # The annotations of the positional parameters.
    outputs: int | None  # How many it can give, if not all.
    takes_integers: bool  # Whether its first input may hold other things than floats.
    limits: Mapping[str, Limit]  # By what they are called in errors.

    def annotation(self, k: int) -> Any:
        return self.inputs[k] if k < len(self.inputs) else None


OPERATORS: dict[str, Operator] = {}  # ONNX's own have capitals. The others are made by the loader.


def operator(
    name: str, *, outputs: int | None = 1, integers: bool = False, without: Mapping[str, Limit] | None = None
) -> Callable[[F], F]:
    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters
        inputs = tuple(x.annotation for x in parameters.values() if x.kind is not x.KEYWORD_ONLY)
        OPERATORS[name] = Operator(function, parameters, inputs, outputs, integers, without or {})
        return function

    return register


def operators(*, integers: bool = False, **functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        operator(name, integers=integers)(function)
