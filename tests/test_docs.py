"""Every Python block of the manual runs, on a machine with no accelerator, and the manual is whole."""

import multiprocessing
import os
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from tools import write_docs

from helpers.ranks import Pool

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
#: These teach no tool, so they need not open with code.
FOR_LOOK_UP = {"CHANGELOG.md", "architecture.md", "patches.md", "performance.md"}
USER_PAGES = [page for page in PAGES if page.name not in FOR_LOOK_UP]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
#: A title, the generator's notice, one paragraph, shell commands, and then Python.
OPENING = re.compile(r"# .+\n\n(?:<!--.*-->\n\n)?(?P<prose>(?:.+\n)+)\n(?:```bash\n[^`]*```\n\n)?(?=```python\n)")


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


@pytest.mark.parametrize("page", USER_PAGES, ids=lambda page: page.name)
def test_a_page_opens_with_code_that_is_run(page):
    text = page.read_text()
    assert (opening := OPENING.match(text)), "one paragraph must lead from the title to a Python block"
    assert len(re.findall(r"[.:?!]\s", opening["prose"].replace(": ", " "))) <= 2, "at most two sentences"
    first = BLOCK.search(text)  # It runs first and in a new process, so it cannot lean on another block.
    assert first.start() == opening.end()
    assert "abreast" in first[1]


@pytest.mark.parametrize("page", USER_PAGES, ids=lambda page: page.name)
def test_a_page_says_once_what_has_run_on_a_gpu(page):
    assert len(re.findall(r"^\*\*GPU status:", page.read_text(), re.M)) == 1


def test_the_readme_lists_every_page():
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES[1:]]
    assert [path for path in paths if f"]({path})" not in PAGES[0].read_text()] == []


def test_the_generated_pages_are_current():
    """A new process makes them, since torch replaces an optimizer class's `step` once one has been built."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pages = pool.submit(write_docs.pages).result()
    assert [path.name for path, text in pages.items() if path.read_text() != text] == [], "run make docs"
