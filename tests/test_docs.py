"""Every Python block of the manual runs, on a machine with no accelerator, and the manual is whole."""

import os
import re
import warnings
from pathlib import Path

import pytest
import torch

from tools import write_docs

from helpers.ranks import Pool

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)


def run_page(page, folder):
    """The blocks, in one namespace. A traceback gives the page's own lines."""
    os.chdir(folder)
    warnings.filterwarnings("ignore", module="lightning|torch.utils.data")  # Their advice, and their own deprecations.
    warnings.filterwarnings("ignore", category=FutureWarning, module="copyreg")  # From torch 2.13's ONNX exporter.
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")  # It says that there is one process.
    torch.set_default_dtype(torch.float32)
    text, names = page.read_text(), vars(__import__("__main__"))
    for block in BLOCK.finditer(text):
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), names)


@pytest.mark.parametrize(
    ("page", "ranks"),
    [*((page, 0) for page in PAGES if BLOCK.search(page.read_text())), (ROOT / "docs/several-machines.md", 2)],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_code_runs(page, ranks, tmp_path):
    pool = Pool(ranks)
    try:
        pool.run(__file__, "run_page", {"page": page, "folder": tmp_path})
    finally:
        pool.close()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_generated_pages_are_current():
    assert [path.name for path, text in write_docs.pages().items() if path.read_text() != text] == [], "run make docs"
