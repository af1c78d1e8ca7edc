"""Reads AMD code objects, through their metadata note and a disassembler."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator

from portakern.inspection import base
from portakern.runtime.cache import Binary
from portakern.runtime.compilers import hip_clang
from portakern.runtime.errors import ToolchainError

# How each lowering's instructions begin.
MATRIX = {"mfma": ("v_mfma",), "wmma": ("v_wmma",), "alias": ("v_mfma", "v_wmma")}
ASYNC_COPY = {"lds_direct": ("global_load_lds",)}

_REGISTER_BYTES = 4


def resources(binary: Binary, name: str) -> base.Resources:
    try:
        import msgpack
        from elftools.elf.elffile import ELFFile
    except ImportError as error:
        raise ToolchainError(
            "Reading AMD binaries needs pyelftools and msgpack: install portakern with its `amd` extra."
        ) from error
    sections = ELFFile(io.BytesIO(binary.image)).iter_sections("SHT_NOTE")
    note = next(note for section in sections for note in section.iter_notes() if note["n_name"] == "AMDGPU")
    kernel = next(entry for entry in msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"] if entry[".name"] == name)
    return base.Resources(
        registers=kernel[".vgpr_count"],
        spilled_bytes=kernel[".vgpr_spill_count"] * _REGISTER_BYTES,
        scratch_bytes=kernel[".private_segment_fixed_size"],
        static_shared_bytes=kernel[".group_segment_fixed_size"],
        scalar_spills=kernel[".sgpr_spill_count"],
    )


def listing(image: bytes) -> str:
    commands = ([path, "--disassemble"] for path in disassemblers())
    return base.disassemble(image, commands, "install ROCm's LLVM, or a recent llvm-objdump")


def instructions(image: bytes) -> list[str]:
    return re.findall(r"^\t([a-z]\w+)", listing(image), re.MULTILINE)


def disassemblers() -> Iterator[str]:
    return hip_clang.llvm_tools("llvm-objdump")
