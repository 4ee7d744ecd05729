"""The parts of Numba beyond its documented interface. They are imported here alone, and checked for at once."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import binding, ir

try:
    from numba.core import (
        analysis,
        cgutils,
        codegen,
        compiler,
        config,
        interpreter,
        ir_utils,
        lowering,
        ssa,
        transforms,
        typed_passes,
        typeinfer,
        untyped_passes,
    )
    from numba.core import ir as numba_ir
    from numba.core.compiler_lock import global_compiler_lock as compiler_lock
    from numba.core.environment import lookup_environment
    from numba.core.errors import NumbaError as CompileError
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys

    # What `pipeline` and `lowering` call or replace.
    _NEEDED = (
        codegen.JITCodeLibrary._get_module_for_linking,
        codegen.JITCodeLibrary.add_ir_module,
        interpreter.peep_hole_delete_with_exit,
        interpreter.peep_hole_fuse_dict_add_updates,
        lowering.Lower.lower_function_body,
        typed_passes.NativeLowering.lowering_class,
        typed_passes.PreLowerStripPhis._strip_phi_nodes,
    )
    BOUNDSCHECK: int | None = config.BOUNDSCHECK
    CPU_NAME: str = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    CPU_FEATURES: str = (
        codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    )
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"threadgrad cannot use Numba {numba.__version__}, which lacks a part that it needs ({error}). "
        'Upgrade threadgrad, or install a Numba that it was tested with: pip install "numba>=0.62,<0.69"'
    ) from error

__all__ = [
    "CompileError", "analysis", "cgutils", "codegen", "compiler", "compiler_lock", "cpu_target", "interpreter",
    "ir_utils", "lowering", "numba_ir", "rtsys", "ssa", "transforms", "typed_passes", "typeinfer", "untyped_passes",
]  # fmt: skip

ENVIRONMENT, _ADDRESS = "_ZN08NumbaEnv", "numba.dynamic.globals"  # How Numba names two kinds of global.


def common_type(*kinds: Any) -> Any:
    return cpu_target.typing_context.unify_types(*kinds)


def make_array(context: Any, builder: Any, kind: Any, data: Any, shape: Sequence[Any]) -> Any:
    """A C-contiguous array of the Numba type `kind` over memory that it does not own."""
    array = context.make_array(kind)(context, builder)
    strides = [ir.IntType(64)(context.get_abi_sizeof(data.type.pointee))]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    context.populate_array(
        array, data=data, shape=list(shape), strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()


def process_bound_globals(module: Any) -> list[str]:
    """The globals of an optimised module that refer to objects of this process. With any, it cannot be cached."""
    return [each.name for each in module.global_variables if each.name.startswith((ENVIRONMENT, _ADDRESS))]


def bind_global(name: str, address_of: Callable[[str], int]) -> None:
    if name.startswith(ENVIRONMENT):
        ctypes.c_void_p.from_address(address_of(name)).value = id(lookup_environment(name))


def load_runtime() -> None:
    """Defines the symbols of Numba's C helpers and of its allocator."""
    rtsys.initialize(cpu_target.target_context)
