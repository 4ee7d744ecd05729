"""The collectives, on MPI.

Each opens with a message from every rank to every other, whose tag says what the rank is about to do. A rank that
has failed or is exiting takes part too, and says so. That is how the others, wherever they have got to, raise
an error instead of waiting for ever.
"""

import atexit
import builtins
import contextlib
import functools
import itertools
import math
import operator
import os
import pickle
import sys
import time
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

import storage
from ag.backend import ALIGNMENT, Matrix, Native, add_to, data_of, deferred
from nn.core.param import Param
from nn.distributed import cores
from nn.distributed.heartbeat import Heartbeat

T = TypeVar("T")

Parcel = tuple[int, np.ndarray]  # Another rank, and a flat array that goes to it or comes from it.
Transfer = Callable[[], None]
Serve = Callable[[Any], Any]

_FAILED, _EXITING = "failed", "exiting"
_PATIENCE = 30  # Seconds for which a rank waits to tell the others of its error, before it aborts the job.
_PIECE_BYTES = 1 << 30  # Open MPI counts a message's items in 32 bits.
_DATA_TAG = 0  # For the messages that follow an opening.
_BUSY_SECONDS = 0.005  # Longer waits sleep, so that idle ranks leave their cores to others.

_NO_BYTES = np.empty(0, np.uint8)

_communicators: list["Communicator"] = []


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            "training on MPI needs mpi4py, which is in threadgrad's extra 'mpi', and an MPI such as the package mpich"
        ) from error
    return MPI


def world(*, timeout: float | None = None) -> Any:
    """mpi4py's `COMM_WORLD`. From this call on, an uncaught exception on one rank ends the whole job.

    All ranks must call it. It lowers `ag.get_num_threads()` to this rank's share of its machine's cores.
    The job also ends if a rank gives no sign of life for `timeout` seconds, at first 300. A thread gives those signs,
    so a busy rank does not count, unless one call keeps the GIL for all that time.
    """
    if timeout is not None:
        if not timeout >= 2:
            raise ValueError(f"timeout must be at least 2 seconds, got {timeout!r}")
        Heartbeat.timeout = timeout
    return communicator_of(_mpi().COMM_WORLD).given


def bytes_sent(comm: Any) -> int:
    """What this rank has sent to others so far. An all-reduce of n bytes on P ranks counts 2n(P - 1)/P."""
    return communicator_of(comm).bytes_sent


