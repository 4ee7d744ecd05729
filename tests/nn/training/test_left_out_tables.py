"""A table that nothing trains gains no rows, since they would stay random."""

import numpy as np
import pytest

import ag
import nn
import storage

KEYS = np.array([1, 2, 3])


@pytest.fixture
def layers(tmp_path):
    with storage.Store(tmp_path) as store:
        store.table("pretrained", 2).put([1], [[1, 2]])
        yield nn.StoredEmbedding(store.table("pretrained")), nn.Linear(2, 1)


def train(how, rows, head, optimizer):
    def loss(keys):
        return head(rows(keys)).sum()

    if how == "trainer":
        nn.Trainer(nn.Sequential(rows, head), loss, optimizer, progress=False).fit([(KEYS,)])
        return
    if how == "eager":
        g = ag.Graph()
        g.backward(loss(g.constant(KEYS)))
    else:
        ag.compile(loss, params=head if how == "params" else None)(KEYS)
    optimizer.step()


@pytest.mark.parametrize("how", ["eager", "compiled", "params", "trainer"])
def test_training_only_the_head_reads_unknown_keys_as_zeros(layers, how):
    rows, head = layers
    before = head.weight.value.copy()
    train(how, rows, head, nn.optim.SGD(head, lr=1))
    assert list(rows.table) == [1]
    np.testing.assert_allclose(head.weight.value, before - [1, 2])


@pytest.mark.parametrize("how", ["params", "trainer"])
def test_an_optimizer_of_an_earlier_phase_gives_the_table_no_rows(layers, how):
    rows, head = layers
    nn.optim.SGD(layers)
    train(how, rows, head, nn.optim.SGD(head))
    assert list(rows.table) == [1]


def test_a_compiled_function_creates_rows_once_the_table_has_an_optimizer(layers):
    rows, head = layers
    step = ag.compile(lambda keys: head(rows(keys)).sum())
    nn.optim.SGD(head)
    step(KEYS)
    with pytest.raises(ValueError, match="no optimizer had it.*zero_grad"):
        nn.optim.Adagrad(rows)
    rows.zero_grad()
    nn.optim.Adagrad(rows)
    step(KEYS)
    assert sorted(rows.table) == [1, 2, 3]


def test_a_pass_before_any_optimizer_trains_new_keys(layers):
    rows, _ = layers
    g = ag.Graph()
    g.backward((found := rows(g.constant(KEYS))).sum())
    nn.optim.SGD(layers, lr=1).step()
    np.testing.assert_allclose(rows.table.get(KEYS), found.value - 1)
