import numpy as np
import pytest

import ag
import nn
from tests.ag.harness import assert_close, output_grad, run, weighed_sum

KINDS = [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("LSTM", {}), ("GRU", {})]
NAMES = ["tanh", "relu", "lstm", "gru"]
kinds = pytest.mark.parametrize(("kind", "options"), KINDS, ids=NAMES)


def state_of(parts):
    return None if not parts else tuple(parts) if len(parts) == 2 else parts[0]


def flat(result):
    return [y for part in result for y in flat(part)] if isinstance(result, tuple) else [result]


def twins(torch, kind, dtype, *sizes, **options):
    theirs = getattr(torch.nn, kind)(*sizes, **options, dtype=getattr(torch, dtype.__name__))
    ours = getattr(nn, kind)(*sizes, **options, dtype=dtype)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    return ours, theirs


def assert_agree(torch, ours, theirs, call_ours, call_theirs, arrays, mode):
    values, grads = run(lambda x, *parts: flat(call_ours(x, state_of(parts))), arrays, mode)
    x, *parts = tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    outputs = flat(call_theirs(x, state_of(parts)))
    expected = [y.detach().numpy() for y in outputs]
    torch.autograd.backward(
        outputs, [torch.tensor(output_grad(k, y.shape, y.dtype)) for k, y in enumerate(expected)]
    )
    expected += [leaf.grad.numpy() for leaf in (*tensors, *theirs.parameters())]
    for pair in zip(values + grads + [p.grad for p in ours.parameters()], expected, strict=True):
        assert_close(*pair)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "options"), [*KINDS, ("LSTM", {"proj_size": 2})], ids=[*NAMES, "projected"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(12))
def test_layers_match_pytorch(torch, kind, options, dtype, seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    steps, batch, features, n = map(int, rng.choice([1, 3, 10, 19, 37], 4))
    n += options.get("proj_size", 0)
    bias, first, both, stateful = (bool(flag) for flag in rng.random(4) < 0.6)
    layers = int(rng.integers(1, 4))
    options = options | {"num_layers": layers, "bias": bias, "batch_first": first, "bidirectional": both}
    ours, theirs = twins(torch, kind, dtype, features, n, **options)
    lengths = rng.integers(1, steps + 1, batch) if seed % 2 else None
    axes = [steps] if seed % 6 == 4 else [batch, steps] if first else [steps, batch]
    state = (layers * (1 + both), *[batch] * (len(axes) - 1))
    widths = [options.get("proj_size", n), n][: stateful * (1 + (kind == "LSTM"))]
    shapes = [(*axes, features), *((*state, width) for width in widths)]

    def packed(x, hx):
        if lengths is None:
            return theirs(x, hx)
        rnn = torch.nn.utils.rnn
        output, last = theirs(rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False), hx)
        return rnn.pad_packed_sequence(output, first, total_length=steps)[0], last

    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    mode = ("eager", "lazy", "compiled")[seed % 3]
    assert_agree(torch, ours, theirs, lambda x, hx: ours(x, hx, lengths=lengths), packed, arrays, mode)


@kinds
@pytest.mark.parametrize("batch", [(), (1,), (5,)])
@pytest.mark.parametrize("full", [False, True])
def test_cells_match_pytorch(torch, rng, kind, options, batch, full):
    ours, theirs = twins(torch, f"{kind}Cell", np.float32, 7, 19, bias=full, **options)
    shapes = [(*batch, 7), *[(*batch, 19)] * full * (1 + (kind == "LSTM"))]
    arrays = [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
    assert_agree(torch, ours, theirs, ours, theirs, arrays, "compiled" if full else "eager")


@kinds
def test_a_layer_equals_its_cell_run_step_by_step(rng, kind, options):
    layer = getattr(nn, kind)(3, 4, **options, dtype=np.float64)
    cell = getattr(nn, f"{kind}Cell")(3, 4, **options, dtype=np.float64)
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in layer.state_dict().items()})
    x, state = ag.Graph().constant(rng.standard_normal((9, 2, 3))), None
    for step, expected in zip(x, layer(x)[0], strict=True):
        state = cell(step, state)
        assert_close(flat(state)[0].value, expected.value)


@kinds
def test_a_padded_batch_equals_its_sequences_alone_and_padding_is_never_read(rng, kind, options):
    layer = getattr(nn, kind)(3, 4, 2, **options, batch_first=True, bidirectional=True, dtype=np.float64)
    lengths, g = np.array([2, 0, 9, 2, 5]), ag.Graph()
    padding = np.arange(10) >= lengths[:, None]
    x = g.variable(np.where(padding[..., None], np.nan, rng.standard_normal((5, 10, 3))))
    states = rng.standard_normal((1 + (kind == "LSTM"), 4, 5, 4))
    output, *last = flat(layer(x, state_of(list(states)), lengths=lengths))
    for b, length in enumerate(lengths):
        alone = flat(layer(x[b, :length], state_of(list(states[:, :, b]))))
        for found, expected in zip([output[b, :length], *(s[:, b] for s in last)], alone, strict=True):
            assert_close(found.value, expected.value)
    np.testing.assert_array_equal(last[0].value[:, 1], states[0, :, 1])
    g.backward(weighed_sum([output, *last]))
    assert not output.value[padding].any() and not x.grad[padding].any()
    assert all(np.isfinite(p.grad).all() and p.grad.any() for p in layer.parameters())


