"""Reads cubins, through ptxas's report and a disassembler."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from portakern.inspection import base
from portakern.runtime.cache import Binary
from portakern.runtime.errors import ToolchainError

# How each lowering's instructions begin.
MATRIX = {"wgmma": ("HGMMA", "IGMMA"), "mma": ("HMMA", "IMMA"), "alias": ("HMMA", "IMMA")}
ASYNC_COPY = {"tma": ("UTMALDG",), "cp_async": ("LDGSTS",)}


def resources(binary: Binary, name: str) -> base.Resources:
    report = binary.log.partition(f"Compiling entry function '{name}'")[2].partition("Compiling entry function")[0]
    frame = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    used = re.search(r"Used (\d+) registers.*", report)
    if not frame or not used:
        raise ToolchainError(f"ptxas reported nothing on {name}: empty the cache, and set CUDA_CACHE_DISABLE=1.")
    shared = re.search(r"(\d+) bytes smem", used[0])
    warning = re.search(r"wgmma\S* instructions are serialized.*", binary.log)
    return base.Resources(
        registers=int(used[1]),
        spilled_bytes=int(frame[2]),
        scratch_bytes=int(frame[1]),
        static_shared_bytes=int(shared[1]) if shared else 0,
        serialised=warning[0] if warning else None,
    )


def instructions(image: bytes) -> list[str]:
    commands = ([path, "--print-code"] for path in disassemblers())
    listing = base.disassemble(image, commands, "install nvidia-cuda-nvdisasm, or the CUDA toolkit")
    return re.findall(r"^\s*/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", listing, re.MULTILINE)


def disassemblers() -> Iterator[str]:
    roots = [wheel for entry in sys.path for wheel in sorted(Path(entry, "nvidia").glob("cu*"))]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    places = [*(str(root / "bin" / "nvdisasm") for root in roots), "nvdisasm", "/usr/local/cuda/bin/nvdisasm"]
    return filter(None, map(shutil.which, places))
