"""The manual's code runs, and its links lead somewhere."""

import re
import sys
import tempfile
import types
from pathlib import Path

import pytest

from ag.core.definition import OPERATORS, Definition

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each ```python block, moved down to its own line so that a traceback points into the page."""
    text = page.read_text()
    found = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


def needs_peers(code):
    return re.search(r"(import|from) (torch|gensim|mpi4py|faiss)|nn\.pretrained", "".join(code))


def programs(with_peers):
    """The blocks of each page. Those that use faiss can be left out, so that the others are tested without it."""
    for page in PAGES:
        code = [block for block in blocks(page) if with_peers or "import faiss" not in block]
        if with_peers or not needs_peers(code):
            yield page, code


@pytest.mark.parametrize("with_peers", [False, pytest.param(True, marks=pytest.mark.parity)])
def test_the_pages_run_in_one_folder_twice(with_peers, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for page, code in 2 * list(programs(with_peers)):
        module = types.ModuleType("page")  # A real module, so that a page's classes can be pickled.
        monkeypatch.setitem(sys.modules, "page", module)
        for block in code:
            exec(compile(block, page, "exec"), vars(module))
        for value in vars(module).values():
            if isinstance(value, Definition):  # Its name is free again, as it would be in a new process.
                del OPERATORS[value.name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], name


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
