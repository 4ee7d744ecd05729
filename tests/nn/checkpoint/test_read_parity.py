"""Files that PyTorch itself wrote."""

import argparse
import collections
import datetime
import warnings

import numpy as np
import pytest

import nn
from tests.nn.checkpoint.writers import assert_same

Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture(params=[(zipped, protocol) for zipped in (True, False) for protocol in (2, 5)], ids=str)
def saved(request, torch, path):
    def save(value, key=None):
        zipped, protocol = request.param
        torch.save(value, path, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
        return nn.read_checkpoint(path, key)

    with warnings.catch_warnings(action="ignore"):
        yield save


def arrays(tensors, prefix=""):
    result = {}
    for name, value in tensors.items():
        if isinstance(value, dict):
            result |= arrays(value, f"{prefix}{name}.")
        elif hasattr(value, "numpy"):
            narrow = value.is_floating_point() and value.element_size() < 4
            result[prefix + name] = (value.float() if narrow else value).numpy(force=True)
    return result


def test_public_files(torch, data):
    from safetensors.torch import load_file

    paths = [path for path in data.glob("checkpoints/burn/**/*") if path.suffix in (".pt", ".safetensors")]
    assert len(paths) == 27
    for path in paths:
        theirs = torch.load(path, "cpu", weights_only=True) if path.suffix == ".pt" else load_file(path)
        assert_same(nn.read_checkpoint(path), arrays(theirs))


def test_views_and_types(torch, saved):
    x, z = torch.randn(2, 3, 4, 5), torch.randn(3, dtype=torch.complex64)
    marked = torch.nn.Parameter(x[0])
    marked.note = "has state"
    attributed = x[1].clone()
    attributed.note = "too"
    every_byte = torch.arange(256, dtype=torch.uint8)
    tensors = {
        "transposed": x[0, 0].T,
        "channels_last": x.contiguous(memory_format=torch.channels_last),
        "sliced": x[1, 1:, ::2, 3],
        "expanded": x[0, 0, :1].expand(7, 5),
        "overlapping": x.flatten().unfold(0, 9, 2),
        "column": torch.randn(50, 3000)[:, 7],
        "empty": x[:, :0],
        "scalar": x[1, 2, 3, 4],
        "parameter": torch.nn.Parameter(x),
        "marked": marked,
        "attributed": attributed,
        "conjugate": z.conj(),
        "negative": z.clone().conj().imag,
        "e5m2": every_byte.clone().view(torch.float8_e5m2),
        "e4m3": every_byte.clone().view(torch.float8_e4m3fn),
    }
    for name in [
        "float64",
        "float16",
        "bfloat16",
        "int8",
        "int16",
        "int32",
        "uint16",
        "uint32",
        "uint64",
        "bool",
    ]:
        tensors[name] = (x.abs() * 10).to(getattr(torch, name))[1, 1:]
    assert_same(saved(tensors), arrays(tensors))


def test_safetensors_types(torch, path):
    from safetensors.torch import save_file

    names = [
        "float64",
        "float16",
        "bfloat16",
        "float8_e5m2",
        "float8_e4m3fn",
        "complex64",
        "int8",
        "uint32",
        "bool",
    ]
    tensors = {name: (torch.rand(3, 5) * 10).to(getattr(torch, name)) for name in names}
    save_file(tensors, path)
    assert_same(nn.read_checkpoint(path), arrays(tensors))


def network(torch):
    layers = [
        torch.nn.Linear(3, 3),
        torch.nn.BatchNorm1d(3),
        torch.nn.ReLU(),
        torch.nn.Linear(3, 3, bias=False),
    ]
    layers[3].weight = layers[0].weight
    model = torch.nn.Sequential(*layers)
    model.register_buffer("cache", torch.ones(2), persistent=False)
    return model


def test_whole_model(torch, saved):
    model = network(torch).append(torch.nn.LSTM(3, 2)).append(torch.nn.ParameterList([torch.ones(2)]))
    checkpoint = saved(model)
    assert list(checkpoint) == list(model.state_dict())
    assert_same(checkpoint, arrays(model.state_dict()))


def test_torchscript(torch, path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(model).save(path)
    assert_same(nn.read_checkpoint(path), arrays(model.state_dict()))


def test_training_checkpoint(torch, saved):
    model = network(torch)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    table = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2]).state_dict(),
        "options": argparse.Namespace(device=torch.device("cpu"), dtype=torch.half, size=torch.Size([2])),
        "other": [
            datetime.datetime.now(),
            np.float32(1),
            np.array(["a"]),
            np.array([None]),
            frozenset([1]),
            len,
        ],
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        "meta": torch.empty(2, device="meta"),
        "numpy": {"f": table, "big": table.astype(">i4"), "pair": Pair(1, table > 1)},
    }
    assert_same(saved(state, "model"), arrays(model.state_dict()))
    assert_same(saved(state, "optimizer.state.0"), arrays(optimizer.state_dict()["state"][0]))
    assert_same(saved(state, "numpy"), {"f": table, "big": table.astype(np.int32), "pair.1": table > 1})
    for kind in ("sparse", "quantized", "meta"):
        assert saved(state).info(kind).dtype == kind
