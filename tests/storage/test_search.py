import contextlib
import pickle
import shutil
import threading
import tracemalloc

import lmdb
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import ag
import nn
from storage import CorruptStoreError, Store, StoreError
from storage.format.layout import CHECKED, OFFSET
from storage.rows.scan import Scan
from tests.storage.helpers import add, in_child, make_keys, use_small_blocks

METRICS = ("cosine", "dot", "l2")


@pytest.fixture(params=[0, 1 << 30], ids=["in place", "copied"])
def store(tmp_path, monkeypatch, request):
    monkeypatch.setattr("storage.search.rows.SMALL_BYTES", request.param)
    use_small_blocks(monkeypatch, 1 << 14)
    monkeypatch.setattr("storage.search.queries._LEAST_WORK", 1)
    with Store(tmp_path / "store") as store:
        yield store


def assert_exact(table, queries, k, metric, exclude=None, subset=None, among=None):
    """Against SciPy in float64, on the rows as the table gives them."""
    keys = np.array(sorted(table if subset is None else set(table) & set(among)), object)
    rows, wide = table.get(keys).astype(float), np.asarray(queries, float)
    losses = {
        "cosine": lambda: cdist(wide, rows, "cosine") - 1,
        "dot": lambda: -(wide[:, None] * rows).sum(axis=2),
        "l2": lambda: cdist(wide, rows, "sqeuclidean"),
    }[metric]()
    for loss, excluded in zip(losses, exclude or (), strict=False):
        loss[[key in set(excluded) for key in keys]] = np.inf
    order = np.argsort(losses, axis=1, kind="stable")[:, :k]
    found, scores = (subset or table).search(queries, k, metric=metric, exclude=exclude)
    assert found.tolist() == keys[order].tolist()
    expected = np.take_along_axis(losses, order, 1) * (1 if metric == "l2" else -1)
    np.testing.assert_allclose(scores, expected, rtol=1e-10, atol=1e-14 * (metric == "cosine"))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8"])
@pytest.mark.parametrize(("kind", "dim"), [("int", 3), ("str", 37), ("int", 64)])
def test_it_is_exact_with_rows_in_the_file_and_in_the_cache(store, rng, dtype, kind, dim):
    table, numbers = store.table("t", dim, dtype=dtype), rng.permutation(900) - 100
    for some in (numbers[:700], numbers[500:800], numbers[750:]):
        store.commit()
        table.put(
            make_keys(kind, some),
            rng.normal(size=(len(some), dim)) * 10 ** rng.uniform(-4, 1, (len(some), 1)),
        )
        table.delete(make_keys(kind, some[::7]))
    for metric in METRICS:
        for count, k in ((1, 1), (2, 300), (5, 10), (70, 4)):
            queries = rng.normal(size=(count, dim)).astype(np.float32)
            assert_exact(table, queries, k, metric)
            best = table.search(queries, 6, metric=metric)[0]
            assert_exact(
                table,
                queries,
                k,
                metric,
                [[*keys[: i % 6], *make_keys(kind, [5000])] for i, keys in enumerate(best)],
            )


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1, 1e20, 1e30])
def test_rounding_in_float32_hides_no_row(store, rng, scale, count):
    """The rows differ only in their last bits, and their squares may underflow or overflow."""
    table, centre = store.table("t", 20), rng.normal(size=20)
    table.put(range(1000), scale * (centre + 1e-6 * rng.normal(size=(1000, 20))))
    store.commit()
    for metric in METRICS:
        assert_exact(table, scale * rng.normal(size=(count, 20)), 5, metric)
    assert_exact(table, table.get(range(count)), 5, "l2")


@pytest.mark.parametrize("kind", ["int", "str"])
def test_ties_come_in_the_order_of_their_keys(store, rng, kind):
    table = store.table("t", 3)
    table.put(make_keys(kind, rng.permutation(2000) - 1000), rng.integers(-1, 2, (2000, 3)))
    store.commit()
    for metric in ("dot", "l2"):
        for queries in ([[0, 0, 0]], rng.integers(-1, 2, (9, 3))):
            assert_exact(table, queries, 150, metric)


