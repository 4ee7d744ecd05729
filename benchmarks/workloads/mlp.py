"""Training steps of perceptrons with ReLU, cross-entropy and Adam."""

import functools
import itertools
import types

import numpy as np

import nn
from benchmarks.harness import compare, on_one_and_two_cores, share_of_sgemm, workload
from benchmarks.steps import check, our_step, torch_step, with_state


def make_batches(sizes, batch):
    """Enough different batches that the model does not learn them by heart while it is timed."""
    rng = np.random.default_rng(0)
    count = max(8, 2**23 // (batch * sizes[0]))
    return [
        (rng.standard_normal((batch, sizes[0]), np.float32), rng.integers(sizes[-1], size=batch))
        for _ in range(count)
    ]


def layers(library, sizes):
    pairs = [(library.Linear(m, n), library.ReLU()) for m, n in itertools.pairwise(sizes)]
    return library.Sequential(*[layer for pair in pairs for layer in pair][:-1])


def their_step(sizes, state, batches, prepare=lambda loss: loss):
    import torch

    model = with_state(layers(torch.nn, sizes), state)
    return torch_step(model, prepare(lambda x, y: torch.nn.functional.cross_entropy(model(x), y)), batches)


def compiled_step(sizes, state, batches):
    import torch

    return their_step(sizes, state, batches, functools.partial(torch.compile, dynamic=False))


def jax_step(sizes, state, batches):
    import jax
    import jax.numpy as jnp

    def loss_of(params, x, y):
        for k in range(0, len(params), 2):
            x = (jax.nn.relu(x) if k else x) @ params[k] + params[k + 1]
        return -jnp.take_along_axis(jax.nn.log_softmax(x), y[:, None], 1).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def adam(carried, x, y):
        params, means, squares, t = carried
        loss, grads = jax.value_and_grad(loss_of)(params, x, y)
        means = [0.9 * m + 0.1 * g for m, g in zip(means, grads, strict=True)]
        squares = [0.999 * v + 0.001 * g * g for v, g in zip(squares, grads, strict=True)]
        moves = [
            m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8)
            for m, v in zip(means, squares, strict=True)
        ]
        return ([p - 1e-3 * move for p, move in zip(params, moves, strict=True)], means, squares, t + 1), loss

    params = [jnp.array(value.T) for value in state.values()]
    carried = params, *([jnp.zeros_like(p) for p in params] for _ in range(2)), jnp.float32(1)
    batches = itertools.cycle([(jnp.array(x), jnp.array(y.astype(np.int32))) for x, y in batches])

    def step():
        nonlocal carried
        carried, loss = adam(carried, *next(batches))
        return loss.block_until_ready()

    return step


PEERS = {their_step: "PyTorch", compiled_step: "torch.compile", jax_step: "jax.jit"}


def race(name, sizes, batch, peer=their_step, **targets):
    nn.manual_seed(0)
    model, batches = layers(nn, sizes), make_batches(sizes, batch)
    theirs = peer(sizes, model.state_dict(), batches)
    ours = our_step(model, lambda x, y: nn.cross_entropy(model(x), y), batches)
    check(ours, theirs, 1e-3)
    products = [m * n for m, n in itertools.pairwise(sizes)]
    operations = 2 * batch * (3 * sum(products) - products[0])  # The input needs no gradient.
    return compare(name, ours, theirs, peer=PEERS[peer], note=share_of_sgemm(operations), **targets)


@workload
def mlp_small():
    for name, sizes, batch in (
        ("mlp-small", (64, 64, 64, 10), 32),
        ("  50-70-60-7, batch 29", (50, 70, 60, 7), 29),
    ):
        races = [race(name, sizes, batch, peer) for peer in (their_step, compiled_step)]
        yield min(races, key=lambda result: result.ratio)


@workload
def mlp_small_jax():
    yield race("mlp-small-jax", (64, 64, 64, 10), 32, jax_step, required=1.3, goal=3)
    yield race("  50-70-60-7, batch 29", (50, 70, 60, 7), 29, jax_step, required=1.3, goal=3)


@workload
def mlp_medium():
    yield race("mlp-medium", (784, 256, 128, 10), 128, required=1.2, goal=1.7)
    yield race("  700-300-100-12, 100", (700, 300, 100, 12), 100, required=1.2, goal=1.7)
    yield annealing((784, 256, 128, 10), 128)


def annealing(sizes, batch):
    """A weight in the loss changes at every step, so the loss's Python runs each time. It may add a quarter."""

    def step_with(weights):
        model, settings = layers(nn, sizes), types.SimpleNamespace()
        step = our_step(model, lambda x, y: settings.weight * nn.cross_entropy(model(x), y), batches)

        def annealed():
            settings.weight = next(weights)
            return step()

        return annealed

    batches = make_batches(sizes, batch)
    changing, fixed = step_with(1 + 1 / k for k in itertools.count(1)), step_with(itertools.repeat(1.5))
    return compare("  annealing a number", changing, fixed, peer="with a fixed one", required=0.8)


@on_one_and_two_cores
def mlp_large(cores):
    yield race("mlp-large", (1024, 1024, 1024, 10), 256, required=1)
    yield race("  1000-1100-900-12, 250", (1000, 1100, 900, 12), 250, required=1)
