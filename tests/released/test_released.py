"""What each released format wrote still opens whole."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import ag
import nn
import storage
from tests import interface
from tests.released import models, pickles, shipping, training
from tests.released.make import IDS, contents, model_on, train


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


def assert_holds(found, path, tolerance=0.0):
    expected = np.load(path)
    assert set(found) == set(expected)
    for name, array in found.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(array, expected[name], rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(array, expected[name])


def test_the_store_opens_whole(folder):
    with storage.Store(folder / "store", readonly=True) as store:
        store.verify()
        nn.attach(model := model_on(store), store)
        assert_holds(contents(model, store), folder / "stored.npz")
        assert (sorted(store.table("ids")), store.table("ids").frozen) == (IDS, True)
        assert nn.Param(np.zeros(2), name="bare", store=store).value.tolist() == [0, 1]


def test_the_run_resumes_with_its_optimizer_state_schedule_and_sightings(folder):
    with storage.Store(folder / "store") as store:
        model = model_on(store)
        assert train(model, store, 2)["steps"] == [4, 8]
        assert_holds(contents(model, store), folder / "resumed.npz", tolerance=1e-3)


def test_the_checkpoint_loads_whole(folder):
    with storage.Store(folder / "store", readonly=True) as store:
        nn.load(model := model_on(store), folder / "model.safetensors")
        assert_holds(contents(model, store), folder / "stored.npz")


def test_a_pickled_model_loads_with_its_optimizer_and_its_table(folder):
    text = (folder / "model.pickle").read_bytes().replace(pickles.STORE.encode(), bytes(folder / "store"))
    model, optimizer, stored, batches = pickle.loads(text)
    assert_holds(pickles.evaluate(model), folder / "unpickled.npz", tolerance=1e-5)
    pickles.step(model, optimizer)
    assert_holds(pickles.evaluate(model), folder / "stepped.npz", tolerance=1e-4)
    assert optimizer.steps == len(list(batches)) == 2
    with stored.table.store:
        assert ag.compile(stored, training=False, grad=False)([-1]).tolist() == [[3, 4, 5]]


def test_a_pickled_trainer_goes_on_as_one_that_was_never_pickled(folder):
    def losses(trainer, batches):
        stream = trainer.fit_stream(lambda cursor: zip(batches, range(8), strict=True))
        return stream["loss"] + trainer.fit(batches)["loss"]

    loaded = pickle.loads((folder / "trainer.pickle").read_bytes())
    again = pickle.dumps(loaded)
    assert b"itertools" not in again  # Python 3.14 cannot pickle its objects.
    expected = pytest.approx(losses(*pickles.used_trainer()), rel=1e-5)
    assert losses(*loaded) == expected and losses(*pickle.loads(again)) == expected


# No model, optimizer or Trainer that can be pickled holds anything of these modules.
NEVER_PICKLED = {"ag.checking", "ag.compiled", "ag.custom", "ag.graph", "ag.node", "ag.profiling"}
NEVER_PICKLED |= {"ag.native.pool", "nn.distributed.link"}


@pytest.mark.parametrize(
    "samples", sorted(Path(__file__).parent.glob("training-*")), ids=lambda path: path.name
)
def test_a_run_that_was_stopped_in_mid_epoch_and_its_stream_go_on(samples, tmp_path):
    folder = shutil.copytree(samples, tmp_path / "copy")
    loaded, fresh = pickle.loads((folder / "trainer.pickle").read_bytes()), training.trainer_for(None)
    assert training.finish(loaded) == pytest.approx(training.finish(training.begin(fresh)), rel=1e-5)
    with storage.Store(folder / "store") as old, storage.Store(tmp_path / "new") as new:
        expected = training.finish(training.begin(training.trainer_for(new)))
        assert training.finish(training.trainer_for(old)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "samples", sorted(Path(__file__).parent.glob("models-*")), ids=lambda path: path.name
)
def test_pickled_params_containers_optimizers_and_compiled_functions_go_on(samples):
    held = pickle.loads((samples / "models.pickle").read_bytes())
    net = held["net"]
    assert (type(net.gain), net.gain.name, net.gain.kind) == (models.Gain, "gain", "weight")
    assert net.tied is net.gain and not net.shift.requires_grad and list(net.heads) == ["z", "a"]
    assert_holds(models.step(held), samples / "stepped.npz", tolerance=1e-5)


@pytest.mark.parametrize(
    "places", sorted(Path(__file__).parent.glob("*/places.txt")), ids=lambda path: path.parent.name
)
def test_a_pickle_finds_every_public_name_where_it_was(places):
    public = interface.everything()
    for line in places.read_text().splitlines():
        name, module, qualified = line.split()
        if module not in NEVER_PICKLED:
            assert pickle.loads(f"c{module}\n{qualified}\n.".encode()) is public[name]


def test_the_store_ships_its_changes_though_it_has_no_history(folder, tmp_path):
    with storage.Store(shutil.copytree(folder / "store", tmp_path / "replica")) as replica:
        since = replica.stats()["commit"]
        with storage.Store(folder / "store") as store:
            train(model_on(store), store, 2)
            store.export_changes(tmp_path / "changes", since)
            assert store.stats()["format"] == 3
        replica.apply_changes(tmp_path / "changes")
        found, expected = shipping.served(replica), np.load(folder / "resumed.npz")
        for name in ("words:rows", "2.weight"):
            np.testing.assert_allclose(found[name], expected[name], atol=1e-3)


@pytest.mark.parametrize("exported_now", [False, True])
@pytest.mark.parametrize(
    "samples", sorted(Path(__file__).parent.glob("shipping-*")), ids=lambda path: path.name
)
def test_the_int8_snapshot_opens_whole_and_takes_its_changes(samples, tmp_path, exported_now):
    folder = shutil.copytree(samples, tmp_path / "copy")
    with storage.Store(folder / "int8", readonly=True) as copy:
        assert_holds(shipping.served(copy), folder / "before.npz")
        if exported_now:
            with storage.Store(folder / "source", readonly=True) as source:
                source.export_changes(folder / "changes", copy.stats()["commit"])
    assert (folder / "int8" / "data.mdb").read_bytes() == (samples / "int8" / "data.mdb").read_bytes()
    with storage.Store(folder / "int8") as copy:
        copy.apply_changes(folder / "changes")
        copy.verify()
        assert_holds(shipping.served(copy), folder / "after.npz")
