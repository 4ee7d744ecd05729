"""Every MPI call.

Each collective opens with the same small all-to-all, in which a rank says what it is about to do. A rank that
has failed or is exiting takes part too, and says so. That is how the others, wherever they have got to, raise
an error instead of waiting for ever.
"""

import atexit
import builtins
import contextlib
import itertools
import math
import os
import pickle
import sys
import time
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

import storage
from ag.backend import deferred

T = TypeVar("T")

Parcel = Sequence[np.ndarray]  # Arrays of any type, which arrive as flat bytes.

_FAILED, _EXITING = "failed", "exiting"
_PATIENCE = 30  # Seconds for which a rank waits to tell the others of its error, before it aborts the job.
_LONG_BYTES = 64 << 10
_BUSY_SECONDS = 0.005  # Longer waits sleep, so that idle ranks leave their cores to others.

_communicators: list["Communicator"] = []


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            "training on MPI needs mpi4py, which is in threadgrad's extra 'mpi', and an MPI such as the mpich package"
        ) from error
    return MPI


def world() -> Any:
    """mpi4py's `COMM_WORLD`. From this call on, an uncaught exception on one rank ends the whole job.

    All ranks must call it.
    """
    return communicator_of(_mpi().COMM_WORLD).given


def bytes_sent(comm: Any) -> int:
    """What this rank has sent to others so far. An all-reduce of n bytes on P ranks counts 2n(P - 1)/P."""
    return communicator_of(comm).bytes_sent


def communicator_of(comm: Any) -> "Communicator":
    """The first call for a communicator is collective."""
    if not isinstance(comm, _mpi().Intracomm) or not comm:
        raise TypeError(
            f"comm must be an mpi4py communicator, such as nn.distributed.world(); got {comm!r:.80}"
        )
    for communicator in _communicators:
        if communicator.given == comm:
            return communicator
    _communicators.append(Communicator(comm))
    return _communicators[-1]


class _Failure(NamedTuple):
    kind: str
    message: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "_Failure":
        return cls(type(error).__name__, str(error), "".join(traceback.format_exception(error)).rstrip())

    def error(self, rank: int) -> Exception:
        """Of the same type if that is built in, so that one `except` clause serves all ranks."""
        kind = getattr(builtins, self.kind, None)
        if (
            isinstance(kind, type)
            and issubclass(kind, Exception)
            and not self.kind.startswith(("Unicode", "Exc"))
        ):
            error = kind(f"on rank {rank}: {self.message}")
        else:
            error = RuntimeError(f"on rank {rank}: {self.kind}: {self.message}")
        error.add_note(f"Rank {rank}'s {self.traceback}")
        return error


def known_to_all(error: T) -> T:
    """Marks an error that every rank is raising, and that nobody therefore has to be told of."""
    vars(error)["_known_to_all"] = True
    return error


class OpenedShard:
    """A communicator's note of one of its shards. It does not keep the shard alive."""

    def __init__(self, shard: storage.Store) -> None:
        self.store = weakref.ref(shard)
        self.torn = False  # Whether a step failed after other ranks may have taken it.

    @property
    def is_open(self) -> bool:
        return (store := self.store()) is not None and not store.closed


