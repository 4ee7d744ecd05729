"""`nn.onnx.export` of whole models, against ONNX Runtime at other sizes, and what it must refuse."""

import os
import types
from pathlib import Path

import numpy as np
import onnx
import pytest

import ag
import nn
import storage
from examples.ctr import ClickModel
from nn.onnx.exporter import writing
from tests.onnx.runtime import assert_agree, eagerly, session_of


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(fn, path, example, *others, tolerance=2e-5, **options):
    nn.onnx.export(fn, example, path, **options)
    onnx.checker.check_model(path, full_check=True)
    run = session_of(path)
    for arrays in (example, *others):
        assert_agree(eagerly(fn, *arrays), run(*arrays), tolerance)
    return run


def declared(path):
    graph = onnx.load(path, load_external_data=False).graph
    return {
        x.name: [n.dim_param or n.dim_value for n in x.type.tensor_type.shape.dim]
        for x in (*graph.input, *graph.output)
    }


@pytest.fixture
def store(tmp_path_factory):
    with storage.Store(tmp_path_factory.mktemp("store") / "db") as store:
        yield store


def test_a_convolutional_net_takes_any_batch_and_image_and_loads_again(path):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True), nn.Dropout(),
        nn.GroupNorm(2, 4), nn.AvgPool2d(2, 1, 1), nn.AdaptiveAvgPool2d((2, 3)), nn.Flatten(), nn.Linear(24, 5),
    )  # fmt: skip
    model(ag.Graph().constant(floats(8, 3, 9, 9)))  # This moves the running statistics.
    others = [[floats(n, 3, h, w)] for n, h, w in [(5, 9, 40), (2, 33, 12), (70, 14, 15)]]
    axes = {"images": {0: "batch", 2: "height", 3: "width"}}
    check(model, path, [floats(1, 3, 16, 16)], *others, input_names=["images"], dynamic_axes=axes)
    assert declared(path) == {"images": ["batch", 3, "height", "width"], "output": ["batch", 5]}
    again = nn.onnx.load(path)
    assert_agree(eagerly(again, *others[0]), eagerly(model, *others[0]))
    assert dict(again.named_parameters()).keys() >= {"0.weight", "9.weight", "9.bias"}


def test_a_transformer_takes_any_lengths(path):
    transformer = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    positions = nn.SinusoidalPositions(8, batch_first=True)

    def translate(source, target, padding):
        future = nn.Transformer.generate_square_subsequent_mask(target.shape[1], device=target.device)
        return transformer(
            positions(source), positions(target), tgt_mask=future, src_key_padding_mask=padding
        )

    def batch(n, s, t):
        return floats(n, s, 8), floats(n, t, 8), np.arange(s) > np.arange(n)[:, None]

    axes = dict.fromkeys(["source", "target", "padding"], (0, 1))
    check(translate, path, batch(2, 2, 2), batch(1, 1, 1), batch(3, 40, 7), batch(5, 2, 9), dynamic_axes=axes)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    "make", [nn.RNN, nn.GRU, nn.LSTM, lambda *sizes, **more: nn.LSTM(*sizes, proj_size=3, **more)]
)
def test_recurrent_layers_take_any_lengths(path, make, quantized):
    layers = make(4, 6, 2, bidirectional=True)
    layers = nn.quantize(layers) if quantized else layers

    def run(x, lengths):
        y, state = layers(x, lengths=lengths)
        return y, *(state if isinstance(state, tuple) else [state])

    batches = [(floats(t, n, 4), (t - np.arange(n)) % (t + 1)) for t, n in [(3, 2), (1, 1), (12, 3), (2, 5)]]
    check(run, path, *batches, dynamic_axes={"x": [0, 1]}, tolerance=0.01 if quantized else 2e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(
            nn.Conv1d(4, 4, 3, padding="same", padding_mode="replicate"), nn.BatchNorm1d(4)
        ),
        lambda: nn.Sequential(
            nn.ConvTranspose1d(4, 2, 3, 2), nn.InstanceNorm1d(2), nn.PReLU(2), nn.Softmax(1)
        ),
        lambda: nn.Sequential(nn.AdaptiveAvgPool1d(5), nn.Highway(5), nn.RMSNorm(5), nn.Sparsemax()),
    ],
    ids=range(3),
)
def test_layers_on_signals_take_any_length(path, make):
    batches = [[floats(n, 4, length)] for n, length in [(2, 6), (1, 1), (3, 50), (700, 3)]]
    check(make(), path, *batches, input_names=["x"], dynamic_axes={"x": [0, 2]}, tolerance=1e-4)


