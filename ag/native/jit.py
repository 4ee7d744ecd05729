"""Compiles kernels at their first use, and keeps them in Numba's cache on disk."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any

import numba
import numpy as np
from numba import types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from ag.native.baton import pick_up, put_down
from ag.native.critical import critical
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
    """A hash of what a fingerprint cannot see: the files that emit LLVM instructions, and the processor."""
    folder = Path(__file__).parent
    names = ("intrinsics.py", "specialize.py", "binding.py", "layout.py", "linking.py")
    processor = repr(cpu_target.target_context.codegen().magic_tuple()).encode()
    return hashlib.sha256(b"".join((folder / name).read_bytes() for name in names) + processor).hexdigest()[
        :8
    ]


class _Cache(FunctionCache):
    """Numba's cache, except that a damaged file or a full disk only costs a compilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba would first import everything that it can compile, and SciPy, which takes half of a cold start.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, result)


def _compile(
    function: Any, dtype: np.dtype, arguments: tuple[Any, ...], caller: str, checked: bool = False
) -> Any:
    """`caller` is "c", or Python with the "gil" held or "nogil"."""
    name = f"{function.__name__.strip('_')}_{caller}_{dtype}_{fingerprint(function)}_{_toolchain()}"
    with critical, global_compiler_lock:
        if name in _loaded:
            return _loaded[name]
        source = specialized(function, dtype, checked)
        source.__qualname__ = name
        if caller == "c":
            compiled: Any = CFunc(source, (arguments, types.int64), {}, dict(OPTIONS))
        else:
            compiled = numba.njit(source, nogil=caller == "nogil", no_cfunc_wrapper=True, **OPTIONS)
        if not fingerprint(function).startswith("x"):
            with contextlib.suppress(RuntimeError):  # No folder is writable.
                compiled._cache = _Cache(source)
        if caller == "c":
            compiled.compile()
        else:
            compiled.compile(arguments)
            compiled.disable_compile()
        _loaded[name] = compiled
        return compiled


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
    return int(_compile(function, dtype, arguments, "c", checked).address)


def part_kernel(function: Any, dtype: np.dtype = _FLOAT64, checked: bool = False) -> int:
    """The address of `function(job, part)`, as `waiting.share` calls it."""
    return c_function(function, (types.CPointer(types.int64), types.int64), dtype, checked)


def _passing_the_baton(function: Any) -> Any:
    names = ", ".join(inspect.signature(function).parameters)
    source = (
        f"def {function.__name__}({names}): put_down(); result_ = work_({names}); pick_up(); return result_"
    )
    scope = {"__name__": __name__, "put_down": put_down, "pick_up": pick_up, "work_": function}
    exec(compile(source, __file__, "exec"), scope)  # Numba caches only what has a file.
    return scope[function.__name__]


class Native:
    """A compiled function that Python calls. Its annotations are its signature.

    `f[dtype](...)` is the function for a float type, and `f.typed(...)` for one that needs none. Both check
    the types of their arguments. `f.call(...)` is quicker, for arguments that are all numbers.
    """

    typed: Any
    call: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], *, nogil: bool = True) -> None:
        self._function = function
        self._nogil = nogil
        self._compiled: dict[np.dtype, Any] = {}

    def __getattr__(self, name: str) -> Any:
        # Unlike `functools.cached_property`, this takes no lock that an interrupt or a fork could leave held.
        if name == "typed":
            self.typed = self[_FLOAT64]
        elif name == "call":
            (compiled,) = self.typed.overloads.values()
            self.call = compiled.entry_point
        return object.__getattribute__(self, name)

    def __getitem__(self, dtype: np.dtype) -> Any:
        if dtype not in self._compiled:
            numbers = {int: types.int64, float: types.float64, bool: types.boolean}
            parameters = inspect.signature(self._function, eval_str=True).parameters.values()
            signature = tuple(
                numbers.get(p.annotation) or p.annotation.__metadata__[0](dtype) for p in parameters
            )
            function = _passing_the_baton(self._function) if self._nogil else self._function
            self._compiled[dtype] = _compile(function, dtype, signature, "nogil" if self._nogil else "gil")
        return self._compiled[dtype]


def holding_the_gil(function: Callable[..., Any]) -> Native:
    """A `Native` that never waits, and is so quick that letting go of the GIL would cost more."""
    return Native(function, nogil=False)
