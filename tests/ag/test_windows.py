"""Convolution, pooling and channel norms, against direct sums and PyTorch, and on several cores."""

import itertools

import numpy as np
import pytest

import ag
import nn
from tests.ag.harness import assert_close, output_grad, run, run_torch


def pair(rng, *choices):
    return tuple(int(n) for n in rng.choice(choices, 2))


def random_convolution(rng):
    groups, c, m = (int(rng.choice(n)) for n in ([1, 1, 2, 3], [1, 2, 9], [1, 3, 8, 33]))
    x = rng.standard_normal((rng.choice([0, 1, 2, 11]), groups * c, *pair(rng, 1, 2, 5, 8, 14, 37)))
    weight = rng.standard_normal((groups * m, c, *pair(rng, 1, 2, 3, 5)))
    settings = {
        "stride": pair(rng, 1, 1, 2, 3),
        "padding": pair(rng, 0, 1, 2, 7),
        "dilation": pair(rng, 1, 1, 2, 4),
    }
    return x, weight, settings | {"groups": groups}


def random_depthwise(rng):
    """Mostly with the padding that keeps the length of rows, or with a single row."""
    groups, is_line = int(rng.choice([8, 9, 19])), rng.random() < 0.3
    sizes, kernel, dilation = pair(rng, 1, 2, 3, 7, 16, 33, 38), pair(rng, 1, 3, 5), pair(rng, 1, 1, 2, 3)
    padding = int(rng.integers(4)), kernel[1] // 2 * dilation[1]
    if is_line:
        sizes, kernel, padding = (1, sizes[1]), (1, int(rng.integers(1, 6))), (0, int(rng.integers(7)))
    x = rng.standard_normal((rng.choice([0, 1, 3]), groups, *sizes))
    settings = {"stride": tuple(sorted(pair(rng, 1, 2))), "padding": padding, "dilation": dilation}
    return x, rng.standard_normal((groups, 1, *kernel)), settings | {"groups": groups}


