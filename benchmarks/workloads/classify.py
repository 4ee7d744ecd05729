"""The classifier example beside fastText."""

import contextlib
import io
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import DATA, Result, compare, workload

EXAMPLES = Path(__file__).parents[2] / "examples"


@workload
def classify() -> Iterator[Result]:
    """From the CSV file to a trained model, on two threads. Ours is then on disk, and fastText's in memory."""
    import fasttext

    sys.path.insert(0, str(EXAMPLES))
    import classify as example

    import storage

    options = example.parse_options(["--threads", "2", "--quiet"])
    train_file = str(DATA / "banking77" / "train.csv")
    test = example.read(str(DATA / "banking77" / "test.csv"), options)

    with tempfile.TemporaryDirectory() as folder:
        stores, models = [], {}

        def ours() -> None:
            stores.append(Path(folder, f"store{len(stores)}"))
            with storage.Store(stores[-1]) as store, contextlib.redirect_stdout(io.StringIO()):
                example.train(store, example.read(train_file, options), options)

        def theirs() -> None:
            # fastText does not shuffle, and the file is sorted by label.
            rows = sorted(zip(*example.read(train_file, options), strict=True), key=hash)
            path = Path(folder, "train.txt")
            write_for_fasttext(path, rows)
            settings = {"dim": 64, "epoch": 50, "lr": 1.0, "wordNgrams": 2, "minn": 3, "maxn": 5}
            models["last"] = fasttext.train_supervised(
                str(path), bucket=200_000, thread=2, verbose=0, **settings
            )

        yield compare("classify", ours, theirs, peer="fastText", required=1, goal=3, rounds=5, seconds=0)

        with storage.Store(stores[-1], readonly=True) as store:
            accuracy = example.accuracy(example.TextClassifier.load(store), test)
        write_for_fasttext(Path(folder, "test.txt"), list(zip(*test, strict=True)))
        _, their_accuracy, _ = models["last"].test(str(Path(folder, "test.txt")))
        text = f"{accuracy:.2%}; fastText {their_accuracy:.2%}  [required 90.0%, goal 91.5%]"
        yield Result("classify accuracy", text, accuracy >= 0.9)


def write_for_fasttext(path: Path, rows: list[tuple[str, str]]) -> None:
    """In lower case, with punctuation set apart, as fastText's tutorial prepares its input."""
    with path.open("w", encoding="utf-8") as file:
        for text, label in rows:
            print(f"__label__{label}", *re.findall(r"\w+|\S", text.lower()), file=file)
