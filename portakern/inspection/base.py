"""What the vendors' readers of binaries have in common."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from portakern.runtime.errors import ToolchainError


@dataclass(frozen=True)
class Resources:
    registers: int  # for each lane, with accumulation registers
    spilled_bytes: int  # of each lane's registers
    scratch_bytes: int  # of memory private to each lane
    static_shared_bytes: int
    scalar_spills: int = 0  # AMD's scalar registers that wait in lanes of a vector register, never in memory
    serialised: str | None = None  # the assembler's warning that asynchronous products run one by one


def disassemble(image: bytes, commands: Iterable[Sequence[str]], missing: str) -> str:
    """The listing from the first command that can read the binary."""
    reason = "no disassembler was found"
    with tempfile.TemporaryDirectory(prefix="portakern-") as folder:
        binary = Path(folder) / "kernel"
        binary.write_bytes(image)
        for command in commands:
            done = subprocess.run([*command, str(binary)], capture_output=True, check=False)
            if done.returncode == 0 and done.stdout and b"<unknown>" not in done.stdout:
                return done.stdout.decode(errors="replace")
            reason = f"{command[0]} cannot read this architecture"
    raise ToolchainError(f"The instructions are unchecked, because {reason}: {missing}.")
