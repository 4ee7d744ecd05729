"""The parts of Numba beyond its documented interface. They are imported here alone, and checked for at once."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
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
    from numba.core.environment import Environment, lookup_environment
    from numba.core.errors import NumbaError as CompileError
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys
    from numba.core.typing.templates import AttributeTemplate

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
    "AttributeTemplate", "CompileError", "analysis", "cgutils", "codegen", "compiler", "compiler_lock", "cpu_target",
    "interpreter", "ir_utils", "lowering", "numba_ir", "rtsys", "ssa", "transforms", "typed_passes", "typeinfer",
    "untyped_passes",
]  # fmt: skip

_ENVIRONMENT, _ADDRESS = "_ZN08NumbaEnv", "numba.dynamic.globals"  # How Numba names two kinds of global.

_EMPTY, _empty_environment = "threadgrad_empty_environment", Environment({})
_empty_pointer = ctypes.c_void_p(id(_empty_environment))


@contextlib.contextmanager
def jit_enabled() -> Iterator[None]:
    """Kernels cannot run as Python, so `NUMBA_DISABLE_JIT` must not apply to them. Hold the compiler's lock."""
    config.reload_config()  # Compiling does this too, which would undo the change if the environment is new.
    disabled = config.DISABLE_JIT
    try:
        config.DISABLE_JIT = False
        yield
    finally:
        config.DISABLE_JIT = disabled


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


def detach_environments(module: Any) -> None:
    """A function's environment holds the Python objects that it needs. Code that raises insists on having one.

    Most are empty, and become imports that any process can define, so that the kernel can be cached.
    """
    for k, variable in enumerate(module.global_variables):
        if variable.name.startswith(_ENVIRONMENT):
            if getattr(lookup_environment(variable.name), "consts", None) == []:
                variable.name, variable.linkage = f"{_EMPTY}.{k}", "available_externally"
            else:
                # `bind_global` sets it after loading, if anything reads it.
                variable.linkage = "linkonce_any"


def process_bound_globals(module: Any) -> list[str]:
    """The globals of an optimised module that refer to objects of this process. With any, it cannot be cached."""
    return [each.name for each in module.global_variables if each.name.startswith((_ENVIRONMENT, _ADDRESS))]


def bind_global(name: str, address_of: Callable[[str], int]) -> None:
    if name.startswith(_ENVIRONMENT):
        ctypes.c_void_p.from_address(address_of(name)).value = id(lookup_environment(name))


def load_runtime(imports: Sequence[str]) -> None:
    """Defines the symbols of Numba's C helpers and of its allocator, and the empty environments among `imports`."""
    for name in imports:
        if name.startswith(_EMPTY):
            binding.add_symbol(name, ctypes.addressof(_empty_pointer))
    rtsys.initialize(cpu_target.target_context)
