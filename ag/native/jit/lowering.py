"""Writes LLVM's IR for a kernel that Numba has typed.

Numba's own lowering serves all of Python: it counts references, passes exceptions up, and gives a `range` loop a
hundred instructions. A kernel needs none of that, and every instruction costs time again when it is printed, parsed
and optimised. So the statements that kernels are mostly made of are written here, and the rest is left to Numba.
"""

import collections
import functools
import operator as operators
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types

from ag.native.jit.numba_internals import analysis, cgutils, cpu_target, lowering, numba_ir

_I64 = ir.IntType(64)
_SUBTRACTS = {operators.add: False, operators.iadd: False, operators.sub: True, operators.isub: True}
_RANGE, _RANGE_ITERATOR = types.range_state64_type, types.range_iter64_type


@functools.cache
def _typed_operator(operator: Any, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    function = cpu_target.typing_context.resolve_value_type(operator)
    return function, function.get_call_type(cpu_target.typing_context, arguments, {})


def call_compiled(context: Any, builder: Any, compiled: Any, values: Sequence[Any]) -> Any:
    """Emits a call of a function that cannot raise, and gives its result."""
    described = compiled.fndesc
    context.add_linking_libs([compiled.library])
    callee = builder.module.globals.get(described.mangled_name)
    callee = callee or context.declare_function(builder.module, described)
    result, exception = (_stack_slot(builder, place.type.pointee) for place in callee.args[:2])
    arguments = context.get_arg_packer(described.argtypes).as_arguments(builder, values)
    builder.call(callee, [result, exception, *arguments])
    return context.get_returned_value(builder, described.restype, builder.load(result))


def _stack_slot(builder: Any, kind: Any) -> Any:
    entry = builder.function.entry_basic_block
    slot = ir.AllocaInstr(entry, kind, None, "")
    entry.instructions.insert(0, slot)
    if builder.block is entry:
        builder.position_at_end(entry)
    return slot


class KernelLower(lowering.Lower):
    """A variable that is assigned once is an LLVM value, and any other is a slot on the stack."""

    def init(self) -> None:
        assignments = collections.Counter(
            each.target.name for block in self.blocks.values() for each in block.find_insts(numba_ir.Assign)
        )
        self._assigned_once = {name for name, count in assignments.items() if count == 1}
        self._values: dict[str, Any] = {}
        self._implementations: dict[tuple[Any, Any], Any] = {}

    def lower_function_body(self) -> Any:
        entry = self.builder.basic_block
        # In this order a value is written before the blocks that read it.
        labels = analysis.compute_cfg_from_blocks(self.func_ir.blocks).topo_order()
        self.blkmap.update({label: self.function.append_basic_block(f"B{label}") for label in sorted(labels)})
        self.pre_lower()
        for label in labels:
            self.builder.position_at_end(self.blkmap[label])
            for statement in self.blocks[label].body:
                self.loc = statement.loc
                self._lower_statement(statement)
        # A product may still be fused with a sum that allows it, which is `plus`.
        for block in self.function.blocks:
            for instruction in block.instructions:
                if instruction.opname == "fmul":
                    instruction.flags.append("contract")
        return entry

    def _lower_statement(self, statement: Any) -> None:
        if isinstance(statement, numba_ir.Assign):
            name = statement.target.name
            self.storevar(self.lower_assign(self.typeof(name), statement), name)
        elif isinstance(statement, numba_ir.Jump):
            self.builder.branch(self.blkmap[statement.target])
        elif isinstance(statement, numba_ir.SetItem) and self._is_pointer(statement.target):
            value = self._operand(statement.value, self.typeof(statement.target.name).dtype)
            self.builder.store(value, self._element(statement.target, statement.index))
        else:
            self.lower_inst(statement)

    # Variables

    def loadvar(self, name: str) -> Any:
        return self._values[name] if name in self._assigned_once else self.builder.load(self._slot(name))

    def storevar(self, value: Any, name: str, argidx: int | None = None) -> None:
        if name in self._assigned_once:
            self._values[name] = value
        else:
            self.builder.store(value, self._slot(name))

    def _slot(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = _stack_slot(self.builder, self.context.get_value_type(self.typeof(name)))
        return self._values[name]

    def _operand(self, variable: Any, wanted: Any) -> Any:
        return self._convert(self.loadvar(variable.name), self.typeof(variable.name), wanted)

    def _convert(self, value: Any, kind: Any, wanted: Any) -> Any:
        return value if kind is wanted else self.context.cast(self.builder, value, kind, wanted)

    def incref(self, kind: Any, value: Any) -> None:
        """A kernel counts no references."""

    decref = incref

    # Expressions

    def lower_expr(self, kind: Any, expression: Any) -> Any:
        builder, form = self.builder, expression.op
        if form == "getitem" and self._is_pointer(expression.value):
            element = builder.load(self._element(expression.value, expression.index))
            return self._convert(element, self.typeof(expression.value.name).dtype, kind)
        if form in ("pair_first", "pair_second") and isinstance(kind, types.Integer | types.Boolean):
            return builder.extract_value(self.loadvar(expression.value.name), int(form == "pair_second"))
        if form == "getiter" and self.typeof(expression.value.name) == _RANGE:
            return self._begin_range(self.loadvar(expression.value.name))
        if form == "iternext" and self.typeof(expression.value.name) == _RANGE_ITERATOR:
            return self._advance_range(self.loadvar(expression.value.name), kind)
        return super().lower_expr(kind, expression)

    def _is_pointer(self, variable: Any) -> bool:
        return isinstance(self.typeof(variable.name), types.CPointer)

    def _element(self, pointer: Any, index: Any) -> Any:
        return self.builder.gep(self.loadvar(pointer.name), [self._operand(index, types.int64)])

    def _struct(self, kind: Any, *fields: Any) -> Any:
        struct = self.context.get_constant_undef(kind)
        for k, field in enumerate(fields):
            struct = self.builder.insert_value(struct, field, k)
        return struct

    def _begin_range(self, bounds: Any) -> Any:
        start, stop, step = (self.builder.extract_value(bounds, k) for k in range(3))
        counter = _stack_slot(self.builder, _I64)
        self.builder.store(start, counter)
        return self._struct(_RANGE_ITERATOR, counter, stop, step)

    def _advance_range(self, iterator: Any, pair: Any) -> Any:
        """Gives the next number, and whether there was one. A step of 0 makes an empty range."""
        builder = self.builder
        counter, stop, step = (builder.extract_value(iterator, k) for k in range(3))
        number = builder.load(counter)
        builder.store(builder.add(number, step, flags=["nsw"]), counter)
        up, down = (
            builder.and_(builder.icmp_signed(order, _I64(0), step), builder.icmp_signed(order, number, stop))
            for order in "<>"
        )
        return self._struct(pair, number, builder.or_(up, down))

    def lower_call(self, kind: Any, expression: Any) -> Any:
        signature, function = self.fndesc.calltypes[expression], self.typeof(expression.func.name)
        key: Any = getattr(function, "typing_key", None)
        if hasattr(key, "emit_call"):
            result = key.emit_call(self.context, self.builder, signature.args[0], self._given(expression))
        elif isinstance(function, types.Dispatcher):
            values = self.fold_call_args(
                function, signature, expression.args, expression.vararg, expression.kws
            )
            compiled = function.dispatcher.overloads[signature.args]
            result = call_compiled(self.context, self.builder, compiled, values)
        elif key is range and signature.return_type == _RANGE:
            bounds = [self._operand(each, types.int64) for each in expression.args]
            bounds = [_I64(0), *bounds] if len(bounds) == 1 else bounds
            result = self._struct(_RANGE, *[*bounds, _I64(1)][:3])
        elif key is bool:
            result = self._apply(function, signature, [self._operand(expression.args[0], signature.args[0])])
        else:
            return super().lower_call(kind, expression)
        return self._convert(result, signature.return_type, kind)

    def _given(self, call: Any) -> list[Any]:
        starred = cgutils.unpack_tuple(self.builder, self.loadvar(call.vararg.name)) if call.vararg else ()
        return [*(self.loadvar(each.name) for each in call.args), *starred]

    def _apply(self, function: Any, signature: Any, values: Sequence[Any]) -> Any:
        if (function, signature) not in self._implementations:
            self._implementations[function, signature] = self.context.get_function(function, signature)
        return self._implementations[function, signature](self.builder, values)

    def lower_binop(self, kind: Any, expression: Any, operator: Any) -> Any:
        """Numba's own first tries three forms for constant operands, and then types the operator again."""
        signature, variables = self.fndesc.calltypes[expression], (expression.lhs, expression.rhs)
        operands = [self._operand(*pair) for pair in zip(variables, signature.args, strict=True)]
        if operator in _SUBTRACTS and isinstance(signature.return_type, types.Float):
            result = self._add(operands, variables, _SUBTRACTS[operator])
        else:
            result = self._apply(*_typed_operator(operator, signature.args), operands)
        return self._convert(result, signature.return_type, kind)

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
