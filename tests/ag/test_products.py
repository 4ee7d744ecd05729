import os
import platform
import subprocess
import sys

import numpy as np
import pytest

import ag

SIZES = [0, 1, 2, 3, 5, 6, 7, 13, 16, 17, 31, 48, 64, 65, 130, 257, 300]


def check_products(dtype, shapes):
    """Small whole numbers multiply exactly, so any tile that is missed, repeated or overrun shows."""
    rng = np.random.default_rng(0)
    for m, n, k in shapes:
        x, w, d = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((m, k), (n, k), (m, n)))
        g = ag.Graph()
        left, right, turned = g.variable(x), g.variable(w), g.variable(w.T)
        for product in (ag.linear(left, right), left @ turned):
            np.testing.assert_array_equal(product.value, x @ w.T)
            g.backward(product, d)
        np.testing.assert_array_equal(left.grad, 2 * d @ w)
        np.testing.assert_array_equal(right.grad, d.T @ x)
        np.testing.assert_array_equal(turned.grad, x.T @ d)


def check_random_products(dtype):
    check_products(dtype, np.random.default_rng(1).choice(SIZES, (300, 3)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_of_every_size_around_the_tiles(dtype):
    check_random_products(dtype)
    check_products(dtype, [(200, 515, 600), (515, 700, 13), (13, 520, 300)])  # In bands, with A packed.


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_that_are_split_over_the_cores(dtype, threads, num_threads):
    num_threads(threads)
    check_products(dtype, [(700, 650, 300), (31, 650, 600), (1, 900, 700), (2, 3, 70_000), (3000, 1, 200)])


@pytest.mark.parametrize("batch", [0, 3])
def test_linear_sets_a_gradient_only_where_it_comes_first(batch):
    x, w = np.arange(batch * 4.0).reshape(batch, 4), np.arange(16.0).reshape(4, 4)
    g, ones = ag.Graph(), np.ones((batch, 4))
    left, right = g.variable(x), g.variable(w)
    inner = ag.linear(left, right)
    g.backward(ag.linear(inner, right).sum() + inner.sum() + ag.linear(right, right).sum())
    d_inner = ones @ w + 1
    np.testing.assert_array_equal(left.grad, d_inner @ w)
    np.testing.assert_array_equal(right.grad, ones.T @ (x @ w.T) + d_inner.T @ x + 2 * np.ones((4, 4)) @ w)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for an older x86 processor")
def test_products_with_16_byte_vectors():
    program = "from tests.ag.test_products import *; [*map(check_random_products, ('f4', 'f8'))]"
    older = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | older, check=True)
