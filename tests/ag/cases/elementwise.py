import ag
from tests.ag.cases.basics import same
from tests.ag.harness import Case, normal, positive


def wide(rng):
    return [3 * rng.standard_normal((rng.integers(2, 5), 19))]


def whole(rng):
    return rng.integers(-9, 9, 12), rng.choice([-4, -3, 2, 5], 12)


def named(name, make, *args, **kwargs):
    """For a function that has one name in `ag` and in `torch.nn.functional` or `torch`."""

    def theirs(torch, *tensors):
        return getattr(torch.nn.functional if hasattr(torch.nn.functional, name) else torch, name)(
            *tensors, *args, **kwargs
        )

    label = "-".join([name, *map(str, [*args, *kwargs.values()])])
    return Case(label, lambda *nodes: getattr(ag, name)(*nodes, *args, **kwargs), theirs, make)


FUNCTIONS = [
    "expm1",
    "sin",
    "cos",
    "erf",
    "floor",
    "ceil",
    "round",
    "square",
    "sign",
    "abs",
    "isnan",
    "isfinite",
]
ON_POSITIVES = ["log1p", "sqrt", "rsqrt", "reciprocal"]
ACTIVATIONS = [
    *("gelu", "silu", "mish", "elu", "celu", "selu", "leaky_relu", "softplus", "logsigmoid", "softsign"),
    *("softshrink", "hardtanh", "hardswish"),
]
UNARY = [
    *(named(name, wide) for name in FUNCTIONS + ACTIVATIONS),
    *(named(name, positive("2 b")) for name in ON_POSITIVES),
    named("tan", lambda rng: [rng.uniform(-1.3, 1.3, 9)]),
    named("gelu", wide, approximate="tanh"),
    named("elu", wide, 0.7),
    named("celu", wide, 0.5),
    # In float64 too, PyTorch's own gradient has the float32 nearest to 1 / 6.
    Case("hardsigmoid", ag.hardsigmoid, lambda t, x: t.nn.functional.relu6(x + 3) / 6, wide),
    named("leaky_relu", wide, 0.2),
    named("softplus", wide, 2.0, 5.0),
    named("softshrink", wide, 1.0),
    named("hardtanh", wide, -0.5, 2.0),
    named("threshold", wide, 0.5, -2.0),
    named("clamp", wide, -1.0, 0.5),
    named("clamp", wide, min=0.0),
    named("clamp", wide, max=1.0),
]

CASES = [
    *UNARY,
    same("pow", lambda x, y: (x**y, x**1.7, x**2, x**3, x**0.5, x**-0.5, x**-1), positive("7", "7")),
    named("maximum", normal("9", "9")),
    named("minimum", normal("9", "9")),
    named("remainder", lambda rng: (rng.standard_normal(9), rng.choice([-0.7, 0.4], 9))),
    same("whole-division", lambda x, y: (x // y, x % y, abs(x), x.clamp(min=y)), whole),
    same("clamp-between-nodes", lambda x, y, z: x.clamp(y, z), normal("19", "19", "19")),
    Case("prelu", ag.leaky_relu, lambda t, x, slope: t.prelu(x, slope), normal("3 a", "1")),
    same("compare", lambda x, y: (x < y, x <= y, x > y, x >= y, x == y, x != y), whole),
    same("logic", lambda x, y: (x & y, x | y, x ^ y, ~x), lambda rng: rng.random((2, 9)) < 0.5),
    same("casts", lambda x: (x.bool(), (x > 0).double(), x.long()), wide),
    Case(
        "where",
        ag.where,
        lambda t, *xs: t.where(*xs),
        lambda rng: (rng.random(5) < 0.5, *normal("3 5", "5")(rng)),
    ),
    same("masked_fill", lambda x: x.masked_fill(x > 0.5, -2.0), wide),
    same("triangles", lambda x: (x.tril(), x.triu(1), x.tril(-1)), normal("2 3 4")),
]
