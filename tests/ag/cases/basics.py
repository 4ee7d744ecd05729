import numpy as np

import ag
from tests.ag.harness import Case, normal, positive


def same(name, function, make):
    """For what is spelled alike on nodes and tensors."""
    return Case(name, function, lambda torch, *tensors: function(*tensors), make)


CASES = [
    same("add", lambda x, y: x + y, normal("a b c", "a b c")),
    same("add-broadcast", lambda x, y: x + y, normal("a 1 c d", "b 1 d")),
    same("add-integers", lambda x, y: x * 2 + y, lambda rng: rng.integers(-9, 9, (2, 5))),
    same(
        "add-alpha",
        lambda x, y: (x.add(y, alpha=2), x.sub(y, alpha=0.5), x.add(0.1, alpha=3)),
        normal("3 b", "3 b"),
    ),
    same("sub", lambda x, y: 1.5 - (x - y), normal("3 b", "3 b")),
    same("mul", lambda x, y: x * y, normal("a b", "a 1")),
    same("mul-itself", lambda x: x * x + x, normal("a b")),
    same("mul-0d", lambda x, y: x * y, normal("", "")),
    same("div", lambda x, y: x / y, positive("a 4", "4")),
    same("neg", lambda x: -x, normal("a")),
    same("detach", lambda x: x.detach() * x, normal("a")),
    same(
        "sum", lambda x: (x.sum(), x.sum(1), x.sum((0, -1), keepdim=True), x.sum([0, 2])), normal("a b c d")
    ),
    same("sum-integers", lambda x: (x.sum(0), x.sum()), lambda rng: [rng.integers(-9, 9, (3, 4))]),
    same("mean", lambda x: (x.mean(), x.mean(-1), x.mean((0, 1), keepdim=True)), normal("a b c")),
    same("sum-empty", lambda x: (x.sum(0), x.sum(1)), normal("0 a")),
    same("matmul", lambda x, y: x @ y, normal("m k", "k n")),
    same("matmul-vectors", lambda v, x: (v @ v, v @ x, x @ v), normal("k", "k k")),
    same("matmul-batched", lambda x, y: x @ y, normal("a 1 m k", "b k n")),
    same("matmul-tall", lambda x, y, v: (x @ y, x @ v), normal("a m k", "k n", "k")),
    same("matmul-empty", lambda x, y: (x @ y, y @ x), normal("a 0", "0 a")),
    Case(
        "cast",
        lambda x: (x * 3).to(np.int64).to(np.float64),
        lambda t, x: (x * 3).long().double(),
        normal("a"),
    ),
    Case("exp", ag.exp, lambda t, x: t.exp(x), normal("a b")),
    Case("log", ag.log, lambda t, x: t.log(x), positive("a b")),
    Case("relu", ag.relu, lambda t, x: t.relu(x), normal("a b")),
    Case("tanh", ag.tanh, lambda t, x: t.tanh(x), normal("a b")),
    Case("sigmoid", ag.sigmoid, lambda t, x: t.sigmoid(x), normal("a b")),
    Case("linear", ag.linear, lambda t, *xs: t.nn.functional.linear(*xs), normal("a b k", "n k", "n")),
    Case("linear-one-row", ag.linear, lambda t, *xs: t.nn.functional.linear(*xs), normal("k", "n k")),
    Case("dropout", lambda x: ag.dropout(x, 0.3), None, normal("a b")),
]
