"""What a run measured, report by report."""

import math
import os
from typing import TYPE_CHECKING

from nn.core.summary import columns

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BOOKKEEPING = ("epoch", "steps", "examples", "seconds")
PROGRESSIVE = "progressive_"
_KINDS = "training", "validation", "progressive"


class History:
    """`history["loss"]` is a figure's value in each epoch, NaN where it is missing. `print(history)` is a table.

    With `report_every`, and for a stream, read "report" for "epoch" throughout.

    Attributes:
        epochs: A dict per epoch, those before a resume too: "epoch" (from 1; not in a stream), "steps" (so far),
            "examples", "seconds" (of training), "loss", "skipped" (batches, with `skip_nonfinite`), the other
            entries of a dict that the loss returns, and what validation and callbacks added.
        best_epoch: The epoch with the best monitored figure, from 1, or None if none is monitored.
        stopped_early: Whether `patience` ended the run.
    """

    def __init__(
        self, epochs: list[dict[str, float]], best_epoch: int | None = None, stopped_early: bool = False
    ) -> None:
        self.epochs, self.best_epoch, self.stopped_early = epochs, best_epoch, stopped_early

    def keys(self) -> list[str]:
        """The names of its figures."""
        return list(dict.fromkeys(name for epoch in self.epochs for name in epoch))

    def __getitem__(self, name: str) -> list[float]:
        if self.epochs and name not in self:
            raise KeyError(f"the history has no {name!r}; it has {', '.join(self.keys())}. See also .epochs")
        return [epoch.get(name, math.nan) for epoch in self.epochs]

    def __contains__(self, name: object) -> bool:
        return any(name in epoch for epoch in self.epochs)

    def __len__(self) -> int:
        return len(self.epochs)

    def __repr__(self) -> str:
        names = self.keys()
        if not names:
            return "<History of no epochs>"
        cells = [[f"{x:,}" if isinstance(x, int) else f"{x:.4g}" for x in self[name]] for name in names]
        return columns([names, *map(list, zip(*cells, strict=True))], frozenset(range(len(names))))

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """One panel per figure, with training and validation together. With `path` it is also saved there."""
        try:
            from matplotlib import pyplot
            from matplotlib.ticker import MaxNLocator
        except ImportError as error:
            raise ImportError("plot() needs matplotlib, which is in threadgrad's extra 'plot'") from error
        panels: dict[str, list[str]] = {}
        for name in self.keys():
            if name not in BOOKKEEPING:
                panels.setdefault(name.removeprefix("val_").removeprefix(PROGRESSIVE), []).append(name)
        if not panels:
            raise ValueError("the history has no epochs to plot")
        by_epoch = "epoch" in self and self["epoch"] == list(range(1, len(self) + 1))
        unit, places = ("epoch", self["epoch"]) if by_epoch else ("step", self["steps"])
        figure, axes = pyplot.subplots(
            1, len(panels), figsize=(4.5 * len(panels), 3.2), squeeze=False, layout="constrained"
        )
        for axis, (title, names) in zip(axes[0], panels.items(), strict=True):
            for name in names:
                kind = name.startswith("val_") + 2 * name.startswith(PROGRESSIVE)
                label = _KINDS[kind] if kind or name == "loss" or len(names) > 1 else None
                axis.plot(places, self[name], ".-", color=f"C{kind}", label=label)
            if self.best_epoch is not None:
                axis.axvline(places[self.best_epoch - 1], color="grey", linestyle=":", label=f"best {unit}")
            axis.set_title(title, parse_math=False)
            axis.set_xlabel(unit)
            axis.xaxis.set_major_locator(MaxNLocator(integer=True))
            if axis.get_legend_handles_labels()[0]:
                axis.legend()
        if path is not None:
            figure.savefig(path)
            pyplot.close(figure)
        return figure
