"""A physics-informed network solves Burgers' equation from the equation alone, with Adam and then L-BFGS.

    u_t + u u_x = viscosity u_xx,    u(x, 0) = -sin(pi x),    u(-1, t) = u(1, t) = 0,    0 <= t <= 1

It prints the error against the exact solution, which training never sees.
Raissi, Perdikaris and Karniadakis, "Physics-informed neural networks", 2019.
"""

import argparse
import time

import numpy as np

import ag
import nn
from common import cli

WIDTH, DEPTH, EDGE_POINTS = 32, 4, 200


def network() -> nn.Module:
    """From points (x, t) to u."""
    sizes = [2] + [WIDTH] * DEPTH
    linears = [nn.Linear(m, n) for m, n in zip(sizes, [*sizes[1:], 1], strict=True)]
    for layer in linears:
        layer.weight.replace_value(nn.init.xavier_normal(layer.weight.shape))
    return nn.Sequential(*(each for layer in linears[:-1] for each in (layer, nn.Tanh())), linears[-1])


def training_points(rng: np.random.Generator, count: int) -> list[np.ndarray]:
    """Where the equation must hold, where u is given, and u there."""
    inside, even = rng.uniform((-1, 0), 1, (count, 2)), np.linspace(0, 1, EDGE_POINTS // 4)
    inside[::2, 0] **= 3  # Half of them crowd towards x = 0, where the wave steepens.
    edge = np.array([point for side in (-1, 1) for s in even for point in ((side * s, 0), (side, s))])
    return [x.astype(np.float32) for x in (inside, edge, -np.sin(np.pi * edge[:, :1]))]


def exact(points: np.ndarray, viscosity: float) -> np.ndarray:
    """The Cole-Hopf solution, whose integrals are taken by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    y = np.pi * (points[:, :1] - np.sqrt(4 * viscosity * points[:, 1:]) * nodes)
    logs = np.log(weights) - np.cos(y) / (2 * np.pi * viscosity)
    terms = np.exp(logs - logs.max(axis=1, keepdims=True))
    return -(np.sin(y) * terms).sum(axis=1) / terms.sum(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--viscosity",
        type=cli.positive,
        default=0.01,
        help="less gives a sharper front (default: %(default)s)",
    )
    add("--points", type=cli.count, default=4000, help="where the equation must hold (default: %(default)s)")
    add("--adam", type=cli.whole, default=1000, help="steps (default: %(default)s)")
    add("--lbfgs", type=cli.count, default=2000, help="iterations, at most (default: %(default)s)")
    add("--seed", type=cli.whole, default=0, help="(default: %(default)s)")
    options = parser.parse_args()

    nn.manual_seed(options.seed)
    model, rng = network(), np.random.default_rng(options.seed)

    def loss(inside: ag.Node, edge: ag.Node, edge_values: ag.Node) -> ag.Node:
        # Each u depends on its own point only, so the gradient of their sum holds every point's derivatives.
        u = model(inside)[:, 0]
        u_x, u_t = ag.grad(u.sum(), inside).unbind(1)
        u_xx = ag.grad(u_x.sum(), inside)[:, 0]
        residual = u_t + u * u_x - options.viscosity * u_xx
        return residual.square().mean() + nn.mse_loss(model(edge), edge_values)

    step, predict = ag.compile(loss), ag.compile(model, training=False, grad=False)
    grid = np.stack(np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 100)), axis=-1).reshape(-1, 2)
    truth = exact(grid, options.viscosity)

    def report(when: str) -> None:
        error = np.linalg.norm(predict(grid.astype(np.float32))[:, 0] - truth) / np.linalg.norm(truth)
        print(f"relative error {when}: {error:.4f}", flush=True)

    report("before training")
    began, adam = time.perf_counter(), nn.optim.Adam(model, lr=3e-3)
    for _ in range(options.adam):
        step(*training_points(rng, options.points))
        adam.step()
    report("after Adam")
    lbfgs = nn.optim.LBFGS(model, max_iter=options.lbfgs, history_size=50, line_search_fn="strong_wolfe")
    data = training_points(rng, options.points)  # L-BFGS needs the same loss in every iteration.
    lbfgs.step(lambda: step(*data))
    report("after L-BFGS")
    print(f"loss: {step(*data):.1e}, and on new points {step(*training_points(rng, options.points)):.1e}")
    print(f"seconds: {time.perf_counter() - began:.1f}")


if __name__ == "__main__":
    cli.run(main)
