"""ONNX files through `nn.onnx.load` and `ag.compile`, against ONNX Runtime on the same files."""

import functools

import numpy as np

import ag
import nn
from benchmarks.engines import converted
from benchmarks.harness import compare, workload
from tests.nn.checkpoint.test_models_parity import resnet18


def resnet_file():
    def export(path):
        import torch
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        model = resnet18(torch.nn).eval()
        model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
        images = (torch.zeros(2, 3, 224, 224),)
        torch.onnx.export(model, images, path, dynamic_shapes=[{0: "batch"}], external_data=False)

    return converted("timm/resnet18.a1_in1k", "onnx", export)


def against_runtime(name, path, batches):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, model = onnxruntime.InferenceSession(path, options), nn.onnx.load(path)
    ours = ag.compile(model, training=False, grad=False)
    for arrays in batches:
        theirs = functools.partial(session.run, None, dict(zip(model.input_names, arrays, strict=True)))
        np.testing.assert_allclose(ours(*arrays), theirs()[0], atol=1e-4)
        yield compare(
            f"onnx-import-{name}-{len(arrays[0])}", functools.partial(ours, *arrays), theirs,
            peer="ONNX Runtime", required=0.9, goal=1.2,
        )  # fmt: skip


@workload
def onnx_import():
    from huggingface_hub import hf_hub_download

    rng = np.random.default_rng(0)
    ids = [rng.integers(1000, 30000, shape) for shape in ((1, 12), (32, 32))]
    texts = [(each, np.ones_like(each), np.zeros_like(each)) for each in ids]
    yield from against_runtime("minilm", hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), texts)
    images = [[rng.standard_normal((n, 3, 224, 224), np.float32)] for n in (1, 8)]
    yield from against_runtime("resnet", resnet_file(), images)
