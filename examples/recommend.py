"""Predicts ratings by matrix factorisation (Koren et al., 2009), with users and items in tables on disk.

    python examples/recommend.py
    python examples/recommend.py ratings.csv --store ratings.db --user 196

The CSV file has the columns `user`, `item` and `rating`; with --no-header they are the first three, as in
MovieLens's `u.data` and `ratings.dat`. It may be compressed, up to 256 MiB unpacked. A row without a rating is an
error, unless --skip-unrated. Ids are used as they are, 64-bit integers or any text, with no step that renumbers them.
With no file, the ratings are synthetic. A tenth is held out to test. For recall and nDCG, all the items that a user
has not rated in training are ranked, and the relevant ones are that user's held-out ratings in the top quarter.
The same command resumes a run that was stopped.
"""

import argparse
from collections import defaultdict

import numpy as np

import ag
import nn
import storage
from common import cli, files
from common.ratings import Ratings, made_up_ratings, read_ratings

MOST_USERS = 10_000  # To rank for, since each is compared with every item.


class Factorisation(nn.Module):
    """A row is a bias and then the factors. An unknown id reads as zeros, which leaves the other's bias."""

    def __init__(self, store: storage.Store, ratings: Ratings, factors: int) -> None:
        self.users = nn.StoredEmbedding(table_for(store, "users", ratings.users, 1 + factors))
        self.items = nn.StoredEmbedding(table_for(store, "items", ratings.items, 1 + factors))
        # Ratings are learnt in standard units, so that the defaults suit any scale.
        self.mean, self.deviation = float(ratings.values.mean()), float(ratings.values.std())

    def forward(self, users: ag.Node, items: ag.Node) -> tuple[ag.Node, ag.Node]:
        """Each pair's rating in standard units, and the squared size of the rows that gave it."""
        user, item = self.users(users), self.items(items)
        score = user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)
        return score, (user * user + item * item).sum(1)

    def predict(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = []
        for batch in nn.Batches(users, items, batch_size=8192, shuffle=False):
            g = ag.Graph(training=False, grad=False)
            scores.append(self(*map(g.constant, batch))[0].value)
        return self.mean + self.deviation * np.concatenate(scores, dtype=np.float64)


def table_for(store: storage.Store, name: str, ids: np.ndarray, dim: int) -> storage.Table:
    key_type = "str" if ids.dtype == object else "int"
    if name in store and store.table(name).key_type != key_type:
        raise ValueError(f"the {name} in {store.path} have ids of another kind; choose another --store")
    return store.table(name, dim, key_type=key_type)


def train(store: storage.Store, ratings: Ratings, options: argparse.Namespace) -> Factorisation:
    model = Factorisation(store, ratings, options.factors)
    targets = ((ratings.values - model.mean) / model.deviation).astype(np.float32)
    batch_size = min(1024, max(8, len(targets) // 32))
    batches = nn.Batches(ratings.users, ratings.items, targets, batch_size=batch_size, seed=options.seed)

    def loss(users: ag.Node, items: ag.Node, targets: ag.Node) -> ag.Node:
        score, size = model(users, items)
        return nn.mse_loss(score, targets) + options.penalty * size.mean()

    optimizer = nn.optim.RowwiseAdagrad(model, lr=options.lr)
    trainer = nn.Trainer(model, loss, optimizer, store=store, **cli.training(options, *ratings))
    cli.report(trainer.fit(batches, options.epochs), "ratings")
    return model


def item_means(known: Ratings, items: np.ndarray) -> np.ndarray:
    """The baseline: each item's mean rating, drawn toward the overall mean as by five more ratings."""
    _, numbers = np.unique(np.concatenate([known.items, items]), return_inverse=True)
    rated, asked = np.split(numbers, [len(known.items)])
    sums, counts = (np.bincount(rated, x, minlength=numbers.max() + 1) for x in (known.values, None))
    return ((sums + 5 * known.values.mean()) / (counts + 5))[asked]


def items_by_user(ratings: Ratings) -> dict[int | str, list[int | str]]:
    """A table gives unsigned ids back as signed ones."""
    users, items = (ids if ids.dtype == object else ids.astype(np.int64) for ids in ratings[:2])
    found = defaultdict(list)
    for user, item in zip(users.tolist(), items.tolist(), strict=True):
        found[user].append(item)
    return found


def measure_rankings(model: Factorisation, known: Ratings, test: Ratings) -> None:
    rated = items_by_user(known)
    liked = items_by_user(test.subset(test.values >= np.quantile(known.values, 0.75)))
    if not (users := list(liked)[:MOST_USERS]):
        return
    queries = model.users.table.get(users, default=0)
    queries[:, 0] = 1  # This takes in each item's bias. The user's own changes no order.
    exclude, relevant = [rated[user] for user in users], [liked[user] for user in users]
    ranked, scores = model.items.table.search(queries, 10, metric="dot", exclude=exclude)
    print(
        f"test recall@10: {nn.recall_at_k(relevant, ranked, 10, scores=scores):.4f} for {len(users):,} users"
    )
    print(f"test nDCG@10: {nn.ndcg_at_k(relevant, ranked, 10, scores=scores):.4f}")
    chance = np.mean([10 / max(len(model.items.table) - len(set(items)), 10) for items in exclude])
    print(f"recall@10 by chance: {chance:.4f}")


def recommend(model: Factorisation, ratings: Ratings, user: str) -> None:
    theirs = ratings.users.astype(str) == user
    unseen = np.setdiff1d(ratings.items, ratings.items[theirs])
    print(f"best of the {len(unseen):,} items that user {user} has not rated:")
    if len(unseen):
        scores = model.predict(ratings.users[theirs][:1].repeat(len(unseen)), unseen)
        for place in np.argsort(-scores)[:10]:
            print(f"{scores[place]:.2f}\t{unseen[place]}")


def parse_options() -> argparse.Namespace:
    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    add("ratings", nargs="?", help="a CSV file")
    add("--user", metavar="ID", type=files.name, help="print ten recommendations for this user")
    for column in ("user", "item", "rating"):
        add(f"--{column}-column", metavar="COLUMN", help=f"a name, or a number from 1 (default: {column})")
    add("--skip-unrated", action="store_true", help="leave out rows whose rating is empty, NA or the like")
    cli.add_csv_options(parser)
    add("--factors", type=cli.count, default=31, help="(default: 31)")
    add("--penalty", type=cli.positive, default=0.05, help="on the size of rows; more for few ratings (0.05)")
    add("--epochs", type=cli.count, default=10, help="(default: 10)")
    add("--lr", type=cli.positive, default=0.1, help="(default: 0.1)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    if options.ratings:
        columns = options.user_column, options.item_column, options.rating_column
        ratings = read_ratings(
            options.ratings, *columns, skip_unrated=options.skip_unrated, **cli.csv_options(options)
        )
    else:
        ratings = made_up_ratings()
    count = len(ratings.values)
    held_out = np.random.default_rng(0).permutation(count) < count // 10
    known, test = ratings.subset(~held_out), ratings.subset(held_out)
    if count < 10 or not np.ptp(known.values):
        raise ValueError(f"{options.ratings} needs at least 10 ratings, and they must not all be the same")
    if options.user and options.user not in ratings.users.astype(str):
        raise ValueError(f"no rating is by the user {options.user!r}")
    kind = "ratings" if options.ratings else "synthetic ratings"
    print(f"{count:,} {kind} by {len(set(ratings.users)):,} users of {len(set(ratings.items)):,} items")

    def error(predictions: np.ndarray) -> float:
        return np.sqrt(np.mean((predictions.clip(known.values.min(), known.values.max()) - test.values) ** 2))

    with cli.writable_store(options.store) as store:
        model = train(store, known, options)
        print(f"test RMSE: {error(model.predict(test.users, test.items)):.4f}")
        print(f"item-mean baseline: {error(item_means(known, test.items)):.4f}")
        measure_rankings(model, known, test)
        if options.user:
            recommend(model, ratings, options.user)


if __name__ == "__main__":
    cli.run(main)
