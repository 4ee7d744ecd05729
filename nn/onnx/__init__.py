"""Models in ONNX, the format that frameworks exchange: `load` makes a module of a file, and `export` a file."""

try:
    import onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("nn.onnx needs the package onnx: pip install 'threadgrad[onnx]'") from error

from ag.backend import exports
from nn.onnx.exporter.exporting import export as export
from nn.onnx.loader.loading import load as load
from nn.onnx.loader.model import Model as Model

exports.publish(__name__)
