"""The Python side of a table's descriptor: what its kernels are allowed to do, and with which settings."""

import functools
import itertools
from collections.abc import Mapping

import numpy as np

from ag.native.memory import address
from ag.native.threads.spin_rwlock import SpinRWLock
from storage.file import forks
from storage.format.keys import HashedKeys, flatten, pack
from storage.format.settings import INITIALIZERS, Settings
from storage.rows.descriptors import (
    INTEGER_KEYS,
    SCALED,
    TEXT_KEYS,
    NativeTable,
    SpecialKey,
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
        self.native = NativeTable.blank()
        self.address = self.native.address
        self.native.lock, self.native.trainable = self.lock.address, 1
        self.native.fork_noticed = address(forks.NOTICED)
        self._special_keys: dict[int | str, tuple[HashedKeys, SpecialKey]] = {}
        self.new_layout()

    def new_layout(self) -> None:
        self.native.layout = next(_layouts)

    def revoke(self) -> None:
        """Sends kernels back to Python. Those that are under way finish, unless the caller holds the lock."""
        self.native.ready = self.native.writable = 0

    def close_for_changes(self) -> None:
        """From its return on, no kernel changes the table until Python lets it."""
        if self.native.writable:
            with self.lock:
                self.native.writable = 0

    def publish(self, settings: Settings, keyspaces: Mapping[str, Keyspace]) -> None:
        """Needs the lock."""
        native = self.native
        if native.ready:
            return
        native.rows, native.sightings = (
            keyspaces[name].address if name in keyspaces else 0 for name in ("rows", "sightings")
        )
        native.refused_keys = {"int": TEXT_KEYS, "str": INTEGER_KEYS, None: 0}[settings.key_type]
        native.dim, native.item_bytes = settings.dim, np.dtype(settings.dtype).itemsize
        native.decoding = decoding_of(settings.dtype)
        native.admit_after, native.seed = settings.admit_after, settings.seed
        native.init = INITIALIZERS[settings.init]
        native.init_scale = settings.init_scale
        native.padding, native.unknown = map(self.special_key, (settings.padding_key, settings.unknown_key))
        native.ready = 1

    def special_key(self, key: int | str | None) -> int:
        """The address of its `SpecialKey`, or 0 for None."""
        if key is None:
            return 0
        if key not in self._special_keys:
            packed = pack(flatten(key)[0])
            native = SpecialKey.new(tag=packed.tags[0], text=address(packed.data), length=packed.text_bytes())
            self._special_keys.setdefault(key, (packed, native))  # Another thread may have come first.
        return self._special_keys[key][1].address

    def open_for_changes(self, settings: Settings, keyspaces: Mapping[str, Keyspace]) -> None:
        admission = admit.address() if settings.admit_after > 1 and "sightings" in keyspaces else 0
        with self.lock:
            self.publish(settings, keyspaces)
            self.native.admission, self.native.writable = admission, 1
