"""`nn.pretrained`, from strings to results, beside the engines in benchmarks/engines.py. Texts are from BANKING77."""

import csv
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import nn
from benchmarks import engines
from benchmarks.engines import EMBEDDER
from benchmarks.harness import DATA, Result, compare, duration, judge, limit, workload, workload_by_name

RERANKER, GENERATOR = "cross-encoder/ms-marco-MiniLM-L6-v2", "google/flan-t5-small"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
BATCH = 32
os.environ["TOKENIZERS_PARALLELISM"] = "false"  # One thread on both sides.


def banking(part):
    with (DATA / "banking77" / f"{part}.csv").open(encoding="utf-8", newline="") as file:
        return tuple(map(list, zip(*list(csv.reader(file))[1:], strict=True)))


@functools.cache
def tokenizer_of(model):
    import tokenizers
    from huggingface_hub import hf_hub_download

    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def test_texts():
    """Every eighth batch of the test texts, sorted by length. So the peers pad no more than on all of them."""
    texts = sorted(banking("test")[0], key=lambda text: len(tokenizer_of(EMBEDDER).encode(text)))
    chosen = [text for k in range(4 * BATCH, len(texts), 8 * BATCH) for text in texts[k : k + BATCH]]
    return np.random.default_rng(0).permutation(chosen).tolist()


def sorted_batches(model, run, inputs, size):
    """What `run(ids, mask, types)` gives on padded batches of texts of like length, in the order of the inputs."""
    tokenizer = tokenizer_of(model)
    encoded = tokenizer.encode_batch_fast(inputs) if len(inputs) > 1 else [tokenizer.encode(inputs[0])]
    order, results = sorted(range(len(inputs)), key=lambda k: len(encoded[k])), [None] * len(inputs)
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        ids, mask, types = np.zeros((3, len(batch), len(encoded[batch[-1]])), np.int64)
        for row, k in enumerate(batch):
            n = len(encoded[k])
            ids[row, :n], mask[row, :n], types[row, :n] = encoded[k].ids, 1, encoded[k].type_ids
        for k, result in zip(batch, run(ids, mask, types), strict=True):
            results[k] = result
    return np.array(results)


