"""Ratings from a CSV file, or made up."""

import re
import warnings
from typing import NamedTuple

import numpy as np

from common import files

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_GROUPED_DIGITS = re.compile(r"[1-9][0-9]{0,2}([,. ][0-9]{3})+")


class Ratings(NamedTuple):
    """Ids are int64, uint64 or str objects. A table takes any of these as keys."""

    users: np.ndarray
    items: np.ndarray
    values: np.ndarray

    def subset(self, which: np.ndarray) -> "Ratings":
        return Ratings(self.users[which], self.items[which], self.values[which])


def read_ratings(
    path: str,
    user: str | None,
    item: str | None,
    rating: str | None,
    *,
    header: bool = True,
    encoding: str | None = None,
) -> Ratings:
    """Without a header, the columns are by default the first three."""
    if not header:
        user, item, rating = user or "1", item or "2", rating or "3"
    users, items, values = files.read_csv(
        path,
        files.Column([user] if user else ["user", "user_id"], files.name),
        files.Column([item] if item else ["item", "item_id", "movie_id", "product_id"], files.name),
        files.Column([rating or "rating"], files.number, may_be_missing=True),
        header=header,
        encoding=encoding,
    )
    for ids in (set(users), set(items)):
        others = {id for id in ids if not id.isdecimal()}
        if others and all(map(_GROUPED_DIGITS.fullmatch, others)):
            message = f"{path}: ids such as {min(others)!r} are kept as text, with their thousands separators"
            warnings.warn(message, stacklevel=1)
    return Ratings(as_ids(users), as_ids(items), np.array(values))


def as_ids(cells: list[str]) -> np.ndarray:
    """Integers, which are faster, if that loses nothing: "007" is not 7, and 2**64 - 1 is not -1."""
    if all(map(_PLAIN_INTEGER.fullmatch, cells)):
        numbers = list(map(int, cells))
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max:
                return np.array(numbers, dtype)
    return np.array(cells, object)


def made_up_ratings(users: int = 3000, items: int = 1000, count: int = 200_000) -> Ratings:
    """One to five stars from hidden tastes and noise. Users have random 64-bit ids, and items have names."""
    rng = np.random.default_rng(0)
    popularity = 1 / np.arange(20, items + 20)
    pairs = rng.integers(users, size=count) * items + rng.choice(
        items, count, p=popularity / popularity.sum()
    )
    user, item = np.divmod(np.unique(pairs), items)
    tastes, traits = rng.normal(0, 0.55, (users, 6)), rng.normal(0, 0.55, (items, 6))
    stars = 3.3 + rng.normal(0, 0.3, users)[user] + rng.normal(0, 0.4, items)[item]
    stars += (tastes[user] * traits[item]).sum(axis=1) + rng.normal(0, 0.4, len(user))
    names = np.array([f"item-{number}" for number in range(items)], object)
    return Ratings(rng.integers(2**63, size=users)[user], names[item], stars.round().clip(1, 5))
