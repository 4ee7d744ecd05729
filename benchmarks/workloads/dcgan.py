"""Training steps of both networks of a DCGAN, on 64 x 64 images. (Radford et al., 2016)"""

import itertools

import numpy as np

import ag
import nn
from benchmarks.harness import compare, on_one_and_two_cores, seconds_per_call, share_of_sgemm
from benchmarks.steps import with_state

ADAM = {"lr": 2e-4, "betas": (0.5, 0.999)}


def build(layers, noise, width, **in_place):
    widths = [width, 2 * width, 4 * width, 8 * width]
    up = [layers.ConvTranspose2d(noise, widths[-1], 4, bias=False)]
    for before, after in itertools.pairwise([*widths[::-1], 3]):
        up += layers.BatchNorm2d(before), layers.ReLU(**in_place)
        up.append(layers.ConvTranspose2d(before, after, 4, 2, 1, bias=False))
    down = [layers.Conv2d(3, width, 4, 2, 1, bias=False), layers.LeakyReLU(0.2, **in_place)]
    for before, after in itertools.pairwise(widths):
        down.append(layers.Conv2d(before, after, 4, 2, 1, bias=False))
        down += layers.BatchNorm2d(after), layers.LeakyReLU(0.2, **in_place)
    down += layers.Conv2d(widths[-1], 1, 4, bias=False), layers.Sigmoid(), layers.Flatten(0)
    return layers.Sequential(*up, layers.Tanh()), layers.Sequential(*down)


def our_step(generator, discriminator, batches):
    """Eager, since the generator's forward pass is kept while the discriminator takes its step."""
    for_generator, for_discriminator = (nn.optim.Adam(model, **ADAM) for model in (generator, discriminator))
    stream, bce = itertools.cycle(batches), nn.binary_cross_entropy

    def step():
        g = ag.Graph()
        real, noise, ones, zeros = map(g.constant, next(stream))
        fake = generator(noise)
        loss = bce(discriminator(real), ones) + bce(discriminator(fake.detach()), zeros)
        g.backward(loss)
        for_discriminator.step()
        fooling = bce(discriminator(fake), ones)
        g.backward(fooling, params=generator)
        for_generator.step()
        return loss.item(), fooling.item()

    return step


def their_step(generator, discriminator, batches, memory_format):
    import torch

    models = [model.to(memory_format=memory_format) for model in (generator, discriminator)]
    for_generator, for_discriminator = (torch.optim.Adam(m.parameters(), **ADAM, fused=True) for m in models)
    tensors = [[torch.tensor(x) for x in batch] for batch in batches]
    stream = itertools.cycle([(real.to(memory_format=memory_format), *others) for real, *others in tensors])
    bce = torch.nn.functional.binary_cross_entropy

    def step():
        real, noise, ones, zeros = next(stream)
        fake = generator(noise)
        loss = bce(discriminator(real), ones) + bce(discriminator(fake.detach()), zeros)
        loss.backward()
        for_discriminator.step()
        for_discriminator.zero_grad()
        fooling = bce(discriminator(fake), ones)
        fooling.backward(inputs=list(generator.parameters()))
        for_generator.step()
        for_generator.zero_grad()
        return loss.item(), fooling.item()

    return step


def steps(noise, width, batch):
    """Ours, and PyTorch's in each of its memory formats, from the same weights and on the same batches."""
    import torch

    nn.manual_seed(0)
    rng, labels = np.random.default_rng(0), (np.ones(batch, np.float32), np.zeros(batch, np.float32))
    images = rng.uniform(-1, 1, (8, batch, 3, 64, 64)).astype(np.float32)
    batches = [(real, rng.standard_normal((batch, noise, 1, 1), np.float32), *labels) for real in images]
    models, peers = build(nn, noise, width), {}
    for name, layout in (
        ("PyTorch", torch.contiguous_format),
        ("PyTorch, channels last", torch.channels_last),
    ):
        theirs = map(
            with_state, build(torch.nn, noise, width, inplace=True), (m.state_dict() for m in models)
        )
        peers[name] = their_step(*theirs, batches, layout)
    return our_step(*models, batches), peers


def race(name, noise, width, batch, cores):
    ours, peers = steps(noise, width, batch)
    # Adam's first steps follow the signs of the gradients, so rounding soon parts the two runs.
    for tolerance in (2e-3, 2e-2):
        losses = ours()
        for theirs in peers.values():
            np.testing.assert_allclose(losses, theirs(), rtol=tolerance)
    # Which memory format is PyTorch's best depends on the processor.
    peer = min(peers, key=lambda name: min(seconds_per_call(peers[name], 0) for _ in range(3)))
    # The multiplications of one image in each kind of layer. A step goes 11 times through each of the six in the
    # middle, in pairs, counting forward and backward passes.
    middle, outer, ends = 8192 * width**2, 49152 * width, 128 * width * (2 * noise + 8)
    note = share_of_sgemm(2 * batch * (33 * middle + 9 * outer + ends))
    required = 1.1 if cores == 1 else 1.0
    return compare(name, ours, peers[peer], peer=peer, required=required, goal=1.5, note=note)


@on_one_and_two_cores
def dcgan(cores):
    yield race("dcgan", 100, 64, 16, cores)
    yield race("  56 wide, batch 20", 128, 56, 20, cores)
