"""all-MiniLM-L6-v2 inference, from token ids, with its words on disk, beside BertModel and ONNX Runtime."""

import contextlib
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np

import ag
import nn
import storage
from benchmarks.harness import compare, on_one_and_two_cores, share_of_sgemm, workload

MODEL, LAYERS, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 6, 384


@contextlib.contextmanager
def our_encoder():
    """Gives a function of ids (batch, length) and a mask, which must be all ones."""
    with tempfile.TemporaryDirectory() as scratch, storage.Store(Path(scratch, "store")) as store:
        encode = ag.compile(nn.pretrained.Embedder(MODEL, store=store), training=False, grad=False)

        def ours(ids, mask):
            flat, length = ids.ravel(), ids.shape[1]
            offsets = np.arange(0, ids.size, length)
            return encode(nn.pretrained.Tokens(flat, np.zeros_like(flat), offsets, np.arange(length)))

        yield ours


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

    with our_encoder() as ours:
        bert = transformers.BertModel.from_pretrained(MODEL, add_pooling_layer=False).eval()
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
    with our_encoder() as ours:
        yield race("encoder-onnx", ours, theirs, 8, 32, **targets)
        yield race("  7 x 41 tokens", ours, theirs, 7, 41, **targets)
