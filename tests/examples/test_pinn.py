import importlib

import numpy as np


def test_the_network_finds_the_solution(example, figure):
    printed = example("pinn", "--viscosity", 0.1, "--points", 300, "--adam", 100, "--lbfgs", 300)
    assert (
        figure(printed, "after L-BFGS")
        < 0.03
        < figure(printed, "after Adam")
        < figure(printed, "before training")
    )


def test_the_exact_solution_solves_the_equation():
    exact, h, viscosity = importlib.import_module("pinn").exact, 1e-5, 0.01 / np.pi
    points = np.random.default_rng(0).uniform((-0.2, 0.01), (0.2, 1), (200, 2))
    u, left, right, before, after = (
        exact(points + move, viscosity) for move in ((0, 0), (-h, 0), (h, 0), (0, -h), (0, h))
    )
    moved = (after - before + u * (right - left)) / (2 * h)
    np.testing.assert_allclose(moved, viscosity * (left - 2 * u + right) / h**2, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(exact(points * (1, 0), viscosity), -np.sin(np.pi * points[:, 0]))
