"""Files that are damaged, past a limit, or that name code."""

import contextlib
import pickle
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest

import nn
from nn.checkpoint.listing import listing
from storage.inputs import limits
from tests.nn.checkpoint import writers as w

W = np.arange(6, dtype=np.float32).reshape(2, 3)
CALLS = []


def record(*args):
    CALLS.append(args)


@contextlib.contextmanager
def within(megabytes, calls=None):
    """Caps the memory, and the work as a count of function calls, which no slow machine can fail."""
    count = 0

    def counter(*_):
        nonlocal count
        count += 1
        if count > calls:
            pytest.fail(f"more than {calls} calls")

    tracemalloc.start()
    sys.setprofile(counter if calls else None)
    try:
        yield
    finally:
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < megabytes * limits.MIB


def refused(path, message):
    with within(megabytes=8), pytest.raises(nn.CheckpointError, match=message):
        nn.read_checkpoint(path)


@pytest.mark.parametrize("write", w.PICKLE_FORMATS)
def test_nothing_that_a_pickle_names_is_called_or_imported(write, path, tmp_path, monkeypatch):
    (tmp_path / "checkpoint_canary.py").write_text("def hello(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "recorder", sys.modules[__name__])
    data = w.pickled(w.Call("recorder.record", (1,))).data
    pickle.loads(data)
    assert CALLS.pop() == (1,)  # so the ordinary unpickler would have called it

    function = w.Call("recorder.record", None)
    saved = {
        "call": w.Call("recorder.record", (1,), state={"__setstate__": function}),
        "import": w.Call("checkpoint_canary.hello"),
        "folder": w.Call("os.mkdir", (str(tmp_path / "made"),)),
        "through_the_list": w.Call("torch._tensor._rebuild_from_type_v2", (function, function, (1,), {})),
        "near_the_list": w.Call("torch._utils._rebuild_tensor_v2x", w.tensor(W).args),
        "state_on_a_name": w.Call("torch._utils._rebuild_tensor_v2", None, state={"dotted": "x"}),
        "weight": W,
    }
    w.assert_same(nn.read_checkpoint(write(path, saved)), {"weight": W})
    assert not CALLS and "checkpoint_canary" not in sys.modules and not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "data",
    [
        b"crecorder\nrecord\n)\x81.",  # NEWOBJ
        b"crecorder\nrecord\n)}\x92.",  # NEWOBJ_EX
        b"(crecorder\nrecord\nK\x01o.",  # OBJ
        b"(K\x01irecorder\nrecord\n.",  # INST
        b"\x8c\x08recorder\x8c\x06record\x93)R.",  # STACK_GLOBAL
        b"\x82\x01)R.",  # EXT1
    ],
)
def test_no_other_instruction_calls_anything(data, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "recorder", sys.modules[__name__])
    with contextlib.suppress(nn.CheckpointError):
        assert not nn.read_checkpoint(w.write_zip(path, w.Pickled(data)))
    assert not CALLS


@pytest.mark.parametrize("write", [w.write_zip, w.write_legacy])
@pytest.mark.parametrize("instruction", [b"\x8e", b"\x8d", b"\x96", b"\x95"])
def test_declared_lengths_in_a_pickle(write, instruction, path):
    # Python 3.15 reads a declared length in pieces, and so meets the end of the file before the limit.
    cause = "cut short" if sys.version_info >= (3, 15) else "limit of 67,108,864"
    refused(write(path, w.Pickled(instruction + (1 << 40).to_bytes(8, "little") + b".")), cause)


def test_a_huge_memo_index_costs_nothing(path):
    with within(megabytes=8):
        assert not nn.read_checkpoint(w.write_zip(path, w.Pickled(b"Nr\xff\xff\xff\x7f.")))


def test_nesting(path):
    nested = W
    for _ in range(limits.NESTING - 1):
        nested = [nested]
    assert len(nn.read_checkpoint(w.write_zip(path, nested))) == 1
    refused(w.write_zip(path, w.Pickled(b"N" + b"\x85" * 5000 + b".")), "nested more than the limit of 100")
    refused(w.write_raw_safetensors(path, b'{"a":' + b"[" * 100_000), "nested more than the limit of 100")
    # Hashing this key would overflow the C stack.
    assert not nn.read_checkpoint(w.write_zip(path, w.Pickled(b"}N" + b"\x85" * 300_000 + b"Ns.")))


def test_shared_containers_are_not_multiplied_out(path, monkeypatch):
    monkeypatch.setattr(limits, "NAMES", 10_000)
    barren, fertile = [1], [W]
    for _ in range(60):
        barren, fertile = [barren, barren], [fertile, fertile]
    assert list(nn.read_checkpoint(w.write_zip(path, {"a": barren, "w": W}))) == ["w"]
    refused(w.write_zip(path, fertile), "limit of 10,000 names")


