"""Whole networks go from PyTorch to us and back, and give the same outputs."""

import warnings
from collections import OrderedDict

import numpy as np
import pytest

import ag
import nn
from tests.nn.checkpoint.hub import download
from tests.nn.checkpoint.models import Net, mlp, refused, tied
from tests.nn.checkpoint.writers import assert_same


def assert_same_outputs(torch, ours, theirs, x):
    result = ours(ag.Graph(training=False, grad=False).constant(x)).value
    np.testing.assert_allclose(result, theirs.eval()(torch.tensor(x)).detach().numpy(), rtol=0, atol=1e-4)


def test_sequential_needs_no_renaming_and_swapped_layers_are_named(torch, path, rng):
    theirs = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Conv1d(4, 4, 3))
    torch.save(theirs.state_dict(), path)
    ours = nn.Sequential(nn.Linear(8, 4), nn.Conv1d(4, 4, 3))
    nn.load(ours, path)
    assert_same_outputs(torch, ours, theirs, rng.random((2, 4, 8), np.float32))
    swapped = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(8, 4))
    with refused(swapped) as caught:
        nn.load(swapped, path)
    assert str(caught.value).splitlines()[1:] == [
        "Wrong shape (2):",
        "  0.weight (Conv1d): the model has (4, 4, 3), the file has (4, 8)",
        "  1.weight (Linear): the model has (4, 8), the file has (4, 4, 3)",
    ]


def test_mnist_network_saved_from_mps(torch, data, rng):
    def layers(lib):
        return {
            "conv1": lib.Conv2d(1, 8, 3),
            "relu1": lib.ReLU(),
            "conv2": lib.Conv2d(8, 16, 3),
            "relu2": lib.ReLU(),
            "conv3": lib.Conv2d(16, 24, 3),
            "relu3": lib.ReLU(),
            "norm1": lib.BatchNorm2d(24),
            "flatten": lib.Flatten(),
            "fc1": lib.Linear(24 * 22 * 22, 32),
            "relu4": lib.ReLU(),
            "dropout": lib.Dropout(),
            "fc2": lib.Linear(32, 10),
            "norm2": lib.BatchNorm1d(10),
            "out": lib.LogSoftmax(dim=1),
        }

    path = data / "checkpoints/burn/mnist/mnist.pt"
    ours, theirs = nn.Sequential(layers(nn)), torch.nn.Sequential(OrderedDict(layers(torch.nn)))
    nn.load(ours, path)
    theirs.load_state_dict(torch.load(path, "cpu"))
    pixels = rng.random((8, 1, 28, 28), np.float32) * (rng.random((8, 1, 28, 28)) < 0.2)
    assert_same_outputs(torch, ours, theirs, (pixels - 0.1307) / 0.3081)


def resnet18(lib):
    """He et al. (2016) under timm's names, from our layers or from PyTorch's."""

    class Block(lib.Module):
        def __init__(self, inputs, outputs, stride):
            super().__init__()
            self.conv1, self.bn1 = (
                lib.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
                lib.BatchNorm2d(outputs),
            )
            self.conv2, self.bn2 = lib.Conv2d(outputs, outputs, 3, 1, 1, bias=False), lib.BatchNorm2d(outputs)
            shrink = [lib.Conv2d(inputs, outputs, 1, stride, bias=False), lib.BatchNorm2d(outputs)]
            self.downsample, self.relu = lib.Sequential(*shrink if stride > 1 else ()), lib.ReLU()

        def forward(self, x):
            return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))) + self.downsample(x))

    parts = OrderedDict(conv1=lib.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=lib.BatchNorm2d(64))
    parts.update(act=lib.ReLU(), maxpool=lib.MaxPool2d(3, 2, 1))
    for number, width in enumerate([64, 128, 256, 512], 1):
        first = Block(64, 64, 1) if number == 1 else Block(width // 2, width, 2)
        parts[f"layer{number}"] = lib.Sequential(first, Block(width, width, 1))
    parts.update(pool=lib.AdaptiveAvgPool2d(1), flatten=lib.Flatten(), fc=lib.Linear(512, 1000))
    return lib.Sequential(parts)


def test_resnet18_there_and_back(torch, path, rng):
    from safetensors.torch import load_file

    folder = download("timm/resnet18.a1_in1k", "model.safetensors")
    ours, theirs, again = resnet18(nn), resnet18(torch.nn), resnet18(torch.nn)
    images = rng.standard_normal((2, 3, 224, 224), np.float32)
    nn.load(ours, folder)
    theirs.load_state_dict(load_file(folder / "model.safetensors"))
    assert_same_outputs(torch, ours, theirs, images)
    nn.save(ours, path)
    again.load_state_dict(load_file(path))
    assert all(torch.equal(value, theirs.state_dict()[name]) for name, value in again.state_dict().items())


def test_tied_weights_there_and_back(torch, path):
    from safetensors.torch import load_model, save_model

    theirs = torch.nn.ModuleDict(
        {"words": torch.nn.Embedding(5, 3), "out": torch.nn.Linear(3, 5, bias=False)}
    )
    theirs.out.weight = theirs.words.weight
    ours = tied()
    save_model(theirs, path)
    nn.load(ours, path)
    assert_same(ours.state_dict(), {name: value.numpy() for name, value in theirs.state_dict().items()})
    ours = tied()
    nn.save(ours, path)
    load_model(theirs, path, strict=True)
    assert_same(ours.state_dict(), {name: value.numpy() for name, value in theirs.state_dict().items()})


@pytest.mark.parametrize("dim", [0, 2, None])
@pytest.mark.parametrize("spelling", ["old", "new"])
def test_weight_norm(torch, dim, spelling, path, rng):
    utils = torch.nn.utils if spelling == "old" else torch.nn.utils.parametrizations
    with warnings.catch_warnings(action="ignore"):
        theirs = utils.weight_norm(torch.nn.Conv1d(4, 5, 3), dim=dim)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    torch.save(theirs.state_dict(), path)
    ours = nn.Conv1d(4, 5, 3)
    nn.load(ours, path)
    assert_same_outputs(torch, ours, theirs, rng.random((2, 4, 8), np.float32))


def test_load_state_dict_takes_pytorchs_tensors(torch):
    ours = Net(head=mlp().head)
    theirs = torch.nn.ModuleDict({"head": torch.nn.Linear(4, 2, dtype=torch.bfloat16)})
    ours.load_state_dict(dict(theirs.named_parameters()))
    assert_same(
        ours.state_dict(), {name: value.float().numpy() for name, value in theirs.state_dict().items()}
    )


def test_shards_that_transformers_wrote(torch, tmp_path):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    bert = BertModel(BertConfig(vocab_size=50, **sizes))
    bert.save_pretrained(tmp_path, max_shard_size=2000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    ours = nn.read_checkpoint(tmp_path)
    np.testing.assert_array_equal(ours["pooler.dense.weight"], bert.pooler.dense.weight.detach().numpy())
    assert len(ours) == len(bert.state_dict())
