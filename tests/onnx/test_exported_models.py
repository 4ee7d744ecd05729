"""Models as PyTorch's two exporters write them, against ONNX Runtime and PyTorch."""

import warnings
from collections import Counter

import numpy as np
import pytest

import ag
import nn
import storage
from tests.nn.checkpoint.hub import download
from tests.nn.checkpoint.test_models_parity import resnet18
from tests.onnx.runtime import assert_agree, eagerly, session_of

both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["TorchScript", "dynamo"])


def export(torch, module, arrays, path, dynamo, varying):
    """`varying` has the names of each input's first axes."""
    tensors, names = tuple(map(torch.from_numpy, arrays)), [f"x{k}" for k in range(len(arrays))]
    axes = [{k: name for k, name in enumerate(each.split()) if name != "-"} for each in varying]
    shapes = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": dict(zip(names, axes, strict=True))}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), tensors, path, input_names=names, dynamo=dynamo, verbose=False, **shapes
        )
    return nn.onnx.load(path)


def check_sizes(model, path, batches, tolerance=2e-5):
    """Eager and compiled. The last batch must need no recording of its own."""
    theirs, recordings = session_of(path), []
    compiled = ag.compile(lambda *nodes: recordings.append(1) or model(*nodes), training=False, grad=False)
    assert_agree(eagerly(model, *batches[0]), theirs(*batches[0]), tolerance)
    for arrays in batches:
        before = len(recordings)
        assert_agree(compiled(*arrays), theirs(*arrays), tolerance)
    assert len(recordings) == before


def operators_of(model):
    return Counter(step.operator for step in model._program.steps)


@both_exporters
def test_resnet18(torch, path, rng, dynamo):
    from safetensors.torch import load_file

    theirs = resnet18(torch.nn)
    theirs.load_state_dict(
        load_file(download("timm/resnet18.a1_in1k", "model.safetensors") / "model.safetensors")
    )
    model = export(torch, theirs, [np.zeros((2, 3, 64, 64), "f4")], path, dynamo, ["n - h w"])
    ours, runtime = ag.compile(model, training=False, grad=False), session_of(path)
    for shape in (1, 3, 224, 224), (3, 3, 45, 70):
        images = rng.standard_normal(shape, np.float32)
        assert_agree(ours(images), runtime(images))


@pytest.mark.parametrize(
    ("kind", "dynamo"), [("LSTM", False), ("LSTM", True), ("GRU", False), ("RNN", False)]
)
def test_recurrent_layers(torch, path, rng, kind, dynamo):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.out = torch.nn.Embedding(50, 6), torch.nn.Linear(16, 3)
            self.layers = getattr(torch.nn, kind)(6, 8, 2, batch_first=True, bidirectional=True)

        def forward(self, ids):
            y, state = self.layers(self.words(ids))
            return self.out(y), state[-1]

    torch.manual_seed(0)
    model = export(torch, Tagger(), [rng.integers(50, size=(2, 5))], path, dynamo, ["n length"])
    batches = [[rng.integers(50, size=size)] for size in [(1, 9), (3, 2), (4, 11), (5, 12), (6, 13)]]
    check_sizes(model, path, batches)
    before = eagerly(model, *batches[2])
    nn.quantize(model)
    assert sum(isinstance(x, nn.QuantizedWeight) for x in model.modules()) == 9
    assert_agree(eagerly(model, *batches[2]), before, 0.05)


def make_ranker(torch):
    class Ranker(torch.nn.Module):
        """Scores items for users, each of whom attends to a history."""

        def __init__(self):
            super().__init__()
            self.users, self.items = torch.nn.Embedding(30, 16), torch.nn.Embedding(20_000, 16)
            self.keys, self.norm = torch.nn.Linear(16, 16), torch.nn.LayerNorm(16)
            self.head = torch.nn.Sequential(torch.nn.Linear(51, 8), torch.nn.GELU(), torch.nn.Linear(8, 1))

        def forward(self, user, item, history, features):
            users, items, past = self.users(user), self.items(item), self.items(history)
            heads = (x.unflatten(-1, (2, 8)).transpose(1, 2) for x in (items[:, None], self.keys(past), past))
            taste = torch.nn.functional.scaled_dot_product_attention(*heads, (history > 0)[:, None, None])
            joined = torch.cat([users, users * items, self.norm(taste.flatten(1)), features.log1p()], -1)
            return self.head(joined).squeeze(-1)

    torch.manual_seed(0)
    ranker = Ranker()
    for param in ranker.parameters():  # An exporter ties weights that are equal.
        torch.nn.init.normal_(param, std=0.3)
    return ranker


