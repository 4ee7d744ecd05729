import tracemalloc

import numpy as np
import pyarrow as arrow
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


def pandas_column(lists, backed_by_arrow):
    pandas = pytest.importorskip("pandas")
    column = arrow.table({"x": lists}).to_pandas(types_mapper=pandas.ArrowDtype if backed_by_arrow else None)[
        "x"
    ]
    return column.set_axis(column.index[::-1])


COLUMNS = {
    "lists": list,
    "arrow": arrow.array,
    "sliced": lambda lists: arrow.array([lists[-1], *lists, lists[0]])[1:-1],
    "chunked": lambda lists: arrow.chunked_array([(whole := arrow.array(lists))[:7], whole[7:]]),
    "large": lambda lists: arrow.array(lists, arrow.large_list(arrow.array(lists).type.value_type)),
    "view": lambda lists: arrow.array(lists, arrow.list_view(arrow.array(lists).type.value_type)),
    "pandas": lambda lists: pandas_column(lists, False),
    "pandas on arrow": lambda lists: pandas_column(lists, True),
}


@pytest.mark.parametrize("key", [lambda k: 2**62 + k, str], ids=["integers", "strings"])
@pytest.mark.parametrize("form", [*COLUMNS, "dicts", "flat"])
def test_weights_stay_with_their_keys(rng, form, key):
    bags = [{key(k): k / 4 for k in rng.integers(99, size=(n + 1) % 4).tolist()} for n in range(30)]
    keys, weights = [list(bag) for bag in bags], [list(bag.values()) for bag in bags]
    if form == "flat":
        column = nn.Bags(
            np.hstack(list(filter(None, keys))),
            np.cumsum([0, *map(len, keys)])[:-1],
            weights=np.hstack(weights),
        )
    else:
        column = (
            nn.Bags(bags) if form == "dicts" else nn.Bags(COLUMNS[form](keys), weights=COLUMNS[form](weights))
        )
    for flat_keys, offsets, flat_weights, examples in nn.Batches(column, np.arange(30), batch_size=7):
        pairs = zip(np.split(flat_keys, offsets[1:]), np.split(flat_weights, offsets[1:]), strict=True)
        assert [dict(zip(k.tolist(), w.tolist(), strict=True)) for k, w in pairs] == [
            bags[k] for k in examples
        ]
        assert flat_weights.dtype == np.float32


def test_arrow_lists_may_hold_rows_or_categories():
    frames = arrow.array([[[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]]])
    padded, _ = nn.Batches(nn.Padded(frames), batch_size=2, shuffle=False)(0)[0]
    assert padded.tolist() == [[[1, 2], [0, 0]], [[3, 4], [5, 6]]]
    tags = arrow.ListArray.from_arrays([0, 3], arrow.array(["b", "a", "b"]).dictionary_encode())
    assert nn.Batches(nn.Bags(tags), batch_size=1)(0)[0][0].tolist() == ["b", "a", "b"]


@pytest.mark.parametrize("form", [list, arrow.array])
def test_bags_that_are_all_empty_have_integer_keys(form):
    keys, offsets = nn.Batches(nn.Bags(form([[], []])), batch_size=2)(0)[0]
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
        (lambda: nn.Bags([b"a text"]), "split it into words"),
        (lambda: nn.Bags([["a"], {"b": 2.0}]), "example 0 .* others are dicts of weights"),
        (lambda: nn.Bags([[1], [2, 3]], weights=[[1, 2], [3]]), r"example 0 .* has 1 keys and 2 weights"),
        (lambda: nn.Bags([[1], [2]], weights=[[1]]), "keys for 2 examples, and weights for 1"),
        (lambda: nn.Bags([{1, 2}], weights=[[1, 2]]), "not a set or a dict"),
        (lambda: nn.Bags([[1, 2]], weights=[{1, 2}]), "not a set or a dict"),
        (lambda: nn.Bags([1, 2], [0], weights=[1]), "2 keys need as many numbers"),
        (lambda: nn.Bags([{1: "a"}]), "1 keys need as many numbers"),
        (lambda: nn.Bags([{1: 2.0}, {3: np.nan}]), r"weight 1 .* is nan"),
        (lambda: nn.Padded([{1: 2.0}]), "not dicts"),
        (lambda: nn.Bags(arrow.array([[1], None])), "example 1 .* is None"),
        (lambda: nn.Bags(arrow.array([[1], [], [None, 2]])), r"example 2 .* \[None, 2\]"),
        (lambda: nn.Bags(arrow.array(["a text"])), "column of lists, got one of string"),
        (lambda: nn.Bags([1, 2], [0, 3]), "at most the 2 keys"),
        (lambda: nn.Bags([1, 2], [1]), "must start at 0"),
        (lambda: nn.Bags([1, 2], [0.5]), "integer offsets"),
    ],
)
def test_bad_columns_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("other", [[5], np.array([5]), np.array([5], np.uint8), {5}])
def test_unsigned_hashes_keep_all_their_bits_beside_other_integers(other):
    hashes = np.array([2**63 + 1, 2**64 - 2], np.uint64)
    keys, _ = nn.Batches(nn.Bags([hashes, np.array([]), other]), batch_size=3, shuffle=False)(0)[0]
    assert keys.dtype == np.int64 and keys.view(np.uint64).tolist() == [2**63 + 1, 2**64 - 2, 5]


