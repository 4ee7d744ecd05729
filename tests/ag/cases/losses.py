from ag.ops.cross_entropy import cross_entropy
from tests.ag.harness import Case


def labelled(rng):
    rows, classes = rng.integers(3, 20, 2)
    labels = rng.integers(classes, size=rows)
    labels[0] = -100
    return rng.standard_normal((rows, classes)), labels


CASES = [
    Case("cross_entropy", cross_entropy, lambda t, *xs: t.nn.functional.cross_entropy(*xs), labelled),
]
