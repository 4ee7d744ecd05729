"""PyTorch has other streams, so tests/ag/test_sampling.py checks the distributions."""

import ag
from tests.ag.cases.basics import same
from tests.ag.harness import Case, normal, positive


def constructed(library, x):
    here = {"dtype": x.dtype, "device": x.device}
    return (
        *(library.zeros_like(x), library.ones_like(x), library.full_like(x, 0.1)),
        *(library.zeros(2, 3, **here), library.ones((), **here), library.full([2], 0.1, **here)),
        *(library.zeros(size=(2, 3), **here), library.ones(size=[1], **here), x.new_ones(size=(2,))),
        *(library.arange(3, device=x.device), library.arange(1, -0.3, -0.1, **here)),
        library.tensor([[0.1], [2]], **here),
    )


CASES = [
    Case("constructors", lambda x: constructed(ag, x), constructed, normal("a b")),
    same(
        "new",
        lambda x: (x.new_zeros(2, 0), x.new_ones(x.shape), x.new_full((2,), 0.1), x.new_tensor([1, 2])),
        normal("a"),
    ),
    Case(
        "rand",
        lambda x: (x * ag.rand_like(x), x * ag.randn_like(x), ag.randint_like(x, 5)),
        None,
        normal("a"),
    ),
    Case("normal-detached", lambda x: ag.normal(x, x), None, positive("a")),
    Case("bernoulli", lambda x: x * x.bernoulli(), None, lambda rng: [rng.uniform(0.1, 0.9, 7)]),
    Case("multinomial", lambda x: (x.multinomial(3), x.multinomial(9, True)), None, positive("a 5")),
]
