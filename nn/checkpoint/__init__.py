"""Saving and loading models: safetensors out; safetensors, `.npz` and PyTorch's formats in.

`formats` lists a file's tensors without reading them, and `reader` shows them as a mapping. `assign` matches
them to a model through `names`, `adapters` and `folding`, and `transfers` moves the values.
"""

from nn.checkpoint.assign import LoadReport, load
from nn.checkpoint.errors import CheckpointError
from nn.checkpoint.reader import Checkpoint, read_checkpoint
from nn.checkpoint.saving import save

__all__ = ["Checkpoint", "CheckpointError", "LoadReport", "load", "read_checkpoint", "save"]
