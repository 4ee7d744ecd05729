"""Programs for the ranks: `python -m tests.nn.distributed.jobs NAME FOLDER ...`, and what they share with tests."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import ag
import nn
import storage
from benchmarks.launch import mpiexec, mpiexec_on_hosts
from nn import distributed
from tests.nn.distributed import split_models
from tests.nn.training.models import Classifier, linear, regression, state_of, texts
from tests.released import shards

ON_HOSTS = "THREADGRAD_HOSTS" in os.environ


def dense_state(model):
    return {name: x for name, x in model.state_dict().items() if not name.endswith("_version")}


@contextlib.contextmanager
def on_own_disks(folder, ranks):
    """Each host gets the folder's files, but of the shards only its own. Afterwards the folder has those of all."""
    folder.mkdir(exist_ok=True)
    disks = [Path(f"{folder}.{rank}") for rank in range(ranks)]
    for rank, disk in enumerate(disks):
        others = [
            f"{name}-{other}" for other in range(ranks) if other != rank for name in ("shard", "result")
        ]
        shutil.copytree(folder, disk, ignore=shutil.ignore_patterns(*others))
    yield
    for disk in disks:
        shutil.copytree(disk, folder, dirs_exist_ok=True)
        shutil.rmtree(disk)


def launch(ranks, job, folder, *arguments, hosts=ON_HOSTS):
    """With `hosts`, each rank has a network namespace and a folder of its own, and they talk over TCP."""
    program = "-m", "tests.nn.distributed.jobs", job.__name__, folder, *arguments
    options = mpiexec_on_hosts(ranks, folder, *program) if hosts else mpiexec(ranks, *program)
    with (
        on_own_disks(folder, ranks) if hosts else contextlib.nullcontext(),
        subprocess.Popen(**options, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process,
    ):
        try:
            output = process.communicate(timeout=400)[0]
        finally:
            process.kill() if hosts else process.terminate()  # Either way, the ranks end too.
    return process.returncode, output


def results(ranks, job, folder, *arguments, **options):
    status, output = launch(ranks, job, folder, *arguments, **options)
    assert status == 0, output
    return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(ranks)]


def trainer_for(store, comm, norm_type=2.0, admit_after=3, **options):
    """Ranks start from different weights, which the Trainer must replace by those of rank 0."""
    model = Classifier(store, admit_after=admit_after, seed=comm.rank if comm else 0)
    lr = nn.optim.schedules.cosine(0.05, 40)
    optimizer = nn.optim.Adam(model, lr=lr, weight_decay=0.01, clip_grad_norm=0.3, norm_type=norm_type)
    options = {"store": store, "comm": comm, "progress": False, **options}
    return model, nn.Trainer(model, model.loss, optimizer, **options)


def fit(model, trainer, batches=None, epochs=2, **options):
    batches = batches or texts(8 * 13 - 3)  # No number of ranks or threads divides 13.
    metrics = {"accuracy": model.accuracy}
    return trainer.fit(batches, epochs, validation=texts(37, seed=1), metrics=metrics, **options)


def scores(model):
    g = ag.Graph(training=False)
    return model(*map(g.constant, texts(40, 40, seed=2)(0)[0][:-1])).value


def wide():
    """Has Params that are large enough for the ranks to divide their step, and a layer that only some batches use."""
    nn.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 20_000), nn.Linear(20_000, 1), nn.Linear(4, 1))

    def loss(x, y):
        return nn.mse_loss(model[2](x) if x.shape[0] == 3 else model[1](model[0](x)), y)

    batches = [[x.astype(np.float32) for x in regression(size, size)] for size in (8, 3, 9, 7, 6)]
    return model, loss, nn.optim.SGD(model, lr=1e-5, momentum=0.9), batches


SETTINGS = {
    "plain": {"threads": 1},
    "threads": {"threads": 2, "admit_after": 1, "norm_type": np.inf},
    "accumulate": {"threads": 1, "accumulate": 2, "commit_every": 1},
}


