"""Saving and loading models: safetensors out; safetensors, `.npz` and PyTorch's formats in.

`formats` lists a file's tensors without reading them, and `reader` shows them as a mapping. `assign` matches
them to a model through `names`, `adapters` and `folding`, and `transfers` moves the values.
"""

from nn.checkpoint.assign import LoadReport as LoadReport
from nn.checkpoint.assign import load as load
from nn.checkpoint.errors import CheckpointError as CheckpointError
from nn.checkpoint.reader import Checkpoint as Checkpoint
from nn.checkpoint.reader import read_checkpoint as read_checkpoint
from nn.checkpoint.saving import save as save
