"""The Python side of a table's descriptor: what its kernels are allowed to do, and with which settings."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Mapping

import numpy as np

from ag.native.memory import address
from ag.native.threads.spin_rwlock import SpinRWLock
from storage.format.keys import flatten, pack
from storage.format.settings import INITIALIZERS, Settings
from storage.rows.descriptors import (
    ADMISSION,
    ADMIT_AFTER,
    DECODING,
    DIM,
    INIT,
    INIT_SCALE,
    INTEGER_KEYS,
    ITEM_BYTES,
    LAYOUT,
    LOCK,
    PADDING,
    READY,
    REFUSED_KEYS,
    ROW_KEYSPACE,
    SCALED,
    SEED,
    SIGHTINGS,
    TABLE_WORDS,
    TEXT_KEYS,
    TRAINABLE,
    WRITABLE,
)
from storage.rows.keyspace import Keyspace
from storage.rows.updates import admit

_layouts = itertools.count(1)


@functools.cache
def _float16_values() -> np.ndarray:
    """The float32 for each pattern of 16 bits."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def decoding_of(dtype: str) -> int:
    """How kernels turn stored values into floats."""
    return address(_float16_values()) if dtype == "float16" else SCALED if dtype == "int8" else 0


class Descriptor:
    """It keeps its address for as long as the table's object lives, so a compiled function can hold on to it."""

    def __init__(self) -> None:
        self.lock = SpinRWLock()
        self.words = (ctypes.c_int64 * TABLE_WORDS)()
        self.address = ctypes.addressof(self.words)
        self.words[LOCK], self.words[TRAINABLE] = self.lock.address, 1
        self.new_layout()

    def new_layout(self) -> None:
        self.words[LAYOUT] = next(_layouts)

    def revoke(self) -> None:
        """Sends kernels back to Python. Those that are under way finish, unless the caller holds the lock."""
        self.words[READY] = self.words[WRITABLE] = 0

    def close_for_changes(self) -> None:
        """From its return on, no kernel changes the table until Python lets it."""
        if self.words[WRITABLE]:
            with self.lock:
                self.words[WRITABLE] = 0

    def publish(self, settings: Settings, keyspaces: Mapping[str, Keyspace]) -> None:
        """Needs the lock."""
        words = self.words
        if words[READY]:
            return
        words[ROW_KEYSPACE], words[SIGHTINGS] = (
            keyspaces[name].address if name in keyspaces else 0 for name in ("rows", "sightings")
        )
        words[REFUSED_KEYS] = {"int": TEXT_KEYS, "str": INTEGER_KEYS, None: 0}[settings.key_type]
        words[DIM], words[ITEM_BYTES] = settings.dim, np.dtype(settings.dtype).itemsize
        words[DECODING] = decoding_of(settings.dtype)
        words[ADMIT_AFTER], words[SEED] = settings.admit_after, settings.seed
        words[INIT] = INITIALIZERS[settings.init]
        struct.pack_into("d", words, 8 * INIT_SCALE, settings.init_scale)
        words[PADDING] = 0
        if settings.padding_key is not None:
            key = pack(flatten(settings.padding_key)[0])
            self._padding = key, np.array([key.tags[0], address(key.data), len(key.data)], np.int64)
            words[PADDING] = address(self._padding[1])
        words[READY] = 1

    def open_for_changes(self, settings: Settings, keyspaces: Mapping[str, Keyspace]) -> None:
        admission = admit.address() if settings.admit_after > 1 and "sightings" in keyspaces else 0
        with self.lock:
            self.publish(settings, keyspaces)
            self.words[ADMISSION], self.words[WRITABLE] = admission, 1
