"""The text classifier beside fastText."""

import contextlib
import io
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import storage
from benchmarks.harness import DATA, Result, compare, duration, workload, workload_by_name
from nn.text import TextClassifier

ROOT = Path(__file__).parents[2]
TRAIN, TEST = (str(DATA / "banking77" / name) for name in ("train.csv", "test.csv"))


def for_fasttext(text: str) -> str:
    """In lower case, with punctuation set apart, as fastText's tutorial prepares its input."""
    return " ".join(re.findall(r"\w+|\S", text.lower()))


def write_for_fasttext(path: Path, rows: Iterable[tuple[str, str]]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for text, label in rows:
            print(f"__label__{label}", for_fasttext(text), file=file)


def train_fasttext(folder: str) -> Any:
    import fasttext

    # fastText does not shuffle, and the file is sorted by label.
    write_for_fasttext(path := Path(folder, "train.txt"), sorted(storage.read_labelled(TRAIN), key=hash))
    settings = {"dim": 64, "epoch": 50, "lr": 1.0, "wordNgrams": 2, "minn": 3, "maxn": 5}
    return fasttext.train_supervised(str(path), bucket=200_000, thread=2, verbose=0, **settings)


@workload
def classify() -> Iterator[Result]:
    """From the CSV file to a trained model, on two threads. Ours is then on disk, and fastText's in memory."""
    sys.path.insert(0, str(ROOT / "examples"))
    import classify as example

    options = example.parse_options(["--threads", "2", "--quiet"])
    with tempfile.TemporaryDirectory() as folder:
        stores, models = [], {}

        def ours() -> None:
            stores.append(Path(folder, f"store{len(stores)}"))
            with storage.Store(stores[-1]) as store, contextlib.redirect_stdout(io.StringIO()):
                example.train(store, example.read(TRAIN, options), options)

        def theirs() -> None:
            models["last"] = train_fasttext(folder)

        yield compare("classify", ours, theirs, peer="fastText", required=1, goal=3, rounds=5, seconds=0)

        with storage.Store(stores[-1], readonly=True) as store:
            accuracy = TextClassifier.load(store).score(TEST)
        write_for_fasttext(Path(folder, "test.txt"), storage.read_labelled(TEST))
        _, their_accuracy, _ = models["last"].test(str(Path(folder, "test.txt")))
        text = f"{accuracy:.2%}; fastText {their_accuracy:.2%}  [required 90.0%, goal 91.5%]"
        yield Result("classify accuracy", text, accuracy >= 0.9)


@workload
def text_one() -> Iterator[Result]:
    """BANKING77's test texts, from a saved model. fastText gets them prepared, while ours does that in each call."""
    texts = [text for text, _ in storage.read_labelled(TEST)]
    prepared = list(map(for_fasttext, texts))
    with tempfile.TemporaryDirectory() as folder:
        TextClassifier().fit(TRAIN).save(Path(folder, "model"))
        ours, theirs = TextClassifier.load(Path(folder, "model")), train_fasttext(folder)

        def each(seconds: float) -> str:
            return f"{duration(seconds / len(texts))} a text"

        # Given a plain str, fastText's `predict` fails under NumPy 2.
        yield compare(
            "text-one",
            lambda: [ours.predict([text]) for text in texts],
            lambda: [theirs.predict([text]) for text in prepared],
            peer="fastText", required=0.4, goal=1, note=each,
        )  # fmt: skip
        yield compare(
            "text-many",
            lambda: ours.predict(texts),
            lambda: theirs.predict(prepared),
            peer="fastText",
            note=each,
        )


# It prints the peak of its anonymous memory in KiB. Pages of the store's file are the system's to drop.
_FIT = r"""
import re, sys, time
from concurrent.futures import ThreadPoolExecutor
from nn.text import TextClassifier

fitting, peak = ThreadPoolExecutor().submit(TextClassifier(epochs=1).fit, sys.argv[1]), 0
while not fitting.done():
    peak = max(peak, int(re.search(r"RssAnon:\s*(\d+)", open("/proc/self/status").read())[1]))
    time.sleep(0.01)
fitting.result()
print(peak)
"""


@workload_by_name
def text_memory() -> Iterator[Result]:
    """Each text is one of BANKING77's with a random number, so the table grows with the file."""
    rows, rng, peaks = list(storage.read_labelled(TRAIN)), random.Random(0), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.txt")
        for count in 20_000, 200_000, 2_000_000:  # The first compiles the kernels.
            with path.open("w", encoding="utf-8") as file:
                for text, label in (rng.choice(rows) for _ in range(count)):
                    print(f"__label__{label}", *text.split(), rng.randrange(10**6), file=file)
            peaks.append(int(subprocess.check_output([sys.executable, "-c", _FIT, path], cwd=ROOT)) >> 10)
    _, small, large = peaks
    text = f"{small} MiB for 200,000 texts, {large} MiB for 2,000,000  [required: flat]"
    yield Result("text-memory", text, large < 1.25 * small)