class Communicator:
    """A communicator of our own, so that users' messages and ours never meet. One thread at a time uses it."""

    def __init__(self, comm: Any) -> None:
        self._mpi = _mpi()
        if self._mpi.Query_thread() < self._mpi.THREAD_SERIALIZED:
            raise RuntimeError(
                "worker threads call MPI, so it needs the thread level 'serialized' or 'multiple'"
            )
        self.given, self._comm = comm, comm.Dup()
        self.rank: int = comm.Get_rank()
        self.size: int = comm.Get_size()
        self.bytes_sent = 0
        # All ranks open shards in one order, so a place in this list names the same store on all.
        self.shards: list[OpenedShard] = []
        self._said, self._heard = np.zeros((2, self.size, 2), np.int64)
        self._scratch = np.empty(0, np.uint8)
        self._process, self._report = os.getpid(), sys.excepthook
        sys.excepthook = self._uncaught
        atexit.register(self._exit)

    def gather(self, purpose: str, value: T) -> list[T]:
        """Every rank's value. They travel as pickles, so this is for small ones."""
        parcel = [np.frombuffer(pickle.dumps(value), np.uint8)]
        return [pickle.loads(data.data) for (data,) in self.exchange(purpose, [parcel] * self.size)]

    def broadcast(self, purpose: str, value: T, root: int = 0) -> T:
        data = pickle.dumps(value) if self.rank == root else b""
        with deferred:
            size = self._open(purpose, len(data))[root]
            buffer = np.frombuffer(data, np.uint8) if data else np.empty(size, np.uint8)
            _wait(self._comm.Ibcast(buffer, root).Test)
        self.bytes_sent += len(data) * (self.size - 1)
        return value if self.rank == root else pickle.loads(buffer.data)

    def meet(self, purpose: str) -> None:
        with deferred:
            self._open(purpose)

    def exchange(self, purpose: str, parcels: Sequence[Parcel]) -> list[list[np.ndarray]]:
        """Sends `parcels[r]` to rank r, and gives the parcel from each rank. If no rank has any, it gives none."""
        pieces = [_pieces(parcel) for parcel in parcels]
        sizes = [sum(map(len, part)) for part in pieces] or [0] * self.size
        outgoing = np.concatenate([_PADDING[:0], *(piece for part in pieces for piece in part)])
        with deferred:
            coming = self._open(purpose, sizes)
            if not any(coming):
                return []
            incoming = np.empty(sum(coming), np.uint8)
            _wait(self._comm.Ialltoallv([outgoing, sizes], [incoming, coming]).Test)
        self.bytes_sent += len(outgoing) - sizes[self.rank]
        parts, start = [], 0
        for size in coming:
            parts.append(_arrays(incoming[start : start + size]) if size else [])
            start += size
        return parts

    def add_up(self, purpose: str, arrays: Sequence[np.ndarray]) -> None:
        """Replaces each flat array by its sum over the ranks."""
        total = sum(array.nbytes for array in arrays)
        with deferred:
            self._open(f"{purpose} ({total:,} bytes)")
            for array in arrays:
                if array.nbytes < _LONG_BYTES:
                    _wait(self._comm.Iallreduce(self._mpi.IN_PLACE, array).Test)
                else:
                    self._add_up_in_parts(array)
        self.bytes_sent += 2 * total * (self.size - 1) // self.size

    def _add_up_in_parts(self, array: np.ndarray) -> None:
        """An all-reduce as its two halves: each rank sums one part, and then all gather the parts.

        The traffic is the same, but MPICH's own takes several times as long on a long array.
        """
        bounds = [len(array) * rank // self.size for rank in range(self.size + 1)]
        starts, lengths = bounds[:-1], [end - start for start, end in itertools.pairwise(bounds)]
        own = array[bounds[self.rank] : bounds[self.rank + 1]]
        room = own.nbytes * (self.size - 1)
        if len(self._scratch) < room:
            self._scratch = np.empty(room, np.uint8)
        terms = self._scratch[:room].view(array.dtype).reshape(self.size - 1, len(own))
        going, coming = list(lengths), [len(own)] * self.size
        going[self.rank] = coming[self.rank] = 0
        _wait(self._comm.Ialltoallv([array, (going, starts)], [terms, coming]).Test)
        with np.errstate(all="ignore"):  # The step reports what is not finite.
            for term in terms:
                own += term
        _wait(self._comm.Iallgatherv(self._mpi.IN_PLACE, [array, (lengths, starts)]).Test)

    def relay(self, purpose: str, first: T, change: Callable[[T], T]) -> T:
        """Passes a value from rank to rank, through each one's `change`. All get the last result."""
        value = first
        with deferred:
            self._open(purpose)
            if self.rank > 0:
                _wait(lambda: self._comm.iprobe(self.rank - 1))
                value = pickle.loads(self._comm.recv(source=self.rank - 1))
            try:
                value = change(value)
            finally:
                if self.rank < self.size - 1:
                    data = pickle.dumps(value)
                    _wait(self._comm.isend(data, self.rank + 1).Test)
                    self.bytes_sent += len(data)
        return self.broadcast(purpose, value, self.size - 1)

    @contextlib.contextmanager
    def together(self, purpose: str) -> Iterator[None]:
        """All ranks leave this block at once, and if one leaves with an exception, all do."""
        try:
            yield
        except BaseException as error:
            self.tell(error)
            raise
        self.meet(purpose)

    def tell(self, error: BaseException) -> None:
        """Makes the other ranks' next collective raise."""
        if "_known_to_all" in vars(error):
            return
        with deferred:
            if not self._announce(_FAILED, 0, _PATIENCE):  # They wait for us in some call that is not ours.
                print(
                    f"Rank {self.rank} ends the job:\n{_Failure.of(error).traceback}",
                    file=sys.stderr,
                    flush=True,
                )
                time.sleep(0.5)  # mpiexec drops the output that it has not passed on yet.
                self._comm.Abort(1)
            self._comm.allgather(_Failure.of(known_to_all(error)))

    def _announce(self, purpose: str, sizes: int | list[int], patience: float = math.inf) -> bool:
        self._said[:, 0], self._said[:, 1] = zlib.crc32(purpose.encode()), sizes
        self.bytes_sent += self._said[1:].nbytes
        return _wait(self._comm.Ialltoall(self._said, self._heard).Test, patience)

    def _open(self, purpose: str, sizes: int | list[int] = 0) -> list[int]:
        """Checks that all ranks have the same purpose. Tells each a size, and gives the size that each told us."""
        self._announce(purpose, sizes)
        purposes, coming = self._heard.T.tolist()
        if len(set(purposes)) == 1:
            return coming
        doings = self._comm.allgather(purpose)
        for rank, doing in enumerate(doings):
            if isinstance(doing, _Failure):
                raise known_to_all(doing.error(rank))
        other = next(rank for rank, doing in enumerate(doings) if doing != doings[0])
        raise known_to_all(
            RuntimeError(
                f"all ranks must make the same calls, but rank 0 is {doings[0]} and rank {other} is {doings[other]}"
            )
        )

    def _is_usable(self) -> bool:
        return os.getpid() == self._process and not self._mpi.Is_finalized()

    def _uncaught(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        self._report(kind, error, trace)
        if self._is_usable():
            self.tell(error)

    def _exit(self) -> None:
        """Answers the others until they are exiting too. MPI would wait for them in any case."""
        while self._is_usable():
            with contextlib.suppress(Exception):
                self._open(_EXITING)
                return


def _wait(is_done: Callable[[], bool], patience: float = math.inf) -> bool:
    """MPI's own waiting never gives up its core, which is ruinous where ranks or threads outnumber the cores."""
    start = time.perf_counter()
    while not is_done():
        waited = time.perf_counter() - start
        if waited > patience:
            return False
        if waited < _BUSY_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 50, 0.002))
    return True


_PADDING = np.zeros(8, np.uint8)


def _pieces(parcel: Parcel) -> list[np.ndarray]:
    """The number of arrays, the length of each, and then their bytes, each from a multiple of 8."""
    pieces = [np.array([len(parcel), *(array.nbytes for array in parcel)], np.int64).view(np.uint8)]
    for array in parcel:
        pieces += array.ravel().view(np.uint8), _PADDING[: -array.nbytes % 8]
    return pieces


def _arrays(data: np.ndarray) -> list[np.ndarray]:
    words = data.view(np.int64)
    arrays, start = [], 8 * (1 + int(words[0]))
    for size in words[1 : start // 8].tolist():
        arrays.append(data[start : start + size])
        start += size + -size % 8
    return arrays
