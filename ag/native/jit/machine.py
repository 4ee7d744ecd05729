"""Optimises LLVM modules, makes machine code of them, and loads it into the process."""

import functools
from typing import Any, NamedTuple

from llvmlite import binding

from ag.native.jit import numba_internals
from ag.native.jit.numba_internals import CPU_FEATURES, CPU_NAME


class ObjectCode(NamedTuple):
    code: bytes
    imports: list[str]  # The symbols that must be defined before it is loaded.


@functools.cache
def _jit() -> tuple[Any, Any]:
    """The target machine, and the engine that owns it. Code is never unloaded: tables hold its address."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    relocation = (
        "static" if target.name.startswith("x86") else "pic" if target.name.startswith("ppc") else "default"
    )
    # LLVM uses half of an AVX-512 register unless told otherwise, to spare programs that seldom compute.
    features = CPU_FEATURES + (",-prefer-256-bit" if "+avx512f" in CPU_FEATURES else "")
    machine = target.create_target_machine(CPU_NAME, features, 3, relocation, "jitdefault", jit=True)
    return machine, binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def optimize(module: Any, entry: str, fully: bool, short_loops: bool = False) -> None:
    """Only the function `entry` is kept, with what it needs. Only `fully` unrolls and vectorises loops.

    A loop with a reduction takes four vectors at a time, and narrow ones for the rest, unless `short_loops` is set.
    """
    for function in module.functions:
        if not function.is_declaration and function.name != entry:
            function.linkage = "internal"
    options = binding.create_pipeline_tuning_options(speed_level=3 if fully else 1)
    options.loop_vectorization = options.loop_unrolling = fully
    options.loop_interleaving = fully and not short_loops
    options.slp_vectorization = False
    builder = binding.create_pass_builder(_jit()[0], options)
    builder.getModulePassManager().run(module, builder)


def object_code(module: Any) -> ObjectCode:
    declared = (each.name for each in (*module.functions, *module.global_variables) if each.is_declaration)
    return ObjectCode(
        _jit()[0].emit_object(module), [name for name in declared if not name.startswith("llvm.")]
    )


def load(compiled: ObjectCode, entry: str) -> int:
    """Gives the address of the entry point."""
    engine = _jit()[1]
    if not all(map(binding.address_of_symbol, compiled.imports)):
        numba_internals.load_runtime(compiled.imports)
    if missing := [name for name in compiled.imports if not binding.address_of_symbol(name)]:
        raise RuntimeError(f"the kernel {entry} needs the symbol {missing[0]}, which this process lacks")
    engine.add_object_file(binding.ObjectFileRef.from_data(compiled.code))
    engine.finalize_object()
    return engine.get_function_address(entry)


def address_of_global(name: str) -> int:
    return _jit()[1].get_global_value_address(name)


def define_symbol(name: str, address: int) -> None:
    """Kernels refer to things by name, since an address would be wrong in the next process."""
    binding.add_symbol(name, address)
