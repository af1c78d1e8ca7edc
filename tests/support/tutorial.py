"""The tutorial's blocks of Python."""

import re

from paths import ROOT

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
FUSED, TORCH_OP, TILED, CHECKS, PORTED = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def run(*blocks):
    names = {}
    exec("\n".join(blocks), names)
    return names
