"""Parameters, layers, losses, optimizers and training, on `ag` and `storage`."""

from nn import packages  # noqa: F401 (first, to explain a failure of the imports below)

# isort: split
from nn import init
from nn.attachment import attach
from nn.checkpoint import CheckpointError, load, read_checkpoint, save
from nn.init import manual_seed
from nn.layers.dropout import Dropout
from nn.layers.embedding import Embedding, EmbeddingBag, StoredEmbedding, StoredEmbeddingBag
from nn.layers.linear import Linear
from nn.layers.sequential import Sequential
from nn.module import Module
from nn.param import Buffer, Param
from nn.payload import Payload
from nn.sparse.table_param import TableParam
from nn.vector import parameters_to_vector, vector_to_parameters

__all__ = [
    "Buffer",
    "CheckpointError",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "Linear",
    "Module",
    "Param",
    "Payload",
    "Sequential",
    "StoredEmbedding",
    "StoredEmbeddingBag",
    "TableParam",
    "attach",
    "init",
    "load",
    "manual_seed",
    "parameters_to_vector",
    "read_checkpoint",
    "save",
    "vector_to_parameters",
]
