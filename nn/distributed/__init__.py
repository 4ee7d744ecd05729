"""Training across machines on MPI: every rank has one shard of each stored table and of each split layer."""

from nn.distributed.communicator import bytes_sent, world
from nn.distributed.ranks import Own
from nn.distributed.resharding import merge, split
from nn.distributed.shard import Shard
from nn.distributed.split_linear import SplitLinear

__all__ = ["Own", "Shard", "SplitLinear", "bytes_sent", "merge", "split", "world"]
