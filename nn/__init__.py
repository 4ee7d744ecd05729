"""Parameters, layers, losses, optimizers and training, on `ag` and `storage`."""

from nn import packages  # noqa: F401 (first, to explain a failure of the imports below)

# isort: split
from typing import TYPE_CHECKING

from ag import __version__ as __version__
from ag import backend
from ag.backend import exports
from nn import distributed as distributed
from nn import init as init
from nn import optim as optim
from nn import text as text
from nn.checkpoint import Checkpoint as Checkpoint
from nn.checkpoint import CheckpointError as CheckpointError
from nn.checkpoint import LoadReport as LoadReport
from nn.checkpoint import load as load
from nn.checkpoint import read_checkpoint as read_checkpoint
from nn.checkpoint import save as save
from nn.core import hints
from nn.core.attachment import attach as attach
from nn.core.module import Module as Module
from nn.core.param import Buffer as Buffer
from nn.core.param import Param as Param
from nn.core.payload import Payload as Payload
from nn.core.table_param import TableParam as TableParam
from nn.core.vector import parameters_to_vector as parameters_to_vector
from nn.core.vector import vector_to_parameters as vector_to_parameters
from nn.init import manual_seed as manual_seed
from nn.layers.activations import CELU as CELU
from nn.layers.activations import ELU as ELU
from nn.layers.activations import GELU as GELU
from nn.layers.activations import SELU as SELU
from nn.layers.activations import Flatten as Flatten
from nn.layers.activations import Hardsigmoid as Hardsigmoid
from nn.layers.activations import Hardswish as Hardswish
from nn.layers.activations import Hardtanh as Hardtanh
from nn.layers.activations import Identity as Identity
from nn.layers.activations import LeakyReLU as LeakyReLU
from nn.layers.activations import LogSigmoid as LogSigmoid
from nn.layers.activations import LogSoftmax as LogSoftmax
from nn.layers.activations import Mish as Mish
from nn.layers.activations import ReLU as ReLU
from nn.layers.activations import Sigmoid as Sigmoid
from nn.layers.activations import SiLU as SiLU
from nn.layers.activations import Softmax as Softmax
from nn.layers.activations import Softplus as Softplus
from nn.layers.activations import Softshrink as Softshrink
from nn.layers.activations import Softsign as Softsign
from nn.layers.activations import Sparsemax as Sparsemax
from nn.layers.activations import Tanh as Tanh
from nn.layers.activations import Threshold as Threshold
from nn.layers.attention import MultiheadAttention as MultiheadAttention
from nn.layers.bilinear import Bilinear as Bilinear
from nn.layers.containers import ModuleDict as ModuleDict
from nn.layers.containers import ModuleList as ModuleList
from nn.layers.convolution import Conv1d as Conv1d
from nn.layers.convolution import Conv2d as Conv2d
from nn.layers.convolution import ConvTranspose1d as ConvTranspose1d
from nn.layers.convolution import ConvTranspose2d as ConvTranspose2d
from nn.layers.crf import CRF as CRF
from nn.layers.criteria import BCELoss as BCELoss
from nn.layers.criteria import BCEWithLogitsLoss as BCEWithLogitsLoss
from nn.layers.criteria import CosineEmbeddingLoss as CosineEmbeddingLoss
from nn.layers.criteria import CrossEntropyLoss as CrossEntropyLoss
from nn.layers.criteria import CTCLoss as CTCLoss
from nn.layers.criteria import HuberLoss as HuberLoss
from nn.layers.criteria import KLDivLoss as KLDivLoss
from nn.layers.criteria import L1Loss as L1Loss
from nn.layers.criteria import MarginRankingLoss as MarginRankingLoss
from nn.layers.criteria import MSELoss as MSELoss
from nn.layers.criteria import NLLLoss as NLLLoss
from nn.layers.criteria import SmoothL1Loss as SmoothL1Loss
from nn.layers.criteria import TripletMarginLoss as TripletMarginLoss
from nn.layers.dropout import Dropout as Dropout
from nn.layers.dropout import Dropout2d as Dropout2d
from nn.layers.embedding import Embedding as Embedding
from nn.layers.embedding import EmbeddingBag as EmbeddingBag
from nn.layers.embedding import StoredEmbedding as StoredEmbedding
from nn.layers.embedding import StoredEmbeddingBag as StoredEmbeddingBag
from nn.layers.highway import Highway as Highway
from nn.layers.linear import Linear as Linear
from nn.layers.normalization import BatchNorm1d as BatchNorm1d
from nn.layers.normalization import BatchNorm2d as BatchNorm2d
from nn.layers.normalization import GroupNorm as GroupNorm
from nn.layers.normalization import InstanceNorm1d as InstanceNorm1d
from nn.layers.normalization import InstanceNorm2d as InstanceNorm2d
from nn.layers.normalization import LayerNorm as LayerNorm
from nn.layers.normalization import RMSNorm as RMSNorm
from nn.layers.pooling import AdaptiveAvgPool1d as AdaptiveAvgPool1d
from nn.layers.pooling import AdaptiveAvgPool2d as AdaptiveAvgPool2d
from nn.layers.pooling import AvgPool1d as AvgPool1d
from nn.layers.pooling import AvgPool2d as AvgPool2d
from nn.layers.pooling import MaxPool1d as MaxPool1d
from nn.layers.pooling import MaxPool2d as MaxPool2d
from nn.layers.prelu import PReLU as PReLU
from nn.layers.quantized import QuantizedWeight as QuantizedWeight
from nn.layers.quantized import quantize as quantize
from nn.layers.recurrent import GRU as GRU
from nn.layers.recurrent import LSTM as LSTM
from nn.layers.recurrent import RNN as RNN
from nn.layers.recurrent import GRUCell as GRUCell
from nn.layers.recurrent import LSTMCell as LSTMCell
from nn.layers.recurrent import RNNCell as RNNCell
from nn.layers.resampling import PixelShuffle as PixelShuffle
from nn.layers.resampling import Upsample as Upsample
from nn.layers.sequential import Sequential as Sequential
from nn.layers.transformer import SinusoidalPositions as SinusoidalPositions
from nn.layers.transformer import Transformer as Transformer
from nn.layers.transformer import TransformerDecoder as TransformerDecoder
from nn.layers.transformer import TransformerDecoderLayer as TransformerDecoderLayer
from nn.layers.transformer import TransformerEncoder as TransformerEncoder
from nn.layers.transformer import TransformerEncoderLayer as TransformerEncoderLayer
from nn.losses import binary_cross_entropy as binary_cross_entropy
from nn.losses import binary_cross_entropy_with_logits as binary_cross_entropy_with_logits
from nn.losses import cross_entropy as cross_entropy
from nn.losses import ctc_loss as ctc_loss
from nn.losses import focal_loss as focal_loss
from nn.losses import huber_loss as huber_loss
from nn.losses import kl_div as kl_div
from nn.losses import l1_loss as l1_loss
from nn.losses import mse_loss as mse_loss
from nn.losses import nll_loss as nll_loss
from nn.losses import smooth_l1_loss as smooth_l1_loss
from nn.losses import sparsemax_loss as sparsemax_loss
from nn.losses.margin import cosine_embedding_loss as cosine_embedding_loss
from nn.losses.margin import margin_ranking_loss as margin_ranking_loss
from nn.losses.margin import triplet_margin_loss as triplet_margin_loss
from nn.losses.sampled import in_batch_softmax_loss as in_batch_softmax_loss
from nn.losses.sampled import sampled_softmax_loss as sampled_softmax_loss
from nn.metrics.ranking import mrr_at_k as mrr_at_k
from nn.metrics.ranking import ndcg_at_k as ndcg_at_k
from nn.metrics.ranking import recall_at_k as recall_at_k
from nn.training.batches import Bags as Bags
from nn.training.batches import Batches as Batches
from nn.training.batches import Padded as Padded
from nn.training.history import History as History
from nn.training.trainer import Trainer as Trainer

if TYPE_CHECKING:
    from nn import onnx as onnx
    from nn import pretrained as pretrained

Parameter = Param

exports.keep_importable(
    {
        "nn.attachment": "nn.core.attachment",
        "nn.distributed.ranks": "nn.distributed.own",
        "nn.margin_losses": "nn.losses.margin",
        "nn.module": "nn.core.module",
        "nn.param": "nn.core.param",
        "nn.payload": "nn.core.payload",
        "nn.ranking": "nn.metrics.ranking",
        "nn.sparse.table_param": "nn.core.table_param",
        "nn.trainer": "nn.training.trainer",
        "nn.training.team": "nn.training.group",
        "nn.vector": "nn.core.vector",
    }
)
globals()["__getattr__"] = backend.module_getattr(__name__, hints.NN, lazy=("onnx", "pretrained"))
exports.publish(__name__, distributed, init, optim, text)
exports.offer(__name__, "onnx", "pretrained")
