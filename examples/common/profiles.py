"""What the ratings say of each user, as columns for `nn.Batches`."""

import numpy as np

import nn
from common.ratings import Ratings

Columns = tuple[np.ndarray, np.ndarray, np.ndarray, nn.Bags]


class Profiles:
    """A user's columns are their id, the number and the mean of their ratings, and a bag of the rated items.

    Ratings are in standard units. They are the bag's weights, divided by its size.
    """

    def __init__(self, ratings: Ratings) -> None:
        self._users = ratings.users if ratings.users.dtype == object else ratings.users.astype(np.int64)
        self._ids, self._numbers, self._counts = np.unique(
            self._users, return_inverse=True, return_counts=True
        )
        values = (ratings.values - ratings.values.mean()) / ratings.values.std()
        self._means = (np.bincount(self._numbers, values) / self._counts).astype(np.float32)
        self._order = np.argsort(self._numbers, kind="stable")
        self._items, self._values = ratings.items[self._order], values[self._order]
        self._starts = self._counts.cumsum() - self._counts

    def of(self, users: np.ndarray) -> Columns:
        """With all of their ratings. A user may have none."""
        users = users.astype(self._users.dtype)
        numbers = self._ids[:-1].searchsorted(users)
        counts = self._counts[numbers] * (self._ids[numbers] == users)
        offsets = counts.cumsum() - counts
        places = (self._starts[numbers] - offsets).repeat(counts) + np.arange(counts.sum())
        return users, counts, np.where(counts, self._means[numbers], np.nan), self._bags(places, counts)

    def around(self, chosen: np.ndarray, size: int, seed: int) -> Columns:
        """For each rating that a mask has chosen, its user with a sample of their other ratings."""
        numbers, own = self._numbers[chosen], np.argsort(self._order)[chosen]
        counts = self._counts[numbers]
        sizes = size * (counts > 1)
        places = self._starts[numbers].repeat(sizes) + np.random.default_rng(seed).integers(
            (counts - 1).repeat(sizes)
        )
        places += places >= own.repeat(sizes)
        return self._users[chosen], counts, self._means[numbers], self._bags(places, sizes)

    def _bags(self, places: np.ndarray, sizes: np.ndarray) -> nn.Bags:
        return nn.Bags(
            self._items[places], sizes.cumsum() - sizes, weights=self._values[places] / sizes.repeat(sizes)
        )