def their_vectors(encode, texts):
    def pooled(ids, mask, types):
        sums = (mask[:, None].astype(np.float32) @ encode(ids, mask, types))[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return sorted_batches(EMBEDDER, pooled, texts, BATCH)


def against_the_best(name, ours, peers, required, goal, **options):
    """The line for the peer that does best, and then those of the others."""
    results = [
        compare(name, ours, theirs, peer=peer, rounds=5, required=required, goal=goal, **options)
        for peer, theirs in peers.items()
    ]
    best, *others = sorted(results, key=lambda result: result.ratio)
    return [best, *(Result("  another peer", other.text.partition("  [")[0]) for other in others)]


def race_embedding(name, precision, peers, texts, lowest_cosine, required, goal):
    exact = nn.pretrained.Embedder(EMBEDDER, progress=False).embed(texts)
    model = nn.pretrained.Embedder(EMBEDDER, precision=precision, progress=False)
    theirs = {peer: functools.partial(their_vectors, encode, texts) for peer, encode in peers.items()}
    cosines = {
        side: (run() * exact).sum(1).min()
        for side, run in ({"ours": lambda: model.embed(texts)} | theirs).items()
    }
    assert min(cosines.values()) > 0.9, cosines
    yield from against_the_best(name, lambda: model.embed(texts), theirs, required, goal)
    yield Result(
        "  lowest cosine",
        "; ".join(f"{side} {x:.5f}" for side, x in cosines.items()),
        bool(cosines["ours"] >= lowest_cosine),
    )


def int8_peers():
    return {
        "CTranslate2": engines.ctranslate2(EMBEDDER),
        "ONNX Runtime": engines.onnx_runtime(EMBEDDER, int8=True),
    }


@workload
def embed():
    peers = {
        "ONNX Runtime": engines.onnx_runtime(EMBEDDER),
        "OpenVINO": engines.openvino(EMBEDDER, float32=True),
    }
    yield from race_embedding("embed", "float32", peers, test_texts(), 0.99999, 1.15, 1.4)


@workload
def embed_bfloat16():
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        yield Result("embed-bfloat16", "this processor has no bfloat16")
        return
    peers = {"OpenVINO": engines.openvino(EMBEDDER, float32=False)}
    yield from race_embedding("embed-bfloat16", "bfloat16", peers, test_texts(), 0.9999, 1.2, 1.6)


@workload
def embed_int8():
    yield from race_embedding("embed-int8", "int8", int8_peers(), test_texts(), 0.99, 1.15, 1.5)


@workload
def query_int8():
    yield from race_embedding(
        "query-int8", "int8", int8_peers(), ["How do I locate my new card?"], 0.99, 1.3, 2
    )


@workload
def rerank_int8():
    from huggingface_hub import hf_hub_download

    rng, words = np.random.default_rng(0), " ".join(banking("test")[0]).split()
    tokenizer, passages = tokenizer_of(RERANKER), []
    for length in rng.permutation(np.linspace(20, 300, 32).astype(int)):
        text = " ".join(words[(start := rng.integers(len(words) - 300)) : start + 300])
        passages.append(text[: tokenizer.encode(text).offsets[length][1]])
    queries = ["Why was my card payment declined?"] * len(passages)
    exact = nn.pretrained.Classifier(RERANKER, progress=False).logits(queries, passages)[:, 0]
    model = nn.pretrained.Classifier(RERANKER, precision="int8", progress=False)
    with nn.read_checkpoint(hf_hub_download(RERANKER, "model.safetensors")) as checkpoint:
        weight, bias = checkpoint["classifier.weight"], checkpoint["classifier.bias"]
    runs = {
        "CTranslate2": engines.ctranslate2(RERANKER, lambda pooled: pooled @ weight.T + bias),
        "ONNX Runtime": engines.onnx_runtime(RERANKER, int8=True, classifies=True),
    }

    def at_its_best(run):
        """With such different lengths, small batches are quicker than one of 32."""
        ways = [
            functools.partial(sorted_batches, RERANKER, run, list(zip(queries, passages, strict=True)), n)
            for n in (1, 4, 32)
        ]
        return min(ways, key=seconds_of)

    sides = {"ours": lambda: model.logits(queries, passages)} | {
        peer: at_its_best(run) for peer, run in runs.items()
    }
    errors = {side: abs(run()[:, 0] - exact).max() for side, run in sides.items()}
    assert max(errors.values()) < 2, errors
    yield from against_the_best("rerank-int8", sides.pop("ours"), sides, 1.15, 1.6)
    yield Result(
        "  largest error of a logit", "; ".join(f"{side} {error:.2f}" for side, error in errors.items())
    )


def seconds_of(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


@workload
def new_length():
    """The first call at each length against the calls after it, in a model that has met a few other lengths."""
    ratios, firsts = [], []
    for _ in range(5):
        model = nn.pretrained.Embedder(EMBEDDER, progress=False)
        for words in (3, 40, 5, 9, 33, 4):
            model.embed(["card " * words])
        texts = [["card " * words] for words in np.random.default_rng(0).permutation(range(10, 30))]
        times = np.array([[seconds_of(model.embed, text) for _ in range(4)] for text in texts])
        firsts.append(times[:, 0].mean())
        ratios.append(firsts[-1] / times[:, 1:].mean())
    yield limit(
        "new-length",
        statistics.median(ratios),
        at_most=1.15,
        unit=f"times a known length's; {duration(statistics.median(firsts))}",
    )


def race_fine_tuning(name, precision, required=None, goal=None):
    import torch

    texts, labels = banking("train")
    names, chosen = sorted(set(labels)), np.random.default_rng(0).permutation(len(texts))[:160]
    texts, labels = [texts[k] for k in chosen], [labels[k] for k in chosen]
    library = engines.transformers()
    tokenizer = library.AutoTokenizer.from_pretrained(EMBEDDER)
    peer = library.AutoModelForSequenceClassification.from_pretrained(EMBEDDER, num_labels=len(names)).train()
    optimizer = torch.optim.AdamW(peer.parameters(), lr=5e-5, fused=True)
    batches, epochs, marks = (
        nn.Batches(texts, list(map(names.index, labels)), batch_size=16),
        itertools.count(),
        [],
    )

    def their_epoch(history):
        """Runs after each of our epochs, on the same batches."""
        start = time.perf_counter()
        for batch, answers in batches(next(epochs)):
            peer(
                **tokenizer(batch.tolist(), padding=True, return_tensors="pt"), labels=torch.tensor(answers)
            ).loss.backward()
            torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        marks.append((start, time.perf_counter()))

    model = nn.pretrained.Classifier(EMBEDDER, names, precision=precision, progress=False)
    model.fit(texts, labels, epochs=6, batch_size=16, callbacks=[their_epoch])
    times = [(start - before, end - start) for (_, before), (start, end) in itertools.pairwise(marks)]
    ours, theirs = (duration(statistics.median(side) / len(batches)) for side in zip(*times, strict=True))
    return judge(
        name,
        [their / our for our, their in times],
        f"{ours} a step; transformers in float32 {theirs}",
        required,
        goal,
    )


@workload
def fine_tune():
    yield race_fine_tuning("fine-tune", "float32", required=2)


@workload
def fine_tune_bfloat16():
    yield race_fine_tuning("fine-tune-bfloat16", "bfloat16")


@workload
def generate():
    import ctranslate2

    prompt = "Write a story about a lighthouse keeper who finds a message in a bottle."
    tokenizer, model = (
        tokenizer_of(GENERATOR),
        nn.pretrained.Generator(GENERATOR, precision="int8", progress=False),
    )
    peer = ctranslate2.Translator(engines.ctranslate2_folder(GENERATOR), compute_type="int8", intra_threads=1)

    def theirs(text=prompt, length=64):
        lengths = {"min_decoding_length": length, "max_decoding_length": length}
        (result,) = peer.translate_batch([tokenizer.encode(text).tokens], beam_size=1, **lengths)
        assert len(result.hypotheses[0]) == length
        return tokenizer.decode(list(map(tokenizer.token_to_id, result.hypotheses[0])))

    def ours(text=prompt, length=64):
        return model.generate([text], length, min_new_tokens=length)[0]

    # Each rounds in its own way, so their stories part. They agree where the model is sure.
    sure = "translate English to German: My card has not arrived yet, and I need it tomorrow."
    assert ours(sure, 4) == theirs(sure, 4)
    assert len(model.generate_ids([prompt], 64, min_new_tokens=64)[0]) == 64
    yield compare("generate", ours, theirs, peer="CTranslate2", required=1.0, goal=1.5, rounds=5)


OUR_FIRST_VECTOR = """
import sys, nn, storage
with storage.Store(sys.argv[2]) as store:
    nn.pretrained.Embedder(sys.argv[1], store=store, precision=sys.argv[3]).embed(["Wo ist meine Karte?"])
"""
THEIR_FIRST_VECTOR = """
import sys, numpy as np, onnxruntime, tokenizers
ids = np.array([tokenizers.Tokenizer.from_file(sys.argv[1] + "/tokenizer.json").encode("Wo ist meine Karte?").ids])
session = onnxruntime.InferenceSession(sys.argv[2])
session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
"""
PEAK = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"


@workload_by_name
def embed_memory():
    """Peak resident memory up to the first vector, in a new process. The store and the kernels are there already."""
    from huggingface_hub import snapshot_download

    def mebibytes(program, *arguments):
        return int(subprocess.check_output([sys.executable, "-c", program + PEAK, folder, *arguments])) / 1024

    folder = snapshot_download(MULTILINGUAL, allow_patterns=["*.json", "model.safetensors"])
    theirs = mebibytes(THEIR_FIRST_VECTOR, engines.onnx_file(MULTILINGUAL))
    with tempfile.TemporaryDirectory() as scratch:
        for precision, share in (("float32", 0.3), ("int8", 0.2)):
            _, ours = (mebibytes(OUR_FIRST_VECTOR, f"{scratch}/store", precision) for _ in range(2))
            unit = f"of ONNX Runtime's {theirs:.0f} MiB: {ours:.0f} MiB"
            yield limit(f"embed-memory-{precision}", round(ours / theirs, 3), at_most=share, unit=unit)
