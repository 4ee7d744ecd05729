"""Ends the job when a machine or its link is gone, which MPI would wait for without end.

A rank may be busy for any length of time, so its silence in a collective shows nothing. Instead a thread in each rank
sends a sign of life to the next rank, and listens for that of the one before.
"""

import os
import socket
import sys
import threading
import time
from typing import Any

_ALIVE, _LEAVING = range(2)
_BEAT_SECONDS, _POLL_SECONDS = 0.5, 0.001


class Heartbeat:
    timeout: float = 300  # It holds for all communicators.

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm.Dup()
        self._next, self._previous = ((comm.Get_rank() + step) % comm.Get_size() for step in (1, -1))
        self._host = comm.allgather(socket.gethostname())[self._previous]
        self._leaving, self._process = threading.Event(), os.getpid()
        self._thread = threading.Thread(target=self._beat, name="threadgrad-heartbeat", daemon=True)
        self._thread.start()
        # MPI deletes the attributes of COMM_SELF first, if the program finalizes it by itself.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self.stop()), None)

    def stop(self) -> None:
        """All ranks must call it, so that no message is left on its way."""
        if os.getpid() == self._process:
            self._leaving.set()
            self._thread.join()

    def _beat(self) -> None:
        sent: list[Any] = []
        # The silence adds up pauses, and does not read a clock, so that a job can be suspended as a whole.
        silence, tag, heard = 0.0, _ALIVE, _ALIVE
        while tag == _ALIVE or heard == _ALIVE or sent:
            if tag == _ALIVE:
                tag = _LEAVING if self._leaving.wait(_BEAT_SECONDS) else _ALIVE
                silence += _BEAT_SECONDS
                sent.append(self._comm.Isend(b"", self._next, tag))
            else:
                time.sleep(_POLL_SECONDS)
                silence += _POLL_SECONDS
            sent = [request for request in sent if not request.Test()]
            while self._comm.Iprobe(self._previous, self._mpi.ANY_TAG, status := self._mpi.Status()):
                self._comm.Recv(bytearray(), self._previous, heard := status.tag)
                silence = 0
            if heard == _ALIVE and silence > self.timeout:
                self._end_job()

    def _end_job(self) -> None:
        print(
            f"Rank {self._comm.Get_rank()} ends the job: it has heard nothing from rank {self._previous} on "
            f"{self._host} for {self.timeout:g} s, so that machine or the link to it is down. Start the job again "
            "to go on from its last commit.",
            file=sys.stderr,
            flush=True,
        )
        time.sleep(0.5)  # mpiexec drops the output that it has not passed on yet.
        # Only an abort ends mpiexec, which would wait for the lost machine. There, the abort itself may wait for ever.
        threading.Timer(5, os._exit, [1]).start()
        self._mpi.COMM_WORLD.Abort(1)
