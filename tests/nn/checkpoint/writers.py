"""Writes checkpoints without PyTorch, including ones that it would never write."""

import io
import json
import pickle
import zipfile
from dataclasses import dataclass, field

import numpy as np

STORAGES = {"float32": "Float", "float64": "Double", "float16": "Half", "int64": "Long", "bool": "Bool"}


@dataclass(eq=False)
class Call:
    """Pickles as `name(*args)`, or as the bare name if `args` is None."""

    name: str
    args: tuple | None = ()
    state: object = None


@dataclass(eq=False)
class Storage:
    values: np.ndarray
    kind: str = ""
    device: str = "cpu"
    count: int | None = None


def view(storage, offset, shape, strides):
    return Call("torch._utils._rebuild_tensor_v2", (storage, offset, shape, strides, False, {}))


def tensor(values, **options):
    strides = tuple(int(np.prod(values.shape[axis + 1 :])) for axis in range(values.ndim))
    return view(Storage(values.flatten(), **options), 0, values.shape, strides)


def module(name, parameters=(), buffers=(), modules=(), **attributes):
    state = {"_parameters": dict(parameters), "_buffers": dict(buffers), "_modules": dict(modules)}
    return Call(name, state=state | attributes)


class _Pickler(pickle._Pickler):
    def __init__(self, file, storages):
        super().__init__(file, protocol=2)
        self.storages, self.alive = storages, []

    def persistent_id(self, value):
        if not isinstance(value, Storage):
            return None
        key = self.storages.setdefault(value, str(len(self.storages)))
        kind = Call(f"torch.{value.kind or STORAGES[value.values.dtype.name]}Storage", None)
        return "storage", kind, key, value.device, value.values.size if value.count is None else value.count

    def save(self, value, save_persistent_id=True):
        if isinstance(value, np.ndarray):
            value = tensor(value)
        if not isinstance(value, Call) or id(value) in self.memo:
            return super().save(value, save_persistent_id)
        place, _, name = value.name.rpartition(".")
        self.write(f"c{place}\n{name}\n".encode())
        if value.args is not None:
            self.save(value.args)
            self.write(pickle.REDUCE)
        self.memoize(value)
        if value.state is not None:
            self.save(value.state)
            self.write(pickle.BUILD)


@dataclass
class Pickled:
    data: bytes
    storages: dict = field(default_factory=dict)


def pickled(value):
    if isinstance(value, Pickled):
        return value
    stream, storages = io.BytesIO(), {}
    _Pickler(stream, storages).dump(value)
    return Pickled(stream.getvalue(), {key: storage.values for storage, key in storages.items()})


def write_zip(path, value, compression=zipfile.ZIP_STORED, order="little"):
    content = pickled(value)
    members = {"data.pkl": content.data, "byteorder": order.encode(), "version": b"3\n"}
    for key, values in content.storages.items():
        members[f"data/{key}"] = (values if order == "little" else values.byteswap()).tobytes()
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data, compression)
    return path


def write_deflated(path, value):
    return write_zip(path, value, zipfile.ZIP_DEFLATED)


def write_legacy(path, value):
    content = pickled(value)
    parts = [pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})]
    parts += [content.data, pickle.dumps(list(content.storages), 2)]
    parts += [values.size.to_bytes(8, "little") + values.tobytes() for values in content.storages.values()]
    path.write_bytes(b"".join(parts))
    return path


def write_safetensors(path, arrays, metadata=None):
    from safetensors.numpy import save_file

    save_file({name: np.require(array, requirements="C") for name, array in arrays.items()}, path, metadata)
    return path


def write_raw_safetensors(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def write_shards(path, arrays, write=write_safetensors):
    """One shard for each array, beside the index at `path`."""
    places = {name: f"part-{number}" for number, name in enumerate(arrays)}
    for name, place in places.items():
        write(path.parent / place, {name: arrays[name]})
    path.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": places}, indent=1))
    return path


PICKLE_FORMATS = [write_zip, write_deflated, write_legacy]
FORMATS = [*PICKLE_FORMATS, write_safetensors, write_shards]


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values, err_msg=name, strict=True)
