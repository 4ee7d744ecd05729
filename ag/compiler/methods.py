"""`ag.compile` on a method: each object gets a compiled function of its own."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any


def is_method_of(function: Any, owner: type) -> bool:
    """A class may also hold a compiled function that takes no object, and that must not be given one."""
    return (
        isinstance(function, FunctionType)
        and function.__qualname__.rpartition(".")[0] == owner.__qualname__
        and list(inspect.signature(function).parameters)[:1] == ["self"]
    )


class _Bindings:
    """An object's compiled methods. Kept in the object, they are freed with it. A deep copy of this is empty."""

    def __init__(self, instance: Any = None) -> None:
        self.instance, self.compiled = instance, dict[Any, Any]()

    def __reduce__(self) -> Any:
        return _Bindings, ()


class CompiledMethod:
    """Stands in the class. `compile_bound` compiles the method of one object."""

    def __init__(self, function: Callable[..., Any], compile_bound: Callable[[MethodType], Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._compile_bound = function, compile_bound

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if not isinstance(state := getattr(instance, "__dict__", None), dict):
            raise TypeError(
                f"compile: {type(instance).__name__} has no __dict__ to keep its compiled methods in. "
                f"Remove the decorator, and call ag.compile(x.{self._function.__name__}) once for each object"
            )
        bindings = state.get("_compiled methods")
        if bindings is None or bindings.instance is not instance:  # A shallow copy has those of the original.
            bindings = state["_compiled methods"] = _Bindings(instance)
        if self not in bindings.compiled:
            bindings.compiled.setdefault(self, self._compile_bound(MethodType(self._function, instance)))
        return bindings.compiled[self]

    def __call__(self, instance: Any, /, *arguments: Any, **named: Any) -> Any:
        return self.__get__(instance)(*arguments, **named)
