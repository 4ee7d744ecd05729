"""Puts a model together: its inputs, its nodes, the checks of its sizes, its outputs and its initializers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ag.backend import Portable
from nn.onnx.exporter.builder import (
    IR_VERSION,
    OPSETS,
    Tensor,
    op,
    value_info,
)
from nn.onnx.exporter.signature import SizeNames
from nn.onnx.exporter.translation import translate
from nn.onnx.files import all_nodes


def assemble(
    portable: Portable, arrays: Sequence[np.ndarray], names: list[str], output_names: list[str],
    axes: Mapping[Any, Any], paths: Mapping[Any, str], rows_as_inputs: bool,
) -> onnx.ModelProto:  # fmt: skip
    symbols = dict(zip(portable.axes, portable.scope.symbols, strict=True))
    for k, (name, x) in enumerate(zip(names, arrays, strict=True)):
        op.inputs.append(
            Tensor(op.fresh(name), x.dtype, [symbols.get((k, j), n) for j, n in enumerate(x.shape)])
        )
    op.symbols.update({f"v{j}": (op.inputs[k], axis) for j, (k, axis) in enumerate(portable.axes)})
    output_names = [op.fresh(name) for name in output_names]
    results = translate(portable.trace.ir, list(op.inputs), paths, rows_as_inputs)

    sizes, (_, pairs, others) = SizeNames(portable, names, axes), portable.scope.requirements()
    for j, k in pairs:
        op.require(op.evaluate(f"v{j} == v{k}"), f"all axes named {sizes.labels[j]} must have one size")
    conditions = list(map(sizes.spelled, others))
    for source, text in zip(others, conditions, strict=True):
        op.require(op.evaluate(source), f"the sizes must meet {text}")
    for result, name in zip(results, output_names, strict=True):
        # Each result depends on the checks, so that no runtime drops them.
        checked = op.Reshape(result, sum(op.checks, op.Shape(result)), allowzero=1) if op.checks else result
        op.nodes.append(helper.make_node("Identity", [checked.name], [name]))

    used = {name for node in all_nodes(op.nodes) for name in node.input}
    for name, array in op.arrays.items():
        if name in used:
            op.draft.add(name, array)
    outputs = [Tensor(name, x.dtype, x.shape) for name, x in zip(output_names, results, strict=True)]
    inputs, outputs = (
        [value_info(x, sizes.declared(x.shape)) for x in each] for each in (op.inputs, outputs)
    )
    model = helper.make_model(
        helper.make_graph(op.nodes, "main", inputs, outputs), functions=op.functions, ir_version=IR_VERSION,
        opset_imports=OPSETS if op.functions else OPSETS[:1], producer_name="threadgrad",
    )  # fmt: skip
    if conditions:
        helper.set_model_props(model, {"sizes": " and ".join(conditions)})
    return model
