"""Trains a small GPT on the characters of a text, or loads GPT-2's weights, and writes with a key-value cache.

    python examples/gpt.py
    python examples/gpt.py --text book.txt --steps 5000 --prompt "It was "
    python examples/gpt.py --pretrained --prompt "The best thing about a small library is"

With no file, the text is source code from Python's standard library. A character is a byte of UTF-8. The last
twentieth of the text, up to 100,000 bytes, is held out.

--pretrained downloads distilgpt2, which is 350 MB, and needs `pip install "threadgrad[pretrained]"` but no PyTorch.
That model is by Hugging Face, under the Apache 2.0 licence.
"""

import argparse
import itertools
import math
import time
from collections.abc import Iterator, Sequence

import numpy as np
from char_lm import BYTES, read
from tqdm import trange

import ag
import nn
from common import cli

MODEL = "distilbert/distilgpt2"
CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 64, 96, 4, 3, 16

Past = tuple[ag.Node, ag.Node, ag.Node]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: ag.Node, past: Past | None = None) -> tuple[ag.Node, ag.Node, ag.Node]:
        """The result, the keys and the values, all (..., length, width)."""
        q, k, v = self.qkv(self.first_norm(x)).chunk(3, -1)
        mixed = ag.scaled_dot_product_attention(q, k, v, is_causal=True, num_heads=self.heads, past=past)
        x = x + self.out(mixed)
        return x + self.down(ag.gelu(self.up(self.second_norm(x)), approximate="tanh")), k, v


class GPT(nn.Module):
    """GPT-2 (Radford et al., 2019). The tokens' embeddings also give their scores."""

    def __init__(self, vocabulary: int, context: int, width: int, heads: int, layers: int) -> None:
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        for embedding in (self.tokens, self.positions):
            embedding.weight.update(lambda rows: rows * width**-0.5)
        self.blocks = [Block(width, heads) for _ in range(layers)]
        self.norm = nn.LayerNorm(width)

    def loss(self, windows: ag.Node) -> ag.Node:
        """Of predicting each token of (batch, length) from those before it."""
        x = self.tokens(windows[:, :-1]) + self.positions(
            windows.graph.constant(np.arange(windows.shape[1] - 1))
        )
        for block in self.blocks:
            x, _, _ = block(x)
        scores = ag.linear(self.norm(x), self.tokens.weight)
        return nn.cross_entropy(scores.flatten(0, 1), windows[:, 1:].flatten())

    def new_cache(self) -> np.ndarray:
        """Room for the keys and the values of each block."""
        return np.zeros((len(self.blocks), 2, *self.positions.weight.shape), np.float32)

    def decode(self, tokens: ag.Node, cache: ag.Node, length: ag.Node) -> tuple[ag.Node, ag.Node]:
        """Reads tokens that follow `length` cached ones. Gives the next one's scores, and what to add to the cache."""
        x, added = (
            self.tokens(tokens) + self.positions(length + ag.arange(tokens.shape[0], device=tokens.device)),
            [],
        )
        for i, block in enumerate(self.blocks):
            x, k, v = block(x, (cache[i, 0], cache[i, 1], length))
            added.append(ag.stack([k, v]))
        return ag.linear(self.norm(x[-1]), self.tokens.weight), ag.stack(added)


