"""Graphs as Graphviz pictures."""

import shutil
import subprocess
from collections.abc import Callable

from ag.runtime import layout
from ag.runtime.tape import Tape

_COLOURS = ("#dbeafe", "#dcfce7", "#fef3c7", "#fce7f3", "#ede9fe", "#cffafe", "#ffedd5", "#e5e7eb")
_SHAPES = {layout.CONSTANT: "plaintext", layout.VARIABLE: "ellipse", layout.PARAM: "cylinder"}
_MOST_DRAWN = 500  # Graphviz takes minutes on larger graphs, and nobody can read them.


def label(tape: Tape, i: int) -> str:
    name = tape.params[i].name if i in tape.params else ""
    return f"{tape.plans[i].name} {name}".rstrip()


def _literal(text: str) -> str:
    """Text as it must be written inside quotes. Graphviz reads backslashes and HTML entities there."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return shown.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def source(tape: Tape, step_of: Callable[[int], int]) -> str:
    lines = ["digraph {", '  rankdir=LR; node [style=filled, fontname="Helvetica", fontsize=10];']
    edges = [(j, i) for i in range(len(tape.plans)) for j in tape.operands(i) if j != layout.ABSENT]
    for i in tape.visible_rows():
        plan, step = tape.plans[i], step_of(i)
        text = f"{_literal(label(tape, i))}\\n{plan.spec}\\n#{i}, t={step}"
        look = f'shape={_SHAPES.get(plan.kind, "box")}, fillcolor="{_COLOURS[step % len(_COLOURS)]}"'
        lines.append(f'  n{i} [label="{text}", {look}];')
    return "\n".join([*lines, *(f"  n{j} -> n{i};" for j, i in edges), "}", ""])


def for_notebook(tape: Tape, step_of: Callable[[int], int]) -> dict[str, str]:
    """A picture if Graphviz is installed and the graph is small enough. Otherwise the notebook shows text."""
    program = shutil.which("dot")
    if program is None or len(tape.plans) > _MOST_DRAWN:
        return {}
    drawn = subprocess.run([program, "-Tsvg"], input=source(tape, step_of).encode(), capture_output=True)
    return {"image/svg+xml": drawn.stdout.decode()} if drawn.returncode == 0 else {}
