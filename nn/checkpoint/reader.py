"""`read_checkpoint`: a file's tensors as a lazy mapping."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from nn.checkpoint.contents import Contents, below, no_such_key
from nn.checkpoint.errors import prefixed
from nn.checkpoint.formats import find_in_folder, read_contents
from storage.backend import File

PathLike = str | os.PathLike[str]


class TensorInfo(NamedTuple):
    """A tensor's shape, with its type and size as they are in the file."""

    shape: tuple[int, ...]
    dtype: str
    nbytes: int


class Checkpoint(Mapping[str, np.ndarray]):
    """Dotted names to arrays. Each look-up reads a new array from the file; threads may share one.

    The file stays open until `close()`, the end of a `with` block, or garbage collection.
    """

    def __init__(self, path: Path, whole: Contents, key: str, files: list[File]) -> None:
        self.path = path
        self._whole, self._key, self._files = whole, key, files
        # `_whole` is all that the file holds, and `_contents` what lies under the key.
        self._contents = _descend(whole, key) if key else whole

    @property
    def metadata(self) -> dict[str, Any]:
        """A safetensors file's metadata, or the numbers and strings at the top level of a PyTorch file."""
        return dict(self._contents.metadata)

    def info(self, name: str) -> TensorInfo:
        """Describes a tensor without reading it."""
        tensor = self._contents.tensors[name]
        return TensorInfo(tensor.shape, tensor.stored_as, tensor.nbytes)

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        """`self[name][start:stop]`, reading only those rows."""
        if not self.info(name).shape:
            self._read(name, None)  # An unreadable tensor also has no shape, and its own error says more.
            raise IndexError(f"{name!r} is 0-d and has no rows")
        return self._read(name, slice(start, stop))

    def _read(self, name: str, rows: slice | None) -> np.ndarray:
        tensor = self._contents.tensors[name]
        with prefixed(f"{self.path}: tensor {name!r}"):
            return tensor.read(rows=rows)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._read(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self._contents.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.tensors)

    def __len__(self) -> int:
        return len(self._contents.tensors)

    def __repr__(self) -> str:
        return f"<Checkpoint {str(self.path)!r}: {self._contents.format}, {len(self)} tensors>"

    def close(self) -> None:
        """Closes its files."""
        for file in self._files:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def read_checkpoint(path: PathLike, key: str | None = None) -> Checkpoint:
    """Opens a checkpoint as a lazy mapping of dotted names to arrays. No code from the file ever runs.

    `path` is a safetensors file, a file from `torch.save` (a state dict, anything nested around one, or a
    whole model), an `.npz` or `.npy`, the JSON index of a sharded checkpoint, or a folder that holds one of these. The
    format is told by content. A file that is one bare tensor has the name `""`.

    With `key`, such as `"state_dict"` or `"model.encoder"`, the mapping has only the tensors below that
    name, without it. Floats narrower than 32 bits come out as float32, exactly.

    Raises `CheckpointError` for a file that is damaged, of another format, or past a limit.
    """
    path, files = Path(path), []
    with ExitStack() as on_failure:

        def open_file(path: Path) -> File:
            files.append(File(path))
            on_failure.callback(files[-1].close)
            return files[-1]

        if path.is_dir():
            with prefixed(path):
                path = find_in_folder(path)
        with prefixed(path):
            checkpoint = Checkpoint(path, read_contents(path, open_file), key or "", files)
        on_failure.pop_all()
    return checkpoint


def _descend(whole: Contents, key: str) -> Contents:
    tensors = {
        rest: tensor for name, tensor in whole.tensors.items() if (rest := below(name, key)) is not None
    }
    if not tensors:
        raise no_such_key(key, list(whole.tensors), whole.groups)
    groups = [rest for name in whole.groups if (rest := below(name, key))]
    return Contents(whole.format, tensors, groups, whole.metadata, whole.stand_ins)
