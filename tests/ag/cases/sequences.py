from ag.ops.crf import crf_log_likelihood, viterbi
from ag.ops.recurrent import GATES, recurrence
from tests.ag.harness import Case


def recurrent(cell, reverse):
    """PyTorch has no such operator: tests/nn/test_recurrent.py compares the layers."""

    def make(rng):
        steps, batch, features, n = rng.choice([2, 9]), *rng.choice([1, 3, 5], 3)
        width, states = GATES[cell] * n, [(batch, n)] * (1 + (cell == "lstm"))
        shapes = [(steps, batch, features), (width, features), (width, n), width, width, *states]
        return rng.integers(steps + 1, size=batch), *(rng.normal(0, 0.5, shape) for shape in shapes)

    def ours(lengths, *operands):
        return recurrence(*operands, lengths=lengths, cell=cell, reverse=reverse)

    return Case(f"recurrence-{cell}", ours, None, make)


def projected(rng):
    steps, batch, features, n, p = rng.choice([2, 9]), 3, 2, 5, rng.choice([1, 4])
    shapes = [
        (steps, batch, features),
        (4 * n, features),
        (4 * n, p),
        4 * n,
        4 * n,
        (batch, p),
        (batch, n),
        (p, n),
    ]
    return rng.integers(steps + 1, size=batch), *(rng.normal(0, 0.5, shape) for shape in shapes)


def chain(rng):
    steps, batch, n = rng.integers(1, 7), rng.integers(1, 5), rng.choice([2, 5, 19])
    scores = [rng.standard_normal(shape) for shape in ((steps, batch, n), (n, n), n, n)]
    return *scores, rng.integers(n, size=(steps, batch)), rng.integers(steps + 1, size=batch)


CASES = [
    *(recurrent(cell, reverse=k % 2 == 0) for k, cell in enumerate(GATES)),
    Case("recurrence-projected", lambda n, *xs: recurrence(*xs, lengths=n, cell="lstm"), None, projected),
    Case("crf", crf_log_likelihood, None, chain),
    Case("crf-viterbi", lambda *operands: viterbi(*operands[:4], operands[5]), None, chain),
]
