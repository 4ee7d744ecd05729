import numpy as np
import pytest

import nn


def flat(batches):
    return np.concatenate([batch[0] for batch in batches]).tolist()


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9])
@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_has_each_example_once_with_its_columns_together(count, drop_last):
    batches = nn.Batches(np.arange(count), [str(k) for k in range(count)], batch_size=4, drop_last=drop_last)
    epoch = list(batches(0))
    seen = [k for numbers, _ in epoch for k in numbers]
    assert len(epoch) == len(batches) and len(set(seen)) == len(seen) == count - count % 4 * drop_last
    assert [word for _, words in epoch for word in words] == list(map(str, seen))


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    one, same, other = (nn.Batches(np.arange(50), batch_size=8, seed=seed) for seed in (1, 1, -1))
    assert [flat(one), flat(one)] == [flat(same(0)), flat(same(1))]
    assert flat(one(1)) != flat(one(0)) != flat(other(0))
    assert flat(one(3)[2:4]) == flat(one(3))[16:32]
    assert flat(nn.Batches(np.arange(50), batch_size=8, shuffle=False)) == list(range(50))


@pytest.mark.parametrize("form", ["lists", "arrays", "strings", "flat", "generator"])
def test_bags_become_keys_and_offsets(rng, form):
    bags = [rng.integers(99, size=rng.integers(4)).tolist() for _ in range(30)]
    if form == "strings":
        bags = [list(map(str, bag)) for bag in bags]
    if form == "flat":
        column = nn.Bags([key for bag in bags for key in bag], np.cumsum([0, *map(len, bags)])[:-1])
    else:
        given = {"arrays": [np.array(bag, np.int32) for bag in bags], "generator": iter(bags)}
        column = nn.Bags(given.get(form, bags))
    for keys, offsets, examples in nn.Batches(column, np.arange(30), batch_size=7):
        assert [part.tolist() for part in np.split(keys, offsets[1:])] == [bags[k] for k in examples]


def test_a_dict_of_columns_gives_the_same_examples_by_name():
    bags, numbers = nn.Bags([[k] * (k % 3) for k in range(9)]), np.arange(9)
    named = nn.Batches({"tags": bags, "n": numbers}, -numbers, batch_size=4)(1)
    for (batch, last), plain in zip(named, nn.Batches(bags, numbers, -numbers, batch_size=4)(1), strict=True):
        assert [x.tolist() for x in (*batch["tags"], batch["n"], last)] == [x.tolist() for x in plain]


def test_bags_that_are_all_empty_have_integer_keys():
    keys, offsets = nn.Batches(nn.Bags([[], []]), batch_size=2)(0)[0]
    assert keys.dtype == np.int64 and len(keys) == 0 and offsets.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Batches([1, 2], [1], batch_size=1), r"lengths \[2, 1\]"),
        (lambda: nn.Batches(batch_size=1), "one column or more"),
        (lambda: nn.Batches([1], batch_size=0), "at least 1, got 0"),
        (lambda: nn.Batches({"x": [1, 2], "y": [1]}, batch_size=1), r"lengths \[2, 1\]"),
        (lambda: nn.Batches({"user": ["a", None]}, batch_size=1), r"column 'user'.* at \[1\] is missing"),
        (lambda: nn.Batches([[1], [2, 3]], batch_size=1), r"(?s)column 0.*nn.Bags"),
        (lambda: nn.Bags([["a"], float("nan")]), "example 1 .* is nan"),
        (lambda: nn.Bags(["a text"]), "split it into words"),
        (lambda: nn.Bags([1, 2], [0, 3]), "at most the 2 keys"),
        (lambda: nn.Bags([1, 2], [1]), "must start at 0"),
        (lambda: nn.Bags([1, 2], [0.5]), "integer offsets"),
    ],
)
def test_bad_columns_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
