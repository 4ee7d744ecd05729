"""Power cuts, simulated from the system calls of a real run.

THREADGRAD_POWER_CUTS=N is the long form, which tries every sync of a run with N commits.
"""

import os
import shutil
import sys
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import pytest

from storage import Store
from tests.storage import generations, tracing
from tests.storage.disk import PAGE, Disk
from tests.storage.helpers import in_child

LONG = "THREADGRAD_POWER_CUTS" in os.environ
GENERATIONS = max(7, int(os.environ.get("THREADGRAD_POWER_CUTS", 0)))  # Seven have every kind of commit.
SAMPLE = 24  # The short form tries this many cuts, besides the first after each commit.
PROGRAM = """
import sys, pytest
from tests.storage import generations
generations.use_small_sizes(pytest.MonkeyPatch())
stats = generations.train(sys.argv[1], int(sys.argv[2]), report=1)
assert stats["spills"] >= int(sys.argv[2])
"""
OLDEST, NEWEST = itemgetter(0), itemgetter(-1)


class Cut(NamedTuple):
    sync: int  # The power went just before this sync would have returned. They count from 1.
    kept: str
    returned: int  # The last commit that had returned.
    content: bytes | None


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder of a store, and the system calls that made it."""
    tracing.need_strace()
    folder = tmp_path_factory.mktemp("run").resolve()
    generations.load_kernels(folder / "kernels")  # Compiling them under strace would be slow.
    (folder / "db").mkdir()
    command = [sys.executable, "-c", PROGRAM, folder / "db", str(GENERATIONS)]
    return folder / "db", tracing.record(command, folder / "log", cwd=Path(__file__).parents[2])


def subsets(rng):
    """By name, how the versions of pages, of the size and of the file's name are chosen."""

    def any_one(versions):
        return versions[rng.integers(len(versions))]

    def nearly_all(versions):
        return versions[-1 if rng.random() < 0.9 else 0]

    return {
        "none": (OLDEST, OLDEST, OLDEST),
        "all": (NEWEST, NEWEST, NEWEST),
        "all but the size": (NEWEST, OLDEST, NEWEST),
        "only the size and the name": (OLDEST, NEWEST, NEWEST),
        "any": (any_one, any_one, any_one),
        "any pages": (any_one, NEWEST, NEWEST),
        "nearly all": (nearly_all, NEWEST, NEWEST),
    }


def cuts_of(path, calls, rng, ignored=()):
    """Yields the files that a cut may leave, each once for a commit. Just before a sync, the most is at stake."""
    disk, file, choices = Disk(path, ignored), path / "data.mdb", subsets(rng)
    syncs, returned, seen = 0, 0, set()

    def cuts():
        for kept, choice in choices.items():
            content = disk.content(file, *choice)
            if (key := (returned, hash(content))) not in seen:
                seen.add(key)
                yield Cut(syncs + 1, kept, returned, content)

    for call in calls:
        if call.name == "write" and call.arguments[0] == "1":
            (returned,) = generations.REPORT.unpack(call.strings[0])
            yield from cuts()
        elif synced := disk.apply(call):
            yield from cuts()
            syncs += 1
            for versions in synced:
                versions.sync(call.began)
    yield from cuts()
    assert returned == GENERATIONS
    if disk.content(file, *choices["all"]) != file.read_bytes():
        raise NotImplementedError("the store was written by a call that is not recorded")


def fault_after(cut, path, old_lock_file):
    """What is wrong with the store that a cut leaves, or None. A damaged file may crash the process that reads it."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    if cut.content is not None:
        (path / "data.mdb").write_bytes(cut.content)
        if cut.sync % 2:  # The lock file is never synced, so it may be absent, or be from another moment.
            shutil.copy(old_lock_file, path)

    def check():
        if cut.returned == 0:  # There may be no commit yet, and then this makes an empty one.
            with Store(path) as store:
                generations.Run(store)
        expected = generations.Expected()
        expected.check(path, [cut.returned, cut.returned + 1])
        expected.check_one_more_commit(path)

    try:
        status = in_child(check)
    except AssertionError as error:
        return str(error)
    return status and f"the process ended with status {status}"


def faults(run, folder, rng, ignored=()):
    """Yields each cut that is tried, with its fault."""
    path, calls = run
    cuts = cuts_of(path, calls, rng, ignored)
    if not LONG:
        cuts = list(cuts)
        first = {cut.returned: cut for cut in reversed(cuts)}
        cuts = [*first.values(), *(cuts[n] for n in rng.choice(len(cuts), SAMPLE, replace=False))]
    for cut in cuts:
        yield cut, fault_after(cut, folder / "db", path / "lock.mdb")


def test_a_power_cut_leaves_a_whole_commit(run, tmp_path, rng):
    tried = []
    for cut, fault in faults(run, tmp_path, rng):
        assert not fault, f"before sync {cut.sync}, keeping {cut.kept}, after commit {cut.returned}: {fault}"
        tried.append(cut.sync)
    assert len(tried) > SAMPLE
    print(f"{GENERATIONS} commits, {max(tried) - 1:,} syncs, {len(tried):,} rebuilt stores, all whole")


@pytest.mark.parametrize("ignored", ["file", "O_DSYNC", "folder"])
def test_each_kind_of_sync_is_needed(run, tmp_path, rng, ignored):
    """This shows that the test above can fail."""
    assert any(fault for _, fault in faults(run, tmp_path, rng, [ignored]))


def test_a_sync_does_not_cover_what_another_thread_writes_meanwhile():
    def hexed(text):
        return "".join(f"\\x{byte:02x}" for byte in text)

    file = f"3<{hexed(b'/d/f')}>"
    log = [
        f'1 open("{hexed(b"/d/f")}", O_RDWR|O_CREAT, 0666) = {file}',
        f'1 pwrite64({file}, "{hexed(b"a")}", 1, 0) = 1',
        f"1 fdatasync({file} <unfinished ...>",
        f'2 pwrite64({file}, "{hexed(b"b")}", 1, {PAGE}) = 1',
        "1 <... fdatasync resumed>) = 0",
    ]
    disk = Disk("/d")
    for call in tracing.parse(log):
        for versions in disk.apply(call):
            versions.sync(call.began)
    assert disk.content("/d/f", OLDEST, OLDEST, OLDEST) is None
    assert disk.content("/d/f", OLDEST, OLDEST, NEWEST) == b"a"
    assert disk.content("/d/f", OLDEST, NEWEST, NEWEST) == b"a".ljust(PAGE + 1, b"\0")
    assert disk.content("/d/f", NEWEST, NEWEST, NEWEST) == b"a".ljust(PAGE, b"\0") + b"b"