def test_too_many_instructions(path, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_INSTRUCTIONS", 1000)
    refused(w.write_zip(path, list(range(1000))), "limit of 1,000 instructions")
    monkeypatch.setattr(limits, "CONTAINERS", 100)
    refused(w.write_zip(path, [{} for _ in range(100)]), "limit of 100 containers")
    refused(w.write_raw_safetensors(path, {"a": [[]] * 100}), "limit of 100 containers")


@pytest.mark.parametrize("write", [w.write_zip, w.write_legacy])
@pytest.mark.parametrize(
    ("offset", "shape", "strides", "message"),
    [
        (1, (2, 3), (3, 1), "tensor 'w': .* needs 28 bytes of float32, but 24 are stored"),
        (0, (10**6, 10**6), (0, 0), "expanded tensors declare"),
        (0, (0, 2**40, 2**40), (1, 1, 1), "too large"),
        (0, (1,) * 33, (1,) * 33, "limit is 32"),
        (5, (2,), (-1,), "size from 0"),
        (-1, (2,), (1,), "size from 0"),
        (0, (2, 3), (1,), "does not go with"),
        (0, "ab", (1, 1), "not a list"),
    ],
)
def test_views_outside_their_storage(write, offset, shape, strides, message, path):
    refused(write(path, {"w": w.view(w.Storage(W.ravel()), offset, shape, strides)}), message)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"dtype": "F32", "shape": [10**12], "data_offsets": [0, 8]}, "but 8 are stored"),
        ({"dtype": "F32", "shape": [1], "data_offsets": [0, 8]}, "takes 4 bytes"),
        ({"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}, "cut short"),
        ({"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}, "starts at byte"),
        ({"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}, "but the file has"),
        ({"dtype": "F32", "shape": [1], "data_offsets": [4, 0]}, "not a start and an end"),
        ([], "no dtype"),
    ],
)
def test_wrong_safetensors_entries(entry, message, path):
    refused(w.write_raw_safetensors(path, {"w": entry}, bytes(8)), message)


def test_wrong_safetensors_headers(path):
    refused(w.write_raw_safetensors(path, b'{"a": {}, "a": {}}'), "the key 'a' twice")
    path.write_bytes((1 << 35).to_bytes(8, "little") + b"{}")
    refused(path, "the limit is 67,108,864")


def test_declared_sizes_of_members_and_storages(path):
    with zipfile.ZipFile(w.write_deflated(path, {"w": W}), "a") as archive:
        archive.writestr("archive/note", b"")
        archive.getinfo("archive/data/0").file_size = 1 << 40
    refused(path, "the limit for its size")
    refused(
        w.write_legacy(path, w.tensor(W, count=1 << 40)), "declares 1,099,511,627,776 elements, but has 6"
    )


def test_a_flipped_bit_in_a_zip_fails_its_checksum(path):
    data = bytearray(w.write_zip(path, {"w": W}).read_bytes())
    data[data.index(W.tobytes()) + 5] ^= 1
    path.write_bytes(data)
    with pytest.raises(nn.CheckpointError, match="tensor 'w'.*checksum"):
        nn.read_checkpoint(path)["w"]


def mutated(data, rng):
    data, at = bytearray(data), rng.integers(len(data))
    match rng.integers(5):
        case 0:
            del data[at:]
        case 1:
            data[at] ^= 1 << rng.integers(8)
        case 2:
            data[at : at + 4] = b"\xff\xff\xff\x7f"
        case 3:
            del data[at : at + rng.integers(1, 9)]
        case _:
            data[at] = data[rng.integers(len(data))]
    return bytes(data)


def variants(kind, path, rng, count):
    """Writes one damaged file after another at `path`."""
    layer = w.module("a.B", {"weight": W}, {"count": np.array(1)}, _non_persistent_buffers_set={"x"})
    saved = {
        "model": w.module("a.Net", modules={"0": layer}),
        "epoch": 1,
        "t": [w.tensor(W.astype(np.float16))],
    }
    if kind == "pickle":  # inside a sound archive, whose checksum would otherwise catch everything
        content = w.pickled(saved)
        for _ in range(count):
            yield w.write_zip(path, w.Pickled(mutated(content.data, rng), content.storages))
        return
    data = kind(path, saved if kind in w.PICKLE_FORMATS else {"a": W, "b": np.array(1)}).read_bytes()
    for _ in range(count):
        path.write_bytes(mutated(data, rng))
        yield path


@pytest.mark.parametrize("kind", [*w.FORMATS, "pickle"])
def test_mutated_files_give_only_our_error(kind, path, rng):
    errors = 0
    for _ in variants(kind, path, rng, 200):
        with within(megabytes=80, calls=100_000):
            try:
                with nn.read_checkpoint(path) as checkpoint:
                    dict(checkpoint), list(listing(checkpoint))
            except nn.CheckpointError:
                errors += 1
    assert errors > 80


@pytest.mark.parametrize("write", [w.write_zip, w.write_legacy, w.write_safetensors])
def test_every_truncation_is_an_error(write, path):
    data = write(path, {"w": W}).read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(nn.CheckpointError):
            nn.read_checkpoint(path)
