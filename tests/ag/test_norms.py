"""Normalisation at sizes that are split over the cores."""

import numpy as np
import pytest

import ag
from tests.ag.harness import assert_close, run, run_torch


def check(torch, num_threads, ours, theirs, arrays):
    """Agrees with PyTorch in float64, and gives the same bits in every mode and on any number of threads."""
    expected = run_torch(torch, theirs, [x.astype(np.float64) for x in arrays])
    results = []
    for threads, mode in ((1, "eager"), (2, "lazy"), (5, "compiled")):
        num_threads(threads)
        values, gradients = run(ours, arrays, mode)
        results.append([x.tobytes() for x in values + gradients])
    assert results[0] == results[1] == results[2]
    for found, exact in zip(values + gradients, expected[0] + expected[1], strict=True):
        assert_close(found, exact.astype(found.dtype))


@pytest.mark.parametrize("shape", [(768, 128), (33, 1500), (3001, 19), (0, 4), (40, 0)])
def test_row_norms(torch, num_threads, rng, shape):
    def norms(F, x, weight, bias):
        n = shape[1:]
        return (
            F.layer_norm(x, n, weight, bias),
            F.layer_norm(x, n, None, bias),
            F.rms_norm(x, n, weight, 1e-5),
        )

    arrays = [rng.standard_normal(size, np.float32) + 1 for size in (shape, shape[1], shape[1])]
    check(torch, num_threads, lambda *xs: norms(ag, *xs), lambda t, *xs: norms(t.nn.functional, *xs), arrays)