def test_quantized_layers_stay_int8(path):
    model = nn.Sequential(nn.Linear(200, 300), nn.ReLU(), nn.Linear(300, 100))
    nn.onnx.export(model, [floats(2, 200)], path)
    size, odd = path.stat().st_size, np.array([[0.0], [1e30], [np.nan]], "f4") * floats(3, 200)
    check(
        nn.quantize(model), path, [floats(2, 200)], [floats(1, 200)], [floats(9, 200)], [odd], tolerance=2e-3
    )
    assert path.stat().st_size < 0.3 * size


def test_the_click_model_keeps_its_string_ids(path, store, rng):
    model = ClickModel(store, types.SimpleNamespace(id_names=["site", "user", "ad"], count_names=["age"]), 4)

    def clicks(n, ids):
        return rng.choice(["", "ünï", "a\0b", *map(str, range(ids))], (n, 3)).astype(object), floats(n, 2)

    def loss(ids, counts):
        return nn.binary_cross_entropy_with_logits(model(ids, counts), ag.ones_like(counts[:, 0]))

    nn.Trainer(model, loss, nn.optim.RowwiseAdagrad(model, lr=0.1), store=store, progress=False).fit(
        [clicks(64, 20)] * 2
    )
    assert all(len(field.table) > 10 for field in model.fields)
    check(model, path, clicks(4, 20), clicks(1, 20), clicks(300, 40))
    assert declared(path) == {"ids": ["ids_0", 3], "counts": ["ids_0", 2], "output": ["ids_0"]}


def bags_of(rng, n, key):
    sizes = rng.integers(4, size=n)
    return key(rng.integers(12, size=sizes.sum() + 2)), np.cumsum(sizes) - sizes


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("key", "settings"),
    [
        (np.asarray, {}),
        (np.asarray, {"unknown_key": 3}),
        (
            lambda k: k * 2**59 - 2**62,
            {"padding_key": -(2**62), "unknown_key": 2**59 - 2**62, "dtype": "float16"},
        ),
        (lambda k: k.astype(str).astype(object), {"padding_key": "11", "unknown_key": "2"}),
        (lambda k: k.astype(str).astype(object), {"unknown_key": "has no row", "dtype": "float64"}),
    ],
    ids=range(5),
)
def test_tables_keep_their_keys_their_pooling_and_their_rule_for_unknown_keys(
    path, store, rng, mode, key, settings
):
    table = store.table("words", 3, **settings)
    known = [k for k in key(np.arange(8)).tolist() if k != settings.get("padding_key")]
    table.put(known, floats(len(known), 3))
    rows, bag = nn.StoredEmbedding(table), nn.StoredEmbeddingBag(table, mode)
    closed = nn.StoredEmbeddingBag(table, mode, include_last_offset=True)

    def pool(keys, offsets):
        weights = (
            ag.arange(keys.shape[0], dtype=rows.weight.dtype, device=keys.device) if mode == "sum" else None
        )
        ended = ag.cat([offsets, ag.full((1,), keys.shape[0], device=keys.device)])
        return rows(keys), bag(keys, offsets, weights), bag(keys[None]), closed(keys, ended)

    check(pool, path, *(bags_of(rng, n, key) for n in (3, 1, 2, 40)))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embeddings_in_memory_keep_their_padding_and_their_range(path, rng, mode):
    rows, bag = nn.Embedding(12, 3, padding_idx=1), nn.EmbeddingBag(12, 3, mode=mode, padding_idx=1)
    batches = [bags_of(rng, n, np.asarray) for n in (3, 1, 40)]
    run = check(lambda keys, offsets: (rows(keys), bag(keys, offsets)), path, *batches)
    for keys, offsets in ([-1], [0]), ([12], [0]), ([0, 1], [0, 3]), ([0, 1], [0, 2, 1]):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(keys, offsets)


