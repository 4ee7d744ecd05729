"""Stored tables in PyTorch's models."""

import copy
import importlib
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nn
import storage
from tests import interface

ROWS, DIM = 300, 8


@pytest.fixture
def layers(torch):
    return importlib.import_module("nn.pytorch")


@pytest.fixture
def table(tmp_path, rng):
    with storage.Store(tmp_path, cache_bytes=1 << 15) as store:
        table = store.table("rows", DIM)
        table.put(np.arange(ROWS), rng.normal(size=(ROWS, DIM)))
        yield table


def all_rows(table):
    return table.get(np.arange(ROWS))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("mode", [None, "mean"])
def test_it_follows_sparse_adagrad_for_200_steps(torch, layers, table, rng, mode):
    start = torch.tensor(all_rows(table))
    if mode:
        ours = layers.StoredEmbeddingBag(table, mode)
        theirs = torch.nn.EmbeddingBag.from_pretrained(start.clone(), freeze=False, mode=mode, sparse=True)
    else:
        ours = layers.StoredEmbedding(table)
        theirs = torch.nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=True)
    torch.manual_seed(0)
    head = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(DIM, 1))
    models = [torch.nn.Sequential(layer, copy.deepcopy(head)) for layer in (ours, theirs)]
    optimizers = [torch.optim.Adagrad(model.parameters(), lr=0.05, eps=1e-6) for model in models]
    optimizers.append(nn.optim.Adagrad(ours.weight, lr=0.05, eps=1e-6))
    for _ in range(200):
        keys = torch.from_numpy(rng.zipf(1.3, (2, 16, 5)) % ROWS)
        losses = [(model(keys[0]) - model(keys[1]).exp()).square().mean() for model in models]
        assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-4)
        sum(losses).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    np.testing.assert_allclose(all_rows(table), theirs.weight.detach(), atol=1e-4)
    assert (theirs.weight - start).abs().max() > 0.2 and table.store.stats()["spills"]


@pytest.mark.parametrize("frozen", [False, True])
def test_offsets_and_weights_give_pytorchs_gradients_in_every_backward(torch, layers, table, frozen):
    table.frozen = frozen
    start, options = torch.tensor(all_rows(table)), {"mode": "sum", "include_last_offset": True}
    ours = layers.StoredEmbeddingBag(table, **options)
    theirs = torch.nn.EmbeddingBag.from_pretrained(start, freeze=False, **options)
    keys, offsets = (
        torch.tensor([3, 1, 3, 7], dtype=torch.int32),
        torch.tensor([0, 3, 3, 4], dtype=torch.int32),
    )
    weights = [torch.tensor([0.5, -1, 2, 3], requires_grad=True) for _ in range(2)]
    for layer, own in zip((ours, theirs), weights, strict=True):
        loss = layer(keys, offsets, own).mul_(2).sin().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    nn.optim.SGD(ours.weight, lr=1).step()
    np.testing.assert_allclose(weights[0].grad, weights[1].grad, rtol=1e-4)
    np.testing.assert_allclose(all_rows(table), start - (not frozen) * theirs.weight.grad, atol=1e-4)


def test_a_gradient_by_the_weights_alone_leaves_the_table_out(torch, layers, table):
    layer, weights = layers.StoredEmbeddingBag(table, "sum"), torch.ones(1, 2, requires_grad=True)
    loss = layer(torch.tensor([[3, 1]]), per_sample_weights=weights).sum()
    (found,) = torch.autograd.grad(loss, weights, retain_graph=True)
    np.testing.assert_allclose(found[0], table.get([3, 1]).sum(1), atol=1e-5)
    loss.backward(inputs=[weights], retain_graph=True)
    assert not layer.weight.has_grad
    loss.backward()
    assert layer.weight.has_grad


def test_only_training_makes_rows_and_a_reader_serves_them(torch, layers, tmp_path):
    with storage.Store(tmp_path) as store:
        layer = layers.StoredEmbedding(store.table("words", 2, dtype=np.float64))
        assert not layer.eval()(["a"]).any() and not len(layer.table)
        with torch.no_grad():
            assert not layer.train()(["a"]).requires_grad
        layer([["a", "b"]]).sum().backward()
        nn.optim.SGD(layer.weight, lr=1).step()
        assert layer([]).shape == (0, 2) and repr(layer) == "StoredEmbedding('words', 2)"
        assert (
            list(layer.state_dict()) == ["weight_version"] and copy.deepcopy(layer).table is not layer.table
        )
    with storage.Store(tmp_path, readonly=True) as store:
        rows = layers.StoredEmbedding(store.table("words")).eval()(["b", "c"])
        assert rows.dtype == torch.float64 and not rows.requires_grad
        assert (rows[0] <= -0.5).all() and not rows[1].any()


