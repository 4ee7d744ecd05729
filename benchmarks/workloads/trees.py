"""A binary Tree-LSTM (Tai et al., 2015) that is written for one tree: a step on 25 new trees of 8 to 32 leaves.

Both sides build a graph for each step in Python, batch it automatically, and train with Adam, which updates only the
rows of the words that were looked up. A leaf and a cell each have one product for all their gates. The loss is at the
root. DyNet has its agenda-based batching and `affine_transform`.
"""

import itertools

import numpy as np

import ag
import nn
from benchmarks.harness import compare, workload
from benchmarks.steps import check

WORDS, CLASSES = 10_000, 5


def random_tree(rng, leaves):
    """A word, or a pair of trees."""
    if leaves == 1:
        return int(rng.integers(WORDS))
    left = int(rng.integers(1, leaves))
    return random_tree(rng, left), random_tree(rng, leaves - left)


class TreeLSTM(nn.Module):
    def __init__(self, width):
        self.words, self.out = nn.Embedding(WORDS, width), nn.Linear(width, CLASSES)
        self.leaf_gates, self.cell_gates = nn.Linear(width, 3 * width), nn.Linear(2 * width, 5 * width)

    def leaf(self, word):
        i, o, u = self.leaf_gates(self.words(word)).chunk(3)
        c = ag.sigmoid(i) * ag.tanh(u)
        return ag.sigmoid(o) * ag.tanh(c), c

    def cell(self, left, right):
        i, f, g, o, u = self.cell_gates(ag.cat([left[0], right[0]])).chunk(5)
        c = ag.sigmoid(i) * ag.tanh(u) + ag.sigmoid(f) * left[1] + ag.sigmoid(g) * right[1]
        return ag.sigmoid(o) * ag.tanh(c), c


def our_step(model, batches, wrap):
    optimizer, stream, leaf, cell = (
        nn.optim.Adam(model),
        itertools.cycle(batches),
        wrap(model.leaf),
        wrap(model.cell),
    )

    def encode(g, tree):
        if isinstance(tree, int):
            return leaf(g.constant(tree))
        return cell(encode(g, tree[0]), encode(g, tree[1]))

    def step():
        g = ag.Graph(batch=True)
        losses = [nn.cross_entropy(model.out(encode(g, tree)[0]), label) for tree, label in next(stream)]
        loss = ag.stack(losses).sum()
        g.backward(loss)
        optimizer.step()
        return loss.item()

    return step


def their_step(model, batches):
    import dynet_config

    dynet_config.set(mem=512, autobatch=1)
    import dynet as dy

    collection, n = dy.ParameterCollection(), model.words.embedding_dim
    words = collection.lookup_parameters_from_numpy(np.array(model.words.weight.value))
    leaf_gates, cell_gates, out = (
        [collection.parameters_from_numpy(np.array(param.value)) for param in (layer.bias, layer.weight)]
        for layer in (model.leaf_gates, model.cell_gates, model.out)
    )
    trainer, stream = dy.AdamTrainer(collection), itertools.cycle(batches)
    trainer.set_clip_threshold(0)

    def gates(weights, x, count):
        sums = dy.affine_transform([*weights, x])
        return [dy.pick_range(sums, k * n, (k + 1) * n) for k in range(count)]

    def encode(tree):
        if isinstance(tree, int):
            i, o, u = gates(leaf_gates, words[tree], 3)
            c = dy.cmult(dy.logistic(i), dy.tanh(u))
        else:
            left, right = encode(tree[0]), encode(tree[1])
            i, f, g, o, u = gates(cell_gates, dy.concatenate([left[0], right[0]]), 5)
            kept = dy.cmult(dy.logistic(f), left[1]) + dy.cmult(dy.logistic(g), right[1])
            c = dy.cmult(dy.logistic(i), dy.tanh(u)) + kept
        return dy.cmult(dy.logistic(o), dy.tanh(c)), c

    def step():
        dy.renew_cg()
        scores = [(dy.affine_transform([*out, encode(tree)[0]]), label) for tree, label in next(stream)]
        loss = dy.esum([dy.pickneglogsoftmax(*pair) for pair in scores])
        value = loss.value()
        loss.backward()
        trainer.update()
        return value

    step.collection = collection  # The trainer does not keep it alive.
    return step


def race(name, wrap, **targets):
    for label, width, trees, leaves in ((name, 128, 25, (8, 32)), ("  150 wide, 19 trees", 150, 19, (5, 45))):
        nn.manual_seed(0)
        model, rng = TreeLSTM(width), np.random.default_rng(0)
        batches = [
            [
                (random_tree(rng, rng.integers(*leaves, endpoint=True)), int(rng.integers(CLASSES)))
                for _ in range(trees)
            ]
            for _ in range(200)
        ]
        theirs, ours = their_step(model, batches), our_step(model, batches, wrap)
        # We count Adam's steps for each row, and DyNet for the table. So later losses drift apart a little.
        check(ours, theirs, rtol=1e-4)
        yield compare(label, ours, theirs, peer="DyNet", seconds=0.4, **targets)


@workload
def trees():
    yield from race("trees", lambda method: method)


@workload
def trees_function():
    yield from race("trees-function", ag.function, required=1.5, goal=3)