def requests(rng, n, length):
    history = rng.integers(4, size=(n, length))
    history[:, 0] = 7
    return [rng.integers(30, size=n), rng.integers(9, size=n), history, rng.random((n, 3), np.float32)]


@both_exporters
def test_a_ranker_is_fine_tuned_as_in_pytorch(torch, path, rng, dynamo):
    theirs = make_ranker(torch)
    model = export(torch, theirs, requests(rng, 2, 5), path, dynamo, ["n", "n", "n length", "n"])
    check_sizes(model, path, [requests(rng, *size) for size in [(1, 1), (3, 7), (4, 9), (5, 11), (6, 13)]])
    assert operators_of(model)["attention"] == 1

    def loss(*nodes):
        return nn.binary_cross_entropy_with_logits(model(*nodes[:-1]), nodes[-1])

    step, optimizer = ag.compile(loss), nn.optim.SGD(model, lr=0.5)
    their_optimizer = torch.optim.SGD(theirs.parameters(), lr=0.5)
    for size in (9, 4), (7, 6), (8, 3):
        arrays = [*requests(rng, *size), rng.integers(2, size=size[0]).astype("f4")]
        tensors = list(map(torch.from_numpy, arrays))
        their_optimizer.zero_grad()
        their_loss = torch.nn.functional.binary_cross_entropy_with_logits(theirs(*tensors[:-1]), tensors[-1])
        their_loss.backward()
        np.testing.assert_allclose(step(*arrays), their_loss.item(), 1e-5)
        ours = dict(model.named_parameters())
        assert ours.keys() == dict(theirs.named_parameters()).keys()
        for name, param in theirs.named_parameters():
            np.testing.assert_allclose(ours[name].grad, param.grad, 1e-4, 1e-6, err_msg=name)
        optimizer.step()
        their_optimizer.step()


@pytest.mark.parametrize(("attention", "dynamo"), [("eager", False), ("sdpa", False), ("sdpa", True)])
@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_the_forms_of_transformers_are_recognised(torch, path, rng, family, attention, dynamo):
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {
                "hidden_size": 16,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "intermediate_size": 24,
            }
            config = getattr(transformers, f"{family}Config")(
                vocab_size=50, initializer_range=0.3, use_cache=False, attn_implementation=attention, **sizes
            )
            self.body = transformers.AutoModel.from_config(config)

        def forward(self, ids, mask):
            return self.body(ids, attention_mask=mask)[0]

    def texts(n, length):
        return [
            rng.integers(50, size=(n, length)),
            (np.arange(length) < rng.integers(1, length, (n, 1))).astype(int),
        ]

    torch.manual_seed(0)
    model = export(torch, Encoder(), texts(2, 5), path, dynamo, ["n length"] * 2)
    check_sizes(model, path, [texts(*size) for size in [(1, 3), (3, 7), (4, 9), (5, 11), (6, 13)]])
    assert [operators_of(model)[name] for name in ("attention", "Gelu", "LayerNormalization")] == [1, 1, 3]


@pytest.mark.parity
def test_minilm(rng, tmp_path):
    def texts(n, length):
        mask = (np.arange(length) < rng.integers(1, length + 1, (n, 1))).astype(int)
        mask[2:3] = 0  # Its tokens then all see each other.
        return [rng.integers(30522, size=(n, length)), mask, rng.integers(2, size=(n, length))]

    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx") / "model.onnx"
    model = nn.onnx.load(path)
    assert [operators_of(model)[name] for name in ("attention", "Gelu", "LayerNormalization")] == [6, 6, 13]
    assert model.get_parameter("encoder.layer.0.intermediate.dense.weight").shape == (1536, 384)
    batches = [texts(*size) for size in [(1, 1), (2, 30), (3, 17), (4, 20), (5, 23)]]
    check_sizes(model, path, batches)
    with storage.Store(tmp_path / "db") as store:
        small = nn.quantize(nn.onnx.load(path, store=store))
        assert [len(store.table(name)) for name in store.tables()] == [30522]
        (ours,), (exact,) = eagerly(small, *batches[1]), eagerly(model, *batches[1])
    assert (
        (ours * exact).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(exact, axis=-1)
    ).min() > 0.98
