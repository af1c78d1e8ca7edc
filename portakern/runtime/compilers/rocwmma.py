"""rocWMMA's headers, which the alias lowering needs on AMD GPUs."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from portakern.runtime import rocm
from portakern.runtime.errors import ToolchainError


@dataclass(frozen=True)
class Headers:
    folder: Path
    version: str | None  # a source checkout has none
    digest: str

    @property
    def identity(self) -> str:
        return f"rocWMMA {self.version or 'of no stated version'} (headers {self.digest})"

    @property
    def options(self) -> tuple[str, ...]:
        """The digest is an option so that it becomes part of the cache key."""
        return f"-I{self.folder}", f"-DPK_ROCWMMA_DIGEST=0x{self.digest}"


def find() -> Headers:
    named = os.environ.get("ROCWMMA_INCLUDE")
    folders = [Path(named).expanduser()] if named else [root / "include" for root in (*rocm.roots(), Path("/usr"))]
    for folder in folders:
        if (folder / "rocwmma" / "rocwmma.hpp").is_file():
            return _read(folder.resolve())
    raise ToolchainError(
        f"The alias lowering needs rocWMMA's headers, which are not in {folders[0]}: "
        "install rocwmma-dev, or set ROCWMMA_INCLUDE to the folder that holds rocwmma/rocwmma.hpp."
    )


@functools.cache
def _read(folder: Path) -> Headers:
    text = b"\0".join(path.read_bytes() for path in sorted((folder / "rocwmma").rglob("*.hpp")))
    parts = [
        re.search(rb"#define\s+ROCWMMA_VERSION_%b\s+(\d+)" % part, text) for part in (b"MAJOR", b"MINOR", b"PATCH")
    ]
    version = ".".join(part[1].decode() for part in parts if part)
    return Headers(folder, version or None, hashlib.sha256(text).hexdigest()[:12])
