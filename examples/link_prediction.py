"""Finds missing facts in a knowledge graph with ComplEx (Trouillon et al., 2016), with its entities on disk.

    python examples/link_prediction.py
    python examples/link_prediction.py train.txt --valid valid.txt --test test.txt --store graph.db
    python examples/link_prediction.py train.txt --store graph.db --predict 02084071 _hypernym

A file has a line `head relation tail` for each fact, with tabs, commas or the like between them, and may be
compressed, up to 256 MiB unpacked. It needs no header. With no file, the facts are made up. Without --valid and
--test, a tenth of the facts is held out to test.

Each held-out fact is asked for from both of its ends, and ranked among all entities but the other known answers.
Ties count as the mean over their orders. A rank past 100 counts as 0, and so does an entity that training never saw.
The same command resumes a run that was stopped.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

import ag
import nn
import storage
from common import cli, files
from common.triples import Triple, made_up_triples, read_triples

DEPTH = 100
Answers = dict[tuple[str, str], list[str]]  # The known tails of a head and a relation.


class ComplEx(nn.Module):
    """A row is complex numbers: the real parts, and then the imaginary ones. A fact scores Re(h r conj(t))."""

    def __init__(self, store: storage.Store, rank: int) -> None:
        self.entities, self.relations = (
            nn.StoredEmbedding(store.table(name, 2 * rank, key_type="str", init="normal", init_scale=1e-3))
            for name in ("entities", "relations")
        )

    def forward(self, heads: ag.Node, relations: ag.Node) -> ag.Node:
        """Queries, whose dot product with a tail's row is the fact's score."""
        return product(self.entities(heads), self.relations(relations))

    def best_tails(self, queries: list[tuple[str, str]], k: int, exclude: list[list[str]]) -> tuple:
        g = ag.Graph(training=False, grad=False)
        vectors = self(*(g.constant(list(column)) for column in zip(*queries, strict=True))).value
        return self.entities.table.search(vectors, k, metric="dot", exclude=exclude)


def product(x: ag.Node, y: ag.Node) -> ag.Node:
    (a, b), (c, d) = x.chunk(2, 1), y.chunk(2, 1)
    return ag.cat([a * c - b * d, a * d + b * c], 1)


def cubed_moduli(x: ag.Node) -> ag.Node:
    """The penalty N3 (Lacroix et al., 2018). The root of 0 would have no gradient."""
    real, imaginary = (x * x).chunk(2, 1)
    squares = real + imaginary
    return (squares * ag.sqrt(squares + 1e-20)).sum(1)


def both_ways(triples: list[Triple]) -> list[Triple]:
    """Each relation gets an inverse with a row of its own, so that only tails need to be predicted."""
    return [(h, f">{r}", t) for h, r, t in triples] + [(t, f"<{r}", h) for h, r, t in triples]


def train(store: storage.Store, triples: list[Triple], options: argparse.Namespace) -> ComplEx:
    model, columns = ComplEx(store, options.rank), np.array(both_ways(triples), object).T
    entities = np.array(sorted(set(columns[0])), object)
    facts = nn.Batches(*columns, batch_size=min(512, max(8, len(triples) // 32)), seed=options.seed)

    def batches(epoch: int) -> Iterator[tuple[np.ndarray, ...]]:
        rng = np.random.default_rng([options.seed, epoch])
        for batch in facts(epoch):
            yield rng.choice(entities, min(options.negatives, len(entities)), replace=False), *batch

    def loss(negatives: ag.Node, heads: ag.Node, relations: ag.Node, tails: ag.Node) -> ag.Node:
        """A softmax over the true tail and some random entities, which the whole batch shares."""
        head, relation, tail = model.entities(heads), model.relations(relations), model.entities(tails)
        query = product(head, relation)
        margin = ag.logsumexp(ag.linear(query, model.entities(negatives)), 1) - (query * tail).sum(1)
        return (ag.softplus(margin) + options.penalty * sum(map(cubed_moduli, (head, relation, tail)))).mean()

    optimizer = nn.optim.Adagrad(model, lr=options.lr)
    trainer = nn.Trainer(model, loss, optimizer, store=store, **cli.training(options, *columns))
    cli.report(trainer.fit(batches, options.epochs), "queries")
    return model


def measure(name: str, model: ComplEx, triples: list[Triple], known: Answers, trained: list[Triple]) -> None:
    asked = both_ways(triples)
    tails, others = [t for _, _, t in asked], [[x for x in known[h, r] if x != t] for h, r, t in asked]
    ranked, scores = model.best_tails([(h, r) for h, r, _ in asked], DEPTH, others)
    print(f"{name} MRR: {nn.mrr_at_k(tails, ranked, DEPTH, scores=scores):.4f}")
    for k in (1, 10):
        print(f"{name} Hits@{k}: {nn.recall_at_k(tails, ranked, k, scores=scores):.4f}")

    counts = defaultdict(Counter)
    for _, r, t in both_ways(trained):
        counts[r][t] += 1
    usual = defaultdict(list, {r: [t for t, _ in found.most_common()] for r, found in counts.items()})
    guesses = [
        [t for t in usual[r][: DEPTH + len(skip)] if t not in skip]
        for (_, r, _), skip in zip(asked, map(set, others), strict=True)
    ]
    print(f"baseline MRR: {nn.mrr_at_k(tails, guesses, DEPTH):.4f} for each relation's most frequent tails")


def read_all(options: argparse.Namespace) -> tuple[list[Triple], dict[str, list[Triple]]]:
    """The facts to train on, and the held-out sets by name."""
    triples = (
        read_triples(options.triples, **cli.csv_options(options)) if options.triples else made_up_triples()
    )
    paths = {"validation": options.valid, "test": options.test}
    held_out = {name: read_triples(path, **cli.csv_options(options)) for name, path in paths.items() if path}
    for name, facts in held_out.items():
        if leaked := set(facts).intersection(triples):
            print(
                f"{len(leaked):,} of the {name} facts are also in {options.triples}, and are not trained on"
            )
            triples = [fact for fact in triples if fact not in leaked]
    if not triples:
        raise ValueError("every fact is held out, so none is left to train on")
    if held_out or len(triples) < 10:
        return triples, held_out
    triples = [triples[k] for k in np.random.default_rng(0).permutation(len(triples))]
    return triples[len(triples) // 10 :], {"test": triples[: len(triples) // 10]}


def parse_options() -> argparse.Namespace:
    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    add("triples", nargs="?", help="the facts to learn from")
    add("--valid", metavar="FILE", help="facts to choose settings by")
    add("--test", metavar="FILE", help="facts to measure on")
    add(
        "--predict",
        nargs=2,
        metavar=("HEAD", "RELATION"),
        type=files.name,
        help="print the ten best new tails",
    )
    cli.add_csv_options(parser)
    add("--rank", type=cli.count, default=100, help="the complex numbers in a row (default: 100)")
    add("--negatives", type=cli.count, default=1024, help="random entities for each batch (default: 1024)")
    add("--penalty", type=cli.positive, default=0.1, help="on the size of rows (default: 0.1)")
    add("--epochs", type=cli.count, default=8, help="(default: 8)")
    add("--lr", type=cli.positive, default=0.2, help="(default: 0.2)")
    options = parser.parse_args()
    if (options.valid or options.test) and not options.triples:
        parser.error("--valid and --test need a file of facts to learn from")
    return options


def main() -> None:
    options = parse_options()
    triples, held_out = read_all(options)
    entities, relations = {x for h, _, t in triples for x in (h, t)}, {r for _, r, _ in triples}
    kind = "facts" if options.triples else "made-up facts"
    print(f"{len(triples):,} {kind} about {len(entities):,} entities, in {len(relations):,} relations")
    for name, names in zip(options.predict or (), (entities, relations), strict=False):
        if name not in names:
            raise ValueError(f"none of the facts to train on has {name!r}; one has {min(names)!r}")
    known: Answers = defaultdict(list)
    for h, r, t in both_ways([fact for facts in (triples, *held_out.values()) for fact in facts]):
        known[h, r].append(t)

    with cli.writable_store(options.store) as store:
        model = train(store, triples, options)
        for name, facts in held_out.items():
            measure(name, model, facts, known, triples)
        if options.predict:
            query = options.predict[0], f">{options.predict[1]}"
            (tails,), (scores,) = model.best_tails([query], 10, [known[query]])
            for tail, score in zip(tails[np.isfinite(scores)], scores, strict=False):
                print(f"{score:.2f}\t{tail}")


if __name__ == "__main__":
    cli.run(main)
