"""Routines that are compiled once for each float type, and that kernels call by name instead of inlining them."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types

from ag.native.intrinsics import call_c, instruction
from ag.native.jit import c_function
from ag.native.specialize import Placeholder

_I64 = ir.IntType(64)


def linked(function: Callable[..., int], prepare: Callable[[], None] = lambda: None) -> Any:
    """`function` for kernels to call. Its parameters are `int`, or pointers to the kernel's floats.

    `prepare` defines any other symbols that it needs.
    """
    name = f"{function.__module__}.{function.__name__}"

    @functools.cache
    def link(dtype: np.dtype) -> Any:
        floats, symbol = types.CPointer(numba.from_dtype(dtype)), f"{name}.{dtype}"
        kinds = [kind for parameter, kind in function.__annotations__.items() if parameter != "return"]
        prepare()
        signature = tuple(types.int64 if kind is int else floats for kind in kinds)
        binding.add_symbol(symbol, c_function(function, signature, dtype))

        def call(builder: Any, *values: Any) -> Any:
            widened = [builder.zext(x, _I64) if x.type == ir.IntType(1) else x for x in values]
            if [x.type == _I64 for x in widened] != [kind is int for kind in kinds]:
                raise TypeError(f"{name} takes {signature}")
            return call_c(builder, symbol, _I64, *widened)

        return instruction(types.int64)(call)

    return Placeholder(name, link)
