"""The decorator for the package's Numba kernels."""

import functools
import hashlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

_lock = threading.RLock()


@functools.cache
def _source_hash() -> str:
    """A digest of every module of the package that holds kernels."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        source = path.read_bytes()
        if b"@kernel" in source:
            digest.update(source)
    return digest.hexdigest()[:12]


class Kernel:
    """A function that Numba compiles at its first call, from Python or from another kernel."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._options = options
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled or self._dispatcher())(*arguments)

    @property
    def _numba_type_(self) -> Any:
        """How Numba sees this object when another kernel names it."""
        return self._dispatcher()._numba_type_

    def _dispatcher(self) -> Any:
        with _lock:
            if self._compiled is None:
                import numba

                # Numba's cache watches only the function's own file. The name is part of its key,
                # so the digest makes a change to a helper in another file compile again.
                self._function.__qualname__ += "_" + _source_hash()
                options = {"nogil": True, "error_model": "numpy", **self._options}
                try:
                    self._compiled = numba.njit(cache=True, **options)(self._function)
                except RuntimeError:  # no folder is writable
                    self._compiled = numba.njit(**options)(self._function)
            return self._compiled


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Marks a kernel: `@kernel`, or `@kernel(fastmath={"reassoc"})` with options of `numba.njit`.

    Kernels release the GIL, take positional arguments, may call each other, and are cached on disk.
    Numba is not imported until the first call.
    """
    if function is None:
        return lambda function: Kernel(function, options)
    return Kernel(function, options)
