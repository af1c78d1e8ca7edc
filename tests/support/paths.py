"""Where the checkout's own files are. The package under test may be an installed copy."""

from pathlib import Path

SUPPORT = Path(__file__).parent
DATA = SUPPORT.parent / "data"
ROOT = SUPPORT.parents[1]
