"""The lists of operators in docs/onnx.md. `python -m tests.onnx.manual` writes them."""

import re
import textwrap
from pathlib import Path

from nn.onnx.loader.operators import OPERATORS

PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"


def listed(names):
    return textwrap.fill(f"These {len(names)}: {', '.join(sorted(names, key=str.lower))}.", 120)


def loaded():
    return listed([name for name in (*OPERATORS, "Constant", "Identity") if name[0].isupper()])


def current():
    text = PAGE.read_text()
    for part in (loaded,):
        text = re.sub(
            f"(<!-- {part.__name__} -->).*?(<!-- end -->)", rf"\1\n{part()}\n\2", text, flags=re.DOTALL
        )
    return text


if __name__ == "__main__":
    PAGE.write_text(current())
