"""`nn.onnx.load` on small graphs, against ONNX's own cases and ONNX Runtime, and on files that it must refuse."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ag
import nn
import storage
from nn.__main__ import main
from tests.onnx import manual, standard
from tests.onnx.runtime import assert_agree, eagerly, session_of


def write(path, text, opset=20, saving=None, **weights):
    """A file from ONNX's syntax for a graph, with these initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> main {text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, path, **saving or {})
    return path


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def check(path, *batches):
    model, theirs = nn.onnx.load(path), session_of(path)
    compiled = ag.compile(model, training=False, grad=False)
    for arrays in batches:
        assert_agree(eagerly(model, *arrays), theirs(*arrays))
        assert_agree(compiled(*arrays), theirs(*arrays))
    return model


def operators_of(model):
    return [step.operator for step in model._program.steps]


def test_the_standards_cases_pass_or_are_refused(tmp_path):
    passed = set()
    for case in standard.cases():
        if not isinstance(model := standard.loaded(case, tmp_path), str):
            standard.check(case, model)
            passed.add(case.name)
    counted = [case.name in passed for case in standard.cases() if standard.has_our_types(case)]
    assert np.mean(counted) > 0.7


def test_all_that_is_not_supported_is_listed(path):
    text = """(float[1,1,2,2,2] x, float16[2] h, int64[2,2] i) => (float y, int64 places, z, r, s) {
        y, places = MaxPool<kernel_shape=[1,1,1]>(x)
        c = Conv(x, x)
        d = own.Secret(c)
        z = Det(d)
        r = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x)
        s = MatMul(i, i)
    }"""
    with pytest.raises(ValueError) as error:
        nn.onnx.load(write(path, text))
    for part in (
        "own.Secret",
        "Det",
        "float16",
        "Indices",
        "tf_crop",
        "MatMul with integers",
        "three or more",
    ):
        assert part in str(error.value)


@pytest.mark.parametrize(("opset", "message"), [(10, "Clip as in opset 10"), (999, "it has opset 999")])
def test_other_opsets_are_refused(path, opset, message):
    with pytest.raises(ValueError, match=message):
        nn.onnx.load(write(path, "(float[n] x) => (float[n] y) { y = Clip(x) }", opset))


def test_softmax_keeps_the_meaning_of_its_opset(path, rng):
    for opset in (11, 13):
        check(
            write(path, "(float[2,3,4] x) => (y) { y = Softmax<axis=1>(x) }", opset), [floats(rng, 2, 3, 4)]
        )


def test_narrow_integers_overflow_as_they_should(path):
    text = """(int64[n] x) => (int64[n] y, int64[n] z) {
        i = Cast<to=6>(x)  j = Mul(i, i)  y = Cast<to=7>(j)  u = Cast<to=2>(x)  z = Cast<to=7>(u)
    }"""
    check(write(path, text), [np.array([-1, 300, 70_000, 2**40 + 5])])


def test_arithmetic_on_shapes_serves_every_size_with_one_recording(path, rng):
    text = """(float[n,m] x) => (y, z) <int64 zero = {0}, int64 one = {1}, int64[1] rest = {-1}, int64[1] two = {2}> {
        shape = Shape(x)  m = Gather(shape, one)  first = Shape<end=1>(x)
        twice = Mul(first, two)  half = Div(twice, two)  target = Concat<axis=0>(rest, half)
        whole = Div(m, one)  count = Cast<to=1>(whole)  scaled = Div(x, count)  y = Reshape(scaled, target)
        steps = Range(zero, whole, one)  z = Expand(steps, shape)
    }"""
    model, recordings = check(write(path, text), *([floats(rng, n, n + 3)] for n in range(1, 6))), []
    compiled = ag.compile(lambda x: recordings.append(1) or model(x), grad=False)
    for n in range(2, 30):
        compiled(floats(rng, n, n + 3))
    assert len(recordings) < 8


def test_if_takes_one_branch(path, rng):
    text = """(float[n,m] x) => (y) <int64[1] one = {1}> {
        m = Shape<start=1>(x)  is_one = Equal(m, one)
        y = If(is_one) <then_branch = a () => (float[] r) { t = Squeeze(x, one)  r = Neg(t) },
                        else_branch = b () => (float[] r) { t = Mul(x, w)  r = Abs(t) }>
    }"""
    write(path, text, w=floats(rng, 3))
    assert len(check(path, [floats(rng, 2, 1)], [floats(rng, 2, 3)]).parameters()) == 1


