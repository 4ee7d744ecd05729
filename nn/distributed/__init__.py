"""Training across machines on MPI: every rank has the dense layers, and one shard of each stored table."""

from nn.distributed.communicator import bytes_sent, world
from nn.distributed.ranks import Own
from nn.distributed.resharding import merge, split
from nn.distributed.shard import Shard

__all__ = ["Own", "Shard", "bytes_sent", "merge", "split", "world"]
