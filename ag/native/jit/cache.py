"""The kernel cache: one file of machine code for each key. A damaged file or a full disk only costs a compilation."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from ag.native.jit.machine import ObjectCode

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folders() -> list[Path]:
    """All are read, and the first that can be written is."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "threadgrad")]
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__" / "kernels", Path(home, "threadgrad")]


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def read(key: str) -> ObjectCode | None:
    for folder in folders():
        with contextlib.suppress(OSError):
            data = (folder / key).read_bytes()
            if data[:_CHECKSUM_BYTES] == _checksum(key, content := data[_CHECKSUM_BYTES:]):
                imports, _, code = content.partition(b"\n")
                return ObjectCode(code, imports.decode().split())
    return None


def write(key: str, compiled: ObjectCode) -> None:
    content = " ".join(compiled.imports).encode() + b"\n" + compiled.code
    for folder in folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as draft:  # Others must never see half a file.
                Path(draft, key).write_bytes(_checksum(key, content) + content)
                os.replace(Path(draft, key), folder / key)
            return
