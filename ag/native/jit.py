"""Compiles kernels at their first use, and keeps them in Numba's cache on disk."""

import functools
import hashlib
import inspect
import pickle
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

import numba
import numpy as np
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from ag.native.specialize import OPTIONS, fingerprint, specialized

# Annotations for the arguments of a `Native`, besides int and float. All are C-contiguous.
Matrix = Annotated[Any, lambda dtype: numba.from_dtype(dtype)[:, ::1]]
Vector = Annotated[Any, lambda dtype: numba.from_dtype(dtype)[::1]]
Integers = Annotated[Any, lambda dtype: types.int64[::1]]
Flags = Annotated[Any, lambda dtype: types.boolean[::1]]

_FLOAT64 = np.dtype(np.float64)
_loaded: dict[str, Any] = {}  # Code is never unloaded: tables hold its address.


@functools.cache
def _toolchain() -> str:
    """A hash of the files that emit LLVM instructions, which a function's fingerprint cannot see into."""
    folder = Path(__file__).parent
    names = ("intrinsics.py", "specialize.py", "binding.py", "layout.py", "linalg.py")
    return hashlib.sha256(b"".join((folder / name).read_bytes() for name in names)).hexdigest()[:8]


def _compile(
    decorator: Callable[..., Any], function: Any, dtype: np.dtype, variant: str, checked: bool
) -> Any:
    name = f"{function.__name__.strip('_')}_{variant}_{dtype}_{fingerprint(function)}_{_toolchain()}"
    with global_compiler_lock:
        if name not in _loaded:
            source = specialized(function, dtype, checked)
            source.__qualname__ = name
            try:
                _loaded[name] = decorator(cache=not fingerprint(function).startswith("x"), **OPTIONS)(source)
            except (
                RuntimeError,
                OSError,
                EOFError,
                pickle.UnpicklingError,
            ):  # The cache is unwritable or damaged.
                _loaded[name] = decorator(cache=False, **OPTIONS)(source)
        return _loaded[name]


def from_template(template: Any, name: str, **values: Any) -> Any:
    """A copy of a module-level function, with some of its globals replaced.

    A closure would be simpler. But Numba keys its cache by a pickle of the closure, and a compiled helper
    pickles differently in each process.
    """
    return FunctionType(template.__code__, template.__globals__ | values, name.strip("<>"))


def c_function(
    function: Any, arguments: tuple[Any, ...], dtype: np.dtype = _FLOAT64, checked: bool = False
) -> int:
    """The address of `function` as a C function of these Numba types, which returns an int64."""
    assert not function.__closure__, "see from_template"
    decorator = functools.partial(numba.cfunc, types.int64(*arguments))
    return int(_compile(decorator, function, dtype, "c", checked).address)


class Native:
    """A compiled function that Python calls. Its annotations are its signature.

    `f[dtype](...)` is the function for a float type, and `f.typed(...)` for one that needs none. Both check
    the types of their arguments. `f.call(...)` is quicker, for arguments that are all numbers.
    """

    def __init__(self, function: Callable[..., Any], *, nogil: bool = True) -> None:
        self._function = function
        self._nogil = nogil
        self._compiled: dict[np.dtype, Any] = {}

    def __getitem__(self, dtype: np.dtype) -> Any:
        if dtype not in self._compiled:
            numbers = {int: types.int64, float: types.float64, bool: types.boolean}
            parameters = inspect.signature(self._function, eval_str=True).parameters.values()
            signature = tuple(
                numbers.get(p.annotation) or p.annotation.__metadata__[0](dtype) for p in parameters
            )
            decorator = functools.partial(numba.njit, signature, nogil=self._nogil, no_cfunc_wrapper=True)
            variant = "nogil" if self._nogil else "gil"
            self._compiled[dtype] = _compile(decorator, self._function, dtype, variant, False)
        return self._compiled[dtype]

    @functools.cached_property
    def typed(self) -> Any:
        return self[_FLOAT64]

    @functools.cached_property
    def call(self) -> Callable[..., Any]:
        (compiled,) = self.typed.overloads.values()
        return compiled.entry_point
