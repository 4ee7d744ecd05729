"""Training across machines on MPI: every rank has one shard of each stored table and of each split layer."""

from ag.backend import exports
from nn.distributed.communicator import bytes_sent as bytes_sent
from nn.distributed.communicator import world as world
from nn.distributed.own import Own as Own
from nn.distributed.resharding import merge as merge
from nn.distributed.resharding import split as split
from nn.distributed.shard import Shard as Shard
from nn.distributed.split_linear import SplitLinear as SplitLinear

exports.publish(__name__)
