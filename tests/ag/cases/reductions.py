import math

import ag
from tests.ag.cases.basics import same
from tests.ag.cases.elementwise import named
from tests.ag.harness import Case, normal


def sparsemax_by_sorting(torch, x, dim=-1):
    """The closed form: the threshold is the largest of `(sum of the k largest - 1) / k`."""
    x = x.transpose(dim, -1)
    means = (x.sort(descending=True).values.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)
    return (x - means.amax(-1, keepdim=True)).relu().transpose(dim, -1)


def small_integers(rng):
    return [rng.integers(-2, 3, (4, 7))]


CASES = [
    same("softmax", lambda x: (x.softmax(-1), x.softmax(0), x.softmax(1)), normal("a b c")),
    same("softmax-many-rows", lambda x: x.softmax(1), normal("70 67")),
    same("softmax-columns", lambda x: (x.softmax(1), x.log_softmax(1), x.softmax(0)), normal("2 a 17")),
    same("log_softmax", lambda x: (x.log_softmax(-1), x.log_softmax(1)), normal("a b c")),
    same("logsumexp", lambda x: (x.logsumexp(-1), x.logsumexp((0, 2), keepdim=True)), normal("a b c")),
    Case(
        "sparsemax",
        lambda x: (ag.sparsemax(x), ag.sparsemax(x / 5, 0)),
        lambda t, x: (sparsemax_by_sorting(t, x), sparsemax_by_sorting(t, x / 5, 0)),
        normal("a b c"),
    ),
    same("cumsum", lambda x: (x.cumsum(0), x.cumsum(-1)), normal("a b c")),
    same("max", lambda x: (x.max(), *x.max(1), *x.max(-1, keepdim=True), x.amax((0, 2))), normal("a b c")),
    same("min", lambda x: (x.min(), *x.min(0), x.amin(1, keepdim=True)), normal("a b c")),
    same("argmax", lambda x: (x.argmax(), x.argmax(1), x.argmin(0, keepdim=True)), normal("a b c")),
    same("integer-reductions", lambda x: (x.max(), x.amin(1), x.argmax(1), x.cumsum(1)), small_integers),
    same("any", lambda x: (x.any(), x.all(1), (x > 1).any(0), (x > -2).all(0)), small_integers),
    same("topk", lambda x: (*x.topk(3), *x.topk(1, 0, largest=False)), normal("a 19")),
    named("sort", normal("a b"), 0, True),
    same("sort-stable", lambda x: (*x.sort(stable=True), x.argsort(dim=0, stable=True)), normal("a b")),
    same("var", lambda x: (x.var(), x.var(1), x.var((0, 2), correction=0, keepdim=True)), normal("a 4 c")),
    same("std", lambda x: (x.std(), x.std(1, correction=0)), normal("a 4 c")),
    same("norm", lambda x: (x.norm(), x.norm(1, 0), x.norm(math.inf, dim=-1, keepdim=True)), normal("3 4")),
    named("normalize", normal("3 4")),
    named("cosine_similarity", normal("3 4", "1 4")),
]
