"""Parameters, layers, losses, optimizers and training, on `ag` and `storage`."""

from nn import packages  # noqa: F401 (first, to explain a failure of the imports below)

# isort: split
from ag.backend import keep_importable, module_getattr
from nn import distributed, init, optim, text
from nn.attachment import attach
from nn.checkpoint import Checkpoint, CheckpointError, LoadReport, load, read_checkpoint, save
from nn.core import hints
from nn.core.module import Module
from nn.core.param import Buffer, Param
from nn.core.payload import Payload
from nn.core.table_param import TableParam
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
from nn.layers.attention import MultiheadAttention
from nn.layers.bilinear import Bilinear
from nn.layers.containers import ModuleDict, ModuleList
from nn.layers.convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from nn.layers.crf import CRF
from nn.layers.criteria import (
    BCELoss,
    BCEWithLogitsLoss,
    CosineEmbeddingLoss,
    CrossEntropyLoss,
    CTCLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MarginRankingLoss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
    TripletMarginLoss,
)
from nn.layers.dropout import Dropout, Dropout2d
from nn.layers.embedding import Embedding, EmbeddingBag, StoredEmbedding, StoredEmbeddingBag
from nn.layers.highway import Highway
from nn.layers.linear import Linear
from nn.layers.normalization import (
    BatchNorm1d,
    BatchNorm2d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    LayerNorm,
    RMSNorm,
)
from nn.layers.pooling import AdaptiveAvgPool1d, AdaptiveAvgPool2d, AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d
from nn.layers.prelu import PReLU
from nn.layers.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from nn.layers.resampling import PixelShuffle, Upsample
from nn.layers.sequential import Sequential
from nn.layers.transformer import (
    SinusoidalPositions,
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    ctc_loss,
    focal_loss,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
    sparsemax_loss,
)
from nn.margin_losses import cosine_embedding_loss, margin_ranking_loss, triplet_margin_loss
from nn.ranking import mrr_at_k, ndcg_at_k, recall_at_k
from nn.trainer import Trainer
from nn.training.batches import Bags, Batches
from nn.training.history import History
from nn.vector import parameters_to_vector, vector_to_parameters

__all__ = [
    "CELU",
    "CRF",
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "SELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "Bags",
    "BatchNorm1d",
    "BatchNorm2d",
    "Batches",
    "Bilinear",
    "Buffer",
    "CTCLoss",
    "Checkpoint",
    "CheckpointError",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "CosineEmbeddingLoss",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout2d",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "GRUCell",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Highway",
    "History",
    "HuberLoss",
    "Identity",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "KLDivLoss",
    "L1Loss",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LoadReport",
    "LogSigmoid",
    "LogSoftmax",
    "MSELoss",
    "MarginRankingLoss",
    "MaxPool1d",
    "MaxPool2d",
    "Mish",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "PReLU",
    "Param",
    "Parameter",
    "Payload",
    "PixelShuffle",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SinusoidalPositions",
    "SmoothL1Loss",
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
    "Trainer",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "TripletMarginLoss",
    "Upsample",
    "attach",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_embedding_loss",
    "cross_entropy",
    "ctc_loss",
    "distributed",
    "focal_loss",
    "huber_loss",
    "init",
    "kl_div",
    "l1_loss",
    "load",
    "manual_seed",
    "margin_ranking_loss",
    "mrr_at_k",
    "mse_loss",
    "ndcg_at_k",
    "nll_loss",
    "optim",
    "parameters_to_vector",
    "read_checkpoint",
    "recall_at_k",
    "save",
    "smooth_l1_loss",
    "sparsemax_loss",
    "text",
    "triplet_margin_loss",
    "vector_to_parameters",
]

Parameter = Param

keep_importable(
    {
        "nn.module": "nn.core.module",
        "nn.param": "nn.core.param",
        "nn.payload": "nn.core.payload",
        "nn.sparse.table_param": "nn.core.table_param",
        "nn.training.team": "nn.training.group",
        "nn.training.trainer": "nn.trainer",
    }
)
globals()["__getattr__"] = module_getattr(__name__, hints.NN)
