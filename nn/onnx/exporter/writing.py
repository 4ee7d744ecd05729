"""Writes a model and its external data, whole or not at all."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from nn.onnx.files import MOST_BYTES, File
from storage.backend import FileError, drafting

LARGE_BYTES = 64 << 20  # A tensor of this size goes into external data.
_INLINE_BYTES = 1 << 30  # So does each one that comes after so many.
_ALIGNMENT = 1 << 16  # A runtime can then map each tensor.


class Draft:
    """Collects the initializers. The external data has a new name each time, so the old model stays whole."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self.data_path = path.with_name(f"{path.name}.{os.urandom(4).hex()}.data")
        self.tensors: list[TensorProto] = []
        self.content = b""
        self._stack, self._inline_bytes = stack, 0
        self._data: BinaryIO | None = None

    def add(self, name: str, array: np.ndarray) -> None:
        if array.dtype.hasobject or not array.ndim or not array.size:
            self.tensors.append(numpy_helper.from_array(array, name))
        else:
            self.add_rows(name, [array], array.nbytes)

    def add_rows(self, name: str, parts: Iterable[np.ndarray], nbytes: int) -> None:
        """The tensor that joins these parts, of about so many bytes. A large one is never in memory whole."""
        if nbytes < LARGE_BYTES and (nbytes < _ALIGNMENT or self._inline_bytes < _INLINE_BYTES):
            self._inline_bytes += nbytes
            self.tensors.append(numpy_helper.from_array(np.concatenate(list(parts)), name))
            return
        if self._data is None:
            self._data = self._stack.enter_context(
                self._stack.enter_context(drafting(self.data_path)).open("wb")
            )
        offset, rows = self._data.seek(-self._data.tell() % _ALIGNMENT, os.SEEK_CUR), 0
        for part in parts:
            self._data.write(np.ascontiguousarray(part).data)
            rows += len(part)
        kind = helper.np_dtype_to_tensor_dtype(part.dtype)
        tensor = TensorProto(
            name=name, data_type=kind, dims=[rows, *part.shape[1:]], data_location=TensorProto.EXTERNAL
        )
        place = {"location": self.data_path.name, "offset": offset, "length": self._data.tell() - offset}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.tensors.append(tensor)

    def finish(self, model: onnx.ModelProto) -> None:
        """Checks the model, with inputs in the place of its initializers, and then adds those."""
        graph, count = model.graph, len(model.graph.input)
        if model.ByteSize() + sum(x.ByteSize() + 8 for x in self.tensors) > MOST_BYTES:
            raise too_large()
        graph.input.extend(helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in self.tensors)
        onnx.checker.check_model(model, full_check=True)
        del graph.input[count:]
        graph.initializer.extend(self.tensors)
        self.content = model.SerializeToString()


def too_large() -> ValueError:
    return ValueError(
        "export: an ONNX file holds 2 GiB, which is too little for the keys. Pass rows_as_inputs=True"
    )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Draft]:
    """The block calls `finish`. The data takes its name first, and the model that names it last."""
    path = path.resolve()
    stack, written = contextlib.ExitStack(), _own_data_of(path)
    draft = Draft(path, stack)
    try:
        with drafting(path) as file, stack:
            yield draft
            file.write_bytes(draft.content)
    finally:
        for each in {*written, draft.data_path} - _own_data_of(path):
            each.unlink(missing_ok=True)


def _own_data_of(path: Path) -> set[Path]:
    """The external data that an export wrote for the model that is at this path now."""
    pattern = re.compile(re.escape(path.name) + r"\.[0-9a-f]{8}\.data")
    if not path.is_file() or not any(pattern.fullmatch(each.name) for each in path.parent.iterdir()):
        return set()
    try:
        entries = [entry for tensor in File(path).tensors.values() for entry in tensor.external_data]
    except FileError:
        return set()
    return {path.with_name(x.value) for x in entries if x.key == "location" and pattern.fullmatch(x.value)}
