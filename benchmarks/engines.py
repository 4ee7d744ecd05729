"""Other engines for pretrained Transformers, each at its best and on one thread.

An encoder is a function of padded (ids, mask, types). Converted models are kept in the user's cache folder.
"""

import contextlib
import io
import logging
import warnings
from pathlib import Path

import numpy as np

CONVERTED = Path.home() / ".cache" / "threadgrad-benchmarks"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def converted(model, kind, convert):
    """The path that `convert(path)` writes, the first time."""
    path = CONVERTED / f"{model.replace('/', '--')}.{kind}"
    if not path.exists():
        CONVERTED.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"draft-{path.name}")
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            convert(draft)
        draft.rename(path)
    return str(path)


def transformers():
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def onnx_file(model, classifies=False):
    """Its first output is the tokens' vectors, or the logits."""

    def export(path):
        import torch

        class Plain(torch.nn.Module):
            """BERT with its mask in the form that ONNX Runtime's optimizer fuses into its attention."""

            def __init__(self):
                super().__init__()
                kind = "AutoModelForSequenceClassification" if classifies else "AutoModel"
                self.whole = getattr(transformers(), kind).from_pretrained(model)

            def forward(self, ids, mask, types):
                bert = self.whole.base_model
                x = bert.embeddings(input_ids=ids, token_type_ids=types)
                added = (1.0 - mask.unsqueeze(1).unsqueeze(2).to(x.dtype)) * -10000.0
                for layer in bert.encoder.layer:
                    own = layer.attention.self
                    split = own.num_attention_heads, own.attention_head_size
                    q, k, v = (
                        f(x).view(*x.shape[:2], *split).permute(0, 2, 1, 3)
                        for f in (own.query, own.key, own.value)
                    )
                    mixed = ((q @ k.transpose(-1, -2)) / split[1] ** 0.5 + added).softmax(-1) @ v
                    x = layer.attention.output(
                        mixed.permute(0, 2, 1, 3).reshape(*x.shape[:2], own.all_head_size), x
                    )
                    x = layer.output(layer.intermediate(x), x)
                return self.whole.classifier(bert.pooler(x)) if classifies else x

        example = tuple(torch.ones((2, 5), dtype=torch.int64) for _ in INPUTS)
        torch.onnx.export(
            Plain().eval(), example, path, input_names=list(INPUTS),
            dynamic_axes={name: {0: "batch", 1: "length"} for name in INPUTS}, opset_version=14, dynamo=False,
        )  # fmt: skip

    if model != EMBEDDER:
        return converted(model, "onnx", export)
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def onnx_runtime(model, int8=False, classifies=False):
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    def fuse(path):
        fused = optimize_model(onnx_file(model, classifies), "bert", num_heads=12, hidden_size=384)
        assert fused.get_fused_operator_statistics()["Attention"], "the optimizer has not found the attention"
        fused.save_model_to_file(str(path))

    def quantize(fused):
        return lambda path: quantize_dynamic(
            fused, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT}
        )

    logging.disable(logging.WARNING)
    path = converted(model, "fused.onnx", fuse)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        converted(model, "int8.onnx", quantize(path)) if int8 else path, options
    )
    types = [np.int32 if "int32" in each.type else np.int64 for each in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(INPUTS, map(np.asarray, arrays, types), strict=True)))[
        0
    ]


def openvino(model, float32):
    """By default it computes in bfloat16 where the processor can."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": 1} | ({"INFERENCE_PRECISION_HINT": "f32"} if float32 else {})
    request = openvino.Core().compile_model(onnx_file(model), "CPU", settings).create_infer_request()
    return lambda *arrays: request.infer(
        dict(zip(INPUTS, arrays, strict=True)), share_inputs=True, share_outputs=True
    )[0]


def ctranslate2_folder(model):
    from ctranslate2.converters import TransformersConverter

    transformers()
    return converted(
        model, "ct2", lambda path: TransformersConverter(model).convert(path, quantization="int8", force=True)
    )


def ctranslate2(model, head=None):
    """In int8. `head` is a function of the pooled vectors."""
    import ctranslate2

    encoder = ctranslate2.Encoder(ctranslate2_folder(model), compute_type="int8", intra_threads=1)

    def encode(ids, mask, types):
        lengths = mask.sum(1).tolist()
        rows, kinds = ([row[:n] for row, n in zip(x.tolist(), lengths, strict=True)] for x in (ids, types))
        result = encoder.forward_batch(rows, token_type_ids=kinds)
        return head(np.asarray(result.pooler_output)) if head else np.array(result.last_hidden_state)

    return encode
