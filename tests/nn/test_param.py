import copy
import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ag
import nn
import storage
from nn.optim import SGD, Adam


def stepped(**options):
    param = nn.Param([1.0, 2.0], **options)
    param.accumulate_grad([1, -1])
    Adam(param, lr=0.5).step()
    return param


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([1, 2], "f4"),
        (1.5, "f4"),
        (np.ones(2), "f8"),
        (np.ones(2, "f2"), "f4"),
        (np.ones((0, 3), "f4"), "f4"),
    ],
)
def test_the_type_of_a_value(value, dtype):
    param = nn.Param(value)
    assert (param.dtype, param.shape) == (dtype, np.shape(value))
    assert_array_equal(param.value, value)


def test_a_value_is_copied_in_and_never_changes_once_handed_out():
    given = np.arange(6.0).reshape(2, 3).T
    param = nn.Param(given)
    before, given[:] = param.value, 0
    param.apply_delta(np.ones((3, 2)))
    param.accumulate_grad(np.ones((3, 2)))
    SGD(param, lr=1).step()
    assert_array_equal(param.value, before - 2)
    del param
    assert_array_equal(before, np.arange(6).reshape(2, 3).T)
    with pytest.raises(ValueError, match="read-only"):
        before[0] = 1


def test_gradients_add_up_until_they_are_cleared():
    param = nn.Param([1.0, 2.0])
    assert param.grad is None and not param.has_grad
    param.accumulate_grad([1, 2])
    first = param.grad
    g = ag.Graph()
    g.backward((g.wrap(param) * 3).sum())
    assert param.has_grad and param.grad.tolist() == [4, 5] and first.tolist() == [1, 2]
    param.zero_grad()
    assert param.grad is None
    param.accumulate_grad([7, 7])
    assert param.grad.tolist() == [7, 7]


def test_a_frozen_param_ignores_gradients():
    param = nn.Param([1.0])
    param.accumulate_grad([1])
    param.requires_grad = False
    param.accumulate_grad([1])
    SGD(param, lr=1, weight_decay=1).step()
    assert param.grad is None and param.item() == 1


def test_only_replace_value_clears_the_payload():
    param = stepped()
    param.apply_delta([0.5, 0.5])
    param.update(lambda value: value * 2)
    np.testing.assert_allclose(param.value, [0, 4], atol=1e-6)
    assert param.payload[:2] == ("Adam", 1) and set(param.payload.data) == {"exp_avg", "exp_avg_sq"}
    param.replace_value([3, 4])
    assert param.payload is None and param.value.tolist() == [3, 4]


def test_a_payload_is_copied_both_ways_and_carries_training_on():
    original = stepped()
    twin, payload = nn.Param(original.value), original.payload
    twin.set_payload(payload)
    payload.data["exp_avg"][:] = 99
    for param in (original, twin):
        param.accumulate_grad([-3, 1])
        Adam(param).step()
    assert_array_equal(twin.value, original.value)
    assert twin.payload.step == 2


def test_a_foreign_or_misshapen_payload_is_refused_and_nothing_is_lost():
    param = stepped(name="w")
    param.accumulate_grad([1, 1])
    with pytest.raises(ValueError, match="'w'.*Adam.*SGD.*clear_payload"):
        SGD(param).step()
    param.set_payload(nn.Payload("Adam", 1, {"exp_avg": np.zeros(1)}))
    with pytest.raises(ValueError, match=r"'exp_avg' has shape \(1,\), not \(2,\)"):
        Adam(param).step()
    before = param.value
    param.clear_payload()
    SGD(param, lr=1).step()
    assert_array_equal(param.value, before - 1)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda p: p.accumulate_grad([1]), ValueError, r"accumulate_grad.*'w'.*\(2,\).*\(1,\)"),
        (lambda p: p.apply_delta(1), ValueError, "apply_delta"),
        (lambda p: p.replace_value(["a", "b"]), TypeError, "replace_value"),
        (lambda p: p.update(lambda value: None), TypeError, "NoneType"),
        (lambda p: p.update(lambda value: 1 / 0), ZeroDivisionError, "zero"),
        (lambda p: p.update(lambda value: SGD(p).step()), RuntimeError, "inside update"),
        (lambda p: p.set_payload({}), TypeError, "Payload"),
        (lambda p: p.set_payload(nn.Payload("Adam", -1, {})), TypeError, "from 0"),
        (lambda p: p.item(), ValueError, "one number"),
        (lambda p: setattr(p, "value", 1), AttributeError, "replace_value"),
        (lambda p: setattr(p, "kind", "gain"), ValueError, "'gain'"),
        (lambda p: setattr(p, "name", 3), TypeError, "str"),
        (lambda p: p + 1, TypeError, "graph|node"),
    ],
)
def test_bad_use_changes_nothing(action, error, message):
    param = stepped(name="w")
    before = param.value
    with pytest.raises(error, match=message):
        action(param)
    param.apply_delta([0, 0])
    assert_array_equal(param.value, before)
    assert param.payload.step == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_independent(clone):
    param = stepped(name="w", kind="bias")
    param.requires_grad = False
    twin = clone(param)
    assert (twin.name, twin.kind, twin.requires_grad, twin.payload.step) == ("w", "bias", False, 1)
    twin.apply_delta([1, 1])
    assert_array_equal(twin.value, param.value - 1)
    assert twin.id != param.id
    buffer = clone(nn.Buffer(2**60 + 1))
    assert isinstance(buffer, nn.Buffer) and buffer.item() == 2**60 + 1


def test_a_stored_entry_wins_on_reopening(tmp_path):
    with storage.Store(tmp_path) as store:
        first = stepped(name="w", store=store)
    with storage.Store(tmp_path) as store:
        second = nn.Param([0.0, 0.0], name="w", store=store)
        assert_array_equal(second.value, first.value)
        assert_array_equal(second.payload.data["exp_avg"], first.payload.data["exp_avg"])
        second.replace_value([8, 9])
    with pytest.raises(KeyError), storage.Store(tmp_path) as store:
        nn.Param([0.0, 0.0], name="w", store=store).apply_delta([1, 1])
        raise KeyError
    with storage.Store(tmp_path, readonly=True) as store:
        third = nn.Param([0.0, 0.0], name="w", store=store)
        assert third.value.tolist() == [8, 9] and third.payload is None


def test_the_rules_for_stored_names(tmp_path):
    with storage.Store(tmp_path) as store:
        param = nn.Param([1.0], name="w", store=store)
        with pytest.raises(ValueError, match="needs a name"):
            nn.Param([1.0], store=store)
        with pytest.raises(ValueError, match="'w' is already in use"):
            nn.Param([1.0], name="w", store=store)
        with pytest.raises(ValueError, match="renamed"):
            param.name = "v"
    with pytest.raises(ValueError, match="closed"):
        param.apply_delta([1])
    with storage.Store(tmp_path) as store, pytest.raises(ValueError, match=r"float32\[2\].*float32\[1\]"):
        nn.Param([1.0, 2.0], name="w", store=store)


def test_zero_grad_waits_for_an_update_in_another_thread_and_works_within_one():
    param = nn.Param([1.0])
    other = threading.Thread(target=param.zero_grad)

    def meanwhile(value):
        other.start()
        other.join(0.05)
        assert param.has_grad
        param.zero_grad()
        assert not param.has_grad
        param.accumulate_grad([1.0])
        return value

    param.accumulate_grad([1.0])
    param.update(meanwhile)
    other.join()
    assert not param.has_grad
