import numpy as np
import pytest

import nn
import storage
from common.profiles import Profiles
from common.ratings import Ratings, as_ids


@pytest.fixture
def recommend(example_here):
    return lambda *arguments: example_here("recommend", *arguments)


def test_the_default_ratings_beat_the_baseline(recommend, figure):
    printed = recommend("--threads", 2)
    assert figure(printed, "test RMSE") < 0.8 * figure(printed, "item-mean baseline")
    assert figure(printed, "test recall@10") > 1.5 * figure(printed, "recall@10 by chance")
    towers = recommend("--two-tower", "--epochs", 2)
    assert figure(towers, "test recall@10") > 3 * figure(printed, "test recall@10")
    assert figure(towers, "test recall@10") > figure(towers, "recall@10 of the most liked items")


@pytest.mark.parametrize(("user_of", "key_type"), [(lambda n: 2**64 - 1 - n, "int"), ("{:03}".format, "str")])
def test_raw_ids_on_any_scale(recommend, figure, tmp_path, rng, user_of, key_type):
    """Even users like even films, and odd users odd ones."""
    pairs = [(user, film) for user in range(60) for film in range(60) if rng.random() < 0.5]
    lines = [f"{user_of(user)};film {film};{'10,5' if (user + film) % 2 else 90}" for user, film in pairs]
    (tmp_path / "r.csv").write_text("\n".join(["userId;movieId;Rating", *lines]))
    printed = recommend("r.csv", "--store", "db", "--user", user_of(1))
    assert figure(printed, "test RMSE") < 10 < 35 < figure(printed, "item-mean baseline")
    assert figure(printed, "test recall@10") > 0.45 and figure(printed, "test nDCG@10") > 0.2
    films = [int(line.split()[-1]) for line in printed.splitlines() if "\tfilm" in line]
    assert len(films) == 10
    assert all(film % 2 and (1, film) not in pairs for film in films)
    first, again = (
        recommend("r.csv", "--store", "db", "--user", user_of(1), "--two-tower") for _ in range(2)
    )
    films = [int(line.split()[-1]) for line in first.splitlines() if "\tfilm" in line]
    assert len(films) == 10 and all(film % 2 and (1, film) not in pairs for film in films)
    assert figure(first, "test recall@10") == figure(again, "test recall@10") > 0.45
    with storage.Store(tmp_path / "db", readonly=True) as store:
        assert (store.table("users").key_type, len(store.table("users"))) == (key_type, 60)
    with pytest.raises(SystemExit, match="no rating is by the user 'nobody'"):
        recommend("r.csv", "--user", "nobody")
    (tmp_path / "numbered.csv").write_text("\n".join(["user;item;rating", *lines]).replace("film ", ""))
    with pytest.raises(SystemExit, match="ids of another kind"):
        recommend("numbered.csv", "--store", "db")


@pytest.mark.parametrize(
    "cells", [["7", "007"], ["-1", str(2**64 - 1)], ["0", "-0"], [str(2**64)], ["٣", "3"]]
)
def test_different_ids_stay_different(cells):
    assert as_ids(cells).tolist() == cells


def test_faults_are_named(recommend, tmp_path):
    for rows, message in {
        "a,b,good\n": "line 2: 'good' is not a number",
        "a,b,1\n" * 20: "all be the same",
    }.items():
        (tmp_path / "r.csv").write_text("user,item,rating\n" + rows)
        with pytest.raises(SystemExit, match=message):
            recommend("r.csv")


def test_a_users_history_leaves_out_the_item_to_predict():
    profiles = Profiles(Ratings(np.array([7, 5, 7, 7]), np.array([10, 11, 12, 13]), np.array([1.0, 3, 1, 3])))

    def batch(columns):
        _, counts, means, items, offsets, weights = nn.Batches(*columns, batch_size=9, shuffle=False)(0)[0]
        return counts.tolist(), means, [set(bag) for bag in np.split(items, offsets[1:])], weights

    assert batch(profiles.around(np.array([True, True, True, False]), 50, 0))[2] == [
        {12, 13},
        set(),
        {10, 13},
    ]
    counts, means, bags, weights = batch(profiles.of(np.array([9, 7, 5])))
    assert counts == [0, 3, 1] and bags == [set(), {10, 12, 13}, {11}]
    np.testing.assert_allclose([*means, *weights], [np.nan, -1 / 3, 1, -1 / 3, -1 / 3, 1 / 3, 1], 1e-6)


def test_the_lowest_rating_is_not_liked_however_common(recommend, figure, tmp_path, rng):
    """As in a log of clicks, four ratings in five are 0."""
    pairs = [(user, item) for user in range(100) for item in range(100) if rng.random() < 0.5]
    lines = [f"{user},{item},{int(user % 5 == item % 5)}" for user, item in pairs]
    (tmp_path / "r.csv").write_text("\n".join(["user,item,rating", *lines]))
    printed = recommend("r.csv", "--two-tower")
    assert figure(printed, "test recall@10") > 3 * figure(printed, "recall@10 by chance")


def test_two_towers_take_few_ratings_and_a_user_who_is_only_in_the_test(recommend, tmp_path):
    lines = [f"{k},{k % 3},{k % 2}" for k in range(20)]
    (tmp_path / "r.csv").write_text("\n".join(["user,item,rating", *lines]))
    held_out = np.random.default_rng(0).permutation(20).argmin()
    assert recommend("r.csv", "--two-tower", "--user", held_out).count("\t") == 2