def direct(x, weight, stride, padding, dilation, groups):
    """A convolution from its definition, or None if the filter does not fit."""
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)])
    reach = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilation, strict=True)]
    if reach[0] > x.shape[2] or reach[1] > x.shape[3]:
        return None
    patches = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    patches = patches[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    parts = zip(np.split(patches, groups, 1), np.split(weight, groups), strict=True)
    return np.concatenate([np.einsum("bchwuv,ocuv->bohw", p, w, optimize=True) for p, w in parts], 1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("random_case", [random_convolution, random_depthwise])
def test_convolution_is_the_direct_sum_and_the_rest_are_its_adjoints(random_case, seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        x, weight, settings = random_case(rng)
        g = ag.Graph()
        nodes = g.variable(x), g.variable(weight)
        if (expected := direct(x, weight, **settings)) is None:
            with pytest.raises(ValueError, match="leaves no output"):
                ag.conv2d(*nodes, **settings)
            continue
        y = ag.conv2d(*nodes, **settings)
        assert_close(y.value, expected)
        d_y = output_grad(0, y.shape, y.dtype)
        g.backward(y, d_y)
        other_x, other_weight = rng.standard_normal(x.shape), rng.standard_normal(weight.shape)
        for node, other, moved in (
            (nodes[0], other_x, direct(other_x, weight, **settings)),
            (nodes[1], other_weight, direct(x, other_weight, **settings)),
        ):
            assert (node.grad * other).sum() == pytest.approx((moved * d_y).sum(), abs=1e-8)

        axes = zip(x.shape[2:], weight.shape[2:], *list(settings.values())[:3], strict=True)
        extra = [(n + 2 * p - d * (k - 1) - 1) % s for n, k, s, p, d in axes]
        narrow, filters = g.variable(d_y), g.variable(weight)
        back = ag.conv_transpose2d(narrow, filters, output_padding=extra, **settings)
        assert_close(back.value, nodes[0].grad)
        g.backward(back, x)
        assert_close(narrow.grad, expected)
        assert_close(filters.grad, nodes[1].grad)


def draw(rng, *shapes):
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


# Each is cut into several blocks in another way: the input's shape, the weight's, and the settings.
LARGE = {
    "images and panels": ((21, 70, 8, 8), (90, 70, 4, 4), {"stride": 2, "padding": 1}),
    "lines and slices": ((2, 20, 50, 47), (70, 10, 3, 3), {"padding": 1, "groups": 2}),
    "one long line": ((2, 18, 1, 2500), (36, 18, 1, 5), {"padding": (0, 3), "dilation": 2, "stride": 2}),
    "large filter": ((2, 17, 40, 41), (33, 17, 35, 34), {"padding": 2, "stride": (1, 3)}),
    "long filter": ((2, 2, 1, 1300), (33, 2, 1, 1200), {"padding": (0, 20)}),
    "single pixels": ((1200, 40, 1, 1), (70, 40, 1, 1), {}),
    "spread": ((5, 6, 45, 52), (600, 3, 7, 7), {"stride": 2, "padding": 3, "groups": 2}),
    "spread patches": ((3, 3, 48, 48), (40, 3, 16, 16), {"stride": 16}),
    "depthwise": ((9, 24, 30, 30), (24, 1, 3, 3), {"padding": 1, "groups": 24}),
    "depthwise phases": ((3, 19, 131, 134), (19, 1, 5, 5), {"stride": 2, "padding": 2, "groups": 19}),
    "depthwise line": ((2, 17, 1, 9001), (17, 1, 1, 4), {"padding": (0, 3), "groups": 17}),
    "thin groups": ((9, 24, 30, 30), (48, 1, 3, 3), {"groups": 24}),
    "thin slices": ((7, 70, 33, 40), (3, 70, 3, 3), {"stride": (2, 1)}),
}


@pytest.mark.parametrize("name", LARGE)
def test_large_convolutions_match_pytorch_and_have_the_same_bits_on_any_cores(torch, num_threads, rng, name):
    shape, filters, settings = LARGE[name]

    def both_ways(functions, x, weight, bias, other_bias):
        y = functions.conv2d(x, weight, bias, **settings)
        # The second use of x and of the weight adds to gradients that are already there.
        twice = y + functions.conv2d(x, weight, **settings)
        return twice, functions.conv_transpose2d(y, weight, other_bias, **settings)

    arrays = draw(rng, shape, filters, filters[0], shape[1])
    check_on_cores(torch, num_threads, both_ways, arrays)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda f, x: (f.max_pool2d(x, 3, 2, 1), f.max_pool2d(x, 2)), [(7, 19, 30, 31)]),
        (lambda f, x: (f.avg_pool2d(x, 3, 2, 1), f.adaptive_avg_pool2d(x, (4, 7))), [(7, 19, 30, 31)]),
        (
            lambda f, x: (f.adaptive_avg_pool2d(x, 1), f.avg_pool2d(x, 7, divisor_override=3)),
            [(9, 300, 7, 7)],
        ),
        (lambda f, x, w, b: (f.group_norm(x, 3, w, b), f.group_norm(x, 1, w, b)), [(23, 30, 15, 9), 30, 30]),
        (lambda f, x, w, b: f.group_norm(x, 50, w, b), [(5, 50, 20, 21), 50, 50]),
        (lambda f, x, w, b: f.group_norm(x, 10, w, b), [(300, 250), 250, 250]),
        (lambda f, x, w, b: batch_norm(f, x, w, b), [(23, 70, 7, 7), 70, 70]),
        (lambda f, x, w, b: batch_norm(f, x, w, b), [(400, 200), 200, 200]),
    ],
)
def test_large_pools_and_norms_match_pytorch_and_have_the_same_bits_on_any_cores(
    torch, num_threads, rng, function, shapes
):
    check_on_cores(torch, num_threads, function, draw(rng, *shapes))


def batch_norm(functions, x, weight, bias):
    training = {} if functions is ag else {"training": True}
    return functions.batch_norm(x, None, None, weight, bias, **training)


def check_on_cores(torch, num_threads, function, arrays):
    results = []
    for cores, mode in ((1, "eager"), (2, "compiled"), (5, "eager")):
        num_threads(cores)
        values, gradients = run(lambda *xs: function(ag, *xs), arrays, mode)
        results.append(values + gradients)
    values, gradients = run_torch(torch, lambda t, *xs: function(t.nn.functional, *xs), arrays)
    for expected, first, *others in zip(values + gradients, *results, strict=True):
        np.testing.assert_allclose(first, expected, rtol=0, atol=3e-5 * abs(expected).max())
        assert all(other.tobytes() == first.tobytes() for other in others)


def test_a_filter_as_wide_as_the_image_wastes_nothing():
    g = ag.Graph(lazy=True)
    x = g.constant(np.zeros((1, 1, 64, 300)))
    y = ag.conv2d(x, np.zeros((100, 1, 3, 300)))
    assert g._recorder.tape.plans[y.id].room < 3 * x.value.nbytes


def agree(torch, name, arrays, *settings):
    try:
        theirs = run_torch(torch, lambda t, *xs: getattr(t.nn.functional, name)(*xs, *settings), arrays)
    except RuntimeError:
        return False
    ours = run(lambda *xs: getattr(ag, name)(*xs, *settings), arrays, "eager")
    for found, expected in zip(ours[0] + ours[1], theirs[0] + theirs[1], strict=True):
        assert_close(found, expected)
    return True


