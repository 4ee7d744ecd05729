"""Trains a Tree-LSTM to evaluate nested operations on lists, such as [MAX 2 9 [MIN 4 7] 0], which is 9.

    python examples/tree_lstm.py
    python examples/tree_lstm.py --depth 5 --steps 10000 --show "[SM 8 [MED 1 5 9] [MAX 3 4]]"

The task follows ListOps (Nangia and Bowman, 2018), with smaller expressions that this program generates. MED is the
median, rounded down, and SM the sum modulo 10. Every expression has a tree of its own, and the model is written for
one tree. `Graph(batch=True)` finds the work that the trees have in common, and `ag.function` saves Python's time.
"""

import argparse
import random
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tqdm import trange

import ag
import nn
from common import cli

OPERATIONS: dict[str, Callable[[list[int]], int]] = {
    "MAX": max,
    "MIN": min,
    "MED": lambda values: int(statistics.median(values)),
    "SM": lambda values: sum(values) % 10,
}
END = "]"
TOKENS = {token: key for key, token in enumerate([*range(10), *OPERATIONS, END])}
WIDTH, BATCH, HELD_OUT = 64, 32, 2000

Expression: TypeAlias = int | tuple[str, tuple["Expression", ...]]
State = tuple[ag.Node, ag.Node]


def generate(rng: random.Random, depth: int) -> Expression:
    """An operation on two to five arguments. Down to `depth`, a quarter of them are operations too."""
    nested = (depth > 1 and rng.random() < 0.25 for _ in range(rng.randint(2, 5)))
    return rng.choice(list(OPERATIONS)), tuple(
        generate(rng, depth - 1) if x else rng.randrange(10) for x in nested
    )


def evaluate(expression: Expression) -> int:
    if isinstance(expression, int):
        return expression
    return OPERATIONS[expression[0]]([evaluate(argument) for argument in expression[1]])


def parse(text: str) -> Expression:
    def read(token: str, tokens: Iterator[str]) -> Expression:
        if re.fullmatch("[0-9]", token):
            return int(token)
        name, items = next(tokens, "").upper(), iter(lambda: next(tokens, ""), END)
        if token == "[" and name in OPERATIONS and (arguments := tuple(read(x, tokens) for x in items)):
            return name, arguments
        raise argparse.ArgumentTypeError(f"expected digits and lists such as [MAX 2 [MIN 4 7]], got {text!r}")

    tokens = iter(re.findall(r"\w+|\S", text))
    expression = read(next(tokens, ""), tokens)
    if rest := " ".join(tokens):
        raise argparse.ArgumentTypeError(f"{rest!r} follows the end of the expression")
    return expression


class TreeLSTM(nn.Module):
    """The binary Tree-LSTM of Tai, Socher and Manning (2015). A list is the tree (((MAX 2) 9) ])."""

    def __init__(self, width: int) -> None:
        self.tokens, self.gates = nn.Embedding(len(TOKENS), 2 * width), nn.Linear(2 * width, 5 * width)
        self.out = nn.Linear(width, 10)

    @ag.function
    def leaf(self, token: ag.Node) -> State:
        h, c = self.tokens(token).chunk(2)
        return h, c

    @ag.function
    def cell(self, left: State, right: State) -> State:
        new, admit, keep_left, keep_right, show = self.gates(ag.cat([left[0], right[0]])).chunk(5)
        c = admit.sigmoid() * new.tanh() + keep_left.sigmoid() * left[1] + keep_right.sigmoid() * right[1]
        return show.sigmoid() * c.tanh(), c

    def encode(self, g: ag.Graph, expression: Expression) -> State:
        if isinstance(expression, int):
            return self.leaf(g.constant(TOKENS[expression]))
        name, arguments = expression
        state = self.leaf(g.constant(TOKENS[name]))
        for argument in arguments:
            state = self.cell(state, self.encode(g, argument))
        return self.cell(state, self.leaf(g.constant(TOKENS[END])))

    def forward(self, g: ag.Graph, expressions: list[Expression]) -> ag.Node:
        """The scores of the ten answers to each."""
        return ag.stack([self.out(self.encode(g, expression)[0]) for expression in expressions])


def train(model: TreeLSTM, expressions: Iterator[Expression], options: argparse.Namespace) -> None:
    lr = nn.optim.schedules.cosine(options.lr, options.steps)
    optimizer, start = nn.optim.Adam(model, lr=lr, clip_grad_norm=1), time.perf_counter()
    with trange(options.steps, unit="step", disable=options.quiet) as bar:
        for _ in bar:
            g, batch = ag.Graph(batch=True), [next(expressions) for _ in range(BATCH)]
            loss = nn.cross_entropy(model(g, batch), [evaluate(expression) for expression in batch])
            g.backward(loss)
            optimizer.step()
            bar.set_postfix(loss=f"{loss:.2f}", refresh=False)
    seconds = time.perf_counter() - start
    print(
        f"{options.steps:,} steps in {seconds:.1f} s, {options.steps * BATCH / seconds:,.0f} trees per second"
    )


def predict(model: TreeLSTM, expressions: list[Expression]) -> list[int]:
    batches = (expressions[i : i + BATCH] for i in range(0, len(expressions), BATCH))
    scores = (model(ag.Graph(batch=True, training=False, grad=False), batch) for batch in batches)
    return [answer for each in scores for answer in each.argmax(1).value.tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--steps", type=cli.count, default=4000, help="(default: %(default)s)")
    add(
        "--depth",
        type=cli.count,
        default=3,
        choices=range(1, 11),
        metavar="1..10",
        help="of nesting (default: 3)",
    )
    add("--lr", type=cli.positive, default=0.01, help="the highest learning rate (default: %(default)s)")
    add(
        "--show",
        type=parse,
        metavar="EXPRESSION",
        default="[MAX 2 9 [MIN 4 7] 0]",
        help="one to answer at the end",
    )
    add("--seed", type=cli.whole, default=0, help="(default: %(default)s)")
    add("--quiet", action="store_true", help="show no progress bar")
    options = parser.parse_args()
    nn.manual_seed(options.seed)
    model, rng = TreeLSTM(WIDTH), random.Random(options.seed)
    expressions = iter(lambda: generate(rng, options.depth), None)
    # Short expressions are few, and training must not lose them all. So only long ones are held out.
    is_long = (x for x in expressions if len(re.findall("[0-9]", str(x))) >= 5)
    held_out = dict.fromkeys(next(is_long) for _ in range(HELD_OUT))
    train(model, (x for x in expressions if x not in held_out), options)

    answers = [evaluate(expression) for expression in held_out]
    is_right = [x == y for x, y in zip(predict(model, list(held_out)), answers, strict=True)]
    without_sums = [right for right, x in zip(is_right, held_out, strict=True) if "SM" not in str(x)]
    print(f"held-out accuracy: {statistics.mean(is_right):.3f} on {len(answers):,} of five digits or more")
    print(f"without SM: {statistics.mean(without_sums):.3f} on {len(without_sums):,}")
    print(f"by the commonest answer: {max(Counter(answers).values()) / len(answers):.3f}")
    print(f"answer to --show: {predict(model, [options.show])[0]} (true: {evaluate(options.show)})")


if __name__ == "__main__":
    cli.run(main)
