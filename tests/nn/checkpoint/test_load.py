import tracemalloc

import numpy as np
import pytest

import ag
import nn
import storage
from tests.nn.checkpoint import writers as w
from tests.nn.checkpoint.models import Net, copied, mlp, other_values, refused, tied


@pytest.fixture
def model():
    return mlp()


@pytest.fixture
def state(model, rng):
    return other_values(model, rng)


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize("write", w.FORMATS)
def test_every_format_loads(write, model, state, path):
    report = nn.load(model, write(path, state))
    w.assert_same(model.state_dict(), state)
    assert report.loaded == {name: name for name in state}
    assert repr(report) == "<LoadReport: 6 loaded>"


def test_a_compiled_function_sees_the_loaded_values(state, path):
    layer = nn.Linear(4, 2)
    forward, x = ag.compile(layer, grad=False), np.ones((1, 4), np.float32)
    forward(x)
    nn.load(layer, w.write_zip(path, state), key="head")
    np.testing.assert_allclose(forward(x), x @ state["head.weight"].T + state["head.bias"], rtol=1e-6)


def test_one_error_lists_everything(model, state, path):
    state["head.wieght"] = state.pop("head.weight")
    state["body.0.bias"] = np.zeros(5, np.float32)
    state["body.2.bias"] = np.zeros(4, np.int64)
    state["extra"] = np.zeros((1, 2))
    with refused(model) as caught:
        nn.load(model, w.write_zip(path, state))
    assert str(caught.value).splitlines() == [
        f"{path} does not fit Net, which is unchanged.",
        "Missing from the file (1):",
        "  head.weight (Linear): shape (2, 4); the nearest in the file is head.wieght, shape (2, 4)",
        "Not in the model (2):",
        "  head.wieght, shape (2, 4)",
        "  extra, shape (1, 2)",
        "Wrong shape (1):",
        "  body.0.bias (Linear): the model has (4,), the file has (5,)",
        "Wrong dtype (1):",
        "  body.2.bias (Linear): the model has float32 (4,), the file has int64 (4,)",
        "rename= maps names; exclude= or strict=False loads a part.",
    ]


def test_damage_in_the_last_tensor_changes_nothing(model, state, path):
    data = bytearray(w.write_zip(path, state).read_bytes())
    data[data.index(state["head.bias"].tobytes())] ^= 1
    path.write_bytes(data)
    with refused(model, r"head.bias \(Linear\): .*checksum"):
        nn.load(model, path)


def test_floats_change_width_unless_they_overflow(model, state, path):
    wide = {name: value.astype(np.float64) for name, value in state.items()}
    nn.load(model, w.write_safetensors(path, wide))
    w.assert_same(model.state_dict(), state)
    wide = {name: value + 1 for name, value in wide.items()} | {"head.bias": np.array([np.inf, 1e300])}
    with refused(model, r"1e\+300 does not fit in float32"):
        nn.load(model, w.write_safetensors(path, wide))


def test_integer_and_bool_buffers():
    model = Net(mask=nn.Buffer([False, False]), ids=nn.Buffer([0, 0]))
    model.load_state_dict({"mask": np.array([True, False]), "ids": np.array([3, 4], np.uint8)})
    w.assert_same(model.state_dict(), {"mask": np.array([1, 0]), "ids": np.array([3, 4])})
    with refused(model, "9223372036854775808 does not fit in int64"):
        model.load_state_dict({"mask": [0, 0], "ids": np.array([0, 2**63], np.uint64)})


def test_a_read_only_store_is_found_before_anything_changes(model, state, tmp_path):
    with storage.Store(tmp_path / "db") as store:
        nn.attach(model.head, store)
    with refused(model, r"head.weight \(Linear\): .*closed"):
        model.load_state_dict(state)


@pytest.mark.parametrize("key", ["any_name", "module"])
def test_the_key_that_fits_is_found(key, model, state, path):
    saved = {"epoch": 1, "optimizer": {"state": {0: {"m": state["head.bias"]}}}, key: state}
    report = nn.load(model, w.write_zip(path, saved))
    w.assert_same(model.state_dict(), state)
    assert (report.key, report.skipped) == (key, ["optimizer.state.0.m"])
    assert report.loaded["head.bias"] == f"{key}.head.bias"
    assert model.load_state_dict(saved | {"ragged": [[1], []]}).key == key


def test_keys_that_fit_equally_are_listed(model, state, path):
    w.write_zip(path, {"model": copied(model), "ema": state})
    with refused(model, "pass one of 'model', 'ema' as key="):
        nn.load(model, path)
    with refused(model, "key 'net'; the candidates are 'model', 'ema'"):
        nn.load(model, path, key="net")
    with refused(model, "candidates for key= are 'model', 'ema'"):
        nn.load(model, path, key="")
    nn.load(model, path, key="ema")
    w.assert_same(model.state_dict(), state)