@pytest.mark.parametrize("random_case", [random_convolution, random_depthwise])
def test_random_float32_convolutions_match_pytorch(torch, rng, random_case):
    compared = 0
    for _ in range(100):
        x, weight, settings = random_case(rng)
        arrays = [a.astype(np.float32) for a in (x, weight, rng.standard_normal(len(weight)))]
        compared += agree(torch, "conv2d", arrays, *settings.values())
    assert compared > 50


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_random_pooling_matches_pytorch_with_ties_and_nan(torch, rng, dtype):
    compared = 0
    for ceil, include, _ in itertools.product((False, True), (False, True), range(40)):
        x = rng.integers(-3, 3, (2, 3, *pair(rng, 4, 7, 16, 33, 70))).astype(dtype)
        kernel = pair(rng, 1, 2, 3, 4)
        window = kernel, pair(rng, 1, 2, 2, 3), tuple(int(rng.integers(k // 2 + 1)) for k in kernel)
        compared += agree(torch, "avg_pool2d", [x], *window, ceil, include)
        compared += agree(torch, "adaptive_avg_pool2d", [x], pair(rng, 1, 3, 9))
        x[x == -3] = -np.inf
        x[rng.random(x.shape) < 0.05] = np.nan
        with np.errstate(invalid="ignore"):
            compared += agree(torch, "max_pool2d", [x], *window, pair(rng, 1, 1, 2), ceil)
            for whole in (x, np.nan_to_num(x), np.full_like(x, -np.inf)):
                assert agree(torch, "max_pool2d", [whole], x.shape[2:])
    assert compared > 450


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x, w: ag.conv2d(x, w, stride=0), ValueError, "conv2d: stride must be at least 1"),
        (lambda x, w: ag.conv2d(x, w, stride=1.5), TypeError, "stride must be an integer"),
        (lambda x, w: ag.conv2d(x, w, padding=(1, 1, 1)), ValueError, "one integer or 2"),
        (lambda x, w: ag.conv2d(x, w, padding="full"), ValueError, "'same', 'valid'"),
        (lambda x, w: ag.conv2d(x, w, None, 2, "same"), ValueError, "needs a stride of 1"),
        (lambda x, w: ag.conv2d(x, w, padding=2**30), ValueError, "too large"),
        (lambda x, w: ag.conv2d(x, w, groups=0), ValueError, "into 0 groups"),
        (lambda x, w: ag.conv2d(x, w, groups=2), ValueError, "has 2 channels.* takes 4"),
        (lambda x, w: ag.conv1d(x, w), ValueError, r"conv1d: .*\(batch, channels, length\)"),
        (lambda x, w: ag.conv_transpose2d(x, w, output_padding=1), ValueError, "below the stride"),
        (lambda x, w: ag.conv_transpose2d(x, w, padding=9), ValueError, "leaves no output"),
        (lambda x, w: ag.max_pool2d(x, 6), ValueError, "max_pool2d: .*leaves no output"),
        (lambda x, w: ag.max_pool2d(x, 2, padding=2), ValueError, "at most half"),
        (lambda x, w: ag.max_pool2d(x, 2**30, padding=2**29), ValueError, "too large"),
        (lambda x, w: ag.avg_pool2d(x, 2, divisor_override=0), ValueError, "cannot be 0"),
        (lambda x, w: ag.adaptive_avg_pool2d(x, -1), ValueError, "output_size must be at least 1"),
    ],
)
def test_bad_settings_are_named(function, error, message):
    with pytest.raises(error, match=message):
        function(ag.Graph(lazy=True).constant(np.zeros((1, 2, 5, 5))), np.zeros((2, 2, 3, 3)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("channels", "outputs", "kernel", "groups"),
    [(64, 128, 3, 1), (142, 128, 3, 2), (515, 64, 1, 1), (7, 64, 9, 1), (5, 64, 11, 1), (64, 70, 3, 1)],
)
def test_filters_that_are_used_again_give_the_same_bits_until_they_change(
    rng, dtype, channels, outputs, kernel, groups
):
    x = rng.standard_normal((2, channels, 7, 6)).astype(dtype)
    weight = nn.Param(rng.standard_normal((outputs, channels // groups, kernel, kernel)).astype(dtype))

    def convolved(filters):
        return ag.conv2d(ag.Graph().constant(x), filters, padding=kernel // 2, groups=groups).value

    for _ in range(2):
        expected = convolved(weight.value)  # An array gets no packed copy.
        for _ in range(12):
            np.testing.assert_array_equal(convolved(weight), expected)
        weight.update(np.tanh)
