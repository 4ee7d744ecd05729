"""A plan: what one operator needs to run on operands of known shapes and types."""

import struct
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from ag.native.memory import address, padded
from ag.native.structs import is_struct, struct_of, words_of
from ag.runtime import layout
from ag.runtime.binding import ArgumentSource
from ag.runtime.layout import NativePlan
from ag.runtime.spec import Spec, spec
from ag.runtime.view import View
from ag.symbolic.numbers import Real, example, integer

Kernel = Callable[..., int | None]

_FIRST_ARGUMENT = NativePlan.offset_of("arguments") // 8


class Scratch(NamedTuple):
    """Room for `size` elements beside a node's value. It starts undefined and lasts until backward."""

    size: int
    dtype: Any  # A NumPy type, or a struct.


class Inlined(int):
    """An argument that is compiled into the kernel, so that each value has a kernel of its own."""


class Result:
    """What an operator's planning function returns: the shape and dtype of its value, and kernel arguments.

    An argument is an int, a float, a sequence of ints (a pointer in the kernel), the `values` of a struct, a
    `Scratch`, or another `Plan` (its address). Sizes may be symbolic: see `ag.symbolic.numbers`.

    `kernels=(forward, backward)` chooses other kernels than the operator's usual ones. An operator that only
    rearranges the elements of its one operand says how with `view`, and the compiler may then spare the copy.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        /,
        *,
        kernels: tuple[Kernel, Kernel | None] | None = None,
        view: View | None = None,
        **arguments: "float | Sequence[int] | Scratch | Plan",
    ) -> None:
        self.spec = spec(tuple(map(integer, shape)), np.dtype(dtype))
        self.kernels, self.view = kernels, view
        self.arguments = arguments


class Stacking(NamedTuple):
    """The plan that does the work of several rows at once.

    For each of its operands: the position in those rows, the spec there, and the stacked spec, or None if it is shared.
    """

    plan: "Plan"
    operands: list[tuple[int, Spec | None, Spec | None]]


class Plan:
    """The constant part of an instruction, shared by all rows that do the same thing."""

    address: int  # Of its `NativePlan`.
    forward = 0  # The address of the forward kernel, or 0 until it is loaded or if Python computes the row.
    run: Callable[..., int]  # With a forward kernel: `executor.run_small_row` or `run_large_row`.
    separates = False  # Whether an operand that is given twice must be copied.
    sets = 0  # One bit per operand: the backward kernel can set its gradient, which saves clearing it.
    can_fail = True  # Whether computing it can raise.
    in_strips = False  # Whether its kernels can take a range of its elements: see `fusion`.
    settings: Mapping[str, Any] = MappingProxyType({})
    # The words that depend on symbolic sizes, by their positions: sizes, floats, and plans that have such words.
    symbolic_words: Mapping[int, Any] = MappingProxyType({})

    def __init__(self, name: str, kind: int, result: Result, count: int = 0, differentiable: int = 0) -> None:
        self.name, self.kind, self.spec, self.count = name, kind, result.spec, count
        self.differentiable, self.view = differentiable, result.view
        self.room = result.spec.nbytes  # The bytes of the value and its scratch space.
        self.sources: dict[str, ArgumentSource] = {}
        words = words_of(
            NativePlan.values(
                kind=kind, backward=0, nbytes=result.spec.nbytes, operand_count=count, differentiable=differentiable,
                sets=0, size=result.spec.size, forward_strip=0, backward_strip=0, cell=0,
                arguments=[0] * len(result.arguments),
            )
        )  # fmt: skip
        word: Any
        for index, (key, argument) in enumerate(result.arguments.items()):
            if isinstance(argument, Scratch):
                dtype = argument.dtype.dtype if is_struct(argument.dtype) else np.dtype(argument.dtype)
                item = argument.dtype if is_struct(argument.dtype) else dtype.name
                word, source = padded(self.room), ArgumentSource("scratch", index, item)
                self.room = word + integer(argument.size) * dtype.itemsize
            elif isinstance(argument, float | np.floating):
                word, source = (
                    argument if type(argument) is Real else _bits(argument),
                    ArgumentSource("float", index),
                )
            elif type(argument) is Inlined:
                word, source = 0, ArgumentSource("inlined", int(argument))
            elif isinstance(argument, Plan):
                word, source = (
                    argument if argument.symbolic_words else argument.address,
                    ArgumentSource("int", index),
                )
            elif isinstance(argument, Sequence):
                struct_class = struct_of(argument)
                word, source = len(words), ArgumentSource("list", index, struct_class or "int64")
                words += map(integer, words_of(argument) if struct_class else argument)
            else:
                word, source = integer(argument), ArgumentSource("int", index)
            words[_FIRST_ARGUMENT + index] = word
            self.sources[key] = source
        if set(map(type, words)) != {int}:
            self.symbolic_words = {k: word for k, word in enumerate(words) if type(word) is not int}
            words = list(map(_recorded_word, words))
        self.words = np.array(words, np.int64)
        self.address = address(self.words)
        self.native = NativePlan.at(self.address)

    def set_argument(self, name: str, value: int) -> None:
        """Changes one of the kernels' int arguments."""
        self.words[_FIRST_ARGUMENT + self.sources[name].index] = value

    def carries_gradient(self, k: int) -> bool:
        """Whether operand k gets one."""
        return bool(self.differentiable >> min(k, layout.LAST_BIT) & 1)

    def backward_reads(self, wanted: int) -> tuple[int, bool]:
        """For the gradients with these bits: the bits of the operands, and whether its own value or scratch too."""
        return -1, True

    def has_epilogue(self, forward: bool) -> bool:
        """Whether that kernel runs an epilogue: on the value, or on the gradient of the first operand."""
        return False

    def in_bfloat16(self) -> "Plan":
        """The plan that takes its place in a graph that rounds products."""
        return self

    def stacking(self, count: int) -> Stacking | None:
        """For so many rows that have this plan. None if they are to run singly."""
        return None

    def load_forward(self) -> int:
        """Compiles or loads the kernel and returns its address, which is 0 if Python computes the row."""
        return 0

    def load_backward(self) -> int:
        return 0

    def load_unsplit(self, forward: bool) -> int:
        """The kernel itself, where the other two give an instruction that splits it over the cores."""
        raise NotImplementedError

    def error(self, status: int, inputs: list[np.ndarray | None]) -> Exception:
        """The exception for a forward kernel that returned `status`."""
        raise NotImplementedError


def _bits(number: Any) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _recorded_word(word: Any) -> int:
    """Its value in the call that is being recorded."""
    if isinstance(word, Plan):
        return word.address
    return _bits(example(word)) if type(word) is Real else example(word)
