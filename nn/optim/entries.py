"""The table of what an optimizer steps, as its kernels see it."""

from ag.backend import MIXED_KEYS, NativeCell, Ref
from nn.optim.rule_kernel import Job
from storage.backend import NativeStore, NativeTable


class StepEntry(Job):
    """One Param or table. The fields of its job are guarded by its cell's mutex."""

    cell: Ref[NativeCell]
    kernel: int  # The rule's.
    layout: int  # The number of the rule's layout.
    first_setting: int
    size: int
    norm_kernel: int
    row_kernel: int
    store: Ref[NativeStore]  # For a Param that is kept in a store.
    table: Ref[NativeTable]  # Null for a Param.
    table_layout: int  # The layout that the table had when it lent its state.

    # These are for a step that processes divide.
    is_counted: int  # They have counted it towards the norm.
    draft: int  # The address of values to update in place of the Param's own, or 0.


# What a `row_kernel` is to do: sum the sparse gradients into one; get the rows ready and describe the job; and then
# either record that the rule has run, or leave everything as it was.
SUM, LEND, FINISH, CANCEL = range(4)

# Why a step stopped, beside the statuses of tables and of row gradients.
OK = 0
NON_FINITE, LARGE_NORM, UNPREPARED, NO_SPARE, NOT_KEPT, NESTED, OVERTAKEN = range(
    MIXED_KEYS + 1, MIXED_KEYS + 8
)
# Only after these may values have changed. A user's rule has raised; the step was taken but for some values.
FAILED, OVERFLOW = OVERTAKEN + 1, OVERTAKEN + 2
