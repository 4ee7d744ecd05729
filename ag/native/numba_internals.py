"""Every use of Numba beyond its documented interface. Numba turns Python into LLVM's IR here, and no further.

Left to itself, it optimises every helper and makes machine code of it, and again for each function that calls it.
That is most of its time, and only the finished kernel is ever run.
"""

import contextlib
import ctypes
import functools
import gc
import operator as operators
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types

try:
    from numba.core import (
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
        untyped_passes,
    )
    from numba.core import ir as numba_ir
    from numba.core.compiler_lock import global_compiler_lock as compiler_lock
    from numba.core.environment import lookup_environment
    from numba.core.errors import NumbaError as CompileError
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys

    _HOOKS = (
        "_optimize_functions",
        "_optimize_final_module",
        "_finalize_final_module",
        "_get_module_for_linking",
    )
    for _name in _HOOKS:
        getattr(codegen.JITCodeLibrary, _name)
    _TRANSLATE = untyped_passes.TranslateByteCode(), untyped_passes.FixupArgs()
    _INFER, _STRIP_PHIS = (
        typed_passes.NopythonTypeInference(),
        typed_passes.PreLowerStripPhis()._strip_phi_nodes,
    )
    _BACKEND = typed_passes.NoPythonBackend()
    _OVERRIDDEN = typed_passes.NativeLowering.lowering_class, lowering.Lower._find_singly_assigned_variable
    _resolve_call = cpu_target.typing_context.resolve_function_type
    _tidy_with_blocks = interpreter.peep_hole_delete_with_exit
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

__all__ = ["CompileError", "cgutils", "compiler_lock"]

_ENVIRONMENT, _ADDRESS = "_ZN08NumbaEnv", "numba.dynamic.globals"  # How Numba names two kinds of global.


class _NoEngine:
    def set_env(self, name: str, environment: object) -> None:
        pass


class _Library(codegen.JITCodeLibrary):
    """Keeps a function's IR, linked with that of the functions that it calls."""

    codegen = _NoEngine()

    def add_linking_library(self, library: Any) -> None:
        if library is not rtsys.library:
            super().add_linking_library(library)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _UsersCompiler(compiler.Compiler):
    def define_pipelines(self) -> Any:
        # Otherwise LLVM tests for overlap at run time, and buffers that lie close together get scalar loops.
        self.state.flags.noalias = True
        return super().define_pipelines()


