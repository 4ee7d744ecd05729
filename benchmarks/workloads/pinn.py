"""Training steps of a physics-informed network for Burgers' equation. (Raissi et al., 2019)"""

import numpy as np

import ag
import nn
from benchmarks.harness import compare, share_of_sgemm, workload
from benchmarks.steps import check, our_step, torch_step, with_state

VISCOSITY, EDGE_POINTS = 0.01 / np.pi, 100


def build(layers, width):
    hidden = [each for n in (2, width, width, width) for each in (layers.Linear(n, width), layers.Tanh())]
    return layers.Sequential(*hidden, layers.Linear(width, 1))


def loss_of(model, grad):
    """A point is (x, t). `grad(y, points)` differentiates each element of y by its own point."""

    def loss(points, edge, edge_values):
        u = model(points)[:, 0]
        slopes = grad(u, points)
        u_x, u_t = slopes[:, 0], slopes[:, 1]
        residual = u_t + u * u_x - VISCOSITY * grad(u_x, points)[:, 0]
        return (residual**2).mean() + ((model(edge)[:, 0] - edge_values) ** 2).mean()

    return loss


def batch(rng, count):
    points, edge = (rng.uniform((-1, 0), 1, (n, 2)).astype(np.float32) for n in (count, EDGE_POINTS))
    edge[::2, 1], edge[1::2, 0] = 0, np.sign(edge[1::2, 0])
    return points, edge, -np.sin(np.pi * edge[:, 0])


def race(name, width, count):
    import torch

    nn.manual_seed(0)
    rng = np.random.default_rng(0)
    batches, model = [batch(rng, count) for _ in range(32)], build(nn, width)
    peer = with_state(build(torch.nn, width), model.state_dict())
    their_loss = loss_of(peer, lambda y, x: torch.autograd.grad(y.sum(), x, create_graph=True)[0])
    theirs = torch_step(
        peer, lambda points, *edge: their_loss(points.detach().requires_grad_(), *edge), batches
    )
    ours = our_step(model, loss_of(model, lambda y, x: ag.grad(y.sum(), x)), batches)
    check(ours, theirs, 1e-4)
    note = share_of_sgemm(2 * width * (3 * width + 3) * (12 * count + 3 * EDGE_POINTS))
    return compare(name, ours, theirs, peer="PyTorch", required=1.5, goal=3, note=note)


@workload
def pinn():
    yield race("pinn", 32, 2000)
    yield race("  40 wide, 1,900 points", 40, 1900)