def test_a_set_gives_its_keys_in_the_same_order_in_every_process():
    keys, _ = nn.Batches(nn.Bags([set("threadgrad")]), batch_size=1)(0)[0]
    assert "".join(keys) == "adeghrt"


@pytest.mark.parametrize(
    "view", [np.asfortranarray, lambda x: x[:, 1], lambda x: x[::-1], lambda x: x[:, :2]]
)
def test_a_batch_copies_only_its_own_rows_whatever_the_strides(view):
    column = view(np.arange(400_000).reshape(-1, 4))
    bags = nn.Bags(np.arange(200_000)[::2], np.arange(100_000))
    epoch = nn.Batches(column, bags, np.arange(100_000), batch_size=8)(0)
    tracemalloc.start()
    rows, keys, _, examples = epoch[3]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 and rows.flags.c_contiguous
    assert rows.tolist() == column[examples].tolist() and keys.tolist() == (2 * examples).tolist()


@pytest.mark.parity
@pytest.mark.parametrize("dtype", ["Int64", "UInt8", "boolean", "category"])
def test_a_missing_value_among_integers_is_named_with_its_column(dtype):
    import pandas as pd

    with pytest.raises(TypeError, match=r"column 'year'.* at \[1\] is missing"):
        nn.Batches({"year": pd.Series([1, None], dtype=dtype)}, batch_size=2)
    (whole,) = nn.Batches(pd.Series([1, 0], dtype=dtype), batch_size=2, shuffle=False)(0)[0]
    assert whole.tolist() == [1, 0] and whole.dtype.kind != "f"


@pytest.mark.parametrize(("item", "value"), [(7, -1), ("word", "<padding>"), ([0.5, 2.0], 0)])
def test_padded_sequences_come_with_their_lengths(item, value):
    column = nn.Padded([[item] * n for n in (2, 0, 3)], value=value)
    padded, lengths = nn.Batches(column, batch_size=3, shuffle=False)(0)[0]
    filler = [value] * 2 if isinstance(item, list) else value
    assert lengths.tolist() == [2, 0, 3]
    assert padded.tolist() == [[item] * n + [filler] * (3 - n) for n in (2, 0, 3)]


@pytest.mark.parametrize("drop_last", [False, True])
def test_grouping_by_length_saves_padding_and_still_shuffles(drop_last, rng):
    column = nn.Padded([[1] * n for n in rng.integers(1, 60, 1003)])
    batches = nn.Batches(np.arange(1003), column, batch_size=8, group_by_length=True, drop_last=drop_last)
    first, second = list(batches(0)), list(batches(1))
    assert len(set(flat(first))) == len(flat(first)) == (1000 if drop_last else 1003)
    assert sum(x.size for _, x, _ in first) < 1.1 * sum(x.sum() for _, x, _ in first)
    assert len({frozenset(b[0]) for b in first} & {frozenset(b[0]) for b in second}) < 5
    widths = [x.shape[1] for _, x, _ in first[:50]]
    assert widths != sorted(widths) and flat(batches(0)) == flat(first)
