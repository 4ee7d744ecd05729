import numpy as np

import ag
from tests.ag.cases.basics import same
from tests.ag.harness import Case, normal


def indexed(rng):
    return rng.standard_normal((4, 5, 3)), rng.integers(3, size=6), rng.integers(3, size=(2, 1))


def gathered(rng):
    return rng.standard_normal((4, 5, 3)), rng.integers(3, size=(3, 3, 2))


def pads(pad, x):
    return (
        pad(x, (1, 2)),
        pad(x, (0, 1, -1, 2, 1, -2), value=1.5),
        *(
            pad(x, sizes, mode)
            for mode in ("reflect", "replicate", "circular")
            for sizes in [(2, 1), (1, 3, 2, 0)]
        ),
        *(pad(x, (-1, 2), mode) for mode in ("reflect", "replicate")),
    )


MASK = np.array([[True, False, True], [False, False, True]])

CASES = [
    same("reshape", lambda x: (x.reshape(-1), x.view(x.size(1), -1, 1), x.reshape((1, -1))), normal("a b c")),
    same(
        "flatten", lambda x: (x.flatten(), x.flatten(1), x.flatten(0, 1), x.sum().flatten()), normal("a b c")
    ),
    same("unflatten", lambda x: x.unflatten(1, (2, -1)), normal("a 6 b")),
    same("squeeze", lambda x: (x.squeeze(), x.squeeze(1), x.squeeze((0, -1))), normal("a 1 b 1")),
    same("unsqueeze", lambda x: (x.unsqueeze(0), x.unsqueeze(-1), x.unsqueeze(1)), normal("a b")),
    same("permute", lambda x: (x.permute(0, 2, 1, 3), x.permute((3, 1, 0, -2))), normal("a b c d")),
    same("transpose", lambda x: (x.transpose(0, -1), x.mT, x[0].T), normal("2 19 35")),
    same("expand", lambda x: (x.expand(2, -1, 3, -1), x[..., :1].expand(-1, 2, 5)), normal("a 1 b")),
    same("repeat", lambda x: (x.repeat(2, 3), x.repeat(2, 1, 2), x.repeat(0, 1)), normal("a b")),
    same("repeat_interleave", lambda x: (x.repeat_interleave(2), x.repeat_interleave(3, 1)), normal("a b c")),
    same("flip", lambda x: (x.flip(0), x.flip(-1, 1), x.flip((0, 1, 2))), normal("a b c")),
    same("roll", lambda x: (x.roll(2), x.roll(-1, 1), x.roll((7, 1), (0, -1))), normal("a b c")),
    same(
        "slice", lambda x: (x[0], x[:, -1], x[..., None, 1::2], x[0, 0, 0], x[:, 40:], x[()]), normal("a b c")
    ),
    same(
        "index", lambda x, i, j: (x[i], x[:, i], x[j, i], x[i, :, j], x[1:, j, i], x[..., [0, -1]]), indexed
    ),
    same("index-mask", lambda x: (x[MASK], x[:, MASK[0], 1:]), normal("2 3 a")),
    same("index_select", lambda x, i, j: (x.index_select(0, i), x.index_select(-1, i)), indexed),
    same("gather", lambda x, i: (x.gather(0, i), x.gather(1, i), x.gather(-1, i)), gathered),
    same("split", lambda x: (*x.split(2), *x.split([1, 0, 4], -1), *x.chunk(3, 1)), normal("a b 5")),
    same("unbind", lambda x: x.unbind(1), normal("a 3 b")),
    Case(
        "cat",
        lambda x, y: ag.cat([x, y, x], 1),
        lambda t, x, y: t.cat([x, y, x], 1),
        normal("a b c", "a d c"),
    ),
    Case(
        "stack",
        lambda *xs: [ag.stack(xs, dim) for dim in (0, 1, -1)],
        lambda t, *xs: [t.stack(xs, dim) for dim in (0, 1, -1)],
        normal("a b", "a b"),
    ),
    Case("pad", lambda x: pads(ag.pad, x), lambda t, x: pads(t.nn.functional.pad, x), normal("3 4 5")),
    Case(
        "one_hot",
        lambda i: ag.one_hot(i, 4),
        lambda t, i: t.nn.functional.one_hot(i, 4),
        lambda rng: [rng.integers(4, size=(2, 3))],
    ),
]
