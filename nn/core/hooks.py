"""Functions that a module calls with its output."""

from collections.abc import Callable
from typing import Any, Self


class ForwardHook:
    """What `Module.register_forward_hook` returns. It is also a context manager, which removes the hook at its end."""

    def __init__(self, module: Any, function: Callable[..., Any], with_kwargs: bool) -> None:
        if not callable(function):
            raise TypeError(
                f"a hook must be a function of (module, args, output), got {type(function).__name__}"
            )
        self._module, self._function, self._with_kwargs = module, function, with_kwargs
        vars(module)["_forward_hooks"] = (*vars(module).get("_forward_hooks", ()), self)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        replacement = self._function(self._module, args, *[kwargs] * self._with_kwargs, output)
        return output if replacement is None else replacement

    def remove(self) -> None:
        attributes = vars(self._module)
        if others := tuple(hook for hook in attributes.pop("_forward_hooks", ()) if hook is not self):
            attributes["_forward_hooks"] = others

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()
