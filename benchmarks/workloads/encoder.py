"""all-MiniLM-L6-v2 inference, as examples/sentence_encoder.py builds it, beside Hugging Face's BertModel."""

import sys
import tempfile
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import numpy as np

import ag
import storage
from benchmarks.harness import Result, compare, workload


@workload
def encoder() -> Iterator[Result]:
    import torch
    import transformers

    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    import sentence_encoder

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = sentence_encoder.fetch(sentence_encoder.MODEL)
    bert = transformers.BertModel.from_pretrained(folder, add_pooling_layer=False).eval()
    rng = np.random.default_rng(0)

    def theirs(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            weights = torch.from_numpy(mask)
            tokens = bert(torch.from_numpy(ids), attention_mask=weights).last_hidden_state
            return torch.nn.functional.normalize((tokens * weights[..., None]).sum(1)).numpy()

    def timed(name: str, batch: int, length: int, **targets: float) -> Result:
        # Without padding, which is PyTorch's best case: it then skips the mask.
        mask = np.ones((batch, length), np.float32)
        ids = cycle(rng.integers(1000, 30000, (8, batch, length)))
        first = next(ids)
        np.testing.assert_allclose(ours(first, mask), theirs(first, mask), atol=1e-4)
        return compare(
            name, lambda: ours(next(ids), mask), lambda: theirs(next(ids), mask), peer="PyTorch", **targets
        )

    with tempfile.TemporaryDirectory() as scratch, storage.Store(Path(scratch, "store")) as store:
        ours = ag.compile(sentence_encoder.load_encoder(folder, store), training=False, grad=False)
        store.commit()
        yield timed("encoder", 16, 32, required=0.9, goal=1.3)
        yield timed("encoder, 1 x 12 tokens", 1, 12)
        yield timed("encoder, 4 x 200 tokens", 4, 200)
