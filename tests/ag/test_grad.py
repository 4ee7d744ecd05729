"""`ag.grad` as a whole. test_operators.py checks each operator's rule."""

import math
from statistics import NormalDist

import numpy as np
import pytest

import ag
import nn
from ag.core import terms
from ag.core.host_calls import record_host_call
from ag.ops.attention import attend
from ag.ops.recurrent import recurrence
from ag.runtime.host import HostCall
from tests.ag.harness import assert_close, run, weighed_sum


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


def derivatives(function, x, orders):
    found = [function(x := ag.Graph().constant(x))]
    for _ in range(orders):
        found.append(ag.grad(found[-1].sum(), x))
    return np.array([y.value for y in found[1:]])


def test_any_order():
    x = np.array([-0.7, 0.0, 1.3])
    assert_close(derivatives(ag.sin, x, 4), np.array([np.cos(x), -np.sin(x), -np.cos(x), np.sin(x)]))
    assert_close(derivatives(lambda x: x * x * x, x, 4), np.array([3 * x * x, 6 * x, 6 + 0 * x, 0 * x]))


def test_the_adjoints_of_adjoints():
    def second(x, y, w):
        first = ag.grad(ag.bilinear(x[:, ::2], y @ y.T, w).square().cumsum(0).mean(), [x, y, w])
        return ag.grad(weighed_sum([each * each for each in first]), [x, y, w])

    assert ag.gradcheck(second, *normal((3, 4), (3, 2), (2, 2, 3)))


def test_inputs_of_every_kind_and_nothing_accumulates():
    g, w, unused = ag.Graph(), nn.Param([2.0], requires_grad=False), nn.Param([[1.0, 1.0]])
    x = g.variable([3.0])
    h = x * w
    found = ag.grad(h * x, iter([x, h, w, g.wrap(w), unused, x]), [10])
    assert [y.value.tolist() for y in found] == [[120], [30], [90], [90], [[0, 0]], [120]]
    assert x.grad is None and h.grad is None and ag.grad(h, []) == ()
    assert ag.grad(h, h).item() == 1 and ag.grad(h.detach() * x, w).item() == 0


def test_a_param_that_was_read_twice_gets_both_shares():
    g, w = ag.Graph(), nn.Param([2.0])
    g.backward(first := g.constant([3.0]) * w)
    assert ag.grad(first * w, w).item() == 12


def test_a_compiled_function_differentiates_by_its_arguments():
    slopes = ag.compile(lambda x, scale: ag.grad((scale * x * x).sum(), (x, scale)), grad=False)
    for x, scale in ((np.array([1.0, 2.0]), 0.1), (np.array([3.0, 4.0]), 0.5), (np.float32([3, 4]), 0.5)):
        by_x, by_scale = slopes(x, scale)
        assert (by_x == 2 * scale * x).all() and by_scale == x @ x


def test_a_graph_that_is_computed_again_takes_its_gradients_along():
    x = ag.Graph().constant([1.0, -1.0])
    slope = ag.grad((x.relu() * x).sum(), x)
    x.graph.replace_value(x, [-2.0, 3.0])
    assert slope.value.tolist() == [0, 6]


def test_kinks_and_branches_that_are_not_taken():
    x = np.array([-np.inf, 0.0, 1000.0, np.inf])
    assert derivatives(ag.relu, x, 2).tolist() == [[0, 0, 1, 1], [0, 0, 0, 0]]
    assert derivatives(ag.elu, x, 2).tolist() == [[0, 1, 1, 1], [0, 1, 0, 0]]
    assert derivatives(ag.softplus, x, 2).tolist() == [[0, 0.5, 1, 1], [0, 0.25, 0, 0]]
    assert not derivatives(ag.norm, np.zeros(4), 1).any()
    assert derivatives(ag.prod, np.array([0.0, 0.0, 5.0]), 3).tolist() == [[0, 0, 0], [5, 5, 0], [2, 2, 2]]