def test_it_works_in_a_compiled_model(torch, layers, table):
    before, layer = all_rows(table), layers.StoredEmbedding(table)
    torch.compile(lambda keys: layer(keys).sum() * 2, backend="eager")(torch.tensor([4])).backward()
    nn.optim.SGD(layer.weight, lr=1).step()
    np.testing.assert_allclose(table.get(4), before[4] - 2)


def test_the_library_imports_none_of_its_peers():
    code = "import sys, nn; sys.exit(', '.join({'torch', 'sklearn', 'faiss'} & set(sys.modules)) or None)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True, timeout=300)


def test_the_checkpoint_of_the_replaced_layer_loads_once(torch, layers, table):
    old = torch.nn.Sequential(torch.nn.EmbeddingBag(7, DIM), torch.nn.Linear(DIM, 1))
    bag = layers.StoredEmbeddingBag(table.store.table("new", DIM))
    model, keys = torch.nn.Sequential(bag, torch.nn.Linear(DIM, 1)), torch.tensor([[0, 6], [3, 3]])
    model.load_state_dict(state := old.state_dict())
    torch.testing.assert_close(model(keys), old(keys))

    model(keys).sum().backward()
    nn.optim.Adagrad(bag.weight).step()
    trained = bag.table.get(6)
    with pytest.raises(RuntimeError, match="(?s)0.weight: .*has been trained"):
        model.load_state_dict(state)
    model.load_state_dict(model.state_dict())
    assert (bag.table.get(6) == trained).all()

    named = table.store.table("named", DIM)
    named.put(list("abcdefg"), old[0].weight.detach())
    assert named.get("c").tolist() == old[0].weight[2].tolist()


class Pair:
    """A model with a stored table, and its twin in plain PyTorch."""

    def __init__(self, torch, layers, table, **options):
        torch.manual_seed(0)
        self.table, head = table, torch.nn.Linear(DIM, 1)
        self.ours = torch.nn.Sequential(layers.StoredEmbedding(table), copy.deepcopy(head))
        self.theirs = torch.nn.Sequential(
            torch.nn.Embedding.from_pretrained(torch.tensor(all_rows(table)), freeze=False), head
        )
        self.dense, self.rows = (
            torch.optim.SGD(self.ours.parameters(), 0.1, **options),
            nn.optim.SGD(self.ours[0].weight, 0.1),
        )
        self.sides = [
            (self.ours, self.dense, self.rows.step),
            (self.theirs, torch.optim.SGD(self.theirs.parameters(), 0.1, **options), lambda: None),
        ]

    def check(self):
        np.testing.assert_allclose(all_rows(self.table), self.theirs[0].weight.detach(), atol=1e-5)
        np.testing.assert_allclose(self.ours[1].weight.detach(), self.theirs[1].weight.detach(), atol=1e-5)


@pytest.fixture
def pair(torch, layers, table):
    return Pair(torch, layers, table)


def test_any_mix_of_clearing_clipping_and_freezing_gives_pytorchs_rows(torch, pair, rng):
    before = all_rows(pair.table)
    for _ in range(80):
        actions, keys = rng.integers(8, size=rng.integers(6)), torch.from_numpy(rng.integers(9, size=(2, 4)))
        frozen = rng.random() < 0.2
        for model, optimizer, step_rows in pair.sides:
            model.requires_grad_(not frozen)[1].requires_grad_(True)
            for action in [*actions, 0]:
                if action < 3:
                    (model(keys[0]) - model(keys[1]).sin()).square().mean().backward()
                elif action < 6:
                    (optimizer if action == 3 else model).zero_grad(set_to_none=action != 4)
                else:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step_rows()
        pair.check()
    assert abs(all_rows(pair.table) - before).max() > 0.01


@pytest.mark.parametrize(("fused", "clips"), [(False, False), (False, True), (True, False)])
def test_grad_scaler_unscales_the_rows_and_skips_overflows(torch, layers, table, fused, clips):
    pair, before = Pair(torch, layers, table, fused=fused), all_rows(table)
    for model, optimizer, step_rows in pair.sides:
        scaler = torch.amp.GradScaler("cpu")
        for factor in [1e38, 1e38, 1e38, 1, 2]:
            optimizer.zero_grad()
            scaler.scale(model(torch.tensor([1, 2, 1])).sum() * factor).backward()
            if clips:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            scaler.step(optimizer)
            step_rows()
            scaler.update()
        assert scaler.get_scale() == 2**13
    pair.check()
    assert (all_rows(table)[1] != before[1]).all()


