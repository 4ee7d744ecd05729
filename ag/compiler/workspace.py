"""The memory in which the programs of one function run. A call has one to itself."""

from threading import get_ident

from ag.compiler.frame import Frame
from ag.native.memory import aligned_bytes

_MOST_IDLE = 64


class Workspace:
    """Nothing in it has to last from one call to the next, so all of a function's programs use it in turn."""

    __slots__ = ("__weakref__", "last_frame", "memory", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self.memory, self.nbytes = aligned_bytes(nbytes), nbytes
        self.last_frame: Frame | None = None

    @property
    def is_awaited(self) -> bool:
        """Whether it holds gradients that are yet to be delivered."""
        return self.last_frame is not None and self.last_frame.is_undelivered


class Workspaces:
    """The idle ones, by the thread that used each last. A thread prefers its own, which its core may have cached."""

    def __init__(self) -> None:
        self._idle: dict[int, Workspace] = {}

    def take(self, nbytes: int) -> Workspace:
        space = self._idle.pop(get_ident(), None) or self._take_another()
        if space is None:
            return Workspace(nbytes)
        # With room to spare, so that batches that grow do not each need new memory.
        return space if space.nbytes >= nbytes else Workspace(nbytes * 3 // 2)

    def give_back(self, space: Workspace) -> None:
        if len(self._idle) >= _MOST_IDLE:
            self._idle.clear()
        self._idle[get_ident()] = space

    def _take_another(self) -> Workspace | None:
        """So a server that starts a thread for each request needs only as many as it has requests at once."""
        for owner, space in list(self._idle.items()):
            if not space.is_awaited and (taken := self._idle.pop(owner, None)):
                if not taken.is_awaited:
                    return taken
                self._idle[owner] = taken  # Its owner has used it again meanwhile.
        return None
