"""Draws docs/performance.svg from the first table in docs/performance.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
ROW = re.compile(r"^\| `([\w-]+)` \|[^|]*\| ([^|]*) \| \*\*([\d.]+)x\*\*", re.MULTILINE)
TICKS = (1, 2, 5, 10, 20, 50, 100)


def main() -> None:
    rows = sorted((float(ratio), f"{name} ({peer})") for name, peer, ratio in ROW.findall(PAGE.read_text()))
    ratios, labels = zip(*rows, strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 0.25 * len(rows) + 0.8), layout="constrained")
    colours = ["#2b6cb0" if ratio >= 1 else "#c05621" for ratio in ratios]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for y, ratio in enumerate(ratios):
        axes.text(1.05 * max(ratio, 1), y, f"{ratio:g}x", va="center")
    axes.set(
        xscale="log", xlim=(0.7 * min(1, *ratios), 1.6 * max(ratios)), xlabel="times as fast as the peer"
    )
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(y=0.02)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
