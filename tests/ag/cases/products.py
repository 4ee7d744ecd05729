import math

import scipy.sparse

import ag
from tests.ag.cases.basics import same
from tests.ag.harness import Case, normal

# It has an empty row, and two entries in one place.
SPARSE = scipy.sparse.coo_array(([0.5, -2.0, 1.5, 3.0, 0.25], ([2, 0, 2, 0, 2], [1, 3, 1, 0, 2])), (3, 4))


def both(name, function, make):
    """For `function(library, *operands)`, where the library is `ag` or `torch`."""
    return Case(name, lambda *nodes: function(ag, *nodes), function, make)


def sums(library, x, y, z):
    return (
        library.einsum("bij,bjk->bik", x, y),
        library.einsum("...ij, ...jk, kk -> i...", x, y[:1], z),
        library.einsum("ii", z),
        library.einsum("bij,jib->i", x, x.permute(2, 1, 0)),
        library.einsum("bij,kl->lbj", [x, z]),
        library.einsum("bJa", x),
    )


def products(library, matrix, x):
    return (
        library.matmul(matrix, x),
        library.matmul(matrix, x[0, :, 0]),
        x.mT @ matrix.T,
        library.mm(matrix, x[0]),
    )


def distances(library, x, y):
    direct = [library.cdist(x, y, p) for p in (0, 0.5, 1, 2, 3, math.inf)]
    return *direct, library.cdist(x, y, compute_mode="use_mm_for_euclid_dist")


def resized(F, x):
    return (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (3, 11), mode="nearest-exact"),
        F.interpolate(x, (2, 9), mode="area"),
        F.interpolate(x[:, 0], scale_factor=1.7, mode="linear"),
        F.interpolate(x, (9, 1), mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=(0.7, 1.1), mode="bicubic"),
        F.interpolate(x, (2, 3), mode="bicubic", antialias=True),
        F.interpolate(x, (8, 2), mode="bilinear", antialias=True),
        F.interpolate(x[None], scale_factor=1.5, mode="trilinear", recompute_scale_factor=True),
    )


def with_zeros(rng):
    x = rng.standard_normal((3, 4))
    x[0, 1] = x[1, :2] = 0
    return [x]


CASES = [
    both("einsum", sums, normal("3 i 4", "3 4 5", "5 5")),
    same("mm", lambda x, y: (x.bmm(y), x[0].mm(y[0]), x.matmul(y[0]), x[0].t()), normal("2 m k", "2 k n")),
    Case(
        "sparse",
        lambda x: products(ag, SPARSE, x),
        lambda t, x: products(t, x.new_tensor(SPARSE.toarray()), x),
        normal("2 4 a"),
    ),
    same("prod", lambda x: (x.prod(), x.prod(1), x.prod(0, keepdim=True), x[:0].prod(0)), with_zeros),
    same("prod-integers", lambda x: x.prod(1), lambda rng: [rng.integers(1, 2**20, (2, 3))]),
    both("cdist", distances, normal("2 1 3 5", "3 2 5")),
    Case(
        "interpolate", lambda x: resized(ag, x), lambda t, x: resized(t.nn.functional, x), normal("2 2 5 7")
    ),
    both("pixel_shuffle", lambda F, x: (F.pixel_shuffle(x, 2), F.pixel_shuffle(x[0], 1)), normal("2 8 a b")),
]
