"""Keeps a fine-tuned Transformer in each form: `python -m tests.released.pretrained pretrained-N`.

`base` is the model that it started from, which has random weights and was written by transformers.
"""

import os
import sys
from pathlib import Path

import numpy as np

import nn
import storage
from tests.pretrained import tiny

LABELS = ["lost", "found"]


def fit(classifier):
    return classifier.fit(
        ["my card was lost", "found again"] * 2, LABELS * 2, epochs=2, batch_size=2, lr=0.05
    )


if __name__ == "__main__":
    (folder := Path(__file__).parent / sys.argv[1]).mkdir()
    os.chdir(folder)
    tiny.write("base", "bert", hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    nn.manual_seed(0)
    with storage.Store("store") as store:
        classifier = nn.pretrained.Classifier("base", LABELS, store=store)
        nn.pretrained.add_lora(classifier, rank=2)
        fit(classifier)
        classifier.save("saved")
        nn.pretrained.save_adapter(classifier, "adapter")
        np.save("logits.npy", classifier.logits(tiny.TEXTS))
    Path("store/lock.mdb").unlink()