def training(comm, folder):
    distributed.communicator._PIECE_BYTES = 50_000
    found = {"threads per call": ag.get_num_threads()}
    for name, options in SETTINGS.items():
        with distributed.Shard(folder / name, comm) as store:
            model, trainer = trainer_for(store, comm, **options)
            history = fit(model, trainer)
            with store.serving():
                served = scores(model) if comm.rank == comm.size - 1 else None
            found[name] = {"history": history.epochs, "dense": dense_state(model), "scores": served}
            found[name]["keys"] = list(store.table("words")) + list(store.table("users"))

    model, loss, optimizer, batches = wide()
    before = distributed.bytes_sent(comm)
    nn.Trainer(model, loss, optimizer, comm=comm, progress=False).fit(batches, 2)
    found["wide"], found["bytes"] = state_of(model), distributed.bytes_sent(comm) - before

    model, loss, optimizer, batches = wide()
    optimizer.constraint = nn.optim.MaxNorm(0.5)  # It needs whole rows, so this step cannot be divided.
    nn.Trainer(model, loss, optimizer, comm=comm, progress=False).fit(batches, 2)
    found["constrained"] = state_of(model)

    with distributed.Shard(folder / "own", comm) as store:
        model, trainer = trainer_for(store, comm, threads=2)
        own = distributed.Own(texts(8 * 7 * comm.rank, seed=comm.rank))  # Rank 0 has none.
        callbacks = [lambda history: {"score": [1, 3, 2][len(history) - 1] * (-1) ** comm.rank}]
        history = fit(
            model,
            trainer,
            own,
            3,
            callbacks=callbacks,
            monitor="score",
            maximize=True,
            keep_best=folder / "best",
        )
        found["own"] = history.epochs, trainer.evaluate(own), dense_state(model)
        store.compact()

    def stopping(epoch):
        for k, batch in enumerate(texts(8 * 7 * comm.rank, seed=comm.rank)(epoch)):
            if (epoch, k) == (1, 3) and not stops:
                stops.append(trainer.stop())
            yield batch

    stops = []
    for attempt in ("stopped", "resumed"):
        with distributed.Shard(folder / "own-again", comm) as store:
            model, trainer = trainer_for(store, comm, threads=2)
            found[attempt] = len(fit(model, trainer, distributed.Own(stopping), 3)), dense_state(model)
    return found


def with_a_spoilt_batch(store, comm, threads):
    """The root of 0 has no gradient, which loses a whole step. A loss that is NaN loses its own batch."""
    model = Classifier(store)
    options = {"threads": threads, "store": store, "comm": comm, "progress": False, "skip_nonfinite": True}
    trainer = nn.Trainer(
        model, lambda scale, *batch: ag.sqrt(scale * model.loss(*batch)), nn.optim.Adam(model), **options
    )
    batches = [
        (np.array({2: 0.0, 5: np.nan}.get(k, 1.0)), *batch) for k, batch in enumerate(texts(8 * 11)(0))
    ]
    return model, trainer, batches


def streaming(comm, folder):
    """The ranks' parts interleave to the order of one process."""

    def source(cursor):
        cursors.append(cursor)
        return ((batches[k], k + comm.size) for k in range(cursor or comm.rank, end, comm.size))

    cursors = []
    for end in (6, 11, 11):  # noqa: B007 (the source reads it)
        with distributed.Shard(folder / "stream", comm) as store:
            _, trainer, batches = with_a_spoilt_batch(store, comm, threads=1)
            history = trainer.fit_stream(distributed.Own(source), report_every=2)
            outputs = trainer.predict([batch[1:-1] for batch in batches])
    try:
        with distributed.Shard(folder / "stream", comm) as store:
            with_a_spoilt_batch(store, comm, threads=1)[1].fit_stream(source)
    except ValueError as error:
        return cursors, history.epochs, outputs, str(error)


def splitting(comm, folder):
    distributed.communicator._PIECE_BYTES = 5000
    found = {}
    for name, options in split_models.SETTINGS.items():
        with distributed.Shard(folder / name, comm) as store:
            model, trainer = split_models.trainer_for(store, comm, **options)
            history = split_models.fit(trainer, 2)
            found[name] = history.epochs, trainer.predict(split_models.QUERIES), state_of(model)
    with distributed.Shard(folder / "accumulate", comm, readonly=True) as store:
        nn.attach(model := split_models.Model(comm), store)
        with store.serving():
            found["saliency"] = split_models.saliency(model.freeze()) if comm.rank == 0 else None
    with distributed.Shard(folder / "resumed", comm) as store:
        split_models.fit(split_models.trainer_for(store, comm)[1], 2)

    layer = distributed.SplitLinear(300, 1001, comm=comm)
    trainer = nn.Trainer(layer, lambda x: layer(x).sum(), nn.optim.Adam(layer), comm=comm, progress=False)
    before = distributed.bytes_sent(comm)
    trainer.fit([np.ones((16, 300), np.float32)] * 10 * comm.size)
    return found | {"bytes": distributed.bytes_sent(comm) - before, "rows": layer.rows}


