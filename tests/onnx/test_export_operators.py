"""Every case of the operators' registry is exported and agrees in ONNX Runtime, or is on the manual's list."""

import numpy as np
import onnx
import pytest

import nn
from tests.ag.harness import all_cases
from tests.onnx.runtime import assert_agree, eagerly, session_of

REFUSED = {"ctc_loss", "ctc_loss-unnormalised", "crf", "rand", "normal-detached", "bernoulli", "multinomial"}
# These vary the sizes of weights, squeeze an axis that varies, or split one into a varying number of pieces.
ONE_SHAPE = ("conv", "recurrence", "squeeze", "split")


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_a_case_agrees_in_onnx_runtime_at_other_sizes(case, path):
    trials = [case.arrays(np.float32, trial) for trial in range(1 if case.name.startswith(ONE_SHAPE) else 5)]
    axes = {
        f"x{k}": [axis for axis in range(column[0].ndim) if len({x.shape[axis] for x in column}) > 1]
        for k, column in enumerate(zip(*trials, strict=True))
    }

    def sizes_in(arrays):
        return {x.shape[axis] for x, varying in zip(arrays, axes.values(), strict=True) for axis in varying}

    example = max(trials, key=lambda arrays: (1 not in sizes_in(arrays), len(sizes_in(arrays))))
    if case.name in REFUSED:
        with pytest.raises(ValueError, match="ONNX cannot hold the operator"):
            nn.onnx.export(case.ours, example, path)
        return
    nn.onnx.export(case.ours, example, path, input_names=list(axes), dynamic_axes=axes)
    onnx.checker.check_model(path, full_check=True)
    run = session_of(path)
    for arrays in trials:
        assert_agree(eagerly(case.ours, *arrays), run(*arrays))
    if (first := example[0]).dtype.kind == "f" and first.size:
        for special in (np.inf, -np.inf, 1e4, 0.0):
            first.flat[0] = special
            try:
                expected = eagerly(case.ours, *example)
            except ValueError:
                continue  # Some operators refuse such a value.
            assert_agree(expected, run(*example), 1e-3)
