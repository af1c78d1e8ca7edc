"""The manual's examples run, and its links lead somewhere."""

import re

import pytest
from paths import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
LEFT_OUT = ("distributed.md", "opencl.md")  # test_distributed.py runs the first; the second has only a fragment
WITH_EXAMPLES = [
    page for page in PAGES if "```python" in page.read_text(encoding="utf-8") and page.name not in LEFT_OUT
]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\(([\w./-]+\.(?:md|png))", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
