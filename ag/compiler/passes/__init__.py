"""The passes, one a file. Each turns a form into one that gives the same bits, in values and in gradients."""

from ag.compiler.passes.aliases import alias_contiguous_views
from ag.compiler.passes.common_subexpressions import merge_common_subexpressions
from ag.compiler.passes.dead_code import remove_dead_code
from ag.compiler.passes.joined_lookups import look_up_into_joins
from ag.compiler.passes.rearrangements import merge_rearrangements
from ag.compiler.passes.transposed_products import fold_transposes
from ag.core.form import Form

PASSES = (
    merge_common_subexpressions,
    remove_dead_code,
    look_up_into_joins,
    fold_transposes,
    merge_rearrangements,
    alias_contiguous_views,
)


def optimized(form: Form) -> Form:
    for run_pass in PASSES:
        form = run_pass(form)
    return form
