"""The code blocks of the README and the docs run, and their links lead somewhere."""

import re
import shlex

import mxnet_dropblock

import numpy as np
import pytest

from support.helpers import ROOT, code_blocks, run_main

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(code_blocks(page))
    if block[0] != "text"  # a picture, or a diff
}
del BLOCKS["README.md-0"]  # its `make` commands are run by test_install.py


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(tmp_path, monkeypatch, name):
    language, text = BLOCKS[name]
    monkeypatch.chdir(tmp_path)
    if "rcnn" in text and np.lib.NumpyVersion(np.__version__) >= "1.24.0":
        pytest.skip("GluonCV's R-CNNs need an earlier NumPy")
    if language == "python":
        assert "assert " in text
        # It runs in this process, so check here that it would have imported the package first.
        assert re.findall(r"^(?:from|import) (mxnet\w*)", text, re.M)[:1] in (
            [],
            ["mxnet_dropblock"],
        )
        (tmp_path / "block.py").write_text(text, "utf-8")
        run_main(tmp_path / "block.py")
        return
    assert language == "sh"
    for program, option, *arguments in map(shlex.split, text.splitlines()):
        assert (program, option) == ("python", "-m") and run_main(*arguments).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_each_public_name_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in mxnet_dropblock.__all__ if f"`{name}" not in text] == []
