"""Optimizers. Each rule is written once, and serves dense Params and the rows of tables."""

from ag import backend
from ag.backend import exports
from nn.core import hints
from nn.optim import schedules as schedules
from nn.optim.constraints import Clamp as Clamp
from nn.optim.constraints import MaxNorm as MaxNorm
from nn.optim.constraints import UnitNorm as UnitNorm
from nn.optim.lbfgs import LBFGS as LBFGS
from nn.optim.optimizer import Combined as Combined
from nn.optim.optimizer import Optimizer as Optimizer
from nn.optim.rules import FTRL as FTRL
from nn.optim.rules import LAMB as LAMB
from nn.optim.rules import SGD as SGD
from nn.optim.rules import Adadelta as Adadelta
from nn.optim.rules import Adagrad as Adagrad
from nn.optim.rules import Adam as Adam
from nn.optim.rules import AdamW as AdamW
from nn.optim.rules import RAdam as RAdam
from nn.optim.rules import RMSprop as RMSprop
from nn.optim.rules import RowwiseAdagrad as RowwiseAdagrad

globals()["__getattr__"] = backend.module_getattr(__name__, hints.OPTIM)
exports.publish(__name__, schedules)
