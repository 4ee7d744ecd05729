"""A program: a trace that is ready to run, on any number of threads at once."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ag.compiler.frame import Frame
from ag.compiler.ir import IR, RANDOM_KEY, Argument, Varying
from ag.compiler.lowering import external_arguments, lower
from ag.compiler.memory import plan_memory
from ag.compiler.trace import Trace
from ag.compiler.workspace import Workspace
from ag.core.definition import LARGE_BYTES
from ag.core.parameter import Parameter
from ag.guards.guard import Validity
from ag.native.threads import pool
from ag.runtime import layout
from ag.runtime.host import HostCall
from ag.runtime.trainable import Store, Trainable
from ag.symbolic.scope import Scope, Variables

Transform = Callable[[IR], IR]


@dataclasses.dataclass(slots=True, eq=False)  # Each call reads it, and slots are quicker than a tuple.
class Entry:
    """A program, with the sizes and constants of one signature."""

    program: "Program"
    validity: Validity
    variables: Variables  # Empty unless the program is symbolic.
    nbytes: int  # The workspace that it needs.
    constants: Sequence[np.ndarray]  # For the program's `varying`.
    hosts: Mapping[int, HostCall]  # By their rows.

    def frame_in(self, space: Workspace) -> Frame:
        frame, program = space.last_frame, self.program
        if frame is None or frame.code is not program.code:
            if (frame := program.frames.get(space)) is None:
                frame = program.frames[space] = Frame(program.code, space.memory)
            space.last_frame = frame
        if frame.variables is not self.variables or frame.constants is not self.constants:
            frame.bind(self.variables, self.constants, self.hosts)
        return frame


class Program:
    def __init__(
        self, trace: Trace, varying: list[int], transform: Transform | None, scope: Scope | None
    ) -> None:
        """The constants `varying` have changed before, so no pass may rely on them. See `Cache` for `transform`."""
        self.trace, self.varying = trace, varying
        values = list(trace.ir.values)
        self._constants = [values[i].source for i in varying]
        for number, i in enumerate(varying):
            values[i] = values[i]._replace(source=Varying(number))
        ir = trace.ir._replace(values=tuple(values))
        ir = transform(ir) if transform else ir
        external = external_arguments(ir)
        plan = plan_memory(ir, external, plain=not transform)
        self.code = lower(ir, plan, external, trace.structure, scope)
        if not transform:
            self.code.tape.checks, self.code.tape.origins = True, trace.origins
        nbytes = plan.nbytes
        self._nbytes: Callable[..., int] = scope.function(nbytes) if scope else lambda: nbytes
        self.frames = weakref.WeakKeyDictionary[Workspace, Frame]()

        trains, hosts = bool(plan.gradients), self.code.tape.hosts
        draws = any(type(value.source) is Argument and value.source == RANDOM_KEY for value in ir.values)
        # Whether a run does more than compute its results from its arguments, Params and tables.
        self.must_run_every_time = trains or draws or bool(hosts)
        # A series keeps only each batch's loss, so there must be no other result.
        self.can_run_series = trains and not hosts and not external and len(ir.results) == 1
        # `stores_that_move` keeps its list here, with the `Trainable._generation` for which it is valid.
        self._stores: tuple[int, list[tuple[Store, bool]]] = (-1, [])

    def entry(self, variables: Variables, validity: Validity) -> Entry:
        nbytes = self._nbytes(*variables)
        if variables and nbytes >= LARGE_BYTES:  # The plans know only the sizes that they were recorded with.
            pool.enable()
        return Entry(self, validity, variables, nbytes, self._constants, self.code.tape.hosts)

    def hosts_in(self, trace: Trace) -> dict[int, HostCall]:
        """Its host calls as a newer trace has them, which may have captured other values."""
        if not (hosts := self.code.tape.hosts):
            return {}
        old, new = (
            [value.source for value in each.ir.values if value.plan.kind == layout.HOST]
            for each in (self.trace, trace)
        )
        newer = dict(zip(old, new, strict=True))
        return {i: newer.get(call, call) for i, call in hosts.items()}

    def stores_that_move(self) -> list[tuple[Store, bool]]:
        """Its stores that another thread may bring to a new commit, each with whether rows are read from it."""
        generation, stores = self._stores
        if generation != Trainable._generation:
            generation, trainables = Trainable._generation, self.trace.trainables
            with_rows = {each._kept_in() for each in trainables if not isinstance(each, Parameter)}
            found = {store for each in trainables if (store := each._kept_in()) is not None}
            # Every thread holds them in the same order.
            stores = [(store, store in with_rows) for store in sorted(found, key=id)]
            self._stores = generation, stores
        for store, _ in stores:  # A comprehension is a call, which would show in the time of a small request.
            if not store.can_move:
                return [pair for pair in stores if pair[0].can_move]
        return stores
