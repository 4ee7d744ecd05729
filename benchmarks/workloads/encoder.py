"""all-MiniLM-L6-v2 inference, as examples/sentence_encoder.py builds it, beside BertModel and ONNX Runtime."""

import contextlib
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np

import ag
import storage
from benchmarks.harness import compare, on_one_and_two_cores, share_of_sgemm, workload

LAYERS, WIDTH = 6, 384


@contextlib.contextmanager
def our_encoder():
    """Gives the compiled encoder, and the folder of the model."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    import sentence_encoder

    folder = sentence_encoder.fetch(sentence_encoder.MODEL)
    with tempfile.TemporaryDirectory() as scratch, storage.Store(Path(scratch, "store")) as store:
        ours = ag.compile(sentence_encoder.load_encoder(folder, store), training=False, grad=False)
        store.commit()
        yield ours, folder


def race(name, ours, theirs, batch, length, **options):
    mask = np.ones((batch, length), np.float32)  # Without padding, which is PyTorch's best case.
    ids = cycle(np.random.default_rng(0).integers(1000, 30000, (8, batch, length)))
    first = next(ids)
    np.testing.assert_allclose(ours(first, mask), theirs(first, mask), atol=1e-4)
    note = share_of_sgemm(2 * LAYERS * batch * length * WIDTH * (12 * WIDTH + 2 * length))
    return compare(name, lambda: ours(next(ids), mask), lambda: theirs(next(ids), mask), note=note, **options)


@workload
def encoder():
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def theirs(ids, mask):
        with torch.inference_mode():
            weights = torch.from_numpy(mask)
            tokens = bert(torch.from_numpy(ids), attention_mask=weights).last_hidden_state
            return torch.nn.functional.normalize((tokens * weights[..., None]).sum(1)).numpy()

    with our_encoder() as (ours, folder):
        bert = transformers.BertModel.from_pretrained(folder, add_pooling_layer=False).eval()
        yield race("encoder", ours, theirs, 16, 32, peer="PyTorch", required=0.9, goal=1.3)
        yield race("  1 x 12 tokens", ours, theirs, 1, 12, peer="PyTorch")
        yield race("  4 x 200 tokens", ours, theirs, 4, 200, peer="PyTorch")


@on_one_and_two_cores
def encoder_onnx(cores):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores  # It follows neither OMP_NUM_THREADS nor the affinity mask.
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options
    )

    def theirs(ids, mask):
        inputs = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros_like(ids),
        }
        pooled = (mask[:, None] @ session.run(None, inputs)[0])[:, 0]
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    targets = {"peer": "ONNX Runtime", "required": 0.95 if cores == 1 else 0.9, "goal": 1.2}
    with our_encoder() as (ours, _):
        yield race("encoder-onnx", ours, theirs, 8, 32, **targets)
        yield race("  7 x 41 tokens", ours, theirs, 7, 41, **targets)
