"""All of a model's Params as one flat vector, for line searches, averaging and the like."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from nn.core.module import Module
from nn.core.param import Param, numbers_of
from nn.core.tree import Entry


def _dense(params: Module | Iterable[Entry]) -> list[Param]:
    entries = params.parameters() if isinstance(params, Module) else params
    return [entry for entry in dict.fromkeys(entries) if isinstance(entry, Param)]


def parameters_to_vector(params: Module | Iterable[Entry]) -> np.ndarray:
    """The values in the order of `parameters()`, each flattened. Stored tables are left out."""
    return np.concatenate([np.empty(0, np.float32), *(param.value.ravel() for param in _dense(params))])


def vector_to_parameters(vector: npt.ArrayLike, params: Module | Iterable[Entry]) -> None:
    """The inverse of `parameters_to_vector`. It keeps the payloads."""
    dense, values = _dense(params), np.asarray(numbers_of(vector))
    ends = np.cumsum([0, *(param.numel() for param in dense)])
    if values.shape != (ends[-1],):
        raise ValueError(f"the Params hold {ends[-1]} numbers, but the vector has shape {values.shape}")
    for param, part in zip(dense, np.split(values, ends[1:-1]), strict=False):
        param.update(lambda value, part=part: part.reshape(value.shape))  # type: ignore[misc]
