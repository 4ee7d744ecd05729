"""Finds the user's own line, so that a warning points there and not into a library."""

import inspect
import sys
import traceback
import warnings
from types import FrameType

from ag.runtime.anomalies import Origin

_LIBRARIES = frozenset(("ag", "nn", "storage", "numpy", "scipy", "numba", *sys.stdlib_module_names))


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _user_frame() -> tuple[FrameType, int]:
    """With its distance from the function that called this one."""
    frame, distance = sys._getframe(1), 0
    while frame.f_back and is_library(frame.f_globals.get("__name__")):
        frame, distance = frame.f_back, distance + 1
    return frame, distance


def user_line() -> str:
    frame, _ = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def origin() -> Origin:
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    callees = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "__call__"]
    return Origin(user_line(), [x for x in reversed(callees) if hasattr(type(x), "named_modules")])


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=_user_frame()[1] + 1)