def test_a_part_of_a_model_is_never_taken_for_the_whole(model, state, path):
    head = w.module("a.Linear", {"weight": state["head.weight"], "bias": state["head.bias"]})
    with refused(model, "prefix 'head': pass it as key="):
        nn.load(model.head, w.write_zip(path, w.module("a.Net", modules={"head": head})))
    with refused(model, "prefix 'head': load into that part"):
        nn.load(Net(head=model.head), w.write_zip(path, head))


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.module."])
def test_wrappers_prefixes_stack(prefix, model, state, path):
    inside = {name.replace("body.", "body._orig_mod."): value for name, value in state.items()}
    nn.load(model, w.write_zip(path, {"state_dict": prefixed(prefix, inside)}))
    w.assert_same(model.state_dict(), state)


@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_model_may_have_a_part_called_module(prefix, rng):
    model = Net(module=nn.Linear(2, 2), weight=nn.Param(np.zeros((2, 2))), head=nn.Linear(2, 1))
    state = other_values(model, rng)
    model.load_state_dict(prefixed(prefix, state))
    w.assert_same(model.state_dict(), state)


def test_two_keys_for_one_name(model, state):
    with refused(model, "head.bias and module.head.bias both become head.bias"):
        nn.load(model, state | {"module.head.bias": state["head.bias"]}, strict=False)
    with refused(model, "body.0.bias and body.2.bias both become body.0.bias"):
        nn.load(model, state, rename={r"\.2\.": ".0."})


def test_layers_are_never_renumbered(state):
    model = Net(body=nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4)), head=nn.Linear(4, 2))
    with refused(
        model, r"body.1.weight \(Linear\): shape \(4, 4\); the nearest in the file is body.2.weight"
    ):
        nn.load(model, state)
    nn.load(model, state, rename={r"^body\.2": "body.1"})
    np.testing.assert_array_equal(model.body[1].weight.value, state["body.2.weight"])


def test_renames_are_chained(model, state):
    theirs = {name.replace("body.", "features_"): value for name, value in state.items()}
    rules = [(r"_(\d)", r".\1"), (r"^features\.", lambda match: "body.")]
    assert nn.load(model, theirs, rename=rules).loaded["body.2.bias"] == "features_2.bias"
    w.assert_same(model.state_dict(), state)
    with refused(model, "The rename 'featrues' changed no name"):
        nn.load(model, theirs, rename={"featrues": "body"})


def test_filters_leave_out_both_sides_and_say_so(model, state):
    state["head.weight"], before = np.zeros((1000, 4), np.float32), copied(model)
    with refused(model, "Wrong shape"):
        nn.load(model, state, strict=False)
    report = nn.load(model, state, exclude="head")
    assert report.kept == report.skipped == ["head.weight", "head.bias"]
    w.assert_same(model.state_dict(), state | {name: before[name] for name in report.kept})
    assert list(nn.load(model, state, include=["*.bias"], exclude="body.0").loaded) == [
        "body.2.bias",
        "head.bias",
    ]


def test_partial_loading_reports_the_rest(model, state):
    state["other"] = state.pop("head.bias")
    report = model.load_state_dict(state, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["head.bias"], ["other"])
    np.testing.assert_array_equal(model.head.weight.value, state["head.weight"])
    with pytest.raises(nn.CheckpointError, match=r"net\."):
        model.load_state_dict(prefixed("net.", state), strict=False)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"exclude": "haed"}, ValueError, "exclude: the pattern 'haed' matches none"),
        ({"rename": {"(": ""}}, ValueError, "not valid"),
        ({"rename": {"a": r"\1"}}, ValueError, "not valid"),
        ({"rename": ("ab", "cd")}, TypeError, "pairs"),
        ({"transpose": True}, TypeError, "layer types"),
        ({"adapters": {"Linear": dict}}, TypeError, "layer types"),
        ({"table_keys": {"head.weight": []}}, ValueError, "stored tables are"),
    ],
)
def test_wrong_options(options, error, message, model, state):
    with pytest.raises(error, match=message):
        nn.load(model, state, **options)


def test_wrong_arguments(model, state, path):
    with pytest.raises(TypeError, match="must be an nn.Module"):
        nn.load(path, model)
    with pytest.raises(TypeError, match="nn.load takes a path"):
        model.load_state_dict(str(path))
    with refused(model, r"Wrong dtype \(1\)"):
        model.load_state_dict(state | {"head.bias": ["a", "b"]})


