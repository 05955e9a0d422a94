import doctest
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import opdeck

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


NEEDS_PEERS = [ROOT / "docs" / name for name in ("dask.md", "jax.md", "onnx.md", "pytorch.md")]
STANDALONE = [page for page in PAGES if python_blocks(page) and page not in NEEDS_PEERS]


def assert_runs(page, folder):
    code = "\n".join(python_blocks(page))
    run = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_the_op_reference_is_fresh():
    writer = runpy.run_path(str(ROOT / "docs" / "write_reference.py"))
    assert writer["PAGE"].read_text() == writer["reference"](), "run `make docs`"


@pytest.mark.parametrize("name", opdeck.ops.__all__)
def test_the_docstring_example_holds(name):
    op = getattr(opdeck.ops, name)
    example = doctest.DocTestParser().get_doctest(op.__doc__, vars(opdeck.ops), name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", STANDALONE, ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, tmp_path):
    assert_runs(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
