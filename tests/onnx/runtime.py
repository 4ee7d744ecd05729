"""ONNX Runtime, and our own inference, as functions of arrays."""

import numpy as np
import onnxruntime

import ag
from tests.ag.harness import as_tuple


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))


def eagerly(function, *arrays):
    g = ag.Graph(training=False, grad=False)
    return [y.value for y in as_tuple(function(*map(g.constant, arrays)))]


def assert_agree(ours, theirs, tolerance=2e-5):
    for a, b in zip(as_tuple(ours), theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype.kind == "f":
            np.testing.assert_allclose(a, b, tolerance, tolerance * np.abs(a[np.isfinite(a)]).max(initial=1))
        else:
            np.testing.assert_array_equal(a, b)