def one_key(comm, folder):
    """One rank gets the only row, so the other's shard never learns the type of the keys."""
    with distributed.Shard(folder / "shards", comm) as store:
        model = nn.StoredEmbedding(store.table("t", dim=2))
        optimizer = nn.optim.SGD(model, lr=0.1)
        trainer = nn.Trainer(
            model, lambda keys: model(keys).sum(), optimizer, store=store, comm=comm, progress=False
        )
        for epochs in (1, 2):
            history = trainer.fit([(np.array([7]),)] * 2, epochs)
        return len(model.table), history["steps"]


def many_tables(store, comm=None, **options):
    """Tables of both float types and both kinds of key, and one whose keys come from the rows of another."""
    nn.manual_seed(0)
    special = [{}, {"unknown_key": -1, "admit_after": 2}, {"padding_key": 0}, {}, {}]
    tables = [store.table(f"t{k}", 3, dtype=np.float64, **each) for k, each in enumerate(special)]
    model = nn.ModuleList([*map(nn.StoredEmbedding, tables), nn.StoredEmbeddingBag(store.table("words", 5))])
    model.head, model.memory = nn.Linear(5, 1), nn.Embedding(30, 2)

    def loss(ids, words):
        rows = ag.cat([model[k](ids[:, k] * (k + 1)) for k in range(4)], 1)
        later = model[4]((rows[:, 0] > 0).long() + ids[:, 0])
        singles = model.head(model[5](words)).square().mean() + model.memory(ids).square().mean()
        return (rows - 1).square().mean() + later.sum() / 9 + singles.double()

    rng = np.random.default_rng(0)
    words = np.array(["", "é", "\udc80", "long" * 9, *(f"word {k:04}" for k in range(20))])
    batches = [(rng.integers(30, size=(n, 4)), rng.choice(words, (n, 3))) for n in rng.integers(1, 9, 24)]
    trainer = nn.Trainer(model, loss, nn.optim.Adam(model), store=store, comm=comm, progress=False, **options)
    return model, trainer, batches


def routing(comm, folder):
    """Gives how many collectives a step takes. Meanwhile a rank is busy for longer than a lost one is waited for."""
    communicator, purposes = distributed.communicator.communicator_of(comm), []
    exchange = communicator.exchange
    communicator.exchange = lambda purpose, *others: purposes.append(purpose) or exchange(purpose, *others)
    with distributed.Shard(folder / "shards", comm) as store:
        _, trainer, batches = many_tables(store, comm)
        trainer.fit(batches)
    counts = []
    for steps in (2, 6):
        with distributed.Shard(folder / f"counted-{steps}", comm) as store:
            purposes.clear()
            many_tables(store, comm)[1].fit(batches[: steps * comm.size])
            counts.append(len(purposes))
    distributed.world(timeout=2)
    time.sleep(3 * (comm.rank == 0))
    communicator.meet("waiting for a busy rank")
    return (counts[1] - counts[0]) / 4


def released(comm, folder):
    return {name: shards.resume(folder / name, comm) for name in shards.MODELS}