def test_rows_can_be_inputs(path, store, rng):
    class Ranker(nn.Module):
        def __init__(self, table):
            self.item, self.history = nn.StoredEmbedding(table), nn.StoredEmbeddingBag(table)

        def forward(self, item, history):
            return (self.item(item) * self.history(history)).sum(1)

    (table := store.table("items", 3)).put(np.arange(8), floats(8, 3))
    item, history, model = rng.integers(12, size=5), rng.integers(12, size=(5, 4)), Ranker(table)
    nn.onnx.export(model, [item[:2], history[:2]], path, rows_as_inputs=True)
    assert list(declared(path)) == [
        "item",
        "history",
        "items.0.rows",
        "items.1.rows",
        "items.1.found",
        "output",
    ]
    given = table.get(item, default=0), table.get(history, default=np.nan), history < 8
    assert_agree(eagerly(model, item, history), session_of(path)(item, history, *given))


def test_large_tensors_are_external_and_an_export_is_whole_or_not_at_all(path, store, monkeypatch):
    monkeypatch.setattr(writing, "LARGE_BYTES", 1000)
    (table := store.table("items", 8)).put(np.arange(9000) * 7, floats(9000, 8))
    model, keys = nn.Sequential(nn.StoredEmbedding(table), nn.Linear(8, 50)), np.arange(0, 63_000, 11)
    for _ in range(2):
        expected = check(model, path, [keys])(keys)
    files = sorted(path.parent.iterdir())
    assert len(files) == 2 and files[1].stat().st_size > 9000 * 8 * 4 > files[0].stat().st_size
    table.put([0], np.ones((1, 8)))
    replace = Path.replace

    for failing in (".data", ".onnx"):

        def fail(source, target, failing=failing):
            if target.suffix == failing:
                raise OSError("the disk is full")
            return replace(source, target)

        monkeypatch.setattr(Path, "replace", fail)
        with pytest.raises(OSError, match="full"):
            nn.onnx.export(model, [keys], path)
        assert sorted(path.parent.iterdir()) == files
        assert_agree(session_of(path)(keys), expected)


@pytest.mark.parametrize(
    ("family", "precision"),
    [("bert", "float32"), ("bert", "int8"), ("mpnet", "float32"), ("distilbert", "float32")],
)
def test_a_fine_tuned_classifier_takes_any_batch_and_length(torch, tmp_path, path, store, family, precision):
    from tests.pretrained import tiny

    (folder := tmp_path / family).mkdir()
    options = {"precision": precision, "store": store if family == "bert" else None, "progress": False}
    model = nn.pretrained.Classifier(tiny.write(folder, family), ["no", "yes"], **options)
    texts = ["the cat sat", "a dog", "the dog sat on the cat and the mat", "", "on"]
    model.fit(texts, ["no", "yes", "no", "yes", "no"], epochs=2, lr=1e-3)
    nn.onnx.export(model, [model.tokenize(texts[:1])], path)
    assert list(declared(path)) == ["ids", "types", "offsets", "span", "output"]
    run = session_of(path)
    for batch in (texts[3:4], texts, texts[::-1] * 9):
        assert_agree(model.logits(batch), run(*model.tokenize(batch)), 0.02 if precision == "int8" else 2e-5)


def test_arguments_and_results_may_be_nested(path):
    def fn(batch, unused, pair):
        return {"total": batch["x"] + pair[0], "count": pair[1].sum()}

    nn.onnx.export(fn, [{"x": floats(2, 3)}, None, (floats(2, 3), np.arange(4))], path)
    assert declared(path) == {
        "x": ["x_0", 3],
        "pair_0": ["x_0", 3],
        "pair_1": ["pair_1_0"],
        "total": ["x_0", 3],
        "count": [],
    }


