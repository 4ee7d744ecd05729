"""Greedy decoding of 20 tokens with a key-value cache, by the GPT of examples/gpt.py and its twin in PyTorch.

Each side first reads a prompt of 900 tokens into a cache of its own, which is not timed. A round then times 20 times:
the call for one token, writing its keys and values into the cache, and choosing the next token. Every round has a new
compiled function that has only decoded one token, at the start of a text. So it has not met this context, and any
recording that the 20 tokens cause is counted. The last row also counts the function's first recording.

PyTorch has a preallocated cache with each head's keys together, `scaled_dot_product_attention`, inference mode, and
plain functions in place of modules.
"""

import functools
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import ag
import nn
from benchmarks.harness import duration, judge, workload

TOKENS, ROUNDS, VOCABULARY, CAPACITY = 20, 61, 256, 1024


def our_side(model, prompt, recorded):
    """Gives a function that prepares a round, and returns what is to be timed."""
    cache, start = model.new_cache(), len(prompt) - 1
    cache[:, :, :start] = ag.compile(model.decode, training=False, grad=False)(prompt[:-1], cache, 0)[1]

    def run(decode):
        tokens = [prompt[-1]]
        for length in range(start, start + TOKENS):
            scores, cache[:, :, length : length + 1] = decode(np.array(tokens[-1:]), cache, length)
            tokens.append(scores.argmax())
        return tokens, scores

    def prepare():
        decode = ag.compile(model.decode, training=False, grad=False)
        if recorded:
            decode(prompt[:1], cache, 0)
        return functools.partial(run, decode)

    return prepare


def their_side(model, prompt):
    import torch
    from torch.nn import functional

    def weights(*layers):
        return [(torch.tensor(layer.weight.value), torch.tensor(layer.bias.value)) for layer in layers]

    blocks = [weights(b.first_norm, b.qkv, b.out, b.second_norm, b.up, b.down) for b in model.blocks]
    table, positions = (torch.tensor(layer.weight.value) for layer in (model.tokens, model.positions))
    (norm,), width, heads, start = weights(model.norm), table.shape[1], model.blocks[0].heads, len(prompt) - 1
    caches = [torch.zeros(2, 1, heads, CAPACITY, width // heads) for _ in blocks]

    def decode(x, length):
        n, end = len(x), length + len(x)
        x = x + positions[length:end]
        for (first_norm, qkv, out, second_norm, up, down), cache in zip(blocks, caches, strict=True):
            parts = functional.linear(functional.layer_norm(x, (width,), *first_norm), *qkv)
            parts = parts.view(1, n, 3, heads, -1).permute(2, 0, 3, 1, 4)
            cache[:, :, :, length:end] = parts[1:]
            mixed = functional.scaled_dot_product_attention(
                parts[0], *cache[:, :, :, :end].unbind(), is_causal=n > 1
            )
            x = x + functional.linear(mixed.transpose(1, 2).reshape(n, width), *out)
            hidden = functional.linear(functional.layer_norm(x, (width,), *second_norm), *up)
            x = x + functional.linear(functional.gelu(hidden, approximate="tanh"), *down)
        return table @ functional.layer_norm(x[-1], (width,), *norm)

    @torch.inference_mode()
    def run():
        tokens = [int(prompt[-1])]
        for length in range(start, start + TOKENS):
            scores = decode(table[tokens[-1] : tokens[-1] + 1], length)
            tokens.append(int(scores.argmax()))
        return tokens, scores.numpy()

    with torch.inference_mode():
        decode(table[prompt[:-1]], 0)
    return run


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def race(name, width, heads, layers, context, recorded=True, **targets):
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    import gpt

    nn.manual_seed(0)
    model = gpt.GPT(VOCABULARY, CAPACITY, width, heads, layers)
    prompt = np.random.default_rng(0).integers(VOCABULARY, size=context + 1)
    prepare, theirs = our_side(model, prompt, recorded), their_side(model, prompt)
    (our_tokens, our_scores), (their_tokens, their_scores) = prepare()(), theirs()
    np.testing.assert_array_equal(our_tokens, their_tokens)
    np.testing.assert_allclose(our_scores, their_scores, atol=1e-4)
    times = [(seconds(prepare()), seconds(theirs)) for _ in range(ROUNDS)]
    our, their = (duration(statistics.median(side)) for side in zip(*times, strict=True))
    return judge(name, [b / a for a, b in times], f"{our}; PyTorch {their}", **targets)


@workload
def decode():
    yield race("decode", 128, 4, 4, 900, required=1.1, goal=2)
    yield race("  192 wide, from 777", 192, 3, 3, 777, required=1.1, goal=2)
    yield race("  with the first recording", 128, 4, 4, 900, recorded=False)
