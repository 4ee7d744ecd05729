"""The sampled losses against a softmax over all items."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ag
import nn

NAMES = np.array([f"item {k}" for k in range(12)], object)


def loss_and_gradients(loss, *arrays):
    g = ag.Graph()
    nodes = list(map(g.variable, arrays))
    g.backward((terms := loss(*nodes)) @ np.arange(1.0, len(terms) + 1))
    return terms.value, *(x.grad for x in nodes)


def assert_equals_full_softmax(loss, queries, items, labels):
    def full(queries, items, temperature):
        return nn.cross_entropy(queries @ items.T / temperature, labels, reduction="none")

    ours, expected = (loss_and_gradients(f, queries, items, np.array(0.7)) for f in (loss, full))
    for found, wanted in zip(ours, expected, strict=True):
        assert_allclose(found, wanted, 1e-10, 1e-12)


@pytest.mark.parametrize("keys", [np.arange(12), NAMES], ids=["integers", "strings"])
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_sample_with_each_item_at_its_expected_count_gives_the_full_softmax(rng, keys, is_shared):
    counts, labels = rng.integers(1, 5, 12), rng.integers(12, size=7)
    drawn = rng.permuted(np.tile(np.arange(12).repeat(counts), 1 if is_shared else (7, 1)), axis=-1)

    def loss(queries, items, temperature):
        return nn.sampled_softmax_loss(
            queries, items[labels], items[drawn], keys[labels], keys[drawn], (counts / counts.sum())[drawn],
            temperature=temperature, reduction="none",
        )  # fmt: skip

    assert_equals_full_softmax(loss, rng.normal(size=(7, 5)), rng.normal(size=(12, 5)), labels)


@pytest.mark.parametrize("keys", [np.arange(12), NAMES, None], ids=["integers", "strings", "none"])
def test_a_batch_with_each_item_at_its_expected_count_gives_the_full_softmax(rng, keys):
    counts = rng.integers(1, 2 if keys is None else 5, 12)
    labels = rng.permutation(np.arange(12).repeat(counts))
    known = (None, None) if keys is None else (keys[labels], (counts / counts.sum())[labels])

    def loss(queries, items, temperature):
        return nn.in_batch_softmax_loss(
            queries, items[labels], *known, temperature=temperature, reduction="none"
        )

    assert_equals_full_softmax(loss, rng.normal(size=(len(labels), 5)), rng.normal(size=(12, 5)), labels)


def test_training_on_batches_of_any_size_finds_the_items_true_shares(rng):
    shares, scores = (
        np.array([0.6, 0.25, 0.1, 0.05]),
        nn.Embedding.from_pretrained(np.zeros((4, 1), "f4"), False),
    )
    traces = []

    @ag.compile
    def step(keys, chances):
        traces.append(1)
        return nn.in_batch_softmax_loss(ag.ones_like(items := scores(keys)), items, keys, chances)

    optimizer = nn.optim.Adagrad(scores, lr=0.3)
    for size in rng.integers(100, 200, 300):
        keys = rng.choice(4, size, p=shares)
        step(keys, shares[keys])
        optimizer.step()
    learnt = np.exp(scores.weight.value[:, 0])
    assert_allclose(learnt / learnt.sum(), shares, atol=0.02)
    assert len(traces) < 12


def test_a_query_whose_negatives_are_all_hits_has_no_loss():
    x = ag.Graph().variable(np.ones((3, 2), "f4"))
    x.graph.backward(loss := nn.in_batch_softmax_loss(x, x, [5, 5, 5], [0.1] * 3))
    assert loss.item() == 0 and not x.grad.any()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"items": np.ones((3, 2), "f4")}, r"\(batch, dim\), got \(2, 2\) and \(3, 2\)"),
        ({"negatives": np.ones((3, 3, 2), "f4")}, r"\(m, 2\) or \(2, m, 2\)"),
        ({"keys": None}, "both keys and negative_keys"),
        ({"keys": ["a", "b"]}, "all integers or all strings"),
        ({"negative_keys": [1]}, r"negative_keys must have shape \(3,\)"),
        ({"probabilities": [0.5, 0.0, 0.5]}, "above 0 and at most 1, got 0"),
        ({"probabilities": [-2.0, -1.0, -1.0]}, "above 0 and at most 1, got -2"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"temperature": nn.Param(-1.0)}, "temperature must be above 0"),
        ({"reduction": "all"}, "reduction must be"),
    ],
)
def test_mistakes_are_named(change, cause):
    x = ag.Graph().constant(np.ones((2, 2), "f4"))
    given = {"items": x, "negatives": np.ones((3, 2), "f4"), "keys": [0, 1], "negative_keys": [1, 2, 3]}
    with pytest.raises((ValueError, TypeError), match=f"sampled_softmax_loss: .*{cause}"):
        nn.sampled_softmax_loss(x, **{**given, "probabilities": None, **change})
