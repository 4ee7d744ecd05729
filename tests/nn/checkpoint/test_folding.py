"""Files whose tensors stand for a weight: folded where that is exact, and otherwise named."""

import numpy as np
import pytest

import nn


@pytest.fixture
def layer(torch):
    torch.manual_seed(0)
    return torch.nn.Linear(4, 6)


def ways(torch):
    from torch.nn.utils import parametrizations, prune, spectral_norm, weight_norm

    return {
        "pruned": lambda m: prune.l1_unstructured(prune.l1_unstructured(m, "weight", 0.5), "bias", 0.5),
        "spectral": spectral_norm,
        "spectral by columns": lambda m: spectral_norm(m, dim=1),
        "spectral parametrization": parametrizations.spectral_norm,
        "pruned weight norm": lambda m: prune.l1_unstructured(weight_norm(m), "weight_g", 0.5),
    }


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "way", ["pruned", "spectral", "spectral by columns", "spectral parametrization", "pruned weight norm"]
)
@pytest.mark.parametrize("rename", [{}, {"weight_orig$|parametrizations.weight.original$": "weight"}])
def test_the_weight_is_the_one_that_pytorch_uses(torch, layer, tmp_path, way, rename):
    theirs = torch.nn.Sequential(ways(torch)[way](layer))
    theirs(torch.ones(4))
    for _ in range(2):  # Stacked hooks may each see the other's result of the call before.
        theirs.eval()(torch.ones(4))
    torch.save(theirs.state_dict(), tmp_path / "m.pt")
    nn.load(ours := nn.Sequential(nn.Linear(4, 6)), tmp_path / "m.pt", rename=rename)
    for name in ("weight", "bias"):
        np.testing.assert_allclose(ours.state_dict()[f"0.{name}"], getattr(layer, name).detach(), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "shape", "block"),
    [
        ("weight_scale", (), (200, 130)),
        ("scale_weight", (1,), (200, 130)),
        ("weight_scale", (200, 1), (1, 130)),
        ("weight_scale_inv", (2, 2), (128, 128)),
    ],
)
def test_float8_is_multiplied_by_its_scale(torch, tmp_path, name, shape, block):
    torch.manual_seed(0)
    values, scale = torch.randn(200, 130).to(torch.float8_e4m3fn), torch.rand(shape)
    state = {"weight": values, name: scale, "input_scale": torch.tensor(3.0)}
    torch.save(state, tmp_path / "m.pt")
    expected = values.float().numpy() * np.kron(scale.numpy(), np.ones(block, np.float32))[:200, :130]
    for source in (state, tmp_path / "m.pt"):
        model = nn.Linear(130, 200, bias=False)
        assert nn.load(model, source).skipped == ["input_scale"]
        np.testing.assert_array_equal(model.state_dict()["weight"], expected)
    with pytest.raises(nn.CheckpointError, match="Quantised"):  # Blocks of 100 and of 128 both fit.
        nn.load(model, {"weight": values, "weight_scale": torch.ones(2, 1)}, strict=False)


def test_a_mask_is_found_after_its_weight_was_renamed():
    state = {"fc.weight_orig": np.float32([[2, 3]]), "fc.weight_mask": np.float32([[0, 1]])}
    nn.load(model := nn.Linear(2, 1, bias=False), state, rename={"fc.weight_orig": "weight"})
    assert model.state_dict()["weight"].tolist() == [[0, 3]]


BYTES, FLOATS = np.ones((6, 4), np.int8), np.ones((6, 4), np.float32)
UNFOLDABLE = {
    "gptq": ("Quantised", {"qweight": BYTES, "qzeros": BYTES, "scales": FLOATS}),
    "bitsandbytes int8": ("Quantised", {"weight": BYTES, "SCB": FLOATS}),
    "bitsandbytes nf4": ("Quantised", {"weight": BYTES[:, :1], "weight.absmax": FLOATS}),
    "compressed-tensors": ("Quantised", {"weight_packed": BYTES, "weight_scale": FLOATS}),
    "quanto": ("Quantised", {"weight._data": BYTES, "weight._scale": FLOATS}),
    "mlx": ("Quantised", {"weight": BYTES, "scales": FLOATS, "biases": FLOATS}),
    "own int8": ("Quantised", {"weight": BYTES, "my_scale": FLOATS}),
    "bare int8": ("probably quantised", {"weight": BYTES}),
    "orthogonal": ("remove_parametrizations", {"parametrizations.weight.original": FLOATS}),
    "no mask": ("prune.remove", {"weight_orig": FLOATS}),
    "lora": ("merge the adapter", {"base_layer.weight": FLOATS, "lora_A.weight": FLOATS}),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("form", UNFOLDABLE)
def test_other_forms_are_named_with_no_advice_to_pass_over_them(form, strict):
    message, tensors = UNFOLDABLE[form]
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(4, 6, bias=False))
    state = {"1.weight": FLOATS} | {f"0.{name}": value for name, value in tensors.items()}
    with pytest.raises(nn.CheckpointError, match=message) as caught:
        nn.load(model, state, strict=strict)
    assert not [advice for advice in ("rename=", "strict=False", "nearest") if advice in str(caught.value)]
    assert list(nn.load(model, state, exclude="0").loaded) == ["1.weight"]


def test_pytorchs_own_quantisation_is_named(torch, layer, tmp_path, recwarn):
    torch.save(
        torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(layer)).state_dict(), tmp_path / "m.pt"
    )
    with pytest.raises(nn.CheckpointError, match="Quantised"):
        nn.load(nn.Sequential(nn.Linear(4, 6)), tmp_path / "m.pt", strict=False)


@pytest.mark.filterwarnings("error")
def test_a_scale_beside_ordinary_floats_is_for_the_caller_to_judge():
    model, state = nn.Linear(4, 6, bias=False), {"weight": FLOATS, "weight_scale": np.float32(2)}
    with pytest.raises(nn.CheckpointError, match="if the weight is right as it is, exclude="):
        nn.load(model, state)
    with pytest.raises(nn.CheckpointError, match="if the weight is right as it is, exclude="):
        nn.load(model, state, strict=False)
    nn.load(model, state, exclude="*_scale")
    np.testing.assert_array_equal(model.state_dict()["weight"], FLOATS)
