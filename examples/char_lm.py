"""Trains an LSTM to predict the next character of a text, by truncated backpropagation through time.

    python examples/char_lm.py
    python examples/char_lm.py --text book.txt --store book.db --steps 5000
    python examples/char_lm.py --store book.db --steps 0 --prompt "It was "

With no file, the text is source code from Python's standard library. A character is a byte of UTF-8, so any
language needs no alphabet. The last twentieth of the text, up to 100,000 bytes, is held out.

Each thread reads the text in lanes of its own, a window at a time. The state passes from window to window as
plain arrays, so gradients stop there and memory does not grow with the steps.
"""

import argparse
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import ag
import nn
import storage
from common import cli, stdlib
from common.text import open_text

BYTES, DIM, HIDDEN, LANES, WINDOW = 256, 32, 256, 16, 64
SHORTEST_TEXT = 20 * LANES * 2  # So that each lane of the held-out part has something to predict.


class CharModel(nn.Module):
    def __init__(self) -> None:
        self.embedding = nn.Embedding(BYTES, DIM)
        self.lstm = nn.LSTM(DIM, HIDDEN)
        self.out = nn.Linear(HIDDEN, BYTES)

    def forward(self, text: ag.Node, h: ag.Node, c: ag.Node) -> tuple[ag.Node, ag.Node, ag.Node]:
        """Bytes (steps, lanes) and a state give the scores of each next byte, and the new state."""
        states, (h, c) = self.lstm(self.embedding(text), (h, c))
        return self.out(states), h, c

    def loss(self, window: ag.Node, h: ag.Node, c: ag.Node) -> tuple[ag.Node, ag.Node, ag.Node]:
        scores, h, c = self(window[:-1], h, c)
        return nn.cross_entropy(scores.flatten(0, 1), window[1:].flatten()), h, c


def fresh_state(lanes: int) -> np.ndarray:
    return np.zeros((2, 1, lanes, HIDDEN), np.float32)


def train(model: CharModel, text: np.ndarray, options: argparse.Namespace) -> None:
    step = ag.compile(model.loss)
    optimizer = nn.optim.Adam(
        model, lr=nn.optim.schedules.cosine(options.lr, options.steps), clip_grad_norm=1
    )
    bar, stop = tqdm(total=options.steps, unit="step", disable=options.quiet), threading.Event()

    def work(thread: int) -> None:
        places = np.random.default_rng([options.seed, thread]).integers(len(text), size=LANES)
        places, state = places + np.arange(WINDOW + 1)[:, None], fresh_state(LANES)
        for _ in range(thread, options.steps, options.threads):
            if stop.is_set():
                break
            loss, *state = step(text[places % len(text)], *state)
            optimizer.step()
            places += WINDOW
            bar.set_postfix(bits=f"{loss / math.log(2):.2f}", refresh=False)
            bar.update()

    start = time.perf_counter()
    with bar, threadpool_limits(1), ThreadPoolExecutor(options.threads) as pool:
        try:
            list(pool.map(work, range(options.threads)))
        finally:
            stop.set()  # After Ctrl-C or an error.
    seconds = time.perf_counter() - start
    rate = options.steps * LANES * WINDOW / seconds
    print(f"{options.steps:,} steps in {seconds:.1f} s, {rate:,.0f} characters per second")


def bits_per_character(model: CharModel, text: np.ndarray) -> float:
    measure = ag.compile(model.loss, training=False, grad=False)
    lanes, state, total = text[: len(text) // LANES * LANES].reshape(LANES, -1).T, fresh_state(LANES), 0.0
    for start in range(0, len(lanes) - 1, WINDOW):
        window = lanes[start : start + WINDOW + 1]
        loss, *state = measure(window, *state)
        total += float(loss) * (len(window) - 1)
    return total / (len(lanes) - 1) / math.log(2)


def sample(model: CharModel, options: argparse.Namespace) -> str:
    predict, rng = ag.compile(model, training=False, grad=False), np.random.default_rng(options.seed)
    text = list(options.prompt.encode(errors="surrogateescape") or b"\n")
    unread, state = text, fresh_state(1)
    for _ in range(options.length):
        scores, *state = predict(np.array(unread)[:, None], *state)
        # The largest score after Gumbel noise is a draw from the softmax.
        unread = [int(np.argmax(scores[-1, 0] + options.temperature * rng.gumbel(size=BYTES)))]
        text += unread
    return bytes(text).decode(errors="replace")


def read(path: str | None, encoding: str | None = None) -> np.ndarray:
    if path:
        with open_text(path, encoding) as file:
            text = file.read().encode()
    else:
        text = "".join(stdlib.read(paths[0]) for paths in stdlib.source_files().values()).encode()
    if len(text) < SHORTEST_TEXT:
        raise ValueError(f"{path} has {len(text)} bytes of text; training needs at least {SHORTEST_TEXT}")
    return np.frombuffer(text, np.uint8)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", metavar="FILE", help="the text to learn from")
    cli.add_encoding(parser)
    add("--store", metavar="DIR", help="where the model is kept; one that is there is trained further")
    add("--steps", type=cli.whole, default=2000, help="0 only writes a sample (default: %(default)s)")
    add("--lr", type=cli.positive, default=0.01, help="the first learning rate (default: %(default)s)")
    add("--prompt", metavar="TEXT", default="def ", help="how the sample starts (default: %(default)r)")
    add("--length", type=cli.whole, default=400, help="of the sample (default: %(default)s)")
    add("--temperature", type=cli.positive, default=0.7, help="lower is tamer (default: %(default)s)")
    add("--threads", type=cli.count, default=2, help="(default: %(default)s)")
    add("--seed", type=cli.whole, default=0, help="with one thread, it fixes the result (default: 0)")
    add("--quiet", action="store_true", help="show no progress bar")
    options = parser.parse_args()
    if not options.steps and not options.store:
        parser.error("--steps 0 needs the --store of a trained model")
    return options


def main() -> None:
    options = parse_options()
    nn.manual_seed(options.seed)
    model = CharModel()
    if not options.steps:
        with storage.Store(options.store, readonly=True) as store:
            try:
                nn.attach(model, store)
            except KeyError:
                raise ValueError(
                    f"{options.store} holds no character model; train one with --steps"
                ) from None
            return print(sample(model, options))

    text = read(options.text, options.encoding)
    seen, held_out = np.split(text, [-min(len(text) // 20, 100_000)])
    with cli.writable_store(options.store) as store:
        nn.attach(model, store)
        try:
            train(model, seen, options)
        finally:
            store.commit()  # Ctrl-C keeps what was learned.
        shares = (np.bincount(seen, minlength=BYTES) + 1) / (len(seen) + BYTES)
        print(f"held-out bits per character: {bits_per_character(model, held_out):.3f}")
        print(f"by frequency alone: {-np.log2(shares[held_out]).mean():.3f}\n")
        print(sample(model, options))


if __name__ == "__main__":
    cli.run(main)
