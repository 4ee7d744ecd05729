"""Training steps in bfloat16, against the better of PyTorch's autocast, eager and compiled."""

import functools

import ag
import nn
from ag.kernels import formats
from benchmarks.harness import Result, compare, workload
from benchmarks.steps import check, our_step, torch_step, with_state
from benchmarks.workloads import mlp, transformer


def race(name, model, their_model, batches, **targets):
    import torch

    if formats.BFLOAT16 is None:
        return Result(name, "not run: this processor has no bfloat16 instructions")

    def their_loss(x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.nn.functional.cross_entropy(their_model(x), y)

    ours = our_step(model, lambda x, y: nn.cross_entropy(model(x), y), batches, precision="bfloat16")
    start, results = model.state_dict(), []
    for peer, prepare in (
        ("autocast", lambda loss: loss),
        ("compiled autocast", functools.partial(torch.compile, dynamic=False)),
    ):
        theirs = torch_step(with_state(their_model, start), prepare(their_loss), batches)
        if not results:
            check(ours, theirs, 2e-2)
        results.append(compare(name, ours, theirs, peer=peer, **targets))
    return min(results, key=lambda result: result.ratio)


@workload
def transformer_bfloat16():
    import torch

    for name, (width, batch, length) in (
        ("transformer-bfloat16", transformer.SHAPE),
        ("  144 wide, 11 x 60", (144, 11, 60)),
    ):
        nn.manual_seed(0)
        mask = transformer.causal_mask(length)
        ours = transformer.build(nn, ag, width, length, mask)
        theirs = transformer.build(torch.nn, torch.nn.functional, width, length, torch.from_numpy(mask))
        yield race(name, ours, theirs, transformer.make_batches(batch, length), required=1.3, goal=2)


@workload
def mlp_large_bfloat16():
    import torch

    for name, sizes, batch in (
        ("mlp-large-bfloat16", (1024, 1024, 1024, 10), 256),
        ("  1000-1100-900-12, 250", (1000, 1100, 900, 12), 250),
    ):
        nn.manual_seed(0)
        models = mlp.layers(nn, sizes), mlp.layers(torch.nn, sizes)
        yield race(name, *models, mlp.make_batches(sizes, batch), required=1.1, goal=1.4)
