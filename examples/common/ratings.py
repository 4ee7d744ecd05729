"""Ratings from a CSV file, or made up."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import storage
from common import files
from common.text import open_text

_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_NAMES = ["user", "user_id"], ["item", "item_id", "movie_id", "product_id"], ["rating"]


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
    skip_unrated: bool = False,
    encoding: str | None = None,
    **options: Any,
) -> Ratings:
    """Without a header, the columns are by default the first three. `options` are `CsvReader`'s."""
    if options.get("header") is False:
        user, item, rating = user or "1", item or "2", rating or "3"

    def parse(user: str, item: str, rating: str) -> tuple[str, str, float] | None:
        if rating.lower() in files.MISSING:
            if skip_unrated:
                return None
            raise ValueError(f"{rating!r} is no rating; --skip-unrated leaves out such rows")
        if not math.isfinite(value := columns.reader.number(rating)):
            raise ValueError(f"the rating is {rating!r}")
        return files.name(user), files.name(item), value

    with open_text(path, encoding) as file:
        columns = storage.CsvColumns(file, [user, item, rating], _NAMES, **options)
        if not (rows := list(filter(None, columns.read(parse)))):
            raise ValueError("no row has a rating; see --rating-column")
        users, items, values = zip(*rows, strict=True)
        decimal = options.get("decimal")
        return Ratings(as_ids(users, decimal), as_ids(items, decimal), np.array(values))


def as_ids(cells: Sequence[str], decimal: str | None = None) -> np.ndarray:
    """Integers, which are faster, if that loses nothing: "007" is not 7, and 2**64 - 1 is not -1."""
    if mark := files.thousands_mark(cells, decimal):
        cells = [cell.replace(mark, "") for cell in cells]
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
