"""The code blocks of the README and the docs run, and their links lead somewhere."""

import re
import shlex

import mxnet_dropblock

import pytest

from support.helpers import ROOT, code_blocks, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(code_blocks(page))
}
del BLOCKS["README.md-0"]  # its `make` commands are run by test_install.py


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(tmp_path, name):
    language, text = BLOCKS[name]
    if language == "python":
        assert "assert " in text
        run_python("-c", text, folder=tmp_path)
        return
    assert language == "sh"
    for program, *arguments in map(shlex.split, text.splitlines()):
        assert program == "python" and run_python(*arguments, folder=tmp_path).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_each_public_name_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in mxnet_dropblock.__all__ if f"`{name}" not in text] == []
