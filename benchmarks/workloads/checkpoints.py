"""The memory that loading a checkpoint takes beyond the model itself."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import numpy as np

import nn
import storage
from benchmarks.harness import Result, duration, limit, workload

MIB = 1 << 20
ALLOWANCE = 100  # MiB
# 256 MiB and 6 x 64 MiB of float32: one more copy of the largest, or of all the rest, would miss the limit.
SHAPES = {"large": (65536, 1024), **{f"part{number}": (4096, 4096) for number in range(6)}}
TABLE_ROWS, TABLE_DIM, CACHE = 4_000_000, 64, 32 * MIB


def status(field: str) -> float:
    """A figure of this process in MiB, from Linux."""
    lines = dict(
        line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if "kB" in line
    )
    return int(lines[field].split()[0]) / 1024


def load_dense(path: Path) -> tuple[float, float, float]:
    """The peak above the resident model, the seconds, and the sum of what was loaded."""
    model = nn.Module()
    for name, shape in SHAPES.items():
        setattr(model, name, nn.Param(np.ones(shape, np.float32)))
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again
    before, start = status("VmRSS"), time.perf_counter()
    nn.load(model, path)
    seconds, peak = time.perf_counter() - start, status("VmHWM") - before
    return peak, seconds, sum(value.sum(dtype=np.float64) for value in model.state_dict().values())


def load_table(path: Path) -> tuple[float, float, float]:
    """The same for a stored table. Its file is mapped, so this samples the memory that no file backs."""
    with storage.Store(path.with_suffix(".db"), cache_bytes=CACHE) as store, ThreadPoolExecutor(1) as pool:
        store.table("warm", dim=TABLE_DIM).put([0], np.zeros((1, TABLE_DIM), np.float32))
        store.commit()
        layer = nn.StoredEmbedding(store.table("large", dim=TABLE_DIM))
        before = peak = status("RssAnon")
        start, loading = time.perf_counter(), pool.submit(nn.load, layer, path)
        while not wait([loading], timeout=0.002).done:
            peak = max(peak, status("RssAnon"))
        loading.result()
        seconds = time.perf_counter() - start
        return peak - before, seconds, sum(rows.sum(dtype=np.float64) for _, rows in layer.table.batches())


def measured(name: str, load: Callable, path: Path, tensors: dict, at_most: float) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peak, seconds, total = process.submit(load, path).result()
    np.testing.assert_allclose(total, sum(t.double().sum().item() for t in tensors.values()), rtol=1e-9)
    result = limit(name, peak, at_most=at_most, unit="MiB")
    result.text += f"  {path.stat().st_size / MIB:.0f} MiB file in {duration(seconds)}"
    path.unlink()
    return result


@workload
def checkpoints() -> Iterator[Result]:
    import torch
    from safetensors.torch import save_file

    tensors = {name: torch.rand(shape) for name, shape in SHAPES.items()}
    forms = {
        "safetensors": (save_file, lambda t: t),
        "zip": (torch.save, lambda t: t),
        "legacy": (partial(torch.save, _use_new_zipfile_serialization=False), lambda t: t),
        "bfloat16": (save_file, lambda t: t.bfloat16()),
        "strided": (torch.save, lambda t: t.T.contiguous().T),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint")
        for name, (write, change) in forms.items():
            changed = {key: change(tensor) for key, tensor in tensors.items()}
            write(changed, path)
            yield measured(
                f"load-{name}", load_dense, path, changed, tensors["large"].nbytes / MIB + ALLOWANCE
            )
        tensors = changed = {"weight": torch.rand(TABLE_ROWS, TABLE_DIM)}
        torch.save(tensors, path)
        yield measured("load-table", load_table, path, tensors, CACHE / MIB + ALLOWANCE)
