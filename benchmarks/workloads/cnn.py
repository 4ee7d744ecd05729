"""Training steps of small convolutional networks; attention and layer norm by themselves."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

import ag
import nn
from benchmarks.harness import Result, compare, workload
from benchmarks.steps import check, our_step, torch_step


def _plain(channels: tuple[int, int, int], size: int, library):
    layers = []
    for before, after in itertools.pairwise(channels):
        layers += library.Conv2d(before, after, 3, padding=1), library.ReLU(), library.MaxPool2d(2)
    return library.Sequential(*layers, library.Flatten(), library.Linear(channels[-1] * (size // 4) ** 2, 10))


def _separable(channels: int, library):
    """Three blocks as in MobileNet: a filter for each channel, and then a 1x1 convolution."""
    layers = []
    for stride in (1, 2, 1):
        layers += library.Conv2d(channels, channels, 3, stride, padding=1, groups=channels), library.ReLU()
        layers += library.Conv2d(channels, channels, 1), library.ReLU()
    head = library.AdaptiveAvgPool2d(1), library.Flatten(), library.Linear(channels, 10)
    return library.Sequential(*layers, *head)


def _training(name: str, network, shape: tuple[int, ...], **targets: float) -> Iterator[Result]:
    import torch

    rng = np.random.default_rng(0)
    batches = [(rng.standard_normal(shape, np.float32), rng.integers(10, size=shape[0])) for _ in range(32)]

    # Which memory format is PyTorch's best depends on the processor, so both are timed.
    for layout, memory_format in (("", torch.contiguous_format), (", channels last", torch.channels_last)):
        torch.manual_seed(0)
        peer = network(torch.nn).to(memory_format=memory_format)
        model = network(nn)
        model.load_state_dict({key: value.numpy() for key, value in peer.state_dict().items()})
        tensors = [(torch.tensor(x).to(memory_format=memory_format), torch.tensor(y)) for x, y in batches]
        ours = our_step(model, partial(_loss, nn, model), batches)
        theirs = torch_step(peer, partial(_loss, torch.nn.functional, peer), tensors)
        check(ours, theirs, 1e-3)
        yield compare(name, ours, theirs, peer=f"PyTorch{layout}", **targets)


def _loss(functions, model, x, y):
    return functions.cross_entropy(model(x), y)


@workload
def cnn() -> Iterator[Result]:
    yield from _training("cnn", partial(_plain, (1, 16, 32), 28), (64, 1, 28, 28), required=0.7, goal=1.2)
    yield from _training("cnn 3-20-50, 36x36 x 24", partial(_plain, (3, 20, 50), 36), (24, 3, 36, 36))


@workload
def separable() -> Iterator[Result]:
    yield from _training("separable", partial(_separable, 96), (8, 96, 28, 28))
    yield from _training("separable 50, 36x36 x 7", partial(_separable, 50), (7, 50, 36, 36))


def _in_turn(operator, x, *others):
    """Twelve calls in a row, as inside a model, so that passing arrays in and out does not dominate."""
    for _ in range(12):
        x = operator(x, *others)
    return x


@workload
def attention() -> Iterator[Result]:
    """Inference on 16 x 32 tokens, 384 wide, in 12 heads, with a padding mask."""
    import torch

    def their_attention(q, k, v, mask):
        heads = (x.unflatten(-1, (12, 32)).transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)

    def timed(name, our_operator, their_operator, arrays):
        compiled = ag.compile(partial(_in_turn, our_operator), grad=False)
        ours, theirs = (
            partial(compiled, *arrays),
            partial(_in_turn, their_operator, *map(torch.tensor, arrays)),
        )
        with torch.inference_mode():
            np.testing.assert_allclose(ours(), theirs().numpy(), atol=1e-3)
            return compare(f"{name} x 12", ours, theirs, peer="PyTorch")

    rng = np.random.default_rng(0)
    arrays = [*rng.standard_normal((3, 16, 32, 384), np.float32), rng.random((16, 1, 1, 32)) < 0.8]
    yield timed("attention", partial(ag.scaled_dot_product_attention, num_heads=12), their_attention, arrays)
    yield timed("layer-norm", nn.LayerNorm(384), torch.nn.LayerNorm(384), arrays[:1])
