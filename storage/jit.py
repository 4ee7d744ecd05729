"""The decorator for the package's Numba kernels."""

import contextlib
import functools
import hashlib
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ag.native.critical import critical

_lock = threading.RLock()


@functools.cache
def _source_hash(module: str) -> str:
    """A digest of a module and of all that it imports from this package, directly or not."""
    digest, names = hashlib.sha256(), [module]
    for name in names:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file is None or not Path(file).is_file():
            continue
        source = Path(file).read_bytes()
        digest.update(source)
        for imported in re.findall(rb"^from (storage[\w.]*) import (\([^)]*\)|.*)", source, re.MULTILINE):
            package, members = (part.decode() for part in imported)
            found = (
                [package] if package != "storage" else [f"storage.{m}" for m in re.findall(r"\w+", members)]
            )
            names += [each for each in found if each not in names]
    return digest.hexdigest()[:12]


def _forgive(cache: Any) -> None:
    """Makes a damaged file in Numba's cache, or a full disk, cost only a compilation."""
    load, save = cache.load_overload, cache.save_overload

    def load_overload(*arguments: Any) -> Any:
        try:
            return load(*arguments)
        except Exception:
            with contextlib.suppress(OSError):
                cache.flush()
            return None

    def save_overload(*arguments: Any) -> None:
        with contextlib.suppress(OSError):
            save(*arguments)

    cache.load_overload, cache.save_overload = load_overload, save_overload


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
        with critical, _lock:
            if self._compiled is None:
                import numba

                # Numba's cache watches only the function's own file. The name is part of its key,
                # so the digest makes a change to a helper in another file compile again.
                self._function.__qualname__ += "_" + _source_hash(self._function.__module__)
                options = {"nogil": True, "error_model": "numpy", **self._options}
                compiled = numba.njit(**options)(self._function)
                with contextlib.suppress(RuntimeError):  # no folder is writable
                    compiled.enable_caching()
                    _forgive(compiled._cache)
                self._compiled = compiled
            return self._compiled


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Marks a kernel: `@kernel`, or `@kernel(fastmath={"reassoc"})` with options of `numba.njit`.

    Kernels release the GIL, take positional arguments, may call each other, and are cached on disk.
    Numba is not imported until the first call.
    """
    if function is None:
        return lambda function: Kernel(function, options)
    return Kernel(function, options)
