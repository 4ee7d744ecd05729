"""Evaluates many sizes at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ag.symbolic.numbers import Size
from ag.symbolic.scope import Scope, Variables


class SizeVector:
    """Ints and sizes. Each is a sum over a few monomials, so one small matrix product gives them all."""

    def __init__(self, items: Sequence[Any], scope: Scope | None) -> None:
        self._constants = np.array([0 if type(x) is Size else x for x in items], np.int64)
        sizes = {id(x): x for x in items if type(x) is Size}
        monomials = sorted({monomial for size in sizes.values() for monomial in size.terms})
        self._monomials = scope.monomials(monomials) if scope and sizes else None
        # The last row is for the ints, and stays 0.
        self._coefficients = np.zeros((len(sizes) + 1, len(monomials)), np.int64)
        columns = {monomial: k for k, monomial in enumerate(monomials)}
        for row, size in zip(self._coefficients, sizes.values(), strict=False):
            row[[columns[monomial] for monomial in size.terms]] = list(size.terms.values())
        rows = {key: k for k, key in enumerate(sizes)}
        self._rows = np.array([rows.get(id(x), -1) for x in items], np.intp)

    def at(self, variables: Variables) -> np.ndarray:
        if self._monomials is None:
            return self._constants
        return self._coefficients.dot(self._monomials(*variables))[self._rows] + self._constants
