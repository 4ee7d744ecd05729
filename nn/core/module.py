"""The base of layers and models."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, Protocol, Self, TypeVar

import numpy as np
import numpy.typing as npt

from ag.backend import Hint, explain_in_class
from nn.core import hints, summary, tree
from nn.core.errors import no_such
from nn.core.holders import ModuleBase
from nn.core.hooks import ForwardHook
from nn.core.param import Buffer, Param
from nn.core.table_param import VERSION_SUFFIX
from nn.core.tree import Entry, named_state

if TYPE_CHECKING:
    from nn.checkpoint import LoadReport

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

Pattern = str | Entry | ModuleBase
Excluded = Pattern | Iterable[Pattern]
Kinds = str | Iterable[str] | None
_KINDS = ("weight", "bias", "undefined", "table")


class _Forward(Protocol[P, R]):
    _forward_hooks: tuple[ForwardHook, ...]

    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


class Module(ModuleBase):
    """Holds Params and other modules, in attributes, lists, tuples and dicts, and computes in `forward`.

    It needs no `super().__init__()`, and has no training switch: the mode is the graph's.

    Several methods choose Params in the same way. Each of `patterns` is a dotted path, the path of a submodule,
    a glob such as "*.bias", or the Param or submodule itself; a path that matches nothing is an error. `kind` is
    "weight", "bias", "undefined" or "table", or several. `exclude` takes patterns too. A tied Param is chosen once.
    """

    _forward_hooks: tuple[ForwardHook, ...] = ()

    def __init__(self) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward()")

    def __call__(self: _Forward[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        output = self.forward(*args, **kwargs)
        for hook in self._forward_hooks:
            output = hook(args, kwargs, output)
        return output

    def register_forward_hook(self, hook: Callable[..., Any], *, with_kwargs: bool = False) -> ForwardHook:
        """Calls `hook(module, args, output)` after each `forward`. What it returns, unless None, replaces the output.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`. The result's `remove()` takes the hook away.
        """
        return ForwardHook(self, hook, with_kwargs)

    def named_parameters(
        self, *patterns: Pattern, kind: Kinds = None, exclude: Excluded = ()
    ) -> list[tuple[str, Entry]]:
        """Params and stored tables with their dotted paths. Frozen ones are included, buffers are not."""
        pairs = [(path, entry) for path, entry in named_state(self) if not isinstance(entry, Buffer)]
        kinds = _KINDS if kind is None else [kind] if isinstance(kind, str) else list(kind)
        if unknown := set(kinds) - set(_KINDS):
            raise ValueError(f"kind must be one of {', '.join(_KINDS)}; got {unknown.pop()!r}")
        chosen = tree.matching(pairs, patterns) if patterns else {entry for _, entry in pairs}
        chosen -= tree.matching(pairs, exclude)
        named = tree.once((path, entry) for path, entry in pairs if entry in chosen and entry.kind in kinds)
        for path, entry in named:
            if isinstance(entry, Param) and len(path) > len(entry._path):
                entry._path = path
        return named

    def parameters(self, *patterns: Pattern, kind: Kinds = None, exclude: Excluded = ()) -> list[Entry]:
        """`named_parameters` without the paths."""
        return [entry for _, entry in self.named_parameters(*patterns, kind=kind, exclude=exclude)]

    def named_buffers(self) -> list[tuple[str, Buffer]]:
        """Each buffer once, with its dotted path."""
        return tree.once((path, entry) for path, entry in named_state(self) if isinstance(entry, Buffer))

    def buffers(self) -> list[Buffer]:
        """`named_buffers` without the paths."""
        return [buffer for _, buffer in self.named_buffers()]

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """This module, under the path "", and each one below it."""
        return tree.once((path, value) for path, value in tree.walk(self) if isinstance(value, Module))

    def modules(self) -> list["Module"]:
        """`named_modules` without the paths."""
        return [module for _, module in self.named_modules()]

    def get_parameter(self, path: str) -> Param:
        """The Param or buffer at a dotted path."""
        return self._at(path, Param, "Param")

    def get_submodule(self, path: str) -> "Module":
        """The module at a dotted path."""
        return self._at(path, Module, "module")

    def _at(self, path: str, kind: type, what: str) -> Any:
        found = {name: value for name, value in tree.walk(self) if isinstance(value, kind)}
        if path not in found:
            raise no_such(what, path, list(found))
        return found[path]

    def map_parameters(
        self,
        fn: Callable[[np.ndarray], npt.ArrayLike],
        *patterns: Pattern,
        kind: Kinds = None,
        exclude: Excluded = (),
    ) -> Self:
        """Calls `update(fn)` on each chosen Param, which keeps its identity, its payload and its training.

        Stored tables are left as they are.
        """
        for entry in self.parameters(*patterns, kind=kind, exclude=exclude):
            if isinstance(entry, Param):
                entry.update(fn)
        return self

    def freeze(self, *patterns: Pattern, kind: Kinds = None, exclude: Excluded = ()) -> Self:
        """Stops training the chosen Params and tables."""
        for entry in self.parameters(*patterns, kind=kind, exclude=exclude):
            entry.requires_grad = False
        return self

    def unfreeze(self, *patterns: Pattern, kind: Kinds = None, exclude: Excluded = ()) -> Self:
        """Trains the chosen Params and tables again."""
        for entry in self.parameters(*patterns, kind=kind, exclude=exclude):
            entry.requires_grad = True
        return self

    def zero_grad(self) -> None:
        """Discards the gradients of all Params and tables."""
        for entry in self.parameters():
            entry.zero_grad()

    def num_parameters(
        self, *patterns: Pattern, kind: Kinds = None, exclude: Excluded = (), trainable: bool = False
    ) -> int:
        """How many numbers the chosen Params and tables hold. With `trainable`, frozen ones do not count."""
        chosen = self.parameters(*patterns, kind=kind, exclude=exclude)
        return sum(summary.count(entry) for entry in chosen if entry.requires_grad or not trainable)

    def state_dict(self) -> dict[str, np.ndarray]:
        """The values of Params and buffers by path, read-only. As in PyTorch, a tied one is under each path.

        A stored table's rows stay on disk. Its entry, such as "words.weight_version", tells `load_state_dict`
        whether they have changed since.
        """
        state = {}
        for path, entry in named_state(self):
            if isinstance(entry, Param):
                state[path] = entry.value
            else:
                state[path + VERSION_SUFFIX] = np.array(entry._version_number(), np.int64)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> "LoadReport":
        """Sets all values or, after one error that lists every mismatch, none. See `nn.load`."""
        from nn.checkpoint import load  # It imports this module.

        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"expected a mapping of names to arrays, got {type(state_dict).__name__}; nn.load takes a path"
            )
        return load(self, state_dict, strict=strict)

    def summary(self) -> str:
        """A table of the Params, buffers and tables, with their shapes and totals, to print."""
        return summary.table(tree.once(named_state(self)))

    def __repr__(self) -> str:
        return summary.outline(self)


class _NoSwitch(Hint):
    """`model.training = False` would otherwise be accepted, and do nothing."""

    def __get__(self, *arguments: Any) -> NoReturn:
        raise AttributeError(f"a Module has no training switch; {self._hint}")

    __set__ = __get__


explain_in_class(Module, hints.MODULE)
setattr(Module, "training", _NoSwitch("training", hints.MODE))  # noqa: B010 (unseen by type checkers, which then report it too)
