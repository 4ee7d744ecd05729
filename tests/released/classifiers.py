"""Keeps text classifiers with their answers: `python tests/released/classifiers.py FOLDER`.

Run it once for each new version of the features, and never again for an old one.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import storage
from nn.text import TextClassifier

WORDS = ["card İptal", "카드를 ดีมาก", "بطاقتي؟ 我的卡"]
TEXTS = [f"{WORDS[n % 3]} {n // 3 % 12} {n // 36}" for n in range(330)]  # So many are calibrated.
LABELS = [n % 3 for n in range(330)]
ASKED = ["", "CA\xadRD iptal!", "카드", "ดี", "بطاقتي، 卡 ❤️", "card " * 9, "unknown 3"]


def train(store):
    return TextClassifier(dim=4, epochs=4).fit(TEXTS, LABELS, store=store)


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir()
    with storage.Store(folder / "work") as store:
        one = train(store)
        store.snapshot(folder / "store")
        answers = {"store": one.predict_proba(ASKED)}
    for path in (folder / "work").iterdir():
        path.unlink()
    (folder / "work").rmdir()
    tags = [["a", "b"][: label % 3] for label in LABELS]
    several = TextClassifier(dim=4, epochs=4, word_ngrams=3, char_ngrams=(2, 6)).fit(TEXTS, tags)
    several.save(folder / "int8", dtype="int8", max_rows=100)
    (folder / "several.pickle").write_bytes(pickle.dumps(several))
    answers["int8"] = TextClassifier.load(folder / "int8").predict_proba(ASKED)
    np.savez_compressed(folder / "answers.npz", **answers, several=several.predict_proba(ASKED))
    for path in folder.glob("*/lock*"):
        path.unlink()
