"""Runs Numba's passes on a kernel. Numba turns Python into LLVM's IR here, and no further.

Left to itself, it optimises every helper and makes machine code of it, and again for each function that calls it.
That is most of its time, and only the finished kernel is ever run.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types

from ag.native.jit.lowering import KernelLower, call_compiled
from ag.native.jit.numba_internals import (
    cgutils,
    codegen,
    compiler,
    cpu_target,
    detach_environments,
    interpreter,
    ir_utils,
    rtsys,
    ssa,
    transforms,
    typed_passes,
    typeinfer,
    untyped_passes,
)
from ag.native.jit.struct_types import StructPointer

_resolve_call = cpu_target.typing_context.resolve_function_type
_resolve_value = cpu_target.typing_context.resolve_value_type
_resolve_builtin = functools.cache(_resolve_value)
_PEEPHOLES = "peep_hole_delete_with_exit", "peep_hole_fuse_dict_add_updates"


def _parsed(module: Any) -> Any:
    # A frame of more than a page touches each in turn. Otherwise it could step over the page that guards the end of a
    # thread's stack, into other memory. llvmlite's own `add` refuses attributes with values.
    for function in module.functions:
        if not function.is_declaration:
            set.add(function.attributes, '"probe-stack"="inline-asm"')
    return binding.parse_assembly(cgutils.normalize_ir_text(str(module)))


class _NoEngine:
    def set_env(self, name: str, environment: object) -> None:
        pass


class _Library(codegen.JITCodeLibrary):
    """Keeps a function's IR, and the libraries of the functions that it calls."""

    codegen = _NoEngine()

    def add_linking_library(self, library: Any) -> None:
        if library is not rtsys.library:
            self._linking_libraries.append(library)

    def add_ir_module(self, module: Any) -> None:
        self._final_module = _parsed(module)

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


def _link(module: Any, library: Any) -> None:
    """Adds a function to the module, with all that it calls."""
    libraries = [library]
    for each in libraries:
        if isinstance(each, _Library):
            module.link_in(each._final_module, preserve=True)
            libraries += [
                callee for callee in dict.fromkeys(each._linking_libraries) if callee not in libraries
            ]
    # Those that Numba made are complete, and give only what is already called for.
    for each in libraries:
        if not isinstance(each, _Library):
            module.link_in(each._get_module_for_linking(), preserve=True)


class _UsersCompiler(compiler.Compiler):
    def define_pipelines(self) -> Any:
        # Otherwise LLVM tests for overlap at run time, and buffers that lie close together get scalar loops.
        self.state.flags.noalias = True
        return super().define_pipelines()


class _KernelLowering(typed_passes.NativeLowering):
    lowering_class = KernelLower


@contextlib.contextmanager
def _without_peepholes() -> Iterator[None]:
    """Numba searches all of a function for `with` and for dicts, and a kernel has neither."""
    usual = {name: getattr(interpreter, name) for name in _PEEPHOLES}
    try:
        vars(interpreter).update(dict.fromkeys(usual, lambda unchanged: unchanged))
        yield
    finally:
        vars(interpreter).update(usual)


class _NoWarnings:
    """Numba sets up a filter for warnings around each statement. A kernel has none to give."""

    def catch_warnings(self, **place: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def _infer_types(state: Any) -> None:
    context, function = state.typingctx, state.func_ir
    inferer = typeinfer.TypeInferer(context, function, _NoWarnings())
    with context.callstack.register(state.targetctx.target, inferer, function.func_id, state.args):
        for k, (name, kind) in enumerate(zip(function.arg_names, state.args, strict=True)):
            inferer.seed_argument(name, k, kind)
        inferer.build_constraint()
        inferer.propagate()
        state.typemap, state.return_type, state.calltypes = inferer.unify()


class _KernelCompiler(compiler.CompilerBase):
    """Only the passes that loops over numbers and pointers need. Nothing is freed, so no lifetimes are computed."""

    def _compile_core(self) -> Any:
        state = self.state
        state.flags.noalias = True
        state.library = _Library(state.targetctx.codegen(), state.func_id.func_qualname)
        with compiler.ConfigStack().enter(state.flags.copy()):
            with _without_peepholes():
                untyped_passes.TranslateByteCode().run_pass(state)
            untyped_passes.FixupArgs().run_pass(state)
            state.func_ir.blocks = transforms.canonicalize_cfg(state.func_ir.blocks)
            state.func_ir = ssa.reconstruct_ssa(state.func_ir)
            state.func_ir._definitions = ir_utils.build_definitions(state.func_ir.blocks)
            _infer_types(state)
            state.func_ir = typed_passes.PreLowerStripPhis()._strip_phi_nodes(state.func_ir)
            _KernelLowering().run_pass(state)
            typed_passes.NoPythonBackend().run_pass(state)
        # Both hold all of Numba's form of the function, which the collector would walk again and again.
        state.typemap.clear()
        state.calltypes.clear()
        return state.cr


_PLAIN = (types.Number, types.Boolean, types.CPointer, types.Array, types.RangeType, StructPointer)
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


def _type_of(value: Any) -> Any:
    """Numba finds the type of an operator only after a search that fails."""
    return (_resolve_builtin if type(value) is BuiltinFunctionType else _resolve_value)(value)


@contextlib.contextmanager
def _shortcuts() -> Iterator[None]:
    """The compiler's lock is held, so nobody else's compilation meets them."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        cpu_target.typing_context.resolve_function_type = _resolve_remembered
        cpu_target.typing_context.resolve_value_type = _type_of
        yield
    finally:
        cpu_target.typing_context.resolve_function_type = _resolve_call
        cpu_target.typing_context.resolve_value_type = _resolve_value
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


def compile_helper(helper: Any, arguments: Sequence[Any]) -> Any:
    """`helper` is the type of a function that a kernel passes to an intrinsic."""
    helper.dispatcher.compile(tuple(arguments))
    return helper.dispatcher.overloads[tuple(arguments)]


def call_helper(
    context: Any, builder: Any, helper: Any, arguments: Sequence[Any], values: Sequence[Any]
) -> Any:
    """Emits a call of such a function from any other. Gives its result as an int64, or 0 for None."""
    compiled = compile_helper(helper, arguments)
    returned, result = compiled.signature.return_type, call_compiled(context, builder, compiled, values)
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
        described = self._result.fndesc
        callee = self.context.declare_function(builder.module, described)
        return self.context.call_conv.call_function(
            builder, callee, described.restype, described.argtypes, values
        )

    def print_exception(self, builder: Any, status: Any) -> None:
        """Emits code that reports an exception as Python does one that cannot be raised."""
        python = self.context.get_python_api(builder)
        lock = python.gil_ensure()
        self.context.call_conv.raise_error(builder, python, status)
        python.err_write_unraisable(python.borrow_none())
        python.gil_release(lock)

    def linked(self) -> Any:
        """The module with all that it calls, as one LLVM module."""
        module = _parsed(self.module)
        _link(module, self._result.library)
        module.verify()
        detach_environments(module)
        return module
