"""The passes, one a file. Each turns an IR into one that gives the same bits, in values and in gradients."""

from ag.compiler.ir import IR
from ag.compiler.passes.aliases import alias_contiguous_views
from ag.compiler.passes.common_subexpressions import merge_common_subexpressions
from ag.compiler.passes.dead_code import remove_dead_code
from ag.compiler.passes.early_keys import compute_keys_early
from ag.compiler.passes.expanded_indices import skip_expansions
from ag.compiler.passes.joined_lookups import look_up_into_joins
from ag.compiler.passes.rearrangements import merge_rearrangements
from ag.compiler.passes.transposed_products import fold_transposes

PASSES = (
    merge_common_subexpressions,
    skip_expansions,
    remove_dead_code,
    compute_keys_early,
    look_up_into_joins,
    fold_transposes,
    merge_rearrangements,
    alias_contiguous_views,
)


def optimized(ir: IR) -> IR:
    for run_pass in PASSES:
        ir = run_pass(ir)
    return ir
