"""The onnx package's own cases for single operators, and what the loader makes of each."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import ag
import nn

TYPES = {onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.INT64, onnx.TensorProto.BOOL}
RANDOM = ("bernoulli", "training_dropout")


@functools.cache
def cases():
    """Without the expanded and the random ones."""
    with warnings.catch_warnings(action="ignore"):
        every = collect_testcases(None)
    return [case for case in every if not any(word in case.name for word in ("expanded", *RANDOM))]


def has_our_types(case):
    return all(
        x.type.tensor_type.elem_type in TYPES for x in (*case.model.graph.input, *case.model.graph.output)
    )


def loaded(case, folder):
    """The model, or the message with which it is refused."""
    onnx.save(case.model, path := folder / "case.onnx")
    try:
        return nn.onnx.load(path)
    except ValueError as error:
        assert "does not support" in str(error) or "has no inputs" in str(error), case.name
        return str(error)


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def check(case, model):
    for inputs, expected in case.data_sets:
        g = ag.Graph(training=False, grad=False)
        outputs = model(*(g.constant(as_array(x)) for x in inputs))
        for ours, theirs in zip(
            outputs if isinstance(outputs, tuple) else [outputs], map(as_array, expected), strict=True
        ):
            dtype = np.int64 if theirs.dtype.kind in "iu" else theirs.dtype
            assert (ours.shape, ours.dtype) == (theirs.shape, dtype), case.name
            if theirs.dtype.kind == "f":
                np.testing.assert_allclose(
                    ours.value, theirs, case.rtol, max(case.atol, 1e-6), err_msg=case.name
                )
            else:
                np.testing.assert_array_equal(ours.value, theirs, err_msg=case.name)
