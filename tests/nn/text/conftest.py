import numpy as np
import pytest


@pytest.fixture(scope="session")
def topics():
    """Makes texts whose words hint at one of four topics, a share of which have a random label."""

    def make(count, noise=0.0, seed=0):
        rng = np.random.default_rng(seed)
        labels = rng.integers(0, 4, count)
        texts = [
            " ".join([f"{'abcd'[label] * 3}{rng.integers(20)}", *map(str, rng.integers(0, 10**5, 3))])
            for label in labels
        ]
        return texts, np.where(rng.random(count) < noise, rng.integers(0, 4, count), labels)

    return make
