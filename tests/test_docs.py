"""The manual's code runs, and its links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each ```python block, moved down to its own line so that a traceback points into the page."""
    text = page.read_text()
    found = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


def runs_of(page):
    """A page's blocks that use faiss are left out of one run, so that the others are tested without it."""
    every = blocks(page)
    without_faiss = [block for block in every if "import faiss" not in block]
    runs = {page.name: without_faiss}
    if every != without_faiss:
        runs[f"{page.name}-faiss"] = every
    for name, chosen in runs.items():
        needs_peers = re.search(r"(import|from) (torch|gensim|mpi4py|faiss)|nn\.pretrained", "".join(chosen))
        yield pytest.param(page, chosen, id=name, marks=[pytest.mark.parity] if needs_peers else [])


@pytest.mark.parametrize(("page", "chosen"), [run for page in PAGES if blocks(page) for run in runs_of(page)])
def test_the_code_in_a_page_runs(page, chosen, tmp_path, monkeypatch):
    module = types.ModuleType("page")  # A real module, so that a page's classes can be pickled.
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(tmp_path)
    for block in chosen:
        exec(compile(block, page, "exec"), vars(module))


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