def test_new_lengths_need_no_new_recording(rng):
    lstm, recordings = nn.LSTM(3, 4, bidirectional=True, dtype=np.float64), []

    def encode(x, lengths):
        recordings.append(1)
        return lstm(x, lengths=lengths)[0]

    compiled, x = ag.compile(encode, grad=False), rng.standard_normal((6, 3, 3))
    for lengths in ([6, 6, 6], [1, 6, 3], [0, 0, 0], [4, 2, 2]):
        expected = lstm(ag.Graph().constant(x), lengths=lengths)[0]
        np.testing.assert_array_equal(compiled(x, lengths), expected.value)
    with pytest.raises(ValueError, match="sequence 1 has the length 7.*from 0 to 6"):
        compiled(x, [1, 7, 1])
    assert len(recordings) == 2  # The second confirms the first.


@kinds
def test_a_second_backward_adds_the_same_again(rng, kind, options):
    layer, g = getattr(nn, kind)(3, 4, **options, dtype=np.float64), ag.Graph()
    x = g.variable(rng.standard_normal((9, 2, 3)))
    loss = weighed_sum(flat(layer(x, lengths=[4, 9])))
    g.backward(loss)
    once = [leaf.grad.copy() for leaf in (x, *layer.parameters())]
    g.backward(loss)
    for leaf, first in zip((x, *layer.parameters()), once, strict=True):
        assert_close(leaf.grad, 2 * first)


def test_dropout_acts_between_layers_and_only_in_training(rng):
    gru, x = nn.GRU(3, 4, 2, dropout=1.0, dtype=np.float64), rng.standard_normal((2, 5, 2, 3))
    (a, a_last), (b, b_last) = (gru(ag.Graph().constant(one)) for one in x)
    assert a.value.all() and np.array_equal(a.value, b.value)  # The second layer saw only zeros.
    assert not np.allclose(a_last.value[0], b_last.value[0])
    evaluated = gru(ag.Graph(training=False).constant(x[0]))[0]
    gru.dropout = 0.0
    np.testing.assert_array_equal(evaluated.value, gru(ag.Graph().constant(x[0]))[0].value)


@pytest.mark.parametrize("shape", [(0, 2, 3), (4, 0, 3), (0, 0, 3)])
def test_empty_input(shape):
    lstm, g = nn.LSTM(3, 4, dtype=np.float64), ag.Graph()
    output, (h, c) = lstm(g.variable(np.zeros(shape)))
    g.backward(output.sum() + h.sum() + c.sum())
    assert (output.shape, h.shape) == ((*shape[:2], 4), (1, shape[1], 4))
    assert not c.value.any() and not lstm.weight_hh_l0.grad.any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.LSTM(4, 5)(x), ValueError, r"LSTM.*\(steps, batch, 4\).*\(6, 2, 3\)"),
        (lambda x: nn.LSTM(3, 5)(x, x), TypeError, r"pair \(h, c\)"),
        (lambda x: nn.GRU(3, 5)(x, (x, x)), TypeError, "h alone"),
        (lambda x: nn.GRU(3, 5, batch_first=True)(x, x), ValueError, r"state h of shape \(1, 6, 5\)"),
        (lambda x: nn.GRU(3, 5)(x, lengths=[6]), ValueError, r"lengths of shape \(2,\), got \(1,\)"),
        (lambda x: nn.GRU(3, 5)(x, lengths=[1.0, 2.0]), TypeError, "lengths must hold integers"),
        (lambda x: nn.GRU(3, 5, dtype=np.float64)(x), TypeError, "mix float32 and float64"),
        (lambda x: nn.GRUCell(3, 5)(x), ValueError, r"GRUCell.*\(batch, 3\)"),
        (lambda x: nn.LSTMCell(3, 3)(x[0], (x[0], x[:, 0])), ValueError, r"state c of shape \(2, 3\)"),
        (lambda x: nn.RNN(3, 0), ValueError, "hidden_size.*got 0"),
        (lambda x: nn.RNN(3, 5, nonlinearity="gru"), ValueError, "'tanh' or 'relu'"),
        (lambda x: nn.LSTM(3, 5, dropout=2), ValueError, "between 0 and 1"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(ag.Graph(lazy=True).constant(np.zeros((6, 2, 3), np.float32)))