def errors(comm, folder):
    """Every rank goes on after each error, which shows that none is left waiting."""
    found, last = {}, comm.rank == comm.size - 1

    def attempt(name, action):
        try:
            action()
        except (Exception, KeyboardInterrupt) as error:
            found[name] = type(error).__name__, "\n".join([str(error), *getattr(error, "__notes__", ())])

    def failing(batches):
        for k, batch in enumerate(batches):
            if k == 5 and last:
                raise LookupError("the sixth batch is missing")
            yield batch

    with distributed.Shard(folder / "run", comm) as store:
        model, trainer = trainer_for(store, comm, threads=2)
        fit(model, trainer, epochs=1)
        bad = [list(batch) for batch in texts(64)(0)]
        bad[3][-1] = bad[3][-1] + 9
        attempt("label", lambda: fit(model, trainer, bad))
        attempt("evaluation", lambda: trainer.evaluate(failing(texts(64))))
        attempt("batch", lambda: fit(model, trainer, lambda epoch: failing(texts(64))))
        attempt("lookup in a batch", lambda: trainer.evaluate(scores(model) for _ in range(4)))
        same = list(texts(64)(0))  # The run has stopped among these.
        attempt("callback", lambda: fit(model, trainer, same, callbacks=[lambda history: 1 / (not last)]))
        attempt(
            "lone commit",
            lambda: fit(model, trainer, same, callbacks=[lambda history: last and store.commit()]),
        )
        attempt("lone lookup", lambda: scores(model))
        attempt("epochs", lambda: fit(model, trainer, epochs=5 + last))

        table = nn.Sequential(nn.StoredEmbedding(store.table("one", 1, dtype=np.float64)))
        table.w = nn.Param(np.ones(()))
        optimizer = nn.optim.SGD(table, lr=1)
        lone = nn.Trainer(
            table, lambda k, x: (table[0](k) * x).sum() + table.w, optimizer, comm=comm, progress=False
        )
        attempt("infinite row", lambda: lone.fit([([7], np.array([np.inf])), ([8], np.ones(1))]))
        found["after an infinite row"] = table.w.item(), optimizer.steps

    def overflow():
        def loss(keys, x):
            return (both[0](keys) * 1e30).sum() + both[1](x).sum()

        with distributed.Shard(folder / "overflow", comm) as store:
            both = nn.ModuleList([nn.StoredEmbedding(store.table("t", 1)), nn.BatchNorm1d(1)])
            trainer = nn.Trainer(
                both, loss, nn.optim.SGD(both, lr=1e10), store=store, comm=comm, progress=False
            )
            trainer.fit([([7], np.ones((2, 1), np.float32))] * 4)

    attempt("overflow in one shard", overflow)

    def train(model, **options):
        nn.Trainer(model, lambda x: model(x).sum(), nn.optim.SGD(model, lr=1), comm=comm, **options).fit([])

    attempt("shapes", lambda: train(nn.Linear(2, 3 + last)))
    attempt("async", lambda: train(nn.Linear(2, 3), mode="async"))
    with storage.Store(folder / f"plain-{comm.rank}") as store:
        attempt("plain store", lambda: train(nn.Linear(2, 3), store=store))
        attempt("plain table", lambda: train(nn.StoredEmbedding(store.table("t", 2))))
    attempt("not shards", lambda: distributed.Shard(folder / f"plain-{comm.rank}", comm))
    attempt("wrong number", lambda: distributed.Shard(folder / "run", comm.Split(comm.rank)))

    layer, x = distributed.SplitLinear(2, 3, comm=comm), np.ones((1, 2), np.float32)

    def train_split(optimizer, batches=(x, x), penalty=lambda g: 0, **options):
        trainer = nn.Trainer(
            layer, lambda x: layer(x).sum() + penalty(x.graph), optimizer, comm=comm, progress=False
        )
        trainer.fit(batches, **options)

    def by_hand():
        with distributed.Shard(folder / "run", comm) as store, store.serving():
            ag.compile(lambda x: layer(x).sum())(x)

    sgd, before = nn.optim.SGD(layer, lr=1), layer.state_dict()
    attempt("split shapes", lambda: distributed.SplitLinear(2, 3 + last, comm=comm))
    attempt("split too far", lambda: distributed.SplitLinear(2, 1, comm=comm))
    attempt("split alone", lambda: layer(ag.Graph().constant(x)))
    attempt("split by hand", by_hand)
    attempt("split input", lambda: train_split(sgd, [x, x.T]))
    attempt("split infinite", lambda: train_split(sgd, [x, x * np.inf]))
    attempt("split penalty", lambda: train_split(sgd, penalty=lambda g: g.wrap(layer.bias).sum()))
    attempt("split rule", lambda: train_split(nn.optim.LAMB(layer)))
    attempt("split best", lambda: train_split(sgd, monitor="loss", keep_best=folder / "best"))
    attempt("split copy", lambda: pickle.dumps(layer))
    train_split(sgd)
    found["one split step"] = before["weight"] - layer.weight.value

    model, loss, optimizer, batches = wide()
    trainer = nn.Trainer(model, loss, optimizer, comm=comm, progress=False)
    attempt("between pauses", lambda: trainer.fit(failing(batches[:2] * 4)))
    found["state after an error"] = state_of(model)
    return found


def dying(comm, folder, how):
    model, loss = linear()
    if comm.rank == 1:
        if how == "exit":
            sys.exit("rank 1 gives up")
        raise LookupError("rank 1 has no data")
    if how == "barrier":  # which is not the library's, and so hears nothing
        comm.Barrier()
    nn.Trainer(model, loss, nn.optim.SGD(model, lr=0.1), comm=comm).fit([regression()] * 4)


