"""`export`, which takes a function through each stage."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ag import Compiled, Node
from ag.backend import Portable, as_array, nested, trace_plainly, trace_portably
from nn.core.module import Module
from nn.core.tree import named_state
from nn.onnx.exporter import signature
from nn.onnx.exporter.builder import (
    BUILDER,
    IR_VERSION,
    OPSETS,
    Builder,
    Tensor,
    UnsupportedError,
    op,
    value_info,
)
from nn.onnx.exporter.signature import DynamicAxes, SizeNames
from nn.onnx.exporter.translation import check_operators, translate
from nn.onnx.exporter.writing import writing
from nn.onnx.files import all_nodes


def export(
    fn: Callable[..., Any], arguments: Sequence[Any], path: str | os.PathLike[str], *,
    dynamic_axes: DynamicAxes | None = None, input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None, rows_as_inputs: bool = False,
) -> None:  # fmt: skip
    """Writes a module, or a function of nodes, as an ONNX file for inference. The file is whole or not there.

    Args:
        arguments: An example of each argument: an array, a tuple, list or dict of arrays, or None.
        dynamic_axes: The axes that vary, by the input's name, as `{"ids": [0, 1]}` or `{"ids": {1: "length"}}`.
            Of an input that is not named, the first axis varies.
        input_names: One for each array. By default they are those of the parameters, or of the fields.
        output_names: By default "output", or with several results their keys, or "output_0" and so on.
        rows_as_inputs: Leaves stored tables out. The rows of each lookup are then an input.
    """
    if not callable(fn) or isinstance(fn, Compiled):
        raise TypeError(
            f"export: expected a module or a function of nodes, not compiled; got {type(fn).__name__}"
        )
    if not isinstance(arguments, list | tuple) or hasattr(arguments, "_fields"):
        raise TypeError(
            f"export: arguments must be a list with an example of each, got {type(arguments).__name__}"
        )
    leaves: list[Any] = []
    structures = [None if x is None else nested.flatten(x, leaves, nested.holds_arrays) for x in arguments]
    if not (arrays := list(map(as_array, leaves))):
        raise ValueError("export: the function must take at least one array")
    stems = zip(structures, signature.parameter_names(fn, len(arguments)), strict=True)
    usual = [
        name
        for structure, stem in stems
        if structure is not None
        for name in signature.leaf_names(structure, stem)
    ]
    names = signature.chosen_names("input_names", input_names, usual)
    axes = signature.varying_axes(names, arrays, dynamic_axes or {})

    def call(tracer: Any, nodes: list[Node]) -> tuple[list[Node], Any]:
        results: list[Any] = []
        structure = nested.flatten(
            fn(*(x if x is None else nested.rebuild(x, nodes) for x in structures)), results
        )
        for each in results:
            tracer.check(each, "export: a result")
        return results, structure

    try:
        check_operators(trace_plainly("export", call, arrays).ir)
        portable = trace_portably("export", call, arrays, list(axes))
        _check_pins(portable, names)
        usual = list(getattr(fn, "output_names", ())) or list(
            signature.leaf_names(portable.trace.structure, "output")
        )
        outputs = signature.chosen_names("output_names", output_names, usual)
        if shared := set(names) & set(output_names or ()):
            raise ValueError(f"export: {shared.pop()!r} names both an input and an output")
        owner = getattr(fn, "__self__", fn)
        paths = (
            {entry: name for name, entry in [*named_state(owner)][::-1]} if isinstance(owner, Module) else {}
        )
        with writing(Path(path)) as draft:
            token = BUILDER.set(Builder(draft, portable.scope))
            try:
                model = _model(portable, arrays, names, outputs, axes, paths, rows_as_inputs)
            finally:
                BUILDER.reset(token)
            _check_asked(portable, names, axes, dynamic_axes or {})
            draft.finish(model)
    except UnsupportedError as error:
        raise ValueError(f"export: ONNX cannot hold {error}") from None
    portable.scope.close()


def _check_pins(portable: Portable, names: list[str]) -> None:
    if pinned := portable.scope.fixed:
        k, axis = portable.axes[min(pinned)]
        raise ValueError(
            f"export: axis {axis} of {names[k]!r} cannot vary, since {portable.pinning_line} needs its size as a plain "
            f"number. Use x.shape[{axis}] for len(x), or fix the axis by leaving it out of dynamic_axes[{names[k]!r}]"
        )


def _check_asked(portable: Portable, names: list[str], axes: Mapping[Any, Any], asked: DynamicAxes) -> None:
    """A first axis that cannot vary is simply fixed, but not one that the user has named."""
    labels = dict(zip(portable.axes, SizeNames(portable, names, axes).labels, strict=True))
    for k, axis in axes:
        if names[k] in asked and not isinstance(labels.get((k, axis), 1), str):
            raise ValueError(
                f"export: axis {axis} of {names[k]!r} cannot vary, since the function takes only that size"
            )


def _model(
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
