"""Layers loaded from PyTorch's state_dict agree with it in value, gradient and buffers, eager and compiled."""

import numpy as np
import pytest

import ag
import nn
from tests.ag.harness import as_tuple, assert_close, output_grad, weighed_sum


def encoder(library, **settings):
    layer = library.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True, **settings)
    extra = {} if library is nn else {"enable_nested_tensor": False}
    return library.TransformerEncoder(layer, 2, library.LayerNorm(8, **settings), **extra)


def layer(name, *arguments, **keywords):
    return lambda library, **settings: getattr(library, name)(*arguments, **keywords, **settings)


def hiding(*shape):
    mask = np.random.default_rng(1).random(shape) < 0.4
    mask[..., 0] = False
    return mask


def call(*arguments, **keywords):
    """Tuples stand for random inputs of that shape, and "x" for the first input again."""
    return arguments, keywords


def attention(**keywords):
    return layer("MultiheadAttention", 8, 2, **keywords)


FUTURE = ~np.tri(5, dtype=bool)
CROSS = (5, 3, 8), (4, 3, 8), (4, 3, 8)
LAYERS = {
    "conv1d": (layer("Conv1d", 4, 6, 4, padding="same", dilation=3), call((2, 4, 9))),
    "conv1d-circular": (layer("Conv1d", 4, 6, 3, padding=2, padding_mode="circular"), call((4, 9))),
    "conv2d": (layer("Conv2d", 4, 6, (3, 2), 2, 1, groups=2, bias=False), call((2, 4, 7, 8))),
    "conv2d-reflect": (
        layer("Conv2d", 2, 3, (2, 5), padding="same", padding_mode="reflect"),
        call((2, 2, 5, 6)),
    ),
    "transposed1d": (layer("ConvTranspose1d", 4, 6, 3, 2, 1, 1, 2), call((4, 5))),
    "transposed2d": (layer("ConvTranspose2d", 3, 2, 3, 3, 1), call((2, 3, 4, 4), output_size=(11, 12))),
    "max1d": (layer("MaxPool1d", 3, 2, 1, ceil_mode=True), call((2, 3, 10))),
    "max2d": (layer("MaxPool2d", 3, 2, 1), call((2, 3, 9, 10))),
    "avg1d": (layer("AvgPool1d", 3, 2, 1, True, False), call((2, 3, 10))),
    "avg2d": (layer("AvgPool2d", 2, divisor_override=3), call((2, 3, 9, 10))),
    "adaptive1d": (layer("AdaptiveAvgPool1d", 3), call((2, 3, 10))),
    "adaptive2d": (layer("AdaptiveAvgPool2d", (None, 7)), call((2, 3, 4, 5))),
    "batch1d": (layer("BatchNorm1d", 3, momentum=None), call((6, 3))),
    "batch1d-untracked": (layer("BatchNorm1d", 3, affine=False, track_running_stats=False), call((2, 3, 4))),
    "batch2d": (layer("BatchNorm2d", 3, 1e-3, 0.3), call((2, 3, 4, 5))),
    "layer": (layer("LayerNorm", [3, 4], bias=False), call((2, 3, 4))),
    "group": (layer("GroupNorm", 2, 6), call((2, 6, 5))),
    "rms": (layer("RMSNorm", 5), call((2, 3, 5))),
    "bilinear": (layer("Bilinear", 3, 4, 5), call((2, 3), (2, 4))),
    "self-attention": (
        attention(),
        call((5, 3, 8), "x", "x", hiding(3, 5), attn_mask=FUTURE, is_causal=True),
    ),
    "cross-attention": (attention(), call(*CROSS, attn_mask=hiding(6, 5, 4), average_attn_weights=False)),
    "attention-float-masks": (attention(bias=False), call(*CROSS, (3, 4), attn_mask=(5, 4))),
    "attention-unbatched": (
        attention(kdim=3, vdim=6, batch_first=True),
        call((5, 8), (4, 3), (4, 6), hiding(4), attn_mask=hiding(2, 5, 4)),
    ),
    "attention-added-keys": (
        attention(add_bias_kv=True, add_zero_attn=True, batch_first=True),
        call((3, 5, 8), "x", "x", hiding(3, 5), attn_mask=FUTURE, is_causal=True),
    ),
    "encoder-layer": (
        layer("TransformerEncoderLayer", 8, 2, 12, 0.0, "gelu", norm_first=True, bias=False),
        call((5, 3, 8), FUTURE, is_causal=True),
    ),
    "decoder-layer": (
        layer("TransformerDecoderLayer", 8, 2, 12, 0.0, "gelu", norm_first=True, bias=False),
        call((5, 8), (4, 8), FUTURE, hiding(5, 4), tgt_is_causal=True),
    ),
    "transformer": (
        layer("Transformer", 8, 2, 1, 2, 12, 0.0),
        call(
            (4, 3, 8), (5, 3, 8), hiding(4, 4), FUTURE, hiding(5, 4), hiding(3, 4), hiding(3, 5), hiding(3, 4)
        ),
    ),
    "batch1d-no-bias": (layer("BatchNorm1d", 3, bias=False), call((6, 3))),
    "group-no-bias": (layer("GroupNorm", 2, 6, bias=False), call((2, 6, 5))),
    "instance1d": (layer("InstanceNorm1d", 3, affine=True, bias=False), call((3, 5))),
    "instance2d": (layer("InstanceNorm2d", 3), call((2, 3, 4, 5))),
    "instance2d-tracked": (layer("InstanceNorm2d", 3, 1e-3, 0.3, True, True), call((2, 3, 4, 5))),
    "prelu": (layer("PReLU"), call((2, 3))),
    "prelu-channels": (layer("PReLU", 3, 0.1), call((2, 3, 4))),
    "upsample": (layer("Upsample", None, 1.5, "bilinear", True), call((2, 3, 4, 5))),
    "shuffle": (layer("PixelShuffle", 2), call((8, 2, 3))),
    "encoder": (encoder, call((3, 5, 8), src_key_padding_mask=hiding(3, 5))),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:enable_nested_tensor")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_pytorch(torch, rng, name, dtype):
    make, (arguments, keywords) = LAYERS[name]
    torch.manual_seed(0)
    theirs = make(torch.nn).to(getattr(torch, dtype))
    with torch.no_grad():
        for param in theirs.parameters():
            param += 0.2 * torch.randn_like(param)
    ours = make(nn, dtype=dtype) if theirs.state_dict() else make(nn)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})

    given = dict(enumerate(arguments)) | keywords
    shapes = {k: x for k, x in given.items() if isinstance(x, tuple) and k != "output_size"}
    inputs = {k: nn.Param(rng.standard_normal(shape).astype(dtype)) for k, shape in shapes.items()}
    tensors = {k: torch.tensor(x.value, requires_grad=True) for k, x in inputs.items()}

    def apply(module, values, convert):
        filled = {k: convert(x) if isinstance(x, np.ndarray) else x for k, x in given.items()} | values
        filled |= {k: values[0] for k, x in given.items() if isinstance(x, str)}
        return as_tuple(module(*[filled.pop(k) for k in range(len(arguments))], **filled))

    def whole(anchor):
        outputs = apply(ours, {k: anchor.graph.wrap(x) for k, x in inputs.items()}, np.asarray)
        return weighed_sum(outputs), *outputs

    def eager(training):
        g = ag.Graph(training=training)
        loss, *outputs = whole(g.constant(0))
        g.backward(loss)
        return [y.value for y in outputs]

    compiled = {training: ag.compile(whole, training=training) for training in (True, False)}
    for training in (True, True, False):
        for run in (eager, lambda training: compiled[training](np.zeros(()))[1:]):
            expected = apply(theirs.train(training), tensors, torch.tensor)
            torch.autograd.backward(
                expected, [torch.tensor(output_grad(k, y.shape, dtype)) for k, y in enumerate(expected)]
            )
            for found, y in zip(run(training), expected, strict=True):
                assert_close(found, y.detach().numpy())
    # Gradients and statistics have built up over all six passes.
    for param, tensor in zip(
        [*ours.parameters(), *inputs.values()], [*theirs.parameters(), *tensors.values()], strict=True
    ):
        assert_close(param.grad, tensor.grad.numpy())
    for key, value in ours.state_dict().items():
        assert_close(value, theirs.state_dict()[key].numpy())
