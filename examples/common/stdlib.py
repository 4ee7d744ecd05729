"""Data that needs no download: the source of Python's own standard library."""

import sysconfig
from collections import Counter
from pathlib import Path

Labelled = tuple[list[str], list[str]]

_LEFT_OUT = {
    *("test", "tests", "idle_test", "site-packages", "dist-packages"),
    *("encodings", "pydoc_data", "__phello__"),  # Generated tables.
    *("idlelib", "turtledemo", "tkinter", "lib2to3", "distutils"),  # Absent from many installations.
}


def source_files() -> dict[str, list[Path]]:
    """The files of each top-level module or package, in a fixed order."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = {}
    for top in sorted(root.glob("*")):
        if top.name not in _LEFT_OUT and top.stem.isidentifier():
            found = sorted(top.rglob("*.py")) if top.is_dir() else [top] * (top.suffix == ".py")
            if files := [path for path in found if _LEFT_OUT.isdisjoint(path.relative_to(root).parts)]:
                packages[top.stem] = files
    if not packages:
        raise ValueError(f"this Python has no source files in {root}; give a file of your own (see --help)")
    return packages


def read(path: Path) -> str:
    return path.read_text("utf-8", "replace")


def labelled_lines() -> tuple[Labelled, Labelled]:
    """Lines of source with their package, to train and to test. No file and no line is in both."""
    train: dict[str, str] = {}
    test: dict[str, str] = {}
    seen: Counter[str] = Counter()
    for package, files in source_files().items():
        files = [path for path in files if path.stat().st_size > 2000]
        for place, path in enumerate(files if len(files) >= 8 else ()):
            lines = dict.fromkeys((line.strip() for line in read(path).splitlines()), package)
            seen.update(lines.keys())
            (test if place % 4 == 3 else train).update(lines)

    def distinctive(labels: dict[str, str]) -> Labelled:
        lines = [line for line in labels if len(line) >= 30 and seen[line] == 1]
        return lines, [labels[line] for line in lines]

    return distinctive(train), distinctive(test)
