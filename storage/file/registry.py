"""This process's open environments. LMDB allows it one for each file, and none may pass through a fork."""

import weakref
from collections import deque
from pathlib import Path

from ag.native.threads.mutex import Mutex
from storage.file import forks
from storage.file.environment import Environment, replaced_alone

_users: dict[Environment, int] = {}  # It counts those who have yet to release each open environment.
_released: deque[Environment] = deque()
_lock = Mutex()


def acquire(path: Path, signature: bytes, *, writable: bool) -> Environment:
    """Opens or shares the environment in a folder. One without the key `signature` is refused."""
    with _lock:
        _close_released()
        environment = next((each for each in _users if each.is_at(path)), None)
        if environment is not None:
            environment.path = path
            environment.check_length()
            if writable and not environment.is_writable:
                _check_lock_file(path, environment)
                environment.make_writable()
        while environment is None:
            _check_lock_file(path, None)
            environment = Environment(path, signature, writable=writable)
            if not environment.is_at(path):  # The folder was replaced, and LMDB may have opened either.
                environment.close()
                environment = None
        _users[environment] = _users.get(environment, 0) + 1
        return environment


def _check_lock_file(path: Path, owner: Environment | None) -> None:
    if any(other is not owner and other.uses_lock_file_of(path) for other in _users):
        raise replaced_alone(path)


def share(environment: Environment) -> Environment:
    """Adds a user, who must `release` it."""
    with _lock:
        if environment in _users:  # A fork may have closed it.
            _users[environment] += 1
    return environment


def release(environment: Environment) -> None:
    """Never waits, since the garbage collector may call it while any lock is held."""
    _released.append(environment)
    _lock.if_free(_close_released)


def release_after_pins(environment: Environment) -> None:
    """Like `release`, but iterations that are under way can finish."""
    for pin in environment.pins():
        weakref.finalize(pin, release, share(environment)).atexit = False
    release(environment)


def _close_released() -> None:
    while _released:
        environment = _released.popleft()
        if environment in _users:
            _users[environment] -= 1
            if not _users[environment]:
                del _users[environment]
                environment.close()


def _lock_out_others(environment: Environment) -> bool:
    _close_released()
    return _users[environment] == 1 and environment.lock_out_others()


def has_one_user(environment: Environment) -> bool:
    """Whether the caller is the only user of the data file, in any process."""
    with _lock:
        alone = _lock_out_others(environment)
        environment.let_others_in()
        return alone


def replace_file(environment: Environment, file: Path) -> bool:
    """Swaps in another data file and ends the environment, unless anybody else is using it."""
    with _lock:
        if not _lock_out_others(environment):
            return False
        with environment.replaced_by(file):
            del _users[environment]
            environment.close()
        return True


def _after_fork_in_child() -> None:
    for environment in _users:
        environment.close()
    _users.clear()


forks.in_child(_after_fork_in_child)