def agrees_with_backward(function, *arrays):
    floats = [k for k, x in enumerate(arrays) if x.dtype.kind == "f"]

    def gradients(*nodes):
        return ag.grad(weighed_sum(function(*nodes)), [nodes[k] for k in floats])

    first, second = run(gradients, arrays, "compiled")
    for found, expected in zip(first, run(function, arrays, "eager")[1], strict=True):
        assert_close(found, expected)
    return all(np.isfinite(x).all() for x in second)


def test_what_is_masked_or_never_read_spoils_nothing():
    q, k, v, past_k, past_v = normal((2, 3, 4), (2, 3, 4), (2, 3, 2), (2, 5, 4), (2, 5, 2))
    past_k[0, 2:] = past_v[0, 2:] = np.nan
    mask = np.ones((3, 8), bool)
    mask[1] = mask[2, 0] = False

    def with_past(q, k, v, *past):
        return [ag.scaled_dot_product_attention(q, k, v, mask, 0.3, True, num_heads=2, past=past)]

    assert agrees_with_backward(with_past, q, k, v, past_k, past_v, np.array([2, 5]))

    def packed(x):
        return attend(x, None, None, None, p=0.3, causal=False, heads=2, batch_first=False, weights=True)

    assert agrees_with_backward(packed, *normal((3, 2, 12)))

    x, w_ih, w_hh = normal((3, 2, 4), (6, 4), (6, 2))
    assert agrees_with_backward(lambda *xs: [recurrence(*xs, cell="gru")], x, w_ih, w_hh)
    x[1:, 0] = np.nan
    assert agrees_with_backward(lambda *xs: [recurrence(*xs, lengths=[1, 3], cell="gru")], x, w_ih, w_hh)

    logits = np.array([[0, -np.inf, 1], [2, 3, -np.inf]])
    assert agrees_with_backward(
        lambda x: [nn.cross_entropy(x, [2, -100]), x.softmax(1), x.logsumexp(1)], logits
    )


def test_ties_and_empty_operands():
    assert agrees_with_backward(
        lambda x: [x.amax(0), x.amin(), ag.cdist(x, x)], np.array([[1.0, 2], [1, 0], [1, 0]])
    )
    assert agrees_with_backward(lambda x, y: [x @ y, ag.cat([x, y.T[:2]], 1).sum(1)], *normal((2, 0), (0, 3)))


def test_pooling_gives_the_first_of_equals_the_gradient():
    x = np.array([[[-np.inf, -np.inf, 1, 1], [-np.inf, -np.inf, 1, 1], [0, 2, 2, 0]]])
    assert agrees_with_backward(lambda x: [ag.max_pool2d(x, 3, 1, 1), ag.max_pool2d(x, 2, 2, 1)], x)


def test_a_param_that_python_trains_without_an_operand_is_an_error_and_not_zeros():
    class Product(HostCall):
        weight = nn.Param([1.0])
        name, differentiable, trainable = "hidden", (0,), weight

    y = record_host_call(Product(), [ag.Graph(lazy=True).constant([1.0])], (), np.dtype(np.float32))
    with pytest.raises(NotImplementedError, match="hidden has no rule"):
        ag.grad(y, Product.weight)


def test_lookups():
    words, bags = nn.Embedding(4, 2, padding_idx=0, dtype=np.float64), nn.EmbeddingBag(4, 2, dtype=np.float64)
    g = ag.Graph()
    keys = g.constant([[1, 0, 1], [3, 2, 1]])
    loss = (words(keys).sin().sum(1) * bags(keys)).sum() + (g.wrap(words.weight) ** 2).sum()
    found = ag.grad(loss, words.weight)
    assert_close(ag.grad(loss, g.wrap(words.weight)).value, found.value)
    with pytest.raises(NotImplementedError, match="EmbeddingBag has no rule"):
        ag.grad(loss, bags.weight)
    with pytest.raises(TypeError, match="only floats have gradients, and input 0 is int64"):
        ag.grad(loss, nn.Buffer([1]))
    g.backward(found.sum())  # It still trains the bags.
    assert bags.weight.grad.any()
    words.weight.zero_grad()
    g.backward(loss)
    assert_close(found.value, words.weight.grad)