def test_the_result_does_not_depend_on_the_number_of_threads(store, rng):
    table, queries, before = store.table("t", 16), rng.normal(size=(20, 16)), ag.get_num_threads()
    table.put(range(20_000), rng.integers(-1, 2, (20_000, 16)))
    store.commit()
    try:
        answers = [ag.set_num_threads(n) or np.array(table.search(queries, 50)) for n in (1, 2, 5)]
    finally:
        ag.set_num_threads(before)
    assert (answers[0] == answers[1]).all() and (answers[0] == answers[2]).all()


def test_short_answers_are_padded(store):
    words, ids, inf = store.table("words", 2), store.table("ids", 2), np.inf

    def answer(table, *arguments, **options):
        return [part.tolist() for part in table.search(*arguments, **options)]

    assert answer(ids, [[1, 0]], 2, exclude=[[1]]) == [[[-1, -1]], [[-inf, -inf]]]
    ids.put([7, 8], [[2, 0], [0, 3]])
    assert answer(ids, [[1, 0]], 3, metric="dot", exclude=[[8]]) == [[[7, -1, -1]], [[2, -inf, -inf]]]
    words.put(["", "zero", "nan", "inf"], [[2, 0], [0, 0], [np.nan, 1], [inf, 0]])
    assert answer(words, [[1, 0], [0, 0]], 2) == [[["", None], [None, None]], [[1, -inf], [-inf, -inf]]]
    assert answer(words, [[1, 0]], 3, metric="dot") == [[["", "zero", None]], [[2, 0, -inf]]]
    assert answer(words, [[0, 1]] * 3, 3, metric="l2") == [[["zero", "", None]] * 3, [[1, 5, inf]] * 3]
    earlier = words.search([[1, 0]], 2)[0]
    assert answer(words, [[1, 0]], 2, metric="dot", exclude=earlier)[0] == [["zero", None]]
    halves = store.copy_table("words", "halves", dtype="float16")
    assert answer(halves, [[1, 0]], 3, metric="dot") == answer(words, [[1, 0]], 3, metric="dot")
    assert ids.search([], 3)[0].shape == (0, 3) and ids.search([[1, 0]], 0)[1].shape == (1, 0)
    ids.delete([7, 8])
    assert answer(ids, [[1, 0]], 1) == [[[-1]], [[-inf]]]


def test_bad_arguments_are_named(store):
    table = store.table("t", 2)
    table.put(1, [1, 0])
    for queries, options, error, text in [
        ([1, 0], {}, ValueError, r"shape \(n, 2\).*pass \[query\]"),
        ([[1, 0, 0]], {}, ValueError, r"got \(1, 3\)"),
        (["a"], {}, TypeError, "real numbers"),
        ([[1, 0], [np.nan, 0]], {}, ValueError, "query 1 is not finite"),
        ([[1, 0]], {"k": -1}, ValueError, "k must be"),
        ([[1, 0]], {"metric": "ip"}, ValueError, "metric must be one of"),
        ([[1, 0]], {"exclude": [[1], [2]]}, ValueError, "each of the 1 queries, got 2"),
        ([[1, 0]], {"exclude": {0: [1]}}, TypeError, "a list of keys for each query"),
        ([[1, 0]], {"exclude": [["a"]]}, TypeError, "has int keys"),
    ]:
        with pytest.raises(error, match=text):
            table.search(queries, **{"k": 1, **options})
    store.close()
    with pytest.raises(StoreError, match="closed"):
        table.search([[1, 0]], 1)