@pytest.mark.parametrize("names", [["words.weight"], ["out.weight"], ["words.weight", "out.weight"]])
def test_a_tied_weight_may_be_stored_once(names, path, rng):
    model, weight = tied(), rng.normal(size=(5, 3)).astype(np.float32)
    report = nn.load(model, w.write_zip(path, dict.fromkeys(names, weight)))
    assert model.out.weight is model.words.weight and len(report.loaded) == 2
    np.testing.assert_array_equal(model.out.weight.value, weight)


def test_a_tied_weight_cannot_take_two_values(rng):
    model = tied()
    with refused(model, r"out.weight \(Linear\): it is tied to words.weight"):
        model.load_state_dict(other_values(model, rng))


def test_num_batches_tracked_is_0_d_and_may_be_absent(path, rng):
    norm = nn.BatchNorm1d(2)
    state = other_values(norm, rng) | {"num_batches_tracked": np.array(5)}
    nn.load(norm, w.write_legacy(path, state))
    w.assert_same(norm.state_dict(), state)
    del state["num_batches_tracked"]
    assert nn.load(norm, state).kept == ["num_batches_tracked"]


def test_gamma_and_beta_only_for_a_layer_that_is_a_norm():
    theirs = {"gamma": np.full(3, 2, np.float32), "beta": np.full(3, 5, np.float32)}
    norm = nn.LayerNorm(3)
    assert nn.load(norm, theirs).loaded == {"weight": "gamma", "bias": "beta"}
    w.assert_same(norm.state_dict(), {"weight": theirs["gamma"], "bias": theirs["beta"]})
    lookalike = Net(weight=nn.Param(np.ones(3)), bias=nn.Param(np.ones(3)))
    with refused(lookalike, "Missing"):
        nn.load(lookalike, theirs)


@pytest.mark.parametrize(
    "names",
    [("weight_g", "weight_v"), ("parametrizations.weight.original0", "parametrizations.weight.original1")],
)
def test_weight_norm_is_folded(names, path):
    layer, v = nn.Linear(2, 2, bias=False), np.array([[3.0, 4.0], [0.0, -2.0]])
    nn.load(layer, w.write_zip(path, {names[0]: np.array([[10.0], [7.0]]), names[1]: v}))
    np.testing.assert_allclose(layer.weight.value, [[6, 8], [0, -7]])
    with refused(layer, "is not the magnitude of"):
        nn.load(layer, {names[0]: np.ones((3, 1)), names[1]: v})


@pytest.mark.parametrize("layers", [nn.Linear, "body", ["body.0", "body.2.weight"]])
def test_transposed_only_when_asked_and_only_for_those_layers(layers, path, rng):
    model = Net(words=nn.Embedding(4, 4), body=mlp().body)
    state = other_values(model, rng)
    w.write_safetensors(path, {name: value.T if "body" in name else value for name, value in state.items()})
    with refused(model, "pass transpose="):
        nn.load(model, path)
    nn.load(model, path, transpose=layers)
    w.assert_same(model.state_dict(), state)


def test_own_adapter(model, state, path):
    def split(layer, arrays):
        return {"weight": arrays["joined"][:, :-1], "bias": arrays["joined"][:, -1]}

    theirs = {
        f"{name}.joined": np.column_stack([state[f"{name}.weight"], state[f"{name}.bias"]])
        for name in ("body.0", "body.2", "head")
    }
    report = nn.load(model, w.write_zip(path, theirs), adapters={nn.Linear: split})
    w.assert_same(model.state_dict(), state)
    assert report.loaded["head.bias"] == "head.joined"

    with pytest.raises(KeyError, match="adapter of body.0 was given 'weight', 'bias'"):
        nn.load(model, state, adapters={nn.Linear: split})

    def drop(layer, arrays):
        return {name: arrays[name] for name in layer.state_dict()}

    assert nn.load(model, state | {"head.mask": 1}, adapters={nn.Linear: drop}).skipped == ["head.mask"]


@pytest.mark.parametrize("write", [w.write_zip, w.write_legacy, w.write_safetensors])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_one_tensor_is_held_at_a_time(write, dtype, path, monkeypatch):
    monkeypatch.setattr("storage.inputs.tensors.BLOCK_BYTES", 1 << 16)
    model = Net(parts=[nn.Param(np.zeros((1024, 512), np.float32)) for _ in range(4)])
    write(path, {name: np.ones(value.shape, dtype) for name, value in model.state_dict().items()})
    tracemalloc.start()
    nn.load(model, path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * 1024 * 512 * 4 and model.parts[3].value.all()