def test_users_elementwise_operators():
    def series(x):
        total = 0
        for k in range(3):
            total += x**k / (k + 1)
        return total

    def slope(x):
        if x < -1:
            return math.atan(x) * np.arcsinh(x) + 2**x
        return max(series(x), float(np.sqrt(abs(x)))) if x < 1 else math.log10(x) % 0.3 - math.cosh(x)

    operator, x, h = ag.elementwise_operator(lambda x: x, slope), np.array([-2, -0.9, 0.4, 3]), 1e-6
    expected = [[slope(a) for a in x], [(slope(a + h) - slope(a - h)) / (2 * h) for a in x]]
    np.testing.assert_allclose(derivatives(operator, x, 2), expected, rtol=1e-7)


def test_the_derivative_of_each_function_that_a_user_may_call():
    for name in terms._FUNCTIONS.keys() - {"power"}:
        call, x, h = terms.term(name, terms.term("x")), 1.3 if name == "acosh" else 0.3, 1e-6
        slope = terms.derivative(call, "x", terms.term("g"))
        function, derived = (terms.as_function(y, {"x": "x", "g": "g"}) for y in (call, slope))
        for each in (function, derived):  # Those of the kernels do not run in Python.
            each.__globals__.update(
                {key: vars(math)[key] for key in terms._FUNCTIONS.keys() & vars(math).keys()}
            )
            each.__globals__.update(
                sigmoid=lambda x: 1 / (1 + math.exp(-x)),
                soft_relu=lambda x: np.logaddexp(0, x),
                normal_cdf=NormalDist().cdf,
                normal_density=NormalDist().pdf,
            )
        assert derived(x, 2) == pytest.approx((function(x + h, 0) - function(x - h, 0)) / h), name


def halved_to_one(x):
    while x > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    ("slope", "cause"), [(lambda x: math.gamma(x), "not known"), (halved_to_one, "paths")]
)
def test_a_derivative_that_cannot_be_traced_is_an_error(slope, cause):
    with pytest.raises(NotImplementedError, match=f"odd has no rule.*{cause}"):
        derivatives(ag.elementwise_operator(lambda x: x, slope, name="odd"), np.ones(2), 1)


def test_users_numpy_operators():
    def forward(x, y, *, power):
        return x**power * y

    def backward(g, result, x, y, *, power):
        return g * power * result / x, None

    def first(x, grad=backward):
        return ag.grad(ag.numpy_operator(forward, backward, grad=grad)(x, 2.0, power=3).sum(), x)

    assert ag.gradcheck(first, [1.0, 2.0])
    x = ag.Graph().constant([1.0, 2.0])
    assert first(x).value.tolist() == [6, 24]
    for grad, error, message in (
        (None, NotImplementedError, "forward has no rule.*grad="),
        (lambda g, *others, power: g, ValueError, "must return 2 gradients"),
        (lambda g, *others, power: (g.sum(), None), ValueError, r"shape \(2,\), its gradient \(\)"),
        (lambda g, *others, power: (np.ones(2), None), TypeError, "expected a node"),
    ):
        with pytest.raises(error, match=message):
            first(x, grad)


def test_mistakes_are_named():
    x, transient = ag.Graph().constant([1.0, 2.0]), ag.Graph(grad=False).constant(1.0)
    for arguments, error, message in (
        ((x, x), ValueError, "needs output_grad"),
        ((x, x, [1.0]), ValueError, r"output_grad is float32\[1\]"),
        ((x.value, x), TypeError, "output must be a node"),
        ((x.sum(), x.value), TypeError, "input 0 must be a node or a Param, got ndarray"),
        ((x.sum(), [x, x.long()]), TypeError, "input 1 is int64"),
        ((x.sum(), nn.Sequential(nn.Linear(1, 1))), TypeError, r"\.parameters\(\)"),
        ((x.sum(), transient), ValueError, "another graph"),
        ((transient, transient), RuntimeError, "grad=False"),
    ):
        with pytest.raises(error, match=message):
            ag.grad(*arguments)


