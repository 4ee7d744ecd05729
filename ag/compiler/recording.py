"""What an `ag.function` has recorded for one kind of call, and how that is tied to a caller's graph."""

import sys

import numpy as np

from ag.compiler.ir import RANDOM_KEY, Argument
from ag.compiler.trace import Trace
from ag.core.nested import Branch
from ag.core.recorder import Recorder
from ag.guards.guard import Validity
from ag.runtime import layout
from ag.runtime.layout import ABSENT
from ag.runtime.template import Template, outside_operand


class Recording:
    """The rows of one kind of call, which threads may share. Each call appends those of its `template`.

    A graph gets the other, *fixed* rows only once. They are the Params and constants. In a batched graph they also
    include what is computed from those alone, such as a transposed weight, since operators run together only if they
    share their weights.
    """

    def __init__(self, trace: Trace, validity: Validity, batched: bool) -> None:
        self.trace, self.validity, self.holds = trace, validity, validity.holds
        self.structure, self.draws = trace.structure, len(trace.draws)
        values, results = trace.ir.values, trace.ir.results
        self.is_tuple = self.structure == Branch(tuple, (), tuple(range(len(results))))

        # A call supplies its arguments, then the float64 rows of its Python floats, and then its key and draws.
        arguments, wide, key = dict[Argument, int](), list[int](), list[int]()
        for i, value in enumerate(values):
            if isinstance(value.source, Argument):
                if value.source == RANDOM_KEY:
                    key.append(i)
                elif arguments.setdefault(value.source, i) != i:
                    wide.append(i)
        supplied = [*arguments.values(), *wide, *key, *trace.draws]

        numbers = {ABSENT: ABSENT} | {i: outside_operand(k) for k, i in enumerate(supplied)}
        fixed, returned = {ABSENT}, set(results)
        for i, (plan, inputs, _) in enumerate(values):
            is_leaf = plan.kind in (layout.CONSTANT, layout.VARIABLE, layout.PARAM)
            may_move = batched and plan.kind == layout.KERNEL and i not in returned
            if i not in numbers and (is_leaf or (may_move and fixed.issuperset(inputs))):
                fixed.add(i)
        self._fixed = sorted(fixed - {ABSENT})
        self.has_moved_rows = any(values[i].plan.kind == layout.KERNEL for i in self._fixed)
        numbers |= {i: outside_operand(k) for k, i in enumerate(self._fixed, len(supplied))}

        own = [i for i in range(len(values)) if i not in numbers]
        numbers |= {i: k for k, i in enumerate(own)}
        rows = [(values[i].plan, [numbers[j] for j in values[i].inputs]) for i in own]
        calls = {numbers[i]: values[i].source for i in own if values[i].source is not None}
        self.template = Template(rows, calls, len(supplied), [numbers[i] for i in results])

    def record_fixed(self, recorder: Recorder) -> list[int]:
        """Gives the graph the rows that all its calls share."""
        rows = {ABSENT: ABSENT}
        for i in self._fixed:
            plan, inputs, source = self.trace.ir.values[i]
            if plan.kind == layout.PARAM:
                rows[i] = recorder.wrap(source).id
            elif plan.kind == layout.KERNEL:
                rows[i] = recorder.tape.append(plan, [rows[j] for j in inputs], None, 0)
            elif recorder.keeps and _is_number(plan.kind, source):
                rows[i] = recorder.number(source.item(), source.dtype).id
            else:
                rows[i] = recorder.leaf(plan.kind, source)
        return list(rows.values())[1:]


def _is_number(kind: int, source: np.ndarray) -> bool:
    return kind == layout.CONSTANT and not source.ndim and not source.dtype.hasobject


class BoundRecording:
    """A recording in one graph, until that graph's next backward pass."""

    def __init__(self, recording: Recording, recorder: Recorder) -> None:
        self.recording, self.words = recording, recording.template.words(recording.record_fixed(recorder))
        # A truncated backward pass would take what was computed in an earlier time step for a constant.
        self.last_step = len(recorder.step_starts) if recording.has_moved_rows else sys.maxsize
