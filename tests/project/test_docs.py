"""The code blocks of the README and the docs run, and their links lead somewhere."""

import re
import shlex

import mxnet_dropblock

import pytest

from support.helpers import ROOT, code_blocks, run_main

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(code_blocks(page))
    if block[0] != "text"  # commands that install, or the changes to a script of another project
}
del BLOCKS["README.md-0"]  # its `make` commands are run by test_install.py


@pytest.mark.filterwarnings("error:.*AdaptiveSchedule")
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(tmp_path, monkeypatch, name):
    language, text = BLOCKS[name]
    monkeypatch.chdir(tmp_path)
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
    if language == "diff":  # of an example, which test_examples.py runs
        path, *lines = text.splitlines()
        source = iter((ROOT / path[len("+++ ") :]).read_text("utf-8").splitlines())
        assert all(line[1:] in source for line in lines if line != " ...")  # in that order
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
    assert set(mxnet_dropblock.__all__) - set(re.findall(r"`(\w+)", text)) == set()
