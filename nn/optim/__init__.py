"""Optimizers. Each rule is written once, and serves dense Params and the rows of tables."""

from ag.backend import module_getattr
from nn.core import hints
from nn.optim import schedules
from nn.optim.constraints import Clamp, MaxNorm, UnitNorm
from nn.optim.lbfgs import LBFGS
from nn.optim.optimizer import Combined, Optimizer
from nn.optim.rules import LAMB, SGD, Adadelta, Adagrad, Adam, AdamW, RAdam, RMSprop, RowwiseAdagrad

__all__ = [
    "LAMB",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Clamp",
    "Combined",
    "MaxNorm",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "RowwiseAdagrad",
    "UnitNorm",
    "schedules",
]

globals()["__getattr__"] = module_getattr(__name__, hints.OPTIM)
