"""What becomes of the stores that a program does not close: their changes are committed, as a file's are flushed."""

import atexit
import os
import sys
import threading
import traceback
import weakref
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from storage.file import forks
from storage.rows.background import try_to_start

if TYPE_CHECKING:
    from storage.engine.session import Session

sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_dropped: set["Session"] = set()  # Each stays here until its changes are committed.
_child_frames: list[FrameType] = []  # In a process of multiprocessing, the frame that runs its target.


def close_later(session: "Session") -> None:
    """Takes a writer back from the garbage collector, which may have interrupted code that holds any lock."""
    _dropped.add(session)
    sessions.add(session)
    try_to_start(threading.Thread(target=_close, args=(session,), name="threadgrad-closer", daemon=False))


def close_dropped(path: Path) -> None:
    """Returns when no writer that was dropped holds the path, or raises what stops its commit."""
    for session in list(_dropped):
        if session.path == path:
            _close(session)


def _close(session: "Session") -> None:
    session.commit_unclosed()
    session.close(save=False)
    _dropped.discard(session)


def commit_at_exit(session: "Session") -> None:
    session.commits_unclosed = True
    # A process of multiprocessing ends without the handlers of atexit, and runs its own instead.
    if (util := sys.modules.get("multiprocessing.util")) and sys.modules["multiprocessing"].parent_process():
        util.Finalize(None, _at_exit, exitpriority=0)
        stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
        _child_frames[:] = [f for f, _ in stack if f.f_code.co_qualname == "BaseProcess._bootstrap"][:1]


def _has_failed() -> bool:
    # Python keeps an exception that nothing caught in `last_value`. At a prompt, that has not ended the program.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        return True
    # Multiprocessing catches the exception itself. Its handlers run either while that is raised, or after it has
    # become the status 1, which depends on the version of Python and on how the process was started.
    is_raised = isinstance(sys.exception(), Exception | KeyboardInterrupt)
    return any(is_raised or frame.f_locals.get("exitcode") == 1 for frame in _child_frames)


def _at_exit() -> None:
    if _has_failed():
        return
    failed = False
    for session in list(sessions):
        try:
            session.commit_unclosed()
        except Exception as error:
            error.add_note(
                f"The program has ended, and its last changes to the store {session.path} are lost."
            )
            traceback.print_exc()
            failed = True
    if failed:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)  # No exception from here would change the exit status.


class _ExitHandler:
    """Commits in its turn among the handlers of atexit, and again for those that run after it and change rows."""

    def __call__(self) -> None:
        _at_exit()

    def __del__(self) -> None:
        _at_exit()  # Python lets go of the handlers when all have run, while it can still import and compile.


def _after_fork() -> None:
    _dropped.clear()
    for session in list(sessions):
        session.after_fork()


atexit.register(_ExitHandler())
forks.in_child(_after_fork)