def test_an_axis_that_the_function_fixes_is_fixed_in_the_file(path):
    check(
        lambda query, items: query * items + floats(3),
        path,
        [floats(1, 3), floats(4, 3)],
        [floats(1, 3), floats(9, 3)],
    )
    assert declared(path)["query"] == [1, 3]
    check(lambda x: x + floats(3), path, [floats(3)])
    assert declared(path)["x"] == [3]
    with pytest.raises(ValueError, match="axis 0 of 'x' cannot vary"):
        nn.onnx.export(lambda x: x + floats(3), [floats(3)], path, dynamic_axes={"x": [0]})


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 2 if x.shape[0] > 3 else x,
        lambda x: x * 2 if x.shape[0] == 1 else x,
        lambda x: x * 2 if x.shape[0] % 2 else x,
        lambda x: x * 2 if 1 / x.shape[0] < 0.3 else x,
        lambda x: x[:3].mean(0),
        lambda x: x[-6:] / x[-6:].shape[0] ** 0.5,
        lambda x: x[::-2].flatten(),
        lambda x: ag.cat(x.split(4)[::-1]),
        lambda x: x.chunk(2)[-1].var(0, correction=0),
        lambda x: ag.avg_pool1d(x.T, 1, 3, ceil_mode=True).flatten(),
        lambda x: x.roll(7, 0).T.softmax(0),
    ],
    ids=range(11),
)
def test_another_size_gives_the_right_result_or_an_error(path, fn):
    right = 0
    for example in (1, 4, 5, 9):
        run = check(fn, path, [floats(example, 2)])
        for n in range(1, 20):
            try:
                theirs = run(floats(n, 2))
            except Exception as error:
                assert "ONNXRuntimeError" in str(error)
            else:
                assert_agree(eagerly(fn, floats(n, 2)), theirs)
                right += 1
    assert right >= 8


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (ag.elementwise_operator(lambda x: x + 1.0, lambda x: 1.0, name="relu"), "the operator 'relu'"),
        (lambda x: ag.numpy_operator(np.sinh, name="mine")(x) + ag.rand_like(x), "'mine', 'rand'"),
        (lambda x: x / len(x), r"test_export.py:\d+ needs its size"),
        (lambda x: x.squeeze(), "squeeze of an axis that varies"),
        (lambda x: x + np.random.default_rng().random(), "recorded different things"),
        (lambda x: (x, 3), "a result: expected a node"),
        (ag.compile(ag.relu), "pass what was given to ag.compile"),
    ],
    ids=range(7),
)
def test_what_cannot_be_exported_is_named_and_leaves_no_file(path, fn, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nn.onnx.export(fn, [floats(2, 3)], path)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arguments": floats(2, 3)}, "must be a list"),
        ({"dynamic_axes": {"y": [0]}}, "the inputs are x"),
        ({"dynamic_axes": {"x": [2]}}, "no axis 2"),
        ({"input_names": ["a", "b"]}, "1 different names"),
        ({"output_names": ["x"]}, "'x' names both"),
    ],
    ids=range(5),
)
def test_wrong_arguments_are_named(path, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nn.onnx.export(**{"fn": ag.relu, "arguments": [floats(2, 3)], "path": path} | options)


def test_crosses_of_integers_are_exported_and_those_of_strings_refused(path, rng):
    keys = rng.integers(-(2**63), 2**63, (2, 50))
    check(
        lambda a, b: (ag.cross_keys(a, b), (a // 64).sum(), a.amax(), a.sort()[0], a.cumsum(0)),
        path,
        list(keys),
    )
    with pytest.raises(ValueError, match="cross_keys of strings"):
        nn.onnx.export(ag.cross_keys, [np.array(["a", "b"])], path)
