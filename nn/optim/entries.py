"""The table of what an optimizer steps, as its kernels see it. Every field is an int64."""

from nn.core.row_kernels import MIXED_KEYS
from nn.optim.rule_kernel import JOB

# An entry is a job, which is guarded by its cell's mutex, and then these fields.
CELL, KERNEL, LAYOUT, FIRST_SETTING, SIZE, NORM_KERNEL, ROW_KERNEL = range(JOB, JOB + 7)
STORE = JOB + 7  # For a Param that is kept in a store: the words of its records.
# Only for a table: its descriptor, the layout that it had when it lent its state, and for each array of the job's
# block the number of its column, or 0. That list starts with its length.
TABLE, TABLE_LAYOUT, COLUMNS = range(JOB + 8, JOB + 11)
# In a step that processes divide: whether they have counted it towards the norm, and the address of values to update
# in place of the Param's own, or 0.
IS_COUNTED, DRAFT, ENTRY = range(JOB + 11, JOB + 14)

# What a ROW_KERNEL is to do: make one gradient of the parts; get the rows ready and describe the job; and then
# either record that the rule has run, or leave everything as it was.
SUM, LEND, FINISH, CANCEL = range(4)

# Why a step stopped, beside the statuses of tables and of row gradients.
OK = 0
NON_FINITE, LARGE_NORM, UNPREPARED, NO_SPARE, NOT_KEPT, NESTED, OVERTAKEN = range(
    MIXED_KEYS + 1, MIXED_KEYS + 8
)
# Only after these may values have changed. A user's rule has raised; the step was taken but for some values.
FAILED, OVERFLOW = OVERTAKEN + 1, OVERTAKEN + 2
