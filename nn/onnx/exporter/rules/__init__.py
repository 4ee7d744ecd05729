"""The rules, one family of operators to a file. Importing them fills the table."""

from nn.onnx.exporter.registry import RULES as RULES
from nn.onnx.exporter.rules import (  # noqa: F401
    attention,
    elementwise,
    indexing,
    layers,
    lookups,
    losses,
    reductions,
    sequences,
    shapes,
    windows,
)
