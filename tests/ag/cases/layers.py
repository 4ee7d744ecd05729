import numpy as np

import ag
from tests.ag.harness import Case, normal


def functional(label, make, *settings, **keywords):
    """For a function of `ag` that `torch.nn.functional` has too. Its name is the label up to a dash."""
    name = label.split("-")[0]
    return Case(
        label,
        lambda *xs: getattr(ag, name)(*xs, *settings, **keywords),
        lambda t, *xs: getattr(t.nn.functional, name)(*xs, *settings, **keywords),
        make,
    )


def spelled(name, function, make):
    """`function(F, *operands)`, where F is `ag` or `torch.nn.functional`."""
    return Case(name, lambda *xs: function(ag, *xs), lambda t, *xs: function(t.nn.functional, *xs), make)


def with_booleans(rng):
    q, k, v, mask = normal("b h l e", "b h s e", "b h s v", "b 1 l s")(rng)
    return q, k, v, mask > -0.3


def side_by_side(t, *xs):
    heads = (x.unflatten(-1, (3, -1)).transpose(1, 2) for x in xs[:3])
    return t.nn.functional.scaled_dot_product_attention(*heads, xs[3]).transpose(1, 2).flatten(2)


MEAN, VAR = np.array([0.5, -1, 2]), np.array([1, 0.25, 3])
ATTENTION = "scaled_dot_product_attention"

CASES = [
    functional("conv2d", normal("b c 9 14", "o c 3 3", "o"), padding=1),
    functional("conv2d-all", normal("b 4 11 9", "18 2 3 2", "18"), (2, 3), (2, 1), (2, 1), 2),
    functional("conv2d-same", normal("c 6 7", "o c 4 3"), padding="same"),
    functional("conv2d-depthwise", normal("b 9 5 6", "9 1 3 3", "9"), stride=2, padding=1, groups=9),
    functional("conv1d-depthwise", normal("b 9 20", "9 1 4", "9"), padding=3, groups=9),
    functional("conv1d", normal("b 6 40", "6 1 5", "6"), stride=2, groups=6),
    functional("conv1d-one", normal("2 9", "3 2 3", "3")),
    functional("conv_transpose2d", normal("b 4 h w", "4 o 4 3"), None, 2, (1, 0), (0, 1), 2),
    functional("conv_transpose1d", normal("b c 7", "c o 3", "o"), stride=3, padding=2, dilation=2),
    functional("max_pool2d", normal("b c 9 14"), 2),
    functional("max_pool2d-all", normal("c 10 21"), (3, 2), (2, 1), 1, (1, 2), True),
    functional("max_pool1d", normal("b c 20"), 4, 3, 2),
    functional("avg_pool2d", normal("b c 9 14"), 3, 2, 1, True),
    functional("avg_pool1d", normal("b c 20"), 4, 3, 2, True, False),
    functional("adaptive_avg_pool2d", normal("b c h w"), (3, None)),
    functional("adaptive_avg_pool2d-whole", normal("b c h w"), 1),
    functional("adaptive_avg_pool1d", normal("c w"), 4),
    spelled("layer_norm", lambda F, x, w, b: F.layer_norm(x, (3, 7), w, b), normal("a b 3 7", "3 7", "3 7")),
    functional("layer_norm-plain", normal("a 70"), (70,)),
    spelled("rms_norm", lambda F, x, w: F.rms_norm(x, (9,), w), normal("a b 9", "9")),
    spelled("group_norm", lambda F, x, w, b: F.group_norm(x, 2, w, b), normal("a 6 h 3", "6", "6")),
    functional("group_norm-flat", normal("a 12"), 2),
    Case(
        "batch_norm",
        lambda x, y, w, b: (ag.batch_norm(x, weight=w, bias=b), ag.batch_norm(y)),
        lambda t, x, y, w, b: [
            t.nn.functional.batch_norm(*given, training=True)
            for given in ((x, None, None, w, b), (y, None, None))
        ],
        normal("4 c h w", "7 c", "c", "c"),
    ),
    Case(
        "batch_norm-running",
        lambda x, w, b: ag.batch_norm(x, MEAN.astype(x.dtype), VAR.astype(x.dtype), w, b),
        lambda t, x, w, b: t.nn.functional.batch_norm(x, x.new_tensor(MEAN), x.new_tensor(VAR), w, b),
        normal("a 3 n", "3", "3"),
    ),
    functional("bilinear", normal("a b m", "a b n", "o m n", "o")),
    functional(ATTENTION, normal("b h l e", "h s e", "b 1 s v"), scale=0.7),
    functional(f"{ATTENTION}-float-mask", normal("b h l e", "b h s e", "b h s v", "h 1 s")),
    functional(f"{ATTENTION}-boolean-mask", with_booleans),
    functional(f"{ATTENTION}-causal", normal("2 140 e", "2 150 e", "2 150 v"), is_causal=True),
    Case(
        f"{ATTENTION}-past",
        lambda q, k, v, *past: ag.scaled_dot_product_attention(q, k, v, past=(*past, 3)),
        lambda t, q, k, v, past_k, past_v: t.nn.functional.scaled_dot_product_attention(
            q, t.cat([past_k[:, :3], k], 1), t.cat([past_v[:, :3], v], 1)
        ),
        normal("b l e", "b s e", "b s v", "b 5 e", "b 5 v"),
    ),
    functional(f"{ATTENTION}-grouped", normal("b 6 l e", "b 2 s e", "b 2 s v"), enable_gqa=True),
    Case(
        f"{ATTENTION}-side-by-side",
        lambda *xs: ag.scaled_dot_product_attention(*xs, num_heads=3),
        side_by_side,
        normal("b l 12", "b s 12", "b s 6", "l s"),
    ),
    Case(
        f"{ATTENTION}-offsets",
        lambda *xs: ag.scaled_dot_product_attention(
            *xs, num_heads=2, offsets=[0, 2, 2], key_offsets=[0, 3, 4]
        ),
        None,
        lambda rng: normal(f"{rng.integers(3, 7)} 4", "6 4", "6 2", "2 5 4")(rng),
    ),
    Case(
        f"{ATTENTION}-offsets-dropout",
        lambda *xs: ag.scaled_dot_product_attention(*xs, dropout_p=0.3, is_causal=True, offsets=[0, 2]),
        None,
        normal("6 e", "6 e", "6 v"),
    ),
    Case(
        "sequence_positions",
        lambda offsets: ag.sequence_positions(offsets, 5),
        lambda t, offsets: t.tensor([0, 1, 2, 0, 1]),
        lambda rng: [np.array([0, 3, 3])],
    ),
    Case(
        f"{ATTENTION}-dropout",
        lambda *xs: ag.scaled_dot_product_attention(*xs, dropout_p=0.3, is_causal=True),
        None,
        normal("b l e", "b s e", "b s v"),
    ),
]