NORM = """(float[n,4,4] x) => (y) <float two = {2}, float eps = {0.001}> {
    mean = ReduceMean<axes=[%s]>(x)  d = Sub(x, mean)  s = Pow(d, two)  var = ReduceMean<axes=[%s]>(s)
    e = Add(var, eps)  std = Sqrt(e)  u = Div(d, std)  v = Mul(w, u)  y = Add(v, b)
}"""
GELU = """(float[n,4,4] x) => (y) <float root = {%s}, float one = {1}, float half = {0.5}> {
    a = Div(x, root)  e = Erf(a)  g = Add(one, e)  h = Mul(x, half)  y = Mul(g, h)
}"""
ATTENTION = """(float[n,4,4] x) => (y) <float scale = {0.3}> {
    s = MatMul(x, x)  t = Mul(s, scale)  u = Add(t, %s)  p = Softmax<axis=%s>(u)  y = MatMul(p, x)
}"""


@pytest.mark.parametrize(
    ("text", "operators"),
    [
        (NORM % (-1, 2), ["LayerNormalization"]),
        (NORM % (1, 1), None),
        (NORM % (1, -1), None),
        (GELU % 1.4142135, ["Gelu"]),
        (GELU % 1.41, None),
        (ATTENTION % ("w", 2), ["attention"]),
        (ATTENTION % ("w", 1), None),
        (ATTENTION % ("wide", -1), None),
    ],
    ids=range(8),
)
def test_spelled_out_forms_and_their_near_misses(path, rng, text, operators):
    write(path, text, 12, w=floats(rng, 4), b=floats(rng, 4), wide=floats(rng, 2, 1, 1, 4))
    model = check(path, [floats(rng, 3, 4, 4)])
    assert operators in (None, operators_of(model))


TIED = """(int64[n] ids) => (y) {
    rows = Gather(words, ids)  h = MatMul(rows, forward)  g = Add(h, offset)  m = Mul(g, scale)
    back = Transpose(words)  y = MatMul(m, back)
}"""


@pytest.fixture
def tied(path, rng):
    weights = {"words": floats(rng, 9, 4), "forward": floats(rng, 4, 4), "offset": floats(rng, 4)}
    return write(path, TIED, scale=np.array([0.5], "f4"), **weights)


def test_weights_become_params_and_constants_do_not(tied):
    model = check(tied, [np.array([0, -1, 3])])
    assert [name for name, _ in model.named_parameters()] == [
        "words.weight",
        "forward_.weight",
        "forward_.bias",
    ]
    g = ag.Graph()
    g.backward(model(ids=g.constant([2])).square().sum())
    assert np.all(model.words.weight.grad != 0)  # It is the last layer's weight too.


def test_a_loaded_model_is_quantized_copied_and_saved_like_any_other(tied, tmp_path):
    model, ids = nn.onnx.load(tied), np.arange(9)
    compiled = ag.compile(model, grad=False)
    before = [compiled(ids) for _ in range(3)][-1]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_agree(eagerly(twin, ids), [before])
    nn.save(model, tmp_path / "weights.safetensors")
    nn.load(twin.map_parameters(np.zeros_like), tmp_path / "weights.safetensors")
    assert_agree(eagerly(twin, ids), [before])
    nn.quantize(model)
    assert 0 < np.abs(compiled(ids) - before).max() < 0.05 * np.abs(before).max()


