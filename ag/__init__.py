"""Automatic differentiation on an explicit graph, run by compiled kernels."""

from ag.checking import gradcheck
from ag.compiled import Compiled, compile
from ag.graph import Graph
from ag.node import Node, Operand
from ag.ops.activations import relu, sigmoid, tanh
from ag.ops.arithmetic import add, div, mul, neg, sub
from ag.ops.copies import cast, clone, detach
from ag.ops.functions import exp, log
from ag.ops.products import linear, matmul
from ag.ops.random import dropout
from ag.ops.sums import mean, sum

__all__ = [
    "Compiled",
    "Graph",
    "Node",
    "Operand",
    "add",
    "cast",
    "clone",
    "compile",
    "detach",
    "div",
    "dropout",
    "exp",
    "gradcheck",
    "linear",
    "log",
    "matmul",
    "mean",
    "mul",
    "neg",
    "relu",
    "sigmoid",
    "sub",
    "sum",
    "tanh",
]