def test_a_step_with_a_closure_keeps_the_rows_gradient(torch, pair):
    for model, optimizer, step_rows in pair.sides:
        for _ in range(2):
            optimizer.step(lambda model=model: model(torch.tensor([1])).sum().backward())
            optimizer.zero_grad()
            step_rows()
    pair.check()


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ("backward rows clip dense", "took its step before"),
        ("backward clamp dense", "give clip_grad_value="),
        ("backward dense backward", "Step both"),
        ("backward zero rows backward zero rows", "remove zero_grad"),
        ("scaled rows", "GradScaler has not unscaled"),
        ("grad", "cannot return the gradient"),
    ],
)
def test_a_loop_that_would_train_the_rows_wrongly_is_refused(torch, pair, actions, message):
    model, keys = pair.ours, torch.tensor([1])
    scaler, head = torch.amp.GradScaler("cpu"), torch.optim.SGD(model[1].parameters())
    known = {
        "scaled": lambda: (scaler.scale(model(keys).sum()).backward(), scaler.step(head)),
        "backward": lambda: model(keys).sum().backward(),
        "grad": lambda: torch.autograd.grad(model(keys).sum(), list(model.parameters())),
        "clip": lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01),
        "clamp": lambda: torch.nn.utils.clip_grad_value_(model.parameters(), 0.01),
        "zero": model.zero_grad,
        "rows": pair.rows.step,
        "dense": pair.dense.step,
    }
    *first, last = actions.split()
    for action in first:
        known[action]()
    with pytest.raises(RuntimeError, match=message):
        known[last]()


def test_a_table_without_an_optimizer_is_refused(torch, layers, table):
    layer = layers.StoredEmbedding(table)
    with pytest.raises(TypeError, match="Pass the `weight`"):
        nn.optim.Adagrad(layer)
    with pytest.raises(RuntimeError, match="no optimizer has it"):
        for _ in range(50):
            layer(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="no optimizer has it"):
        torch.optim.Adam(layer.parameters()).step()


def test_a_table_is_frozen_as_in_pytorch(torch, layers, table):
    layer = layers.StoredEmbedding(table)
    model = torch.nn.Sequential(layer).half()
    for freeze in (
        layer.requires_grad_,
        model.requires_grad_,
        lambda wanted: setattr(next(model.parameters()), "requires_grad", wanted),
        lambda wanted: setattr(layer.weight, "requires_grad", wanted),
    ):
        for wanted in (False, True):
            freeze(wanted)
            assert (
                model(torch.tensor([1])).requires_grad
                == layer.stand_in.requires_grad
                == wanted
                != table.frozen
            )


def test_a_small_gradient_of_the_weights_after_a_large_one_keeps_its_digits(torch, layers, table):
    weights = torch.ones(1, 2, requires_grad=True)
    total = layers.StoredEmbeddingBag(table, "sum")(torch.tensor([[3, 1]]), per_sample_weights=weights).sum()
    for factor in (float("inf"), 1e4, 1e-4):
        (found,) = torch.autograd.grad(factor * total, weights, retain_graph=True)
    np.testing.assert_allclose(found[0], 1e-4 * table.get([3, 1]).sum(1), rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_trace_is_refused(torch, layers, table):
    from torch.fx.experimental.proxy_tensor import make_fx

    layer, keys = layers.StoredEmbedding(table).eval(), torch.tensor([1])
    for trace in (torch.jit.trace, torch.export.export, lambda layer, example: make_fx(layer)(*example)):
        with pytest.raises(RuntimeError, match="a trace would keep"):
            trace(layer, (keys,))


def test_a_state_dict_is_not_paired_with_later_rows(torch, pair):
    torch.save(pair.ours.state_dict(), file := io.BytesIO())
    best = torch.load(io.BytesIO(file.getvalue()))
    pair.ours.load_state_dict(best)
    pair.ours(torch.tensor([1])).sum().backward()
    pair.rows.step()
    with pytest.raises(RuntimeError, match="not those that this state dict was made with"):
        pair.ours.load_state_dict({name: x.clone() for name, x in best.items()})
    del best["0.weight_version"]
    pair.ours.load_state_dict(best)


def test_a_pickled_layer_reads_the_store(torch, layers, tmp_path):
    with storage.Store(tmp_path) as store:
        (table := store.table("t", 1)).put(1, [2.0])
        store.commit()
        pickled = pickle.dumps(layers.StoredEmbedding(table))
    layer = pickle.loads(pickled).eval()
    assert layer(torch.tensor([1])).item() == 2 and layer.stand_in.weight is layer.weight


def test_public_signatures_are_the_released_ones(layers):
    """tests/public_interface.txt cannot list them, since it must be the same without PyTorch."""
    found = {
        title: list(members) for title, _, members in interface.entries(interface.exported("nn.pytorch"))
    }
    shared = {"embedding_dim", "extra_repr()", "table", "weight"}
    assert {title: set(members) - shared for title, members in found.items()} == {
        "nn.pytorch.StoredEmbedding(table)": {"forward(input, *, count=True)"},
        "nn.pytorch.StoredEmbeddingBag(table, mode='mean', *, include_last_offset=False)": {
            "forward(input, offsets=None, per_sample_weights=None, *, count=True)"
        },
    }
    assert all(shared <= set(members) for members in found.values())
