"""`export`, which takes a function through each stage."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ag import Compiled, Node
from ag.backend import as_array, nested, trace_plainly, trace_portably
from nn.core.module import Module
from nn.core.tree import named_state, once
from nn.onnx.exporter import signature
from nn.onnx.exporter.assembly import assemble
from nn.onnx.exporter.builder import (
    BUILDER,
    Builder,
    UnsupportedError,
)
from nn.onnx.exporter.signature import DynamicAxes
from nn.onnx.exporter.translation import check_operators
from nn.onnx.exporter.writing import writing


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
    if isinstance(fn, Compiled):
        raise TypeError("export: got a compiled function; pass what was given to ag.compile")
    if not callable(fn):
        raise TypeError(f"export: expected a module or a function of nodes, got {type(fn).__name__}")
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
        signature.check_varying(portable, names, axes, dynamic_axes or {})
        usual = list(getattr(fn, "output_names", ())) or list(
            signature.leaf_names(portable.trace.structure, "output")
        )
        outputs = signature.chosen_names("output_names", output_names, usual)
        if shared := set(names) & set(output_names or ()):
            raise ValueError(f"export: {shared.pop()!r} names both an input and an output")
        with writing(Path(path)) as draft:
            token = BUILDER.set(Builder(draft, portable.scope))
            try:
                model = assemble(portable, arrays, names, outputs, axes, _paths_in(fn), rows_as_inputs)
            finally:
                BUILDER.reset(token)
            draft.finish(model)
    except UnsupportedError as error:
        raise ValueError(f"export: ONNX cannot hold {error}") from None
    portable.scope.close()


def _paths_in(fn: Any) -> dict[Any, str]:
    """Of the Params and tables of a module, or of a method's module."""
    owner = getattr(fn, "__self__", fn)
    return {entry: path for path, entry in once(named_state(owner))} if isinstance(owner, Module) else {}
