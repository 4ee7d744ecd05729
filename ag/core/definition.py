"""How an operator is defined. One definition serves eager, lazy and compiled graphs."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ag.core.stacking import BatchRule
from ag.native.threads import pool
from ag.native.threads.work_sharing import PART
from ag.runtime import executor, fusion, layout
from ag.runtime.binding import ArgumentSource, bind
from ag.runtime.plan import Kernel, Plan, Result, Stacking
from ag.runtime.spec import BOOL, FLOAT32, FLOAT64, INT64, Spec, spec
from ag.symbolic.numbers import example, is_symbolic

_MOST_PLANS = 2048  # Per operator.
_SMALL_BYTES, LARGE_BYTES = 1 << 14, 1 << 17  # Of a result and its operands together.

Vjp = Callable[..., Sequence[Any]]  # See `Definition.vjp`.

OPERATORS: dict[str, "Definition"] = {}  # The registry: each of the library's operators, by its unique name.


class Kind(enum.Enum):
    """What an operand may be. Operands of the first three kinds are brought to one common type."""

    FLOAT = "floats"  # Integers and booleans are converted.
    NUMBER = "numbers"  # Floats or integers. Booleans are converted.
    ANY = "numbers or booleans"
    INDEX = "integers"
    MASK = "booleans"
    AS_IS = "numbers or booleans, of any type"  # Never converted.
    KEYS = "integers or strings"
    TEXT = "strings"  # A kernel sees each as an int64: see `ag.runtime.strings`.
    ITEMS = "numbers, booleans or strings"  # Never converted.
    ALIKE = "all numbers or all strings"  # ANY, or TEXT if one of them holds strings.

    def absent(self, real: np.dtype) -> np.dtype:
        """The type of the null pointer that stands for an optional operand."""
        return {Kind.INDEX: INT64, Kind.MASK: BOOL}.get(self, real)


FLOAT, NUMBER, ANY, INDEX, MASK, AS_IS, KEYS, TEXT, ITEMS, ALIKE = Kind


class Definition:
    """An operator made of a planning function and two kernels.

    It is entered in `OPERATORS` under `name`, which no other may have. An operator that is made while a program runs,
    such as a user's own, passes `registered=False`. Errors, profiles and `node.operator` show the name too, unless a
    call passes the setting `label`. That lets one operator work for several public functions, under their names.

    `operands` names the operands in order, each with its `Kind`. One named `inputs` stands for any number.

    `plan(*specs, **settings)` checks everything that the kernels rely on, raises if it is wrong, and returns a
    `Result`. An operand that it annotates as optional may be left out. That is None there,
    and a null pointer in the kernels.

    A kernel asks for its arguments by name: `out` and `d_out`, an operand `x` and its gradient `d_x`, and
    the arguments of the `Result`. `forward` fills `out`. `backward` adds to each `d_x` that is not null. It
    changes nothing else that it will read again, since it may run twice. An operand without a `d_x` has no
    gradient. Kernels are plain functions, compiled as `ag.native.jit.specialize` describes.

    A `backward` that also asks for `unset_x` saves the clearing of `d_x`. Where that is true, `d_x` holds
    garbage, and the kernel must overwrite all of it. `unset_inputs` has a bit for each operand before `LAST_BIT`.

    `reads` says for each gradient which operands it is computed from, if not from all that `backward` asks for. A
    compiled function then frees the others sooner.

    A kernel splits a long loop over the cores with `threads.parallel.parallel_for`. An elementwise one asks for
    `strip` instead, the start and the stop of the elements that it is to handle. It can then be fused with its
    neighbours, and may be given one buffer as its last target and as a source. Each operand of the result's size must
    be read only at the element that is being computed. A product asks for `epilogue`, and for `x_is_param`: see
    `ag.runtime.packing`.

    `batch(n, *specs, **settings)` says how n calls that share their weights become one in `Graph(batch=True)`, and
    returns a `Stacked` or None. Without it the calls run one after another, which suits an operator without weights.

    An operator that `rounds` gets the setting `precision="bfloat16"` where its float32 products may run in that.

    What only the values can show, such as an index out of range, `forward` reports by returning a code from 1
    to 255. `explain(*arrays, **settings)` then returns the exception.

    `ag.grad` needs the gradient as graph operators too, which `vjp` gives: see the method of that name.

    A definition whose kernels ask for `lookup` is recorded together with a `Lookup`, whose state that is. They may
    also ask for `x_nbytes`, the size that an operand has in this run.
    """

    def __init__(
        self,
        name: str,
        plan: Callable[..., Result],
        forward: Kernel | None = None,
        backward: Kernel | None = None,
        /,
        *,
        explain: Callable[..., Exception] | None = None,
        reads: Mapping[str, tuple[str, ...]] | None = None,
        vjp: Vjp | None = None,
        batch: BatchRule | None = None,
        rounds: bool = False,
        registered: bool = True,
        **operands: Kind,
    ) -> None:
        self.name, self.operands, self._reads = name, operands, reads
        self.kernels, self.explain, self.batch = (forward, backward), explain, batch
        self._plan, self._vjp, self.rounds = plan, vjp, rounds
        self.plans: dict[tuple[Any, ...], Plan] = {}  # By the operands' specs and the settings' values.
        if registered and OPERATORS.setdefault(name, self) is not self:
            raise ValueError(f"there is already an operator named {name!r}")

    def vjp(
        self, wanted: Sequence[int], g: Any, out: Any, /, *operands: Any, **settings: Any
    ) -> Sequence[Any] | None:
        """The vector-Jacobian product, on nodes. It is None if the operator has no rule for it.

        Given the gradient `g` of the result `out`, it lists the gradients of the operands at the positions `wanted`.
        None stands for zeros, and the caller sums over broadcast axes. The position after the last operand stands for
        the matrix of a lookup. `by_operand`, `decomposed` and `linear_in` make the usual kinds of this function.
        """
        return self._vjp(wanted, g, out, *operands, **settings) if self._vjp else None

    def read_for_gradient(self, operand: str) -> frozenset[str] | None:
        """The operands that the gradient of one is computed from, with "out" for the result. None stands for all."""
        return None if self._reads is None else frozenset(self._reads[operand])

    def kinds(self, count: int) -> list[tuple[str, Kind]]:
        return list(self.operands.items()) * (count if "inputs" in self.operands else 1)

    def plan(self, *specs: Spec | None, **settings: Any) -> Plan:
        key = (*specs, *settings.values())
        label = settings.pop("label", self.name)
        try:
            if plan := self.plans.get(key):
                return plan
            for given, (name, _) in zip(specs, self.kinds(len(specs)), strict=True):
                if given is None and "None" not in str(self._plan.__annotations__.get(name)):
                    raise TypeError(f"{name} must be given, and is None")
            plan = KernelPlan(self, label, self._plan(*specs, **settings), list(specs), settings)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            kind = next((k for k in (TypeError, IndexError) if isinstance(error, k)), ValueError)
            raise kind(f"{label}: {error}") from None
        if len(self.plans) >= _MOST_PLANS:
            self.plans.clear()
        self.plans[key] = plan
        return plan


class KernelPlan(Plan):
    def __init__(
        self, operator: Definition, label: str, result: Result, specs: list[Spec | None], settings: dict[str, Any]
    ) -> None:  # fmt: skip
        self._forward, self._backward = result.kernels or operator.kernels
        names = [name for name, _ in operator.kinds(len(specs))]
        wanted = _parameters(self._backward) if self._backward and result.spec.dtype.kind == "f" else ()
        differentiable = 0
        for k, (name, given) in enumerate(zip(names, specs, strict=True)):
            if given and given.dtype.kind == "f" and (name if name == "inputs" else f"d_{name}") in wanted:
                differentiable |= 1 << min(k, layout.LAST_BIT)
        is_lookup = "lookup" in _parameters(self._forward)
        super().__init__(
            label, layout.LOOKUP if is_lookup else layout.KERNEL, result, len(specs), differentiable
        )
        self.operator, self.settings, self.specs = operator, settings, specs
        self.can_fail = is_lookup or operator.explain is not None
        self.separates = differentiable.bit_count() > 1 and "inputs" not in names
        present = [given for given in specs if given]
        # A small kernel keeps the GIL, so it must never wait for a lock.
        self._nbytes = example(self.room) + sum(example(given.nbytes) for given in present)
        self._small = not is_lookup and self._nbytes <= _SMALL_BYTES
        self._real = next(
            (given.dtype for given in (result.spec, *present) if given.dtype.kind == "f"), FLOAT64
        )

        self._dtypes = tuple([given and given.dtype for given in (result.spec, *specs)])
        self.sets = self.native.sets = sum(
            1 << k for k, x in enumerate(names[: layout.LAST_BIT]) if f"unset_{x}" in wanted
        )
        self.in_strips = "strip" in _parameters(self._forward)
        self._names, self._asked = names, frozenset(wanted)
        self._reads: dict[int, tuple[int, bool]] = {}

    def __repr__(self) -> str:
        return self.name

    def backward_reads(self, wanted: int) -> tuple[int, bool]:
        if wanted not in self._reads:
            lists = [self.operator.read_for_gradient(x) for k, x in enumerate(self._names) if wanted >> k & 1]
            read = self._asked
            if lists and None not in lists:
                read &= frozenset().union(*filter(None, lists))
            own = "out" in read or any(
                x.kind == "scratch" and n in self._asked for n, x in self.sources.items()
            )
            self._reads[wanted] = sum(1 << k for k, name in enumerate(self._names) if name in read), own
        return self._reads[wanted]

    def has_epilogue(self, forward: bool) -> bool:
        return "epilogue" in (_parameters(self._forward) if forward else self._asked)

    def with_settings(self, **settings: Any) -> Plan:
        return self.operator.plan(*self.specs, **{**self.settings, **settings}, label=self.name)

    def in_bfloat16(self) -> Plan:
        if not self.operator.rounds or self.spec.dtype != FLOAT32:
            return self
        return self.with_settings(precision="bfloat16")

    def stacking(self, count: int) -> Stacking | None:
        stacked = self.operator.batch and self.operator.batch(count, *self.specs, **self.settings)
        if not stacked:
            return None
        operands, copied, shared = [], self.spec.nbytes, 0
        for k, (name, x) in enumerate(zip(self._names, self.specs, strict=True)):
            shape = stacked.shapes.get(name)
            operands.append((k, x, spec(shape, x.dtype) if x and shape else None))
            if x:
                copied, shared = copied + x.nbytes * bool(shape), shared + x.nbytes * (not shape)
        if copied > max(shared, _SMALL_BYTES):  # Stacking would cost more than reading the weights again.
            return None
        operands = operands[::-1] if stacked.swapped else operands
        specs = [whole or x for _, x, whole in operands]
        settings = {**self.settings, **stacked.settings}
        return Stacking(self.operator.plan(*specs, **settings, label=self.name), operands)

    def load_forward(self) -> int:
        self.run = (executor.run_small_row if self._small else executor.run_large_row).call
        self.forward = self._load(True)
        return self.forward

    def load_backward(self) -> int:
        if not (address := self.native.backward):
            address = self.native.backward = self._load(False)
        return address

    def _load(self, forward: bool) -> int:
        address = self.load_unsplit(forward)
        if not self.in_strips or (not is_symbolic(self.spec.size) and self.spec.size < 2 * PART):
            return address
        if forward:
            self.native.forward_strip = address
        else:
            self.native.backward_strip = address
        return fusion.split_kernel(forward)

    def load_unsplit(self, forward: bool) -> int:
        if self._nbytes >= LARGE_BYTES:
            pool.enable()
        kernel = self._forward if forward else self._backward
        return _bind(self.operator, kernel, tuple(self.sources.items()), self._dtypes, self._real)

    def error(self, status: int, inputs: list[np.ndarray | None]) -> Exception:
        assert self.operator.explain, f"{self.name} returned {status} and cannot explain it"
        error = self.operator.explain(*inputs, **self.settings)
        return type(error)(f"{self.name}: {error}")


@functools.lru_cache(1 << 14)
def _bind(
    operator: Definition,
    kernel: Kernel,
    arguments: tuple[tuple[str, ArgumentSource], ...],
    dtypes: tuple[Any, ...],
    real: np.dtype,
) -> int:
    """The address of a kernel for operands of these types, whatever their shapes. `dtypes` starts with the result's."""
    sources = {name: x._replace(dtype=real.name) if x.kind == "float" else x for name, x in arguments}
    for name in ("lookup", "strip", "epilogue"):
        sources[name] = ArgumentSource(name, 0)
    names = ["out", *(name for name, _ in operator.kinds(len(dtypes) - 1))]
    for k, (name, given) in enumerate(zip(names, dtypes, strict=True), -1):
        dtype = operator.operands[name].absent(real) if given is None else given
        # Numba cannot write through a pointer to booleans, so kernels see 0 or 1.
        seen = {"b": "uint8", "O": "int64"}.get(dtype.kind, dtype.name)
        sources[name] = (
            ArgumentSource("inputs", 0, seen) if name == "inputs" else ArgumentSource("value", k, seen)
        )
        sources[f"d_{name}"] = ArgumentSource("grad", k, seen)
        sources[f"unset_{name}"] = ArgumentSource("unset", -1 if name == "inputs" else k)
        sources.setdefault(f"{name}_nbytes", ArgumentSource("nbytes", k))
        sources[f"{name}_is_param"] = ArgumentSource("is_param", k)
    return bind(kernel, tuple(sources[name] for name in _parameters(kernel)), real)


def _parameters(kernel: Any) -> tuple[str, ...]:
    return kernel.__code__.co_varnames[: kernel.__code__.co_argcount]
