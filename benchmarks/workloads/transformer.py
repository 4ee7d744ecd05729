"""Training steps of a small GPT whose attention is written by hand. One source serves both libraries."""

import itertools
import math

import numpy as np

import ag
import nn
from benchmarks import tables
from benchmarks.harness import Result, compare, on_one_and_two_cores, share_of_sgemm, workload
from benchmarks.steps import check, our_step, torch_step, with_state

BLOCKS, HEADS, LETTERS = 4, 4, 65
SHAPE = 128, 12, 64  # The width, the batch, and the tokens in a sequence.


def build(layers, functions, width, length, hidden):
    """`hidden` is the causal mask, as the library takes it."""

    class Block(layers.Module):
        def __init__(self):
            super().__init__()
            self.first_norm, self.second_norm = layers.LayerNorm(width), layers.LayerNorm(width)
            self.qkv, self.out = layers.Linear(width, 3 * width), layers.Linear(width, width)
            self.up, self.down = layers.Linear(width, 4 * width), layers.Linear(4 * width, width)

        def forward(self, x):
            parts = self.qkv(self.first_norm(x)).split(width, 2)
            q, k, v = (part.view(-1, length, HEADS, width // HEADS).transpose(1, 2) for part in parts)
            scores = q @ k.transpose(-2, -1) * (1 / math.sqrt(width // HEADS))
            mixed = functions.softmax(scores.masked_fill(hidden, -math.inf), -1) @ v
            x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
            return x + self.down(functions.gelu(self.up(self.second_norm(x))))

    class Model(layers.Module):
        def __init__(self):
            super().__init__()
            self.letters, self.places = layers.Embedding(LETTERS, width), layers.Embedding(length, width)
            self.blocks = layers.Sequential(*(Block() for _ in range(BLOCKS)))
            self.norm, self.head = layers.LayerNorm(width), layers.Linear(width, LETTERS)

        def forward(self, tokens):
            return self.head(self.norm(self.blocks(self.letters(tokens) + self.places.weight))).view(
                -1, LETTERS
            )

    return Model()


def make_batches(batch, length):
    text = np.random.default_rng(0).integers(LETTERS, size=(64, batch, length + 1))
    return [(rows[:, :-1].copy(), rows[:, 1:].flatten()) for rows in text]


def causal_mask(length):
    return np.triu(np.ones((length, length), bool), 1)


def our_side(width, batch, length):
    nn.manual_seed(0)
    model = build(nn, ag, width, length, causal_mask(length))
    return model, our_step(model, lambda x, y: nn.cross_entropy(model(x), y), make_batches(batch, length))


def their_side(width, batch, length, state=None):
    import torch

    model = build(torch.nn, torch.nn.functional, width, length, torch.from_numpy(causal_mask(length)))
    model = with_state(model, state) if state else model
    return torch_step(
        model, lambda x, y: torch.nn.functional.cross_entropy(model(x), y), make_batches(batch, length)
    )


def race(name, width, batch, length, cores):
    model, ours = our_side(width, batch, length)
    theirs = their_side(width, batch, length, model.state_dict())
    check(ours, theirs, 1e-3)
    note = share_of_sgemm(6 * batch * length * width * (BLOCKS * (12 * width + 2 * length) + LETTERS))
    return compare(
        name, ours, theirs, peer="PyTorch", required=1.25 if cores == 1 else 1.15, goal=1.7, note=note
    )


@on_one_and_two_cores
def transformer(cores):
    yield race("transformer", *SHAPE, cores)
    yield race("  144 wide, 11 x 60", 144, 11, 60, cores)


def peak_bytes(ours):
    """What the model and its steps add to a process that has trained a tiny one, and so has loaded all it needs."""
    side = (lambda *shape: our_side(*shape)[1]) if ours else their_side
    side(8, 2, 4)()
    before = tables.anonymous_bytes()
    with tables.peak_memory() as peak:
        for step in itertools.repeat(side(*SHAPE), 20):
            step()
        return peak() - before


@workload
def transformer_memory():
    tables.apart(peak_bytes, True)  # Compiling would count as memory.
    ours, theirs = (tables.apart(peak_bytes, side) for side in (True, False))
    text = f"{ours / theirs:.2f}x  {ours / tables.MIB:.0f} MiB; PyTorch {theirs / tables.MIB:.0f} MiB  [at most 0.8x]"
    yield Result("transformer-memory", text, ours <= 0.8 * theirs)
