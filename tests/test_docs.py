"""The Python examples in the README and the docs run."""

import re

import pytest

from helpers import ROOT, run_python

EXAMPLES = {
    f"{page.name}-{number}": source
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, source in enumerate(
        re.findall("```python\n(.*?)```", page.read_text("utf-8"), re.S)
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_runs(name):
    assert "assert " in EXAMPLES[name]
    run_python("-c", EXAMPLES[name])
