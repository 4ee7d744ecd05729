"""What the cases of einsum, sparse products, distances and resampling leave out."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import ag


def test_random_equations_match_numpy(rng):
    for _ in range(200):
        sizes = dict(zip("abcD", rng.choice([0, 1, 2, 3, 3, 4], 4), strict=True))
        parts = ["".join(rng.choice(list(sizes), rng.integers(4))) for _ in range(rng.integers(1, 5))]
        used = sorted(set("".join(parts)))
        result = "".join(rng.permutation(used)[: rng.integers(len(used) + 1)])
        equation = ",".join(parts) + (f"->{result}" if rng.random() < 0.7 else "")
        arrays = [rng.standard_normal([sizes[label] for label in part]) for part in parts]
        found = ag.einsum(equation, *map(ag.Graph().constant, arrays)).value
        assert_allclose(found, np.einsum(equation, *arrays), atol=1e-10, strict=True, err_msg=equation)


def test_einsum_keeps_integers_exact():
    x = np.array([[2**30 + 1, 3]])
    assert_array_equal(ag.einsum("ij,kj", ag.Graph().constant(x), x).value, x @ x.T, strict=True)


def test_einsum_avoids_a_large_intermediate():
    g, tall = ag.Graph(lazy=True), np.ones((100, 2))
    ag.einsum("ij,kj,k->i", g.constant(tall), tall, tall[:, 0])
    assert max(plan.spec.size for plan in g._recorder.tape.plans) == tall.size


@pytest.mark.parametrize(
    "kind", ["csr_matrix", "csc_array", "dia_array", "lil_matrix", "bsr_array", "dok_array"]
)
def test_any_sparse_format_takes_the_type_of_the_node(kind, rng):
    dense, x = rng.integers(2, size=(3, 4)), rng.integers(9, size=(4, 2)).astype(np.float32)
    found = ag.mm(getattr(scipy.sparse, kind)(dense), ag.Graph().constant(x)).value
    assert_array_equal(found, (dense @ x).astype(np.float32), strict=True)


def test_scipy_sparse_is_not_imported():
    subprocess.run(
        [sys.executable, "-c", "import ag, nn, sys; assert 'scipy.sparse' not in sys.modules"], check=True
    )


@pytest.mark.parametrize("mode", ["use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"])
def test_a_distance_of_zero_has_a_gradient_of_zero(mode):
    x = ag.Graph().variable(np.array([[0.0, 0], [3, 4]]))
    x.graph.backward(ag.cdist(x, x, compute_mode=mode).sum())
    assert_allclose(x.grad, [[-1.2, -1.6], [1.2, 1.6]])


def spoilt():
    matrix = scipy.sparse.coo_array(np.eye(2))
    matrix.col[0] = 2
    return matrix


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ag.einsum("ij,jk", x, x), "einsum: in 'ij,jk', 'j' has the sizes 3 and 2"),
        (lambda x: ag.einsum("ii", x), "'i' has the sizes 2 and 3"),
        (lambda x: ag.einsum("ijk...", x), r"do not fit operand 0, of shape \(2, 3\)"),
        (lambda x: ag.einsum("ij,jk", x), "for 2 operands, but 1"),
        (lambda x: ag.einsum("ij->k", x), "must occur once there, and in an operand"),
        (lambda x: ag.einsum("i1", x), "must be letters"),
        (lambda x: ag.mm(scipy.sparse.eye_array(3), x), r"\(3, 3\) and \(2, 3\) cannot be multiplied"),
        (lambda x: ag.mm(scipy.sparse.eye_array(2, dtype=complex), x), "must hold real numbers"),
        (lambda x: ag.mm(spoilt(), x), "an entry outside its shape"),
        (lambda x: x.mm(x[0]), "mm: expected two matrices"),
        (lambda x: x.bmm(x), r"bmm: expected shapes \(batch"),
        (lambda x: x[None].t(), "at most two axes"),
        (lambda x: ag.cdist(x, x.T), r"cdist: expected shapes .* got \(2, 3\) and \(3, 2\)"),
        (lambda x: ag.cdist(x, x, -1), "p must not be negative"),
        (lambda x: ag.interpolate(x, 2), r"takes \(batch, channels\) and 1 to 3 more axes"),
        (lambda x: ag.interpolate(x[None], 2, mode="bilinear"), "and 2 more axes"),
        (lambda x: ag.interpolate(x[None], 2, mode="cubic"), "mode must be"),
        (lambda x: ag.interpolate(x[None]), "either size or scale_factor"),
        (lambda x: ag.interpolate(x[None], scale_factor=0.1), "scale_factor must"),
        (lambda x: ag.interpolate(x[None], 2, align_corners=True), "takes no align_corners"),
        (lambda x: ag.interpolate(x[None, None], 2**30), "too large"),
        (lambda x: ag.pixel_shuffle(x[None], 2), r"pixel_shuffle: .*got 2 and \(1, 2, 3\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        call(ag.Graph().constant(np.ones((2, 3))))