def once(comm, folder):
    """Gives how often each example was trained, and what was raised on the way."""

    def trainer_on(store, lr=2):
        model = nn.Embedding.from_pretrained(np.zeros((12, 1)), freeze=False)
        optimizer, options = nn.optim.SGD(model, lr=lr), {"store": store, "comm": comm, "progress": False}
        return model, nn.Trainer(model, lambda keys: -model(keys).sum(), optimizer, **options)

    def batches(keys, terminate_at=None):
        for key in keys:
            if key == terminate_at and comm.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.3)  # The handler runs in the main thread.
            yield (np.array([key]),)

    def attempt(name, call):
        try:
            call()
        except (KeyboardInterrupt, ValueError) as error:
            found[name] = repr(error)

    found, mine = {}, range(6 * comm.rank, 6 * comm.rank + 6)
    for name, queue in {"shared": batches(range(12)), "own": distributed.Own(batches(mine))}.items():
        with distributed.Shard(folder / name, comm) as store:
            model, trainer = trainer_on(store)
            trainer.fit(queue, callbacks=[lambda history, trainer=trainer: trainer.stop()], report_every=2)
            trainer.fit(queue)
            found[name] = model.weight.value.ravel().tolist()

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with distributed.Shard(folder / "terminated", comm) as store:
        trainer = trainer_on(store)[1]
        attempt("signal", lambda: trainer.fit(distributed.Own(lambda epoch: batches(mine, terminate_at=7))))
        found["committed"] = json.loads(store._session.records.read("run:default").meta["position"])["batch"]
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with distributed.Shard(folder / "terminated", comm) as store:
        model, trainer = trainer_on(store)
        attempt("other batches", lambda: trainer.fit(distributed.Own(list(batches(range(6))))))
        for _ in range(2):
            trainer.fit(distributed.Own(list(batches(mine))))
        found["resumed"] = model.weight.value.ravel().tolist()
    attempt("rates", lambda: trainer_on(None, lr=1 + comm.rank)[1].fit(list(batches(mine))))
    return found


def resumable(comm, folder, how="never", victim=0, when=0, delay=0):
    """`how` says where the rank `victim` gets a signal: at a batch, or in a commit that only it has made.

    Among hosts, it may also lose its link or its whole host at a batch.
    """
    commit, commits = storage.Store.commit, []

    def strike(place, count, number=signal.SIGKILL):
        if (place, count, comm.rank) == (how, int(when), int(victim)):
            timer = threading.Timer(float(delay), os.kill, (os.getpid(), number))
            timer.start()
            if not float(delay):
                timer.join()

    def watched_commit(store):
        commits.append(store)
        if how == "after" and len(commits) == int(when) and comm.rank != int(victim):
            threading.Event().wait(60)
        commit(store)
        strike("after", len(commits))

    def batches(epoch):
        for k, batch in enumerate(texts(8 * 41)(epoch)):
            strike("batch", 41 * epoch + k)
            strike("ctrl-c", 41 * epoch + k, signal.SIGINT)
            if how in ("link", "host") and (41 * epoch + k, comm.rank) == (int(when), int(victim)):
                subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
                if how == "host":  # The launcher's agent and this rank are all that runs on it.
                    os.kill(os.getppid(), signal.SIGKILL)
                    os.kill(os.getpid(), signal.SIGKILL)
            yield batch

    if how in ("link", "host"):
        assert socket.gethostname() == f"host{comm.rank}"
        distributed.world(timeout=5)
        distributed.world()  # It leaves that as it is.
    storage.Store.commit = watched_commit
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with distributed.Shard(folder / "run", comm, cache_bytes=1 << 14) as store:
        model, trainer = trainer_for(store, comm, threads=2, commit_every=2, progress=True)
        history = fit(model, trainer, batches, 4)
    return [{name: x for name, x in epoch.items() if name != "seconds"} for epoch in history.epochs]


def misplaced(comm, folder):
    """The hosts are listed in the other order."""
    distributed.Shard(folder / "run", comm.Split(key=-comm.rank))


def resumable_split(comm, folder, when=-1):
    """The last rank is killed as it takes the batch with this number."""

    def batches(epoch):
        for k, batch in enumerate(split_models.BATCHES):
            if (len(split_models.BATCHES) * epoch + k, comm.rank) == (int(when), comm.size - 1):
                os.kill(os.getpid(), signal.SIGKILL)
            yield batch

    for name in ("unbroken", "broken") if int(when) < 0 else ("broken",):
        with distributed.Shard(folder / name, comm) as store:
            split_models.trainer_for(store, comm, threads=2, commit_every=2)[1].fit(batches, 3)


if __name__ == "__main__":
    name, folder, *arguments = sys.argv[1:]
    # On a busy machine, one rank may still be compiling long after the other has failed.
    distributed.communicator._PATIENCE = 2 if arguments == ["barrier"] else 300
    distributed.dense._WORTH_DIVIDING_BYTES = 0
    comm = distributed.world()
    result = globals()[name](comm, Path(folder), *arguments)
    Path(folder, f"result-{comm.rank}").write_bytes(pickle.dumps(result))
    if name == "one_key":  # A program may finalize MPI by itself.
        sys.modules["mpi4py.MPI"].Finalize()
