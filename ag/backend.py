"""All that `nn` uses of `ag` beyond the public names. Nothing here is promised to users."""

from ag.compiler.arguments import Static, static_arguments
from ag.compiler.function import Function
from ag.compiler.ir import IR, Argument, Computed, Value
from ag.compiler.portable import Axis, Portable, trace_plainly, trace_portably
from ag.core import nested
from ag.core.broadcast import broadcast_shapes
from ag.core.definition import FLOAT, INDEX, KEYS, OPERATORS, Definition
from ag.core.dependencies import REPLAYED
from ag.core.host_calls import effect, record_host_call
from ag.core.operands import as_nodes, coerce, recorder_among
from ag.core.parameter import Parameter
from ag.core.recorder import Precision, check_precision
from ag.core.seeds import stream_key
from ag.core.stacking import Stacked
from ag.guards.kernels import KernelGuard
from ag.guards.observer import unwatched
from ag.kernels.int8 import pack_weight, unpack_codes, unpack_weight
from ag.kernels.linalg import add_to, fill
from ag.kernels.rows import add_four_rows, add_row, copy_row, start_or_add_row
from ag.kernels.summation import SHORT, carry, dot, finish, is_due
from ag.native import jit, reads
from ag.native.hashes import text_tag
from ag.native.jit import Linked, hot, part_kernel
from ag.native.jit.builtin import Doubles, IntegerMatrix, Integers, Matrix, Native
from ag.native.jit.entries import CEntry
from ag.native.jit.intrinsics import (
    Pointer,
    Words,
    address_of,
    array_at,
    atomic_add,
    call,
    compare_and_swap,
    copy_bytes,
    data_of,
    flush_denormals,
    free,
    malloc,
    plus,
    pointer,
    prefetch,
    prefetch_to_write,
    set_float_mode,
    words,
    zero_bytes,
)
from ag.native.jit.numba_internals import CompileError
from ag.native.jit.specialize import ITEM_BYTES, float64_literals, from_template, frozen, real
from ag.native.memory import ALIGNMENT, address, aligned_bytes, copy_from, free_memory, view_of
from ag.native.structs import Array, Ref, SharedWith, Struct, words_of
from ag.native.text import TextSpan
from ag.native.threads import pool
from ag.native.threads.barrier import Barrier
from ag.native.threads.cores import usable_cores
from ag.native.threads.critical import critical, interruptible
from ag.native.threads.locks import acquire, enter_critical, is_mine, leave_critical, release, try_lock
from ag.native.threads.mutex import Mutex
from ag.native.threads.signals import deferred
from ag.native.threads.spin_rwlock import lock, unlock
from ag.native.threads.work_sharing import PART, cut, help_or_pause, share
from ag.ops import indexing, losses
from ag.ops.attention import additive_mask, attend
from ag.ops.checks import Check
from ag.ops.constructors import Device, placed
from ag.ops.convolution import check_padding, margins
from ag.ops.crf import PADDING, crf_log_likelihood, viterbi
from ag.ops.cross_entropy import fused_cross_entropy, label_checker
from ag.ops.ctc import ctc
from ag.ops.nll_loss import fused_nll_loss
from ag.ops.normalization import as_shape, normalize_batch
from ag.ops.pooling import OutputSizes
from ag.ops.quantized import Int8Matrix
from ag.ops.random import check_probability
from ag.ops.recurrent import GATES, recurrence
from ag.ops.resampling import Factors, Mode, cubic_filter
from ag.ops.windows import Sizes, per_axis
from ag.runtime import cell
from ag.runtime.arrays import as_array
from ag.runtime.cell import (
    FINITE,
    NOT_FINITE,
    NativeCell,
    add_gradient,
    begin_write,
    discard_rows,
    end_write,
    reserve,
)
from ag.runtime.host import HostCall, Pending
from ag.runtime.lookup import Lookup, state_instruction
from ag.runtime.plan import Result
from ag.runtime.series import Routine
from ag.runtime.spec import BOOL, FLOAT32, FLOAT64, INT64, Spec, float_type, spec
from ag.runtime.strings import NativeString, joined, packed
from ag.runtime.trainable import Trainable
from ag.runtime.view import strides_of
from ag.sparse import row_gradients
from ag.sparse.kernels import (
    MIXED_KEYS,
    NO_MEMORY,
    DistinctKeys,
    SparseGradient,
    add_sparse_gradient,
    are_finite,
    complete,
    merge,
    new_gradient,
    new_key_list,
    remove_repeats,
    row_of,
)
from ag.sparse.requests import ABSENT, OTHER_USE, TABLE_STATUSES, Request, RequestHeader, keys_at
from ag.sparse.row_gradients import RowGradient, error_for
from ag.symbolic.numbers import is_symbolic, surely_equal
from ag.symbolic.portable import PortableScope
from ag.symbolic.scope import source_of
from ag.tools import exports
from ag.tools.hints import Hint, explain_in_class, module_getattr
