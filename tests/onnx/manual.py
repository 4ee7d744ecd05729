"""The lists of operators in docs/onnx.md. `python -m tests.onnx.manual` writes them."""

import re
import textwrap
from pathlib import Path

from ag.backend import OPERATORS as OURS
from nn.onnx.exporter.rules import RULES
from nn.onnx.loader.operators import OPERATORS

PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"


def listed(names):
    return textwrap.fill(f"These {len(names)}: {', '.join(sorted(names, key=str.lower))}.", 120)


def loaded():
    return listed([name for name in (*OPERATORS, "Constant", "Identity") if name[0].isupper()])


def not_exported():
    return listed(
        [f"`{name}`" for name in OURS if name not in (*RULES, "rearrange")]
    )  # Only passes make that.


def current():
    text = PAGE.read_text()
    for part in (loaded, not_exported):
        text = re.sub(
            f"(<!-- {part.__name__} -->).*?(<!-- end -->)", rf"\1\n{part()}\n\2", text, flags=re.DOTALL
        )
    return text


if __name__ == "__main__":
    PAGE.write_text(current())
