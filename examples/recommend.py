"""Recommends items, with users and items in tables on disk.

By default it predicts ratings by matrix factorisation (Koren et al., 2009). With --two-tower it learns instead which
items a user will rate highly, from in-batch and sampled negatives (Yang et al., 2020), and so ranks better.

    python examples/recommend.py
    python examples/recommend.py --two-tower
    python examples/recommend.py ratings.csv --store ratings.db --user 196

The CSV file has the columns `user`, `item` and `rating`; with --no-header they are the first three, as in
MovieLens's `u.data` and `ratings.dat`. It may be compressed, up to 256 MiB unpacked. A row without a rating is an
error, unless --skip-unrated. Ids are used as they are, 64-bit integers or any text, with no step that renumbers them.
With no file, the ratings are synthetic. A tenth is held out to test. For recall and nDCG, all the items that a user
has not rated in training are ranked, and the relevant ones are that user's held-out ratings in the top quarter,
other than the lowest rating. The same command resumes a run that was stopped.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, filterfalse, islice

import numpy as np

import ag
import nn
import storage
from common import cli, files
from common.profiles import Profiles
from common.ratings import Ratings, made_up_ratings, read_ratings

MOST_USERS = 10_000  # To rank for, since each is compared with every item.
# An example has so many of its user's other ratings, and a batch so many sampled items.
HISTORY, NEGATIVES = 16, 128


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

    def queries(self, users: np.ndarray) -> np.ndarray:
        queries = self.users.table.get(users, default=0)
        queries[:, 0] = 1  # This takes in each item's bias. The user's own changes no order.
        return queries


class TwoTowers(nn.Module):
    """A user's vector comes from their id, the items that they rated, and their habits. An item's is its row."""

    def __init__(self, store: storage.Store, ratings: Ratings, dim: int) -> None:
        unknown = "" if ratings.users.dtype == object else -(2**63)
        self.users = nn.StoredEmbedding(table_for(store, "tower users", ratings.users, dim, unknown))
        self.history = nn.StoredEmbeddingBag(table_for(store, "tower history", ratings.items, dim), "sum")
        self.habits = nn.StoredEmbedding(store.table("tower habits", dim))
        self.items = nn.StoredEmbedding(table_for(store, "tower items", ratings.items, dim))
        self.profiles = Profiles(ratings)

    def forward(
        self,
        users: ag.Node,
        counts: ag.Node,
        means: ag.Node,
        rated: ag.Node,
        offsets: ag.Node,
        weights: ag.Node,
    ) -> ag.Node:
        activity = ag.bucketize(counts, [0, 3, 10, 30, 100, 300])
        kindness = ag.bucketize(means.nan_to_num(), [-0.5, 0, 0.5])  # A new user has no mean.
        habits = self.habits(ag.cross_keys(activity, kindness))
        return self.users(users) + self.history(rated, offsets, weights) + habits

    def queries(self, users: np.ndarray) -> np.ndarray:
        vectors = ag.compile(self, training=False, grad=False)
        batches = nn.Batches(*self.profiles.of(users), batch_size=1024, shuffle=False)
        return np.concatenate([vectors(*batch) for batch in batches])


def table_for(
    store: storage.Store, name: str, ids: np.ndarray, dim: int, unknown_key: int | str | None = None
) -> storage.Table:
    key_type = "str" if ids.dtype == object else "int"
    if name in store and store.table(name).key_type != key_type:
        raise ValueError(f"the {name} in {store.path} have ids of another kind; choose another --store")
    return store.table(name, dim, key_type=key_type, unknown_key=unknown_key)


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


def train_towers(store: storage.Store, ratings: Ratings, options: argparse.Namespace) -> TwoTowers:
    model, liked = TwoTowers(store, ratings, 1 + options.factors), is_liked(ratings, ratings)
    if not len(model.items.table):  # Every item gets a row, so that it can be drawn and found.
        catalogue = np.unique(ratings.items)
        model.items.table.put(catalogue, np.zeros((len(catalogue), model.items.table.dim)))
    draw, items = model.items.table.sampler(seed=options.seed), ratings.items[liked]
    _, numbers, times = np.unique(items, return_inverse=True, return_counts=True)
    examples = nn.Batches(
        items, times[numbers] / len(items), *model.profiles.around(liked, HISTORY, options.seed),
        batch_size=min(256, max(8, len(items) // 32)), seed=options.seed,
    )  # fmt: skip

    def batches(epoch: int) -> Iterator[tuple[np.ndarray, ...]]:
        for number, batch in enumerate(examples(epoch)):
            negatives = draw(NEGATIVES, seed=[options.seed, epoch, number])
            yield negatives, draw.probabilities(negatives), *batch

    def loss(
        drawn: ag.Node, chances: ag.Node, keys: ag.Node, shares: ag.Node, *user: ag.Node
    ) -> dict[str, ag.Node]:
        queries, items, negatives = model(*user), model.items(keys), model.items(drawn, count=False)
        in_batch = nn.in_batch_softmax_loss(queries, items, keys, shares)
        sampled = nn.sampled_softmax_loss(queries, items, negatives, keys, drawn, chances)
        size = (queries * queries + items * items).sum(1).mean()
        return {
            "loss": (in_batch + sampled) / 2 + options.penalty * size,
            "in_batch": in_batch,
            "sampled": sampled,
        }

    settings = cli.training(options, *ratings)
    settings["run"] += "-two-tower"
    trainer = nn.Trainer(model, loss, nn.optim.RowwiseAdagrad(model, lr=options.lr), store=store, **settings)
    cli.report(trainer.fit(batches, options.epochs), "liked items")
    return model


def is_liked(ratings: Ratings, known: Ratings) -> np.ndarray:
    """The top quarter. It never has the lowest rating, which in a log of clicks is that of most rows."""
    return (ratings.values >= np.quantile(known.values, 0.75)) & (ratings.values > known.values.min())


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


def measure_rankings(model: Factorisation | TwoTowers, known: Ratings, test: Ratings) -> None:
    rated, liked = items_by_user(known), items_by_user(test.subset(is_liked(test, known)))
    if not (users := list(liked)[:MOST_USERS]):
        return
    exclude, relevant = [rated[user] for user in users], [liked[user] for user in users]
    queries = model.queries(np.array(users, object if known.users.dtype == object else np.int64))
    ranked, scores = model.items.table.search(queries, 10, metric="dot", exclude=exclude)
    print(
        f"test recall@10: {nn.recall_at_k(relevant, ranked, 10, scores=scores):.4f} for {len(users):,} users"
    )
    print(f"test nDCG@10: {nn.ndcg_at_k(relevant, ranked, 10, scores=scores):.4f}")
    likes = Counter(chain.from_iterable(items_by_user(known.subset(is_liked(known, known))).values()))
    popular = [item for item, _ in likes.most_common()]
    unseen = [list(islice(filterfalse(set(items).__contains__, popular), 10)) for items in exclude]
    print(f"recall@10 of the most liked items: {nn.recall_at_k(relevant, unseen, 10):.4f}")
    chance = np.mean([10 / max(len(model.items.table) - len(set(items)), 10) for items in exclude])
    print(f"recall@10 by chance: {chance:.4f}")


def recommend(model: Factorisation | TwoTowers, ratings: Ratings, user: str) -> None:
    theirs = ratings.users.astype(str) == user
    unseen, key = np.setdiff1d(ratings.items, ratings.items[theirs]), ratings.users[theirs][:1]
    print(f"best of the {len(unseen):,} items that user {user} has not rated:")
    if not len(unseen):
        return
    if isinstance(model, Factorisation):
        scores = model.predict(key.repeat(len(unseen)), unseen)
        best = np.argsort(-scores)[:10]
        items, scores = unseen[best], scores[best]
    else:
        (items,), (scores,) = model.items.table.subset(unseen).search(model.queries(key), 10, metric="dot")
    for score, item in zip(scores, items.astype(unseen.dtype), strict=True):
        if np.isfinite(score):
            print(f"{score:.2f}\t{item}")


def parse_options() -> argparse.Namespace:
    parser = cli.make_parser(__doc__)
    add = parser.add_argument
    add("ratings", nargs="?", help="a CSV file")
    add("--user", metavar="ID", type=files.name, help="print ten recommendations for this user")
    for column in ("user", "item", "rating"):
        add(f"--{column}-column", metavar="COLUMN", help=f"a name, or a number from 1 (default: {column})")
    add("--skip-unrated", action="store_true", help="leave out rows whose rating is empty, NA or the like")
    cli.add_csv_options(parser)
    add("--two-tower", action="store_true", help="train for ranking, and predict no ratings")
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
        model: Factorisation | TwoTowers
        if options.two_tower:
            model = train_towers(store, known, options)
        else:
            model = train(store, known, options)
            print(f"test RMSE: {error(model.predict(test.users, test.items)):.4f}")
            print(f"item-mean baseline: {error(item_means(known, test.items)):.4f}")
        measure_rankings(model, known, test)
        if options.user:
            recommend(model, ratings, options.user)


if __name__ == "__main__":
    cli.run(main)
