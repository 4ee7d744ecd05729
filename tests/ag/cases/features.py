import numpy as np

import ag
import nn
from tests.ag.harness import Case, normal


def grid(boundaries, values):
    """Sorted boundaries and values, which are often equal. They are integers, since a step has no derivative."""

    def make(rng):
        first, second = ((3 * x).astype(np.int64) for x in normal(boundaries, values)(rng))
        return np.sort(first), second

    return make


def searches(library, boundaries, x):
    return library.searchsorted(boundaries, x), library.searchsorted(boundaries / 2, x / 2, side="right")


def buckets(library, boundaries, x):
    return library.bucketize(x, boundaries), library.bucketize(x / 2, boundaries / 2, right=True)


def cleaned(x):
    for bound, special in ((-1, -np.inf), (1, np.inf), (0.5, np.nan)):
        x = x.masked_fill((x > bound) & (x < bound + 0.4), special)
    return x.nan_to_num(2.0, 3.0, -4.0)


def both(name, function, make):
    return Case(name, lambda *nodes: function(ag, *nodes), function, make)


def retrieval(rng):
    queries, items, negatives = normal("4 d", "4 d", "6 d")(rng)
    return queries, items, negatives, rng.integers(5, size=4), rng.integers(5, size=6)


def sampled(queries, items, negatives, keys, drawn):
    return nn.sampled_softmax_loss(queries, items, negatives, keys, drawn, (drawn + 1) / 16, reduction="none")


CASES = [
    both("searchsorted", searches, grid("a n", "a m")),
    both("bucketize", buckets, grid("n", "a b")),
    Case("nan_to_num", cleaned, lambda torch, x: cleaned(x), normal("a 19")),
    Case("cross_keys", ag.cross_keys, None, lambda rng: [rng.integers(9, size=s) for s in ((3, 1), 4)]),
    Case("sampled_softmax_loss", sampled, None, retrieval),
]
