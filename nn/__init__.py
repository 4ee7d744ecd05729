"""Parameters, layers, losses, optimizers and training, on `ag` and `storage`."""

from nn import packages  # noqa: F401 (first, to explain a failure of the imports below)

# isort: split
from nn import init, optim
from nn.attachment import attach
from nn.checkpoint import CheckpointError, load, read_checkpoint, save
from nn.init import manual_seed
from nn.layers.activations import (
    CELU,
    ELU,
    GELU,
    SELU,
    Flatten,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    Identity,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Softshrink,
    Softsign,
    Sparsemax,
    Tanh,
    Threshold,
)
from nn.layers.dropout import Dropout
from nn.layers.embedding import Embedding, EmbeddingBag, StoredEmbedding, StoredEmbeddingBag
from nn.layers.linear import Linear
from nn.layers.sequential import Sequential
from nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    focal_loss,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
    sparsemax_loss,
)
from nn.module import Module
from nn.param import Buffer, Param
from nn.payload import Payload
from nn.sparse.table_param import TableParam
from nn.training.batches import Bags, Batches
from nn.training.history import History
from nn.training.trainer import Trainer
from nn.vector import parameters_to_vector, vector_to_parameters

__all__ = [
    "Bags",
    "Batches",
    "History",
    "Trainer",
    "optim",
    "CELU",
    "ELU",
    "GELU",
    "SELU",
    "Buffer",
    "CheckpointError",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Identity",
    "LeakyReLU",
    "Linear",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "Module",
    "Param",
    "Payload",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Sparsemax",
    "StoredEmbedding",
    "StoredEmbeddingBag",
    "TableParam",
    "Tanh",
    "Threshold",
    "attach",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "focal_loss",
    "huber_loss",
    "init",
    "kl_div",
    "l1_loss",
    "load",
    "manual_seed",
    "mse_loss",
    "nll_loss",
    "parameters_to_vector",
    "read_checkpoint",
    "save",
    "smooth_l1_loss",
    "sparsemax_loss",
    "vector_to_parameters",
]