def generate(model: GPT, prompt: Sequence[int], temperature: float = 0.0, seed: int = 0) -> Iterator[int]:
    """The tokens after the prompt, without end. At a temperature of 0, each is the likeliest."""
    decode, rng = ag.compile(model.decode, training=False, grad=False), np.random.default_rng(seed)
    cache, length, text = model.new_cache(), 0, list(prompt)
    context = cache.shape[2]
    unread = text[-context:]
    while True:
        scores, added = decode(unread, cache, length)
        cache[:, :, length : length + len(unread)] = added
        length += len(unread)
        if temperature:  # The largest score after Gumbel noise is a draw from the softmax.
            scores = scores + temperature * rng.gumbel(size=len(scores))
        text.append(int(scores.argmax()))
        yield text[-1]
        # Keys depend on their positions, so a full cache starts again from the last half of the context.
        unread, length = (text[-1:], length) if length < context else (text[-context // 2 :], 0)


def train(model: GPT, text: np.ndarray, options: argparse.Namespace) -> None:
    step, rng, schedules = ag.compile(model.loss), np.random.default_rng(options.seed), nn.optim.schedules
    lr = schedules.warm_up(options.steps // 20 + 1, schedules.cosine(options.lr, options.steps))
    optimizer = nn.optim.AdamW(model, lr=lr, betas=(0.9, 0.99), clip_grad_norm=1)
    start = time.perf_counter()
    with trange(options.steps, unit="step", disable=options.quiet) as bar:
        for _ in bar:
            loss = step(text[rng.integers(len(text) - CONTEXT, size=(BATCH, 1)) + np.arange(CONTEXT + 1)])
            optimizer.step()
            bar.set_postfix(bits=f"{loss / math.log(2):.2f}", refresh=False)
    seconds = time.perf_counter() - start
    rate = options.steps * BATCH * CONTEXT / seconds
    print(f"{options.steps:,} steps in {seconds:.1f} s, {rate:,.0f} characters per second")


def bits_per_character(model: GPT, text: np.ndarray) -> float:
    """In windows that follow each other, so a character has half of the context on average."""
    measure, length = ag.compile(model.loss, training=False, grad=False), min(CONTEXT, len(text) - 1)
    windows = np.lib.stride_tricks.sliding_window_view(text, length + 1)[::length]
    batches = [windows[i : i + BATCH] for i in range(0, len(windows), BATCH)]
    return sum(float(measure(batch)) * len(batch) for batch in batches) / len(windows) / math.log(2)


def write_with_gpt2(options: argparse.Namespace) -> None:
    model = nn.pretrained.Generator(options.pretrained, progress=not options.quiet)
    rules = {"temperature": options.temperature, "top_k": 0} if options.temperature else {"do_sample": False}
    print(options.prompt + model.generate([options.prompt], options.length, seed=options.seed, **rules)[0])


def train_and_write(options: argparse.Namespace) -> None:
    text = read(options.text, options.encoding)
    seen, held_out = np.split(text, [-min(len(text) // 20, 100_000)])
    model = GPT(BYTES, CONTEXT, WIDTH, HEADS, LAYERS)
    train(model, seen, options)
    shares = (np.bincount(seen, minlength=BYTES) + 1) / (len(seen) + BYTES)
    print(f"held-out bits per character: {bits_per_character(model, held_out):.3f}")
    print(f"by frequency alone: {-np.log2(shares[held_out]).mean():.3f}\n")
    prompt = options.prompt.encode(errors="surrogateescape") or b"\n"
    tokens = itertools.islice(generate(model, prompt, options.temperature, options.seed), options.length)
    print((prompt + bytes(tokens)).decode(errors="replace"))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, source = parser.add_argument, parser.add_mutually_exclusive_group()
    source.add_argument("--text", metavar="FILE", help="the text to learn from")
    source.add_argument(
        "--pretrained", nargs="?", const=MODEL, metavar="MODEL",
        help="train nothing, and use a GPT-2 model on the hub or in a folder (default: %(const)s)",
    )  # fmt: skip
    cli.add_encoding(parser)
    add("--steps", type=cli.count, default=1200, help="(default: %(default)s)")
    add("--lr", type=cli.positive, default=0.005, help="the highest learning rate (default: %(default)s)")
    add("--prompt", metavar="TEXT", default="", help="how the sample starts")
    add("--length", type=cli.whole, default=200, help="of the sample, in tokens (default: %(default)s)")
    add("--temperature", type=cli.positive, default=0.7, help="lower is tamer (default: %(default)s)")
    add("--greedy", dest="temperature", action="store_const", const=0.0, help="take each likeliest token")
    add("--threads", type=cli.count, default=ag.get_num_threads(), help="(default: %(default)s)")
    add("--seed", type=cli.whole, default=0, help="it fixes the result, with any threads (default: 0)")
    add("--quiet", action="store_true", help="show no progress bar")
    options = parser.parse_args()
    ag.set_num_threads(options.threads)
    nn.manual_seed(options.seed)
    try:
        (write_with_gpt2 if options.pretrained else train_and_write)(options)
    except ModuleNotFoundError as error:
        parser.error(f'{error}; install it with: pip install "threadgrad[pretrained]"')


if __name__ == "__main__":
    cli.run(main)
