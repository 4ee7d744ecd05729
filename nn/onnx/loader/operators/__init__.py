"""ONNX's operators, one family to a file. Importing them fills the table."""

from nn.onnx.loader.operators import (  # noqa: F401
    attention,
    elementwise,
    indexing,
    layers,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)
from nn.onnx.loader.registry import OPERATORS as OPERATORS
