"""A Record as bytes: a JSON header and then its arrays, raw."""

import json
import math
import struct

import numpy as np

from storage.format.types import Record


def encode(record: Record) -> bytearray:
    arrays = {name: np.asarray(array) for name, array in record.arrays.items()}
    for name, array in arrays.items():
        if not isinstance(name, str) or array.dtype.kind not in "biufc":
            raise TypeError(f"a record holds numeric arrays under str names, got {name!r} of {array.dtype}")
    listing = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    header = json.dumps({"meta": record.meta, "arrays": listing}, separators=(",", ":")).encode()
    data = bytearray(struct.pack("<Q", len(header)) + header)
    for array in arrays.values():
        data += bytes(-len(data) % 8)
        data += np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return data


def decode(data: bytearray) -> Record:
    """The arrays are views of `data`."""
    at = 8 + struct.unpack_from("<Q", data)[0]
    header, arrays = json.loads(data[8:at]), {}
    for name, dtype, shape in header["arrays"]:
        at += -at % 8
        arrays[name] = np.frombuffer(data, dtype, math.prod(shape), at).reshape(shape)
        at += arrays[name].nbytes
    return Record(header["meta"], arrays)