def test_an_input_that_the_output_was_not_computed_from_is_an_error():
    g, used, unused = ag.Graph(), nn.Param([3.0, 4.0]), nn.Param([1.0])
    x = g.constant([1.0, 2.0])
    sibling = x * 2
    y, _ = (x * used).sum(), sibling + 1
    for wrong in (x[0], sibling, g.constant(x), unused, [x, sibling], [unused]):
        with pytest.raises(ValueError, match="not computed from input"):
            ag.grad(y, wrong)
    assert ag.grad(y, sibling, allow_unused=True).value.tolist() == [0, 0]
    assert [each.value.tolist() for each in ag.grad(y, [used, unused])] == [[1, 2], [0]]
    for flat in (ag.grad(y, x), x.detach(), (x > 0) * used):
        assert ag.grad(flat.sum(), x).value.tolist() == [0, 0]


def twins(torch, build):
    nn.manual_seed(0)
    ours, theirs = build(nn), build(torch.nn)
    theirs.load_state_dict({name: torch.tensor(value) for name, value in ours.state_dict().items()})
    return ours, theirs


def assert_same_steps(torch, models, loss, arrays):
    """`loss(F, grad, model, *arrays)`, where F is `ag` or `torch.nn.functional`."""
    ours, theirs = models
    step = ag.compile(lambda *nodes: loss(ag, ag.grad, ours, *nodes))
    optimizer, peer = nn.optim.SGD(ours, lr=0.05), torch.optim.SGD(theirs.parameters(), lr=0.05)

    def grad(y, inputs):
        return torch.autograd.grad(y, inputs, create_graph=True)

    for _ in range(3):
        peer.zero_grad()
        expected = loss(
            torch.nn.functional, grad, theirs, *(torch.tensor(x, requires_grad=True) for x in arrays)
        )
        expected.backward()
        assert_close(step(*arrays), expected.detach().numpy())
        for param, tensor in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_close(param.grad, tensor.grad.numpy())
        optimizer.step()
        peer.step()


def test_a_wgan_step_with_a_gradient_penalty_matches_pytorch(torch):
    def critic(n):
        return n.Sequential(
            n.Conv2d(3, 6, 4, 2, 1), n.LeakyReLU(0.2), n.Conv2d(6, 8, 3, 1, 1), n.GroupNorm(2, 8), n.LeakyReLU(0.2),
            n.AvgPool2d(2), n.Flatten(), n.Linear(32, 1),
        )  # fmt: skip

    def loss(F, grad, model, real, fake, mix):
        between = real + mix * (fake - real)
        (slopes,) = grad(model(between).sum(), [between])
        return model(fake).mean() - model(real).mean() + 10 * ((slopes.flatten(1).norm(2, 1) - 1) ** 2).mean()

    arrays = [x.astype(np.float32) for x in normal((4, 3, 8, 8), (4, 3, 8, 8), (4, 1, 1, 1))]
    assert_same_steps(torch, twins(torch, critic), loss, arrays)


def test_a_maml_step_matches_pytorch(torch):
    def learner(n):
        return n.Sequential(n.Conv2d(1, 4, 3), n.LayerNorm(16), n.Linear(16, 3))

    def loss(F, grad, model, support, query):
        def error(x, filters, shifts, gain, offset, weight, bias):
            h = F.max_pool2d(F.conv2d(x, filters, shifts).relu(), 2).flatten(1)
            logits = F.linear(F.layer_norm(h, (16,), gain, offset), weight, bias)
            labels = np.arange(len(x)) % 3
            return (
                nn.cross_entropy(logits, labels) if F is ag else F.cross_entropy(logits, torch.tensor(labels))
            )

        weights = list(model.parameters())
        for _ in range(2):
            weights = [
                w - 0.1 * g for w, g in zip(weights, grad(error(support, *weights), weights), strict=True)
            ]
        return error(query, *weights)

    arrays = [x.astype(np.float32) for x in normal((6, 1, 6, 6), (5, 1, 6, 6))]
    assert_same_steps(torch, twins(torch, learner), loss, arrays)
