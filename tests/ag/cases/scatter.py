import numpy as np

import ag
from tests.ag.cases.basics import same
from tests.ag.harness import Case

REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")


def scattered(rng):
    return rng.standard_normal((4, 3, 5)), rng.integers(3, size=(3, 3, 4)), rng.standard_normal((3, 3, 4))


def distinct(rng):
    index = np.argsort(rng.random((3, 5)))[:, :2]
    return rng.standard_normal((4, 5)), index, rng.standard_normal(index.shape)


def slices(rng):
    n = rng.choice([0, 1, 9])
    return rng.standard_normal((3, 3, 3)), rng.integers(3, size=n), rng.standard_normal((n, 3, 3))


def whole(rng):
    return rng.integers(-9, 9, 5), rng.integers(4, size=9), rng.integers(-9, 9, 9)


def reduced(x, index, src):
    return [
        x.scatter_reduce(k % 3, index, src, reduce, include_self=own)
        for k, reduce in enumerate(REDUCTIONS)
        for own in (True, False)
    ]


def expanded(x, index, src):
    """An index that stands for whole slices, and one that stands for only a part of each."""
    rows, columns = index[:, 0, 0], index[0, :, :1]
    whole = rows[:, None, None].expand(-1, 3, 4)
    part = columns[None].expand(3, -1, 4)
    return [
        *(x[..., :4].scatter_reduce(0, whole, src, how, include_self=how == "sum") for how in REDUCTIONS),
        x[:3, :, :4].scatter_reduce(1, part, src, "mean"),
        *(x.scatter_add(1, part, src), x.gather(0, whole), x.gather(1, part), x.gather(2, part)),
    ]


def segments(library, x, lengths, offsets):
    return [
        *(library.segment_reduce(x, reduce, lengths=lengths) for reduce in ("sum", "prod")),
        *(library.segment_reduce(x, reduce, offsets=offsets) for reduce in ("mean", "max", "min")),
        library.segment_reduce(x, "mean", lengths=lengths, initial=0.5),
    ]


def runs(rng):
    return rng.standard_normal((7, 3)), rng.permutation([0, 1, 2, 4]), np.array([1, 2, 6])


CASES = [
    same("scatter", lambda x, i, src: (x.scatter(1, i, src), x.scatter(-1, i, value=0.1)), distinct),
    # PyTorch gives a gradient to overwritten elements too, and none to a src that is larger than the index.
    Case("scatter-repeated", lambda x, i, src: x.scatter(0, i[:2, :, 1:], src), None, scattered),
    same("scatter_add", lambda x, i, src: [x.scatter_add(dim, i, src) for dim in (0, 1, -1)], scattered),
    same("scatter_reduce", reduced, scattered),
    same("expanded-index", expanded, scattered),
    same(
        "scatter_reduce-integers",
        lambda x, i, src: [x.scatter_reduce(0, i, src, how, include_self=False) for how in ("mean", "amax")],
        whole,
    ),
    same(
        "index_add",
        lambda x, i, y: (x.index_add(0, i, y), x.index_add(-1, i, y.transpose(0, -1), alpha=-2)),
        slices,
    ),
    same(
        "masked_scatter",
        lambda x, mask, y: x.masked_scatter(mask, y),
        lambda rng: (rng.standard_normal((2, 3)), rng.random(3) < 0.6, rng.standard_normal((3, 2))),
    ),
    Case("segment_reduce", lambda *operands: segments(ag, *operands), segments, runs),
]
