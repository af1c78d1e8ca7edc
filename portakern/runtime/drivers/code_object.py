"""Does for an AMD code object what the HIP runtime and the command processor would: loads it and sets up a launch."""

from __future__ import annotations

import io
import struct
from typing import Any

from portakern.runtime.drivers.base import Geometry
from portakern.runtime.errors import ToolchainError

_DESCRIPTOR = struct.Struct("<3I4xq20x3I2H4x")
_DISPATCH_PACKET = struct.Struct("<5H2x5I32x")
_LDS_SHIFT, _LDS_GRANULE = 15, 512
# What a wave may ask to find in its first scalar registers, in the order of the descriptor's bits, and in how many.
_USER_REGISTERS = (("scratch", 4), ("packet", 2), ("queue", 2), ("arguments", 2), ("id", 2), ("flat", 2), ("size", 1))


class CodeObject:
    """One that holds a single kernel."""

    def __init__(self, image: bytes) -> None:
        try:
            import msgpack
            from elftools.elf.elffile import ELFFile
        except ImportError as error:
            raise ToolchainError(
                "Reading AMD binaries needs pyelftools and msgpack: install portakern with its `amd` extra."
            ) from error
        elf: Any = ELFFile(io.BytesIO(image))
        segments = list(elf.iter_segments("PT_LOAD"))
        self.memory = bytearray(max(segment["p_vaddr"] + segment["p_memsz"] for segment in segments))
        for segment in segments:
            self.memory[segment["p_vaddr"] : segment["p_vaddr"] + segment["p_filesz"]] = segment.data()

        notes = (note for section in elf.iter_sections("SHT_NOTE") for note in section.iter_notes())
        metadata = msgpack.unpackb(next(note for note in notes if note["n_name"] == "AMDGPU")["n_descdata"])
        (kernel,) = metadata["amdhsa.kernels"]
        self._arguments = kernel.get(".args", [])
        self.registers: int = kernel[".vgpr_count"]

        symbols = {symbol.name: symbol for symbol in elf.get_section_by_name(".dynsym").iter_symbols()}
        descriptor = symbols[kernel[".symbol"]]["st_value"]
        fields = _DESCRIPTOR.unpack_from(self.memory, descriptor)
        self._static_shared_bytes, self.scratch_bytes, self._argument_bytes, to_entry = fields[:4]
        self._rsrc2, self._properties = fields[6:8]
        self.entry, self.code_bytes = descriptor + to_entry, symbols[kernel[".name"]]["st_size"]

    def rsrc2(self, geometry: Geometry) -> int:
        granules = -(-(self._static_shared_bytes + geometry.shared_bytes) // _LDS_GRANULE)
        return self._rsrc2 | granules << _LDS_SHIFT

    def user_registers(self) -> list[tuple[str, int]]:
        return [entry for bit, entry in enumerate(_USER_REGISTERS) if self._properties >> bit & 1]

    def arguments(self, parameters: bytes, geometry: Geometry) -> bytes:
        """The kernel's own parameters, and after them the hidden ones."""
        hidden = {"hidden_grid_dims": 3, "hidden_dynamic_lds_size": geometry.shared_bytes}
        for axis, blocks, size in zip("xyz", geometry.grid, geometry.block, strict=True):
            hidden |= {f"hidden_block_count_{axis}": blocks, f"hidden_group_size_{axis}": size}
        data = bytearray(parameters.ljust(self._argument_bytes, b"\0"))
        for argument in self._arguments:
            if (value := hidden.get(argument[".value_kind"])) is not None:
                start, size = argument[".offset"], argument[".size"]
                data[start : start + size] = value.to_bytes(size, "little")
        return bytes(data)

    def dispatch_packet(self, geometry: Geometry) -> bytes:
        threads = (blocks * size for blocks, size in zip(geometry.grid, geometry.block, strict=True))
        shared_bytes = self._static_shared_bytes + geometry.shared_bytes
        return _DISPATCH_PACKET.pack(0, 3, *geometry.block, *threads, self.scratch_bytes, shared_bytes)
