"""Training steps of a network of sine layers that fits an image. (Sitzmann et al., 2020)"""

import numpy as np

import nn
from benchmarks.harness import compare, on_one_and_two_cores, share_of_sgemm
from benchmarks.steps import check, our_step, torch_step, with_state

FREQUENCY = 30


def build(layers, width):
    linears = [layers.Linear(2, width), layers.Linear(width, width), layers.Linear(width, width)]
    return layers.Sequential(*linears, layers.Linear(width, 1))


def loss_of(model):
    *sines, head = model

    def loss(x, y):
        for layer in sines:
            x = (FREQUENCY * layer(x)).sin()
        return ((head(x) - y) ** 2).mean()

    return loss


def race(name, width, points, cores):
    import torch

    nn.manual_seed(0)
    places = np.random.default_rng(0).uniform(-1, 1, (32, points, 2)).astype(np.float32)
    batches = [(x, np.sin(7 * x[:, :1]) * np.cos(5 * x[:, 1:])) for x in places]
    model, bound = build(nn, width), (6 / width) ** 0.5 / FREQUENCY
    for layer in list(model)[1:]:
        layer.weight.replace_value(nn.init.uniform(layer.weight.shape, -bound, bound))
    peer = with_state(build(torch.nn, width), model.state_dict())
    theirs = torch_step(peer, loss_of(peer), batches, [torch.optim.Adam(peer.parameters(), 1e-4, fused=True)])
    ours = our_step(model, loss_of(model), batches, nn.optim.Adam(model, lr=1e-4))
    check(ours, theirs, 1e-3)
    note = share_of_sgemm(2 * points * width * (6 * width + 7))
    return compare(name, ours, theirs, peer="PyTorch", required=1.3 if cores == 1 else 1.2, goal=2, note=note)


@on_one_and_two_cores
def siren(cores):
    yield race("siren", 64, 4096, cores)
    yield race("  72 wide, 3,900 points", 72, 3900, cores)
