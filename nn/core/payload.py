"""An optimizer's state for one Param, as users see it."""

from typing import NamedTuple

import numpy as np


class Payload(NamedTuple):
    """The optimizer's name, how many steps it has taken on the Param, and its arrays by name.

    A Param that is looked up by rows also has `data["row_steps"]`, the steps of each row.
    """

    label: str
    step: int
    data: dict[str, np.ndarray]
