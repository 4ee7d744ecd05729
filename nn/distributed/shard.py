"""One rank's part of a store."""

import contextlib
import functools
import os
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import storage
from nn.distributed import checkpoints, exchange
from nn.distributed.checkpoints import Stamp
from nn.distributed.communicator import OpenedShard, communicator_of, known_to_all
from nn.distributed.dense import gather_state


class Shard(storage.Store):
    """This rank's part of a store whose tables are spread over the ranks of `comm`, by a hash of the key.

    It is the store `path/shard-<rank>`, so `path` may be on each machine's own disk. It has the replicated
    Params, and this rank's rows of tables and split layers: `table.get`, `len(table)` and the like see only those.

    Opening, `commit()` and `close()` are collective: all ranks must call them, from one thread, and not while a
    Trainer is taking steps. After a crash, opening brings all shards to the last commit that all of them have.
    """

    def __init__(
        self, path: str | os.PathLike[str], comm: Any, *, readonly: bool = False, cache_bytes: int = 256 << 20
    ) -> None:
        communicator = self._communicator = communicator_of(comm)
        self._opened = OpenedShard(self)
        with contextlib.ExitStack() as undo, communicator.together("opening shards"):
            folder = checkpoints.as_folder(path)
            if checkpoints.is_store(folder):
                raise storage.StoreError(
                    f"{folder} is one store; make shards of it: "
                    f"python -m nn.distributed split {folder} NEW --ranks {communicator.size}"
                )
            own = checkpoints.shard_path(folder, communicator.rank)
            stamp = checkpoints.peek(own)
            other = None if stamp else next(filter(None, map(checkpoints.peek, folder.glob("shard-*"))), None)
            stamps, others = zip(*communicator.gather("finding shards", (stamp, other)), strict=True)
            # If every rank is on the wrong machine, the set only seems to be new.
            commit = checkpoints.last_whole_commit(folder, stamps if any(stamps) else others)
            super().__init__(own, readonly=readonly, cache_bytes=cache_bytes)
            undo.push(self._discard_after_error)
            self._last_commit = commit
            checkpoints.go_back(self, commit)
            self._session.records.keep_previous = True
            if not commit:
                self.commit()  # An empty one, so that a shard that is lost later is not taken for a new one.
        self._session.router = functools.partial(exchange.fetch, communicator)
        communicator.shards.append(self._opened)

    def commit(self) -> None:
        """Commits all shards. If a rank dies meanwhile, the next opening finds this commit or the last, whole."""
        communicator = self._communicator
        with communicator.together("finishing a commit"):
            offers = communicator.gather("committing", (checkpoints.new_commit(), self._opened.torn))
            if any(torn for _, torn in offers):
                raise known_to_all(
                    storage.StoreError(
                        f"a step or a commit failed on some ranks only, so the shards in {self.path.parent} "
                        "cannot be committed; open them again to go on from their last commit"
                    )
                )
            gather_state(communicator)
            self._session.check_writable("commit")
            Stamp(communicator.rank, communicator.size, offers[0][0], self._last_commit).write(self)
            self._opened.torn = True
            super().commit()
        self._opened.torn, self._last_commit = False, offers[0][0]

    def compact(self, *, erase: bool = True) -> None:
        """Commits all shards, and reclaims the space of dead rows in each. It is collective."""
        self.commit()  # Or each shard would commit its changes by itself.
        with self._communicator.together("compacting shards"):
            super().compact(erase=erase)

    def close(self) -> None:
        if not self.closed:
            if self.readonly:
                self._communicator.meet("closing shards")
            else:
                self.commit()
            self._session.close(save=False)

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """In this block, which all ranks must enter, the calling thread can use the model without a Trainer.

        Ranks may look up different keys, or none. Each serves its rows until all have left the block.
        """
        with (
            self._communicator.together("serving rows"),
            exchange.Exchange(self._communicator, 1).participating(),
        ):
            yield

    def _discard_after_error(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is not None:
            self._session.close(save=False)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        super().__exit__(kind, error, traceback)
        if error is not None:
            self._communicator.tell(error)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            f"a Shard cannot be pickled, since it has only some of the rows in {self.path.parent}"
        )