def test_memory_follows_neither_the_table_nor_the_queries(store, rng, monkeypatch):
    monkeypatch.setattr("storage.search.queries._MOST_WORK", 1 << 28)
    table, queries = store.table("t", 64), rng.random((3000, 64), np.float32)
    table.put(range(40_000), rng.random((40_000, 64), np.float32))
    store.commit()
    first = table.search(queries[-1:], 3)
    tracemalloc.start()
    keys, scores = table.search(queries, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20 and (keys[-1:] == first[0]).all() and (scores[-1:] == first[1]).all()


def test_a_search_sees_one_state_of_a_table_that_is_being_changed(store):
    table, done = store.table("t", 8), threading.Event()
    table.put(range(3000), np.zeros((3000, 8)))

    def change():
        for value in range(1, 30):
            table.put(range(3000), np.full((3000, 8), value))
            store.commit()
        done.set()

    thread = threading.Thread(target=change)
    thread.start()
    while not done.is_set():
        keys, scores = table.search(np.ones((1, 8)), 3000, metric="dot")
        assert (keys == np.arange(3000)).all() and (scores == scores[0, 0]).all()
    thread.join()
    assert in_child(lambda: table.search(np.ones((1, 8)), 1, metric="dot")[1].item()) == 8 * 29


def test_moved_blobs_are_found_and_a_damaged_key_is_reported(store, tmp_path, rng):
    table = store.table("t", 8)
    for _ in range(3):
        table.put(make_keys("str", range(1000)), rng.normal(size=(1000, 8)))
        store.commit()
    directory = table._open_table.keyspaces["rows"].directory
    cell = 8 * directory.entries[directory.in_order()[-1], 1]
    store.close()
    shutil.copytree(store.path, tmp_path / "damaged")
    (tmp_path / "packed").mkdir()
    with lmdb.open(str(store.path), readonly=True) as environment:
        environment.copy(str(tmp_path / "packed"), compact=True)
    with Store(tmp_path / "packed", readonly=True) as packed:
        assert_exact(packed.table("t"), rng.normal(size=(1, 8)), 1000, "dot")
    with open(tmp_path / "damaged" / "data.mdb", "r+b") as file:
        file.seek(cell)
        file.write(b"\xff" * 8)
    with (
        Store(tmp_path / "damaged", readonly=True) as damaged,
        pytest.raises(CorruptStoreError, match="'t' does not match"),
    ):
        damaged.table("t").search(np.ones((1, 8)), 1000)


@pytest.mark.parity
@pytest.mark.parametrize("metric", METRICS)
def test_results_equal_those_of_faiss(store, rng, metric):
    import faiss

    rows, queries = (
        rng.normal(size=(5000, 48)).astype(np.float32),
        rng.normal(size=(50, 48)).astype(np.float32),
    )
    table = store.table("t", 48)
    table.put(range(5000), rows)
    keys, scores = table.search(queries, 10, metric=metric)
    if metric == "cosine":
        faiss.normalize_L2(rows), faiss.normalize_L2(queries)
    index = faiss.IndexFlatL2(48) if metric == "l2" else faiss.IndexFlatIP(48)
    index.add(rows)
    expected_scores, expected_keys = index.search(queries, 10)
    np.testing.assert_array_equal(keys, expected_keys, strict=True)
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_cosine_leaves_out_rows_of_zeros_but_not_tiny_ones(store, rng, dtype):
    table, rows, queries = (
        store.table("t", 8, dtype=dtype),
        rng.normal(size=(300, 8)),
        rng.normal(size=(70, 8)),
    )
    rows[::2], rows[1] = 0, 1e-30  # Its sum of squares is 0 in float32.
    table.put(np.arange(300), rows)
    found = [table.search(some, 200)[0] for some in (queries, queries[:1])]
    table.delete(np.arange(0, 300, 2))
    assert_exact(table, queries, 150, "cosine")
    for keys in found:
        assert (keys == table.search(queries[: len(keys)], 200)[0]).all()


def test_a_close_cannot_come_between_the_steps_that_begin_a_search(store, monkeypatch):
    def spans_after_close(scan):
        closer.start()
        closer.join(0.05)
        return spans(scan)

    (table := store.table("t", 1)).put(1, [1.0])
    store.commit()
    monkeypatch.setattr("storage.search.rows.SMALL_BYTES", 0)
    closer, spans = threading.Thread(target=store.close), Scan.spans
    monkeypatch.setattr(Scan, "spans", spans_after_close)
    with contextlib.suppress(StoreError):
        assert table.search([[1.0]], 1)[0].tolist() == [[1]]
    closer.join()


@pytest.mark.parametrize(
    ("kind", "dtype"), [("int", "float32"), ("str", "float64"), ("str", "int8"), ("int", "float16")]
)
def test_a_table_and_a_subset_stay_right_whatever_happens_between_searches(store, rng, kind, dtype):
    def keys(count):
        return np.asarray(make_keys(kind, rng.integers(3000, size=count))).tolist()

    def put():
        table.put(keys(400), rng.normal(size=(400, 19)))

    def train():
        if dtype in ("float32", "float64"):
            add(table, list(set(keys(300))))

    def roll_back():
        store.roll_back("start")

    table, among = store.table("t", 19, dtype=dtype), keys(2500)
    subset = table.subset(among)
    assert len(subset) == 0 and (subset.search(np.ones((1, 19)), 2)[1] == -np.inf).all()
    put(), put(), store.commit(), store.tag("start")
    with Store(store.path, readonly=True) as reader:
        sides = [(table, subset), (reader.table("t"), reader.table("t").subset(among))]
        changes = [
            put,
            put,
            train,
            lambda: table.delete(keys(500)),
            store.commit,
            store.commit,
            reader.refresh,
        ]
        changes += [
            lambda: store.compact(erase=False),
            lambda: table.prune(max_rows=500, include_imported=True),
            roll_back,
        ]
        for change in [*rng.permutation(changes * 3), put, store.commit, reader.refresh]:
            change()
            for whole, part in sides:
                queries, metric = rng.normal(size=(rng.choice([1, 9]), 19)), rng.choice(METRICS).item()
                assert_exact(whole, queries, 20, metric)
                assert_exact(whole, queries, 20, metric, [keys(200) for _ in queries], part, among)
                assert len(part) == len(set(whole) & set(among))
    store.delete_tag("start")
    store.compact()  # This writes a new file.
    assert_exact(table, queries, 20, "dot", None, subset, among)
    assert_exact(table, queries, 20, "dot", None, pickle.loads(pickle.dumps(subset)), among)
    assert in_child(lambda: subset.search(queries, 1)[0].tolist()) == subset.search(queries, 1)[0].tolist()


def test_a_subset_has_its_own_keys_and_ends_with_its_table(store):
    table, keys = store.table("t", 1), np.array([3, 1, 3])
    strings, subset = table.subset(["a"]), table.subset(keys)
    table.put(range(5), np.arange(5)[:, None])
    keys[:] = 4
    assert subset.search([[1]], 3, metric="dot")[0].tolist() == [[3, 1, -1]]
    assert table.subset([]).search([[1]], 1)[0].tolist() == [[-1]]
    for wrong in (lambda: table.subset(["a"]), lambda: strings.search([[1]], 1)):
        with pytest.raises(TypeError, match="has int keys"):
            wrong()
    store.delete_table("t")
    with pytest.raises(StoreError, match="was deleted"):
        subset.search([[1]], 1)


def test_a_tie_at_the_end_of_a_subsets_answer_is_completed_within_the_subset(store):
    (table := store.table("t", 1)).put(range(100), np.ones((100, 1)))
    keys, scores = table.subset(range(10)).search([[1]], 2)
    assert nn.recall_at_k([[9]], keys, 2, scores=scores) == pytest.approx(0.2)


def test_a_subset_with_many_uncommitted_rows_writes_them_out(store, rng, monkeypatch):
    monkeypatch.setattr("storage.search.rows.MOST_COPIED_BYTES", 1000)
    (table := store.table("t", 8)).put(range(500), rng.normal(size=(500, 8)))
    assert_exact(table, rng.normal(size=(1, 8)), 5, "dot", None, table.subset(range(100)), range(100))
    assert store.stats()["tables"]["t"]["cached_rows"] == 0


def test_rows_that_a_lookup_has_found_damaged_are_not_searched_again(store, rng, monkeypatch):
    monkeypatch.setattr("storage.search.rows.SMALL_BYTES", 0)
    (table := store.table("t", 8)).put(range(500), rng.normal(size=(500, 8)))
    store.commit()
    searches = table.search, table.subset(range(50)).search
    for search in searches:
        search(np.ones((1, 8)), 1)
    directory = table._open_table.keyspaces["rows"].directory
    entry = directory.entries[directory.in_order()[0]]
    with open(store.path / "data.mdb", "r+b") as file:
        file.seek(8 * entry[OFFSET] + 20)
        file.write(b"damage")
    entry[CHECKED] = 0  # A lookup does this when a page that it has read anew fails its check.
    for search in searches:
        with pytest.raises(CorruptStoreError):
            search(np.ones((1, 8)), 1)


def test_a_search_leaves_no_pin_behind(store, rng):
    (table := store.table("t", 8)).put(range(500), rng.normal(size=(500, 8)))
    store.commit()
    subset = table.subset(range(50))
    table.search(np.ones((1, 8)), 1), subset.search(np.ones((1, 8)), 1)
    table.delete(3)
    store.compact()  # It would raise if it could not erase.
    assert len(subset) == 49
