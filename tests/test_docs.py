"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
WITH_EXAMPLES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("tutorial", "header", "attention", "softmax", "int8", "inverse", "integrations")),
]


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\(([\w./-]+\.(?:md|png))", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