@functools.cache
def _typed_operator(operator: Any, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    function = cpu_target.typing_context.resolve_value_type(operator)
    return function, function.get_call_type(cpu_target.typing_context, arguments, {})


_SUMS = {operators.add: False, operators.iadd: False, operators.sub: True, operators.isub: True}


class _KernelLower(lowering.Lower):
    """A kernel counts no references and has no debugging information, so a variable is just a place on the stack."""

    def alloca_lltype(self, name: str, lltype: Any, datamodel: Any = None) -> Any:
        entry = self.function.entry_basic_block
        place = ir.AllocaInstr(entry, lltype, None, "")
        entry.instructions.insert(0, place)
        if self.builder.block is entry:
            self.builder.position_at_end(entry)
        return place

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        if name in self._singly_assigned_vars:
            self._blk_local_varmap[name] = value
        else:
            self._alloca_var(name, self.typeof(name))
            self.builder.store(value, self.varmap[name])

    def lower_block(self, block: Any) -> None:
        """Numba's own formats each statement as text, in case it should fail."""
        self.pre_block(block)
        for statement in block.body:
            self.loc = statement.loc
            if isinstance(statement, numba_ir.Assign):
                name = statement.target.name
                self.storevar(self.lower_assign(self.typeof(name), statement), name)
            else:
                self.lower_inst(statement)
        self.post_block(block)

    def lower_binop(self, kind: Any, expression: Any, operator: Any) -> Any:
        """Numba's own first tries three forms for constant operands, and then types the operator again."""
        context, signature = self.context, self.fndesc.calltypes[expression]
        function, impl_signature = _typed_operator(operator, signature.args)
        operands = [
            context.cast(self.builder, self.loadvar(x.name), self.typeof(x.name), wanted)
            for x, wanted in zip((expression.lhs, expression.rhs), signature.args, strict=True)
        ]
        if operator in _SUMS and isinstance(signature.return_type, types.Float):
            result = self._add(operands, (expression.lhs, expression.rhs), _SUMS[operator])
        else:
            result = context.get_function(function, impl_signature)(self.builder, operands)
        return context.cast(self.builder, result, signature.return_type, kind)

    def _add(self, terms: list[Any], variables: Sequence[Any], subtracts: bool) -> Any:
        """Only a product that is written as a term of the sum is fused with it.

        LLVM would choose by the code around it, so an element's bits could depend on where in a loop it falls.
        """
        builder, kind = self.builder, terms[0].type
        for k in (1, 0):
            if variables[k].is_temp and getattr(terms[k], "opname", None) == "fmul":
                (x, y), z = terms[k].operands, terms[1 - k]
                if subtracts:
                    x, z = (builder.fneg(x), z) if k else (x, builder.fneg(z))
                name, function = f"llvm.fmuladd.{kind.intrinsic_name}", ir.FunctionType(kind, [kind] * 3)
                return builder.call(cgutils.get_or_insert_function(builder.module, function, name), [x, y, z])
        return (builder.fsub if subtracts else builder.fadd)(*terms)

    def post_lower(self) -> None:
        """A product may still be fused with a sum that allows it, which is `plus`."""
        for block in self.function.blocks:
            for instruction in block.instructions:
                if instruction.opname == "fmul":
                    instruction.flags.append("contract")
        super().post_lower()

    def incref(self, kind: Any, value: Any) -> None:
        pass

    decref = incref


class _KernelLowering(typed_passes.NativeLowering):
    lowering_class = _KernelLower


_LOWER = _KernelLowering(), _BACKEND


class _KernelCompiler(compiler.CompilerBase):
    """Only the passes that loops over numbers and pointers need. Nothing is freed, so no lifetimes are computed."""

    def _compile_core(self) -> Any:
        state = self.state
        state.flags.noalias = True
        state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
        with compiler.ConfigStack().enter(state.flags.copy()):
            try:
                # A kernel has no `with`.
                interpreter.peep_hole_delete_with_exit = lambda unchanged: unchanged
                for each in _TRANSLATE:
                    each.run_pass(state)
            finally:
                interpreter.peep_hole_delete_with_exit = _tidy_with_blocks
            state.func_ir.blocks = transforms.canonicalize_cfg(state.func_ir.blocks)
            state.func_ir = ssa.reconstruct_ssa(state.func_ir)
            state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
            _INFER.run_pass(state)
            state.func_ir = _STRIP_PHIS(state.func_ir)
            state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
            for each in _LOWER:
                each.run_pass(state)
        return state.cr


_PLAIN = (types.Number, types.Boolean, types.CPointer, types.Array, types.RangeType)
_signatures: dict[tuple[Any, ...], Any] = {}


def _resolve_remembered(function: Any, arguments: Any, keywords: Any) -> Any:
    """Numba tries dozens of rules for each `+` and each call, every time that it meets one."""
    if keywords or not all(isinstance(kind, _PLAIN) for kind in arguments):
        return _resolve_call(function, arguments, keywords)
    if getattr(getattr(function, "typing_key", function), "__module__", None) in ("_operator", "builtins"):
        arguments = tuple(map(types.unliteral, arguments))
    key = (function, *arguments)
    if _signatures.get(key) is None:
        _signatures[key] = _resolve_call(function, arguments, keywords)
    return _signatures[key]


@contextlib.contextmanager
def _shortcuts() -> Iterator[None]:
    """The compiler's lock is held, so nobody else's compilation meets them."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        cpu_target.typing_context.resolve_function_type = _resolve_remembered
        yield
    finally:
        cpu_target.typing_context.resolve_function_type = _resolve_call
        if collecting:
            gc.enable()


def dispatcher(function: Callable[..., Any], *, inline: bool, users: bool) -> Any:
    """`function` as other compiled code calls it. Users' code gets all of Numba, and its indices are checked."""
    compiled = numba.njit(
        function,
        pipeline_class=_UsersCompiler if users else _KernelCompiler,
        boundscheck=users,
        _nrt=users,
        forceinline=inline,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        error_model="numpy",
        # Fused multiply-adds. The other flags would break NaN, infinity or precision.
        fastmath={"contract"} if users else False,
    )
    # Numba would compile it again for each constant that it is called with. Inlining makes use of them anyway.
    typed = compiled.get_call_template
    compiled.get_call_template = lambda args, keywords: typed([*map(types.unliteral, args)], keywords)
    return compiled


def _call(context: Any, builder: Any, compiled: Any, values: Sequence[Any]) -> tuple[Any, Any]:
    described = compiled.fndesc
    callee = context.declare_function(builder.module, described)
    return context.call_conv.call_function(builder, callee, described.restype, described.argtypes, values)


def compile_helper(helper: Any, arguments: Sequence[Any]) -> Any:
    """`helper` is the type of a function that a kernel passes to an intrinsic."""
    helper.dispatcher.compile(tuple(arguments))
    return helper.dispatcher.overloads[tuple(arguments)]


def call_helper(
    context: Any, builder: Any, helper: Any, arguments: Sequence[Any], values: Sequence[Any]
) -> Any:
    """Emits a call of such a function from any other. Gives its result as an int64, or 0 for None."""
    compiled = compile_helper(helper, arguments)
    context.add_linking_libs([compiled.library])
    returned, (_, result) = compiled.signature.return_type, _call(context, builder, compiled, values)
    return (
        ir.IntType(64)(0) if returned == types.none else context.cast(builder, result, returned, types.int64)
    )


class Lowered:
    """A dispatcher's function for some argument types, and a new module in which to write its entry point."""

    def __init__(self, compiled: Any, arguments: Sequence[Any], name: str) -> None:
        with _shortcuts():
            compiled.compile(tuple(arguments))
        self._result = compiled.overloads[tuple(arguments)]
        self.context = self._result.target_context
        self.returned = types.unliteral(self._result.signature.return_type)
        self.module = self.context.create_module(name)

    def call(self, builder: Any, values: Sequence[Any]) -> tuple[Any, Any]:
        """Emits a call. Gives its status, whose `is_error` says that it has raised, and its result."""
        return _call(self.context, builder, self._result, values)

    def print_exception(self, builder: Any, status: Any) -> None:
        """Emits code that reports an exception as Python does one that cannot be raised."""
        python = self.context.get_python_api(builder)
        lock = python.gil_ensure()
        self.context.call_conv.raise_error(builder, python, status)
        python.err_write_unraisable(python.borrow_none())
        python.gil_release(lock)

    def linked(self) -> Any:
        """The module with all that it calls, as one LLVM module."""
        module = binding.parse_assembly(cgutils.normalize_ir_text(str(self.module)))
        module.link_in(self._result.library._get_module_for_linking(), preserve=True)
        for variable in module.global_variables:
            if variable.name.startswith(_ENVIRONMENT):  # It is set after loading, if anything reads it.
                variable.linkage = "linkonce_any"
        return module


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
    return [each.name for each in module.global_variables if each.name.startswith((_ENVIRONMENT, _ADDRESS))]


def bind_global(name: str, address_of: Callable[[str], int]) -> None:
    if name.startswith(_ENVIRONMENT):
        ctypes.c_void_p.from_address(address_of(name)).value = id(lookup_environment(name))


def load_runtime() -> None:
    """Defines the symbols of Numba's C helpers and of its allocator."""
    rtsys.initialize(cpu_target.target_context)
