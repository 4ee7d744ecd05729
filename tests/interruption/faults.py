"""Ways to make the n-th line, allocation or write of some code go wrong, as SQLite's tests do.

Each is a context manager of a `Countdown`. With n = 0 nothing goes wrong, and the countdown counts the places.
"""

import contextlib
import ctypes
import errno
import itertools
import signal
import sys
import threading
from unittest import mock

import numpy as np

from ag.native.process import PROCESS
from storage.file.environment import Environment
from storage.format import codec


class Countdown:
    def __init__(self, n=0):
        self._n, self._counter = n, itertools.count(1)
        self.places, self.fired = 0, False

    def due(self):
        self.places = place = next(self._counter)
        self.fired |= place == self._n
        return place == self._n


def _wait_for_writers():
    """What a call has left to the background is among its places."""
    for thread in threading.enumerate():
        if thread.name == "threadgrad-writer":
            thread.join()


@contextlib.contextmanager
def signal_at_a_line(countdown, number=signal.SIGINT):
    """Every line counts, also in other packages. Only the main thread runs handlers, so only its lines are traced."""

    def trace(frame, event, argument):
        if countdown.fired or frame.f_code.co_filename == __file__:
            return None
        if event == "line" and countdown.due():
            signal.raise_signal(number)
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_MALLOC = ctypes.CFUNCTYPE(_POINTER, _SIZE)
_ALLOCATORS = {
    "malloc": ctypes.CFUNCTYPE(_POINTER, _POINTER, _SIZE),
    "calloc": ctypes.CFUNCTYPE(_POINTER, _POINTER, _SIZE, _SIZE),
    "realloc": ctypes.CFUNCTYPE(_POINTER, _POINTER, _POINTER, _SIZE),
}


class _MemoryHandler(ctypes.Structure):
    """NumPy's PyDataMem_Handler, through which the data of every array is allocated."""

    _fields_ = (
        ("name", ctypes.c_char * 128),
        ("context", _POINTER),
        *((name, _POINTER) for name in _ALLOCATORS),
    )


def _numpy_handler():
    unwrap = ctypes.PYFUNCTYPE(_POINTER, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    table = ctypes.cast(unwrap(np._core._multiarray_umath._ARRAY_API, None), ctypes.POINTER(_POINTER))
    capsule = ctypes.PYFUNCTYPE(ctypes.py_object)(table[305])()  # PyDataMem_GetHandler
    return _MemoryHandler.from_address(unwrap(capsule, b"mem_handler"))


@contextlib.contextmanager
def failed_allocation(countdown):
    """Every array counts, temporary ones too, and so do the buffer of a record and the memory that kernels take."""
    handler, encode = _numpy_handler(), codec.encode
    originals = {name: getattr(handler, name) for name in _ALLOCATORS}

    def failing(name):
        allocate = ctypes.PYFUNCTYPE(_POINTER, *_ALLOCATORS[name]._argtypes_)(originals[name])
        return _ALLOCATORS[name](lambda *arguments: None if countdown.due() else allocate(*arguments))

    def failing_encode(record):
        if countdown.due():
            raise MemoryError
        return encode(record)

    malloc = PROCESS.malloc
    kernel_malloc = _MALLOC(lambda size: None if countdown.due() else _MALLOC(malloc)(size))
    callbacks = {name: failing(name) for name in _ALLOCATORS}
    with mock.patch.object(codec, "encode", failing_encode):
        try:
            for name, callback in callbacks.items():
                setattr(handler, name, ctypes.cast(callback, _POINTER))
            PROCESS.malloc = ctypes.cast(kernel_malloc, _POINTER).value
            yield
        finally:
            _wait_for_writers()
            PROCESS.malloc = malloc
            for name, address in originals.items():
                setattr(handler, name, address)


@contextlib.contextmanager
def failed_write(countdown):
    """Every put and delete of an LMDB transaction counts, and so does its commit. Then the disk stays full."""
    writing = Environment.writing

    def write(function=lambda: None, *arguments):
        if countdown.due() or countdown.fired:
            raise OSError(errno.ENOSPC, "No space left on device")
        return function(*arguments)

    @contextlib.contextmanager
    def failing(environment, size):
        with writing(environment, size) as transaction:
            yield mock.Mock(
                put=lambda *arguments: write(transaction.put, *arguments),
                delete=lambda *arguments: write(transaction.delete, *arguments),
                get=transaction.get,
            )
            write()

    with mock.patch.object(Environment, "writing", failing):
        try:
            yield
        finally:
            _wait_for_writers()