def test_wrong_inputs_are_named(path):
    model, g = nn.onnx.load(write(path, "(int64[n,2] a, float[n,2] b) => (y) { y = Neg(b) }")), ag.Graph()
    a, b = g.constant([[1, 2]]), g.constant([[1.0, 2.0]])
    assert model(b=b, a=a).value.tolist() == model(a, b=b).value.tolist() == [[-1, -2]]
    for call, message in (
        (lambda: model(a), "takes the inputs a, b"),
        (lambda: model(a, b, a=a), "takes the inputs a, b"),
        (lambda: model(b, b), "'a' must hold int64"),
        (lambda: model(a, b.T), r"'b' must have the shape \('n', 2\)"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


LOOKUP = "(int64[n] ids) => (y) { y = Gather(words, ids) }"
EXTERNAL = {"save_as_external_data": True, "location": "weights.bin"}


def test_large_embeddings_go_to_a_store_once(path, tmp_path, rng):
    words = floats(rng, 2**15, 8)
    write(path, LOOKUP, saving=EXTERNAL, words=words)
    with storage.Store(tmp_path / "db") as store:
        model = nn.onnx.load(path, store=store)
        np.testing.assert_array_equal(eagerly(model, np.array([5, -1]))[0], words[[5, -1]])
        with pytest.raises(IndexError, match="32768"):
            model(ag.Graph().constant([2**15]))
        ag.compile(lambda ids: model(ids).sum())(np.array([5]))
        nn.optim.SGD(model, lr=1.0).step()
        np.testing.assert_array_equal(nn.onnx.load(path, store=store).words.table.get([5]), words[[5]] - 1)
        other = nn.onnx.load(write(tmp_path / "other.onnx", LOOKUP, words=2 * words), store=store)
        np.testing.assert_array_equal(other.words.table.get([5]), 2 * words[[5]])


def test_external_data_is_read_only_from_the_models_folder(tmp_path, rng):
    (folder := tmp_path / "model").mkdir()
    path = write(folder / "model.onnx", LOOKUP, saving=EXTERNAL, words=floats(rng, 99, 8))
    check(path, [np.array([3])])
    outside = (folder / "weights.bin").rename(tmp_path / "weights.bin")
    (folder / "link").symlink_to(outside)
    (folder / "short").write_bytes(b"1234")
    model = onnx.load(path, load_external_data=False)
    for location, message in {
        "weights.bin": "is missing", "../weights.bin": "outside", str(outside): "outside", "link": "outside",
        "short": "cut short",
    }.items():  # fmt: skip
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match=message):
            nn.onnx.load(path)


def test_files_past_the_limits_are_refused(path):
    functions = "".join(
        f'<domain: "own", opset_import: ["": 20, "own": 1]> f{k} (x) => (y) {{ h = {inner}(x)  y = {inner}(h) }}'
        for k, inner in enumerate(["Neg", *(f"own.f{k}" for k in range(40))])
    )
    check(write(path, "(float[n] x) => (y) { y = own.f2(x) }" + functions), [np.ones(2, "f4")])
    with pytest.raises(ValueError, match="more than 100,000 nodes"):
        nn.onnx.load(write(path, "(float[n] x) => (y) { y = own.f40(x) }" + functions))
    model = onnx.load(write(path, LOOKUP, words=np.ones((1, 1), "f4")))
    model.graph.initializer[0].dims[0] = 2**50
    onnx.save(model, path)
    with pytest.raises(ValueError, match="'words' is damaged"):
        nn.onnx.load(path)
    with path.open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(ValueError, match="an ONNX file has at most"):
        nn.onnx.load(path)


def test_a_damaged_file_loads_or_is_a_value_error(tied, rng):
    data = tied.read_bytes()
    cut = [data[:n] for n in range(0, len(data) - 20, 7)]
    changed = [data[:n] + bytes([rng.integers(256)]) + data[n + 1 :] for n in range(len(data))]
    for damaged in cut + changed:
        tied.write_bytes(damaged)
        try:
            nn.onnx.load(tied)
        except ValueError as error:
            assert str(tied) in str(error) and str(error).isprintable()
        else:
            assert len(damaged) == len(data)


def test_inspect(path, rng, capsys):
    write(path, "(float[n,3] x) => (float[n] y) { h = MatMul(x, w)  y = Det(h) }", w=floats(rng, 3, 2))
    assert main(["inspect", str(path)]) == 0
    text = capsys.readouterr().out
    for part in (
        "(3, 2)  float32  24 B",
        "opset 20",
        "input: x float32[n, 3]",
        "MatMul 1",
        "support the operator Det",
    ):
        assert part in text
    path.write_text("no model")
    assert main(["inspect", str(path)]) == 1 and "no ONNX file" in capsys.readouterr().err


def test_onnx_is_imported_only_when_it_is_used():
    program = "import sys, nn; assert 'onnx' not in sys.modules; sys.modules['onnx'] = None; nn.onnx"
    assert (
        "pip install 'threadgrad[onnx]'"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


def test_the_manuals_lists_are_current():
    assert manual.current() == manual.PAGE.read_text(), "Run `python -m tests.onnx.manual`."


def test_tensors_may_not_repeat_external_data_without_end(path):
    model = onnx.load(
        write(path, LOOKUP, saving=EXTERNAL, words=np.ones((1024, 1024), "f4")), load_external_data=False
    )
    for k in range(70):
        model.graph.initializer.append(model.graph.initializer[0])
        model.graph.initializer[-1].name = f"copy {k}"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="repeat more than"):
        nn.onnx.load(path)