def communicator_of(comm: Any) -> "Communicator":
    """Our wrapper of an MPI communicator. The first call for each one is collective."""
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
        """Keeps the type of a built-in exception, so that one `except` clause serves all ranks."""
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
        self.shards: list[OpenedShard] = []
        # What answers other ranks, for each split layer. All ranks make those in one order.
        self.servers: list[weakref.WeakMethod[Serve]] = []
        # Of these Params, this rank has the current optimizer state only in its own range.
        self.divided: dict[Param, None] = {}
        self._others = [(self.rank + k) % self.size for k in range(1, self.size)]
        self._nothing, self._status = [_NO_BYTES] * self.size, self._mpi.Status()
        self._tags = self._mpi.COMM_WORLD.Get_attr(self._mpi.TAG_UB)
        can_beat = self.size > 1 and self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE
        self.heartbeat = Heartbeat(self._mpi, self._comm) if can_beat else None
        self._scratch = np.empty(0, np.uint8)
        machine, allowed = self._comm.Split_type(self._mpi.COMM_TYPE_SHARED), cores.allowed_cores()
        self.cores = cores.share_of_cores(allowed, machine.allgather(allowed))
        if not _communicators:
            cores.limit_threads(self.cores, machine.Get_size())
        machine.Free()
        self._process, self._report = os.getpid(), sys.excepthook
        sys.excepthook = self._uncaught
        atexit.register(self._exit)

    def add_server(self, method: Serve) -> int:
        """Registers a method that answers other ranks, and returns its number. Its object is not kept alive."""
        self.servers.append(weakref.WeakMethod(method))
        return len(self.servers) - 1

    def tear_shards(self) -> None:
        """The ranks may no longer agree on the model, so no shard that is open must be committed again."""
        for shard in self.shards:
            shard.torn = True

    def gather(self, purpose: str, value: T) -> list[T]:
        """Every rank's value. They travel as pickles."""
        return [pickle.loads(each.data) for each in self.exchange(purpose, [_pickled(value)] * self.size)]

    def broadcast(self, purpose: str, value: T, root: int = 0) -> T:
        data = _pickled(value) if self.rank == root else _NO_BYTES
        with deferred:
            size = self.gather(purpose, len(data))[root]
            buffer = data if self.rank == root else np.empty(size, np.uint8)
            for piece in _in_pieces(buffer):
                _wait(self._comm.Ibcast(piece, root).Test)
        self.bytes_sent += len(data) * (self.size - 1)
        return value if self.rank == root else pickle.loads(buffer.data)

    def meet(self, purpose: str) -> None:
        self.exchange(purpose, self._nothing)

    def exchange(
        self, purpose: str, outgoing: Sequence[np.ndarray], meanwhile: Callable[[], None] | None = None
    ) -> list[np.ndarray]:
        """Sends the bytes `outgoing[r]` to rank r, and gives those from each rank. It raises if their purposes differ.

        `meanwhile` is called while they travel.
        """
        with deferred:
            tag, requests = self._send(purpose, outgoing)
            try:
                if meanwhile:
                    meanwhile()
            finally:
                incoming, tags = self._receive(outgoing, requests)
                if tags.count(tag) < len(tags):
                    self._explain_mismatch(purpose)
        return incoming

    def _send(self, purpose: str, outgoing: Sequence[np.ndarray]) -> tuple[int, list[Any]]:
        """The last piece of a message is shorter than the others, and may be empty."""
        tag, requests = 1 + zlib.crc32(purpose.encode()) % self._tags, []
        for rank in self._others:
            data = outgoing[rank]
            self.bytes_sent += len(data)
            for start in range(0, len(data) + 1, _PIECE_BYTES):
                requests.append(self._comm.Isend(data[start : start + _PIECE_BYTES].data, rank, tag))
        return tag, requests

    def _receive(
        self, outgoing: Sequence[np.ndarray], requests: list[Any], patience: float = math.inf
    ) -> tuple[list[np.ndarray], list[int]]:
        """Gives each rank's message, and the tags. It raises TimeoutError after `patience` seconds for one."""
        comm, status, incoming, tags, long = self._comm, self._status, list(outgoing), [], {}
        for rank in reversed(self._others):
            pieces: list[np.ndarray] = []
            while not pieces or len(pieces[-1]) == _PIECE_BYTES:
                _wait(functools.partial(comm.Iprobe, rank, self._mpi.ANY_TAG, status), patience)
                pieces.append(np.empty(status.count, np.uint8))
                requests.append(comm.Irecv(pieces[-1].data, rank, status.tag))
            incoming[rank] = pieces[0]
            tags.append(status.tag)
            if len(pieces) > 1:
                long[rank] = pieces
        _wait(functools.partial(self._mpi.Request.Testall, requests), patience)
        for rank, pieces in long.items():
            incoming[rank] = np.concatenate(pieces)
        return incoming, tags

    def own_range(self, length: int) -> slice:
        """The part of a flat array that this rank adds up."""
        return _ranges(length, self.size)[self.rank]

    def plan_sum(
        self, purpose: str, whole: Sequence[np.ndarray], in_ranges: Sequence[np.ndarray]
    ) -> Callable[[], None]:
        """A collective that replaces flat arrays by their sums: each of `whole`, and the own range of the others.

        It is a reduce-scatter and an all-gather. MPICH's own all-reduce takes several times as long on a long
        array, and its order of adding is not promised.
        """
        arrays, others = [*whole, *in_ranges], self._others
        ranges = [_ranges(len(array), self.size) for array in arrays]
        own = [array[parts[self.rank]] for array, parts in zip(arrays, ranges, strict=True)]
        terms, purpose = self._room_for(own), _with_size(purpose, arrays)
        scatter = self._plan(
            [(r, array[parts[r]]) for array, parts in zip(arrays, ranges, strict=True) for r in others],
            [pair for block in terms for pair in zip(others, block, strict=True)],
        )
        additions = [
            functools.partial(_add_rows[total.dtype], total.reshape(1, -1), block)
            for total, block in zip(own, terms, strict=True)
        ]
        gather = self._plan_ranges(whole)

        def add_up() -> None:
            with deferred:
                self.meet(purpose)
                scatter()
                for add in additions:
                    add()
                gather()

        return add_up

    def plan_gather(self, purpose: str, arrays: Sequence[np.ndarray]) -> Callable[[], None]:
        """A collective that fills each flat array with the own range of every rank."""
        transfer, purpose = self._plan_ranges(arrays), _with_size(purpose, arrays)

        def gather() -> None:
            with deferred:
                self.meet(purpose)
                transfer()

        return gather

    def _plan_ranges(self, arrays: Sequence[np.ndarray]) -> Transfer:
        pairs = [(array, _ranges(len(array), self.size)) for array in arrays]
        return self._plan(
            [(r, array[parts[self.rank]]) for array, parts in pairs for r in self._others],
            [(r, array[parts[r]]) for array, parts in pairs for r in self._others],
        )

    def _room_for(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each array, a row like it for every other rank. The memory is reused, since new pages are slow."""
        count = self.size - 1
        starts = [0, *itertools.accumulate(count * x.nbytes + -(count * x.nbytes) % 8 for x in arrays)]
        if len(self._scratch) < starts[-1]:
            self._scratch = np.empty(starts[-1], np.uint8)
        return [
            np.ndarray((count, len(array)), array.dtype, self._scratch.data, start)
            for array, start in zip(arrays, starts, strict=False)
        ]

    def _plan(self, going: Sequence[Parcel], coming: Sequence[Parcel]) -> Transfer:
        """Two ranks must list what passes between them in the same order."""
        starts = [
            functools.partial(start, [piece.data, piece.nbytes, self._mpi.BYTE], rank, _DATA_TAG)
            for start, messages in ((self._comm.Irecv, coming), (self._comm.Isend, going))
            for rank, array in messages
            for piece in _in_pieces(array)
        ]
        nbytes, are_done = sum(array.nbytes for _, array in going), self._mpi.Request.Testall

        def transfer() -> None:
            self.bytes_sent += nbytes
            _wait(functools.partial(are_done, list(map(operator.call, starts))))

        return transfer

    def _transfer(self, going: Sequence[Parcel], coming: Sequence[Parcel]) -> None:
        self._plan(going, coming)()

    def relay(self, purpose: str, first: T, change: Callable[[T], T]) -> T:
        """Passes a value from rank to rank, through each one's `change`. All get the last result."""
        value = first
        with deferred:
            self.meet(purpose)
            if self.rank > 0:
                self._transfer([], [(self.rank - 1, size := np.empty(1, np.int64))])
                self._transfer([], [(self.rank - 1, data := np.empty(size.item(), np.uint8))])
                value = pickle.loads(data.data)
            try:
                value = change(value)
            finally:
                if self.rank < self.size - 1:
                    data = _pickled(value)
                    self._transfer([(self.rank + 1, x) for x in (np.array([len(data)], np.int64), data)], [])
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
            try:
                self._receive(self._nothing, self._send(_FAILED, self._nothing)[1], _PATIENCE)
            except TimeoutError:  # They wait for us in some call that is not ours.
                print(
                    f"Rank {self.rank} ends the job:\n{_Failure.of(error).traceback}",
                    file=sys.stderr,
                    flush=True,
                )
                time.sleep(0.5)  # mpiexec drops the output that it has not passed on yet.
                self._comm.Abort(1)
            self._comm.allgather(_Failure.of(known_to_all(error)))

    def _explain_mismatch(self, purpose: str) -> NoReturn:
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
                self.meet(_EXITING)
                break
        if self.heartbeat:
            self.heartbeat.stop()


def _wait(is_done: Callable[[], bool], patience: float = math.inf) -> None:
    """MPI's own waiting never gives up its core, which is ruinous where ranks or threads outnumber the cores."""
    start = time.perf_counter()
    while not is_done():
        waited = time.perf_counter() - start
        if waited > patience:
            raise TimeoutError
        if waited < _BUSY_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 50, 0.002))


@Native
def _add_rows(total: Matrix, terms: Matrix) -> None:
    """Overflows are silent here, because the optimizer's step reports them."""
    for k in range(len(terms)):
        add_to(data_of(total), data_of(terms) + k * total.size, total.size)


def _with_size(purpose: str, arrays: Sequence[np.ndarray]) -> str:
    return f"{purpose} ({sum(array.nbytes for array in arrays):,} bytes)"


def _pickled(value: object) -> np.ndarray:
    return np.frombuffer(pickle.dumps(value), np.uint8)


def _in_pieces(array: np.ndarray) -> list[np.ndarray]:
    step = _PIECE_BYTES // array.itemsize
    return [array[start : start + step] for start in range(0, len(array), step)]


@functools.lru_cache(1024)
def _ranges(length: int, ranks: int) -> list[slice]:
    """Ranges start only where the optimizer may cut a vector, so an update has the same bits on any rank."""
    blocks = -(-length // ALIGNMENT)
    bounds = [min(blocks * rank // ranks * ALIGNMENT, length) for rank in range(ranks + 1)]
    return [slice(start, end) for start, end in itertools.pairwise(bounds)]
