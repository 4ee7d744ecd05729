"""The tape as native code sees it. Every field is an int64."""

# A row of the table is one node.
PLAN = 0  # The address of its plan.
VALUE = 1  # The address of its value, which its scratch space follows.
OPERANDS = 2  # Where its list of operands starts. An operand is a row number, or ABSENT.
GRAD = 3  # The address of its gradient, or 0 if the last backward pass that reached it needed none.
MARK = 4  # The number of that pass.
UNSET = 5  # One bit per operand: its gradient holds nothing yet, and this row's kernel must set it.
BATCH = UNSET  # For the first member of a batch, whose kernel does not run: the address of that batch.
# For a lookup, the address of its state. For an alias, its offset. For a Param that has lent its gradient's buffer,
# what GRAD was before.
STATE = 6
ROW = 7

HAS_NO_NODE = -1  # In STATE: the row lies within a call of an `ag.function`, and is not one of its results.

# An optional operand that was left out. A row of zeros lies before row 0, so it reads as a null pointer.
ABSENT = -1

# A plan is shared by all rows that apply one operator to the same shapes.
KIND = 0
BACKWARD = 1  # The address of the gradient kernel, or 0 until it is compiled.
NBYTES = 2  # The size of the value.
COUNT = 3  # The number of operands.
DIFFERENTIABLE = 4  # One bit per operand. The last bit stands for all further operands.
SETS = 5  # One bit per operand: the kernel can set its gradient, which saves clearing it.
SIZE = 6  # The number of elements in the value.
STRIP_KERNELS = 7  # The forward and the backward kernel of a row that is split: see `fusion`.
ARGUMENTS = 9  # The kernels' sizes and settings start here.
LAST_BIT = 62

# Kinds of plan. From LOOKUP on, a gradient can end in the row.
# An ASSEMBLED value has no kernel: its operands lie side by side within it, and so do their gradients.
CONSTANT, KERNEL, HOST, ASSEMBLED, LOOKUP, VARIABLE, PARAM = range(7)
