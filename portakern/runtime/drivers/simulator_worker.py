"""The process that holds tinygrad's simulator, which follows a kernel's pointers and so may crash.

It is run as a script, with the checkout's path, and imports nothing of portakern's. Each request is to prepare or
to launch code; each reply is a status and what goes with it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import struct
import sys
from multiprocessing.connection import Connection
from typing import Any

_ALIGNMENT = 4096
_TTMP12, _ZERO, _LITERAL, _V0, _V128 = 120, 128, 255, 256, 256 + 128  # operands' codes
_SPARE_ACCUMULATOR = 248  # the last eight registers, which the simulator zeroes
_SRC2_SHIFT = 50
_UPPER_LANES = struct.pack("<I", 0xFEDCBA98)  # of the exchange between half-waves
_MOVED_LITERAL = "v_permlanex16's literal moved to a register"
_SHARED_BASE = 235  # as a scalar operand
_S_NOP = struct.pack("<I", 0xBF800000)
_S_MOV_ZERO, _SDST_BITS = 0xBE800180, 0x7F0000  # s_mov_b64, which has one code in all three families
# What follows s_getpc_b64 in the address of a global: on RDNA 4 a sign extension, and then an addition to each half.
_ADDS_OFFSET = re.compile(rb"(?:.\x0f.\xbe)?.\xff.\x80(....).\xff.\x82(....)", re.DOTALL)
# The simulator has no caches and no priorities, and lacks the instructions that control them.
_NO_EFFECT = re.compile(r"buffer_(gl[01]_inv|inv|wbl2)|global_(inv|wb|wbinv)|s_setprio")
_MAY_REACH_SCRATCH = re.compile(r"(scratch|flat|buffer)_(load|store|atomic)")
_UNDECODED = {struct.pack("<Q", 0xE0AC0000): "buffer_gl0_inv", struct.pack("<Q", 0xE0B00000): "buffer_gl1_inv"}


class Memory:
    def __init__(self, data: bytes) -> None:
        self._buffer, self._size = ctypes.create_string_buffer(len(data) + 2 * _ALIGNMENT), len(data)
        self.address = ctypes.addressof(self._buffer) + -ctypes.addressof(self._buffer) % _ALIGNMENT
        ctypes.memmove(self.address, data, len(data))

    def read(self) -> bytes:
        return ctypes.string_at(self.address, self._size)


def _misreading(instruction: Any, name: str, family: str) -> str | None:
    """What the simulator takes for another instruction here, so that it would give a wrong result with no error."""
    kind = type(instruction).__name__
    if getattr(getattr(instruction, "ssrc0", None), "offset", None) == _SHARED_BASE:
        return "src_shared_base, for flat addresses of LDS"
    if family == "rdna4" and "atomic" in name and getattr(instruction, "th", 0) & 1:
        return "a returned value"
    if "permlane" in name and _LITERAL in (instruction.src1.offset, instruction.src2.offset):
        return "a literal"
    if family != "cdna":
        return "a constant accumulator" if "wmma" in name and instruction.src2.offset < _V0 else None
    if name.startswith("flat_"):  # it adds s[0:1] to the address
        return "a flat address"
    if name.startswith(("ds_write", "v_mfma", "global_atomic")) and getattr(instruction, "acc", False):
        return "operands in accumulation registers"
    if "SDWA" in kind and any(getattr(instruction, f"src{n}_{sign}", False) for n in "01" for sign in ("neg", "abs")):
        return "SDWA's sign modifiers"
    if kind.removesuffix("_LIT") in ("VOP1", "VOP2", "VOPC"):  # only RDNA means a register's upper half by these
        for field, role in (("vdst", "d"), ("src0", "s0"), ("vsrc1", "s1")):
            register = getattr(instruction, field, None)
            if register is not None and instruction.canonical_op_bits[role] == 16 and register.offset >= _V128:
                return "registers from v128 up"
    return None


def _prepare(emu: Any, request: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Returns the code as the simulator can run it, with the addresses to fill in; and what had to change."""
    code, family, changes, addresses = bytearray(request["code"]), request["family"], set(), []
    at, may_reach_scratch = request["entry"], False
    while at < request["entry"] + request["code_bytes"]:
        data = bytes(code[at : at + 16]).ljust(16, b"\0")
        if family == "rdna3" and data[:8] in _UNDECODED:
            name, length = _UNDECODED[data[:8]], 8
        else:
            try:
                instruction = emu.decode_inst(data, family)
                name, length = getattr(instruction, "op_name", "").lower(), instruction.size()
            except ValueError as error:
                raise NotImplementedError(f"the simulator cannot decode an instruction: {error}") from None
            if "wmma" in name and instruction.src2.offset == _ZERO and request["registers"] <= _SPARE_ACCUMULATOR:
                code[at : at + 8] = _with_src2(data, _V0 + _SPARE_ACCUMULATOR - _ZERO)
                changes.add("v_wmma's constant 0 replaced by zeroed registers")
            elif "permlanex16" in name and instruction.src2.offset == _LITERAL and data[8:12] == _UPPER_LANES:
                code[at : at + length] = _with_src2(data, _TTMP12 - _LITERAL) + _S_NOP
                changes.add(_MOVED_LITERAL)
            elif form := _misreading(instruction, name, family):
                raise NotImplementedError(f"the simulator lacks {name} with {form}")
        if name == "s_getpc_b64" and (adds := _ADDS_OFFSET.match(request["code"], at + length)):
            struct.pack_into("<I", code, at, _S_MOV_ZERO | struct.unpack_from("<I", data)[0] & _SDST_BITS)
            addresses.append((adds.start(1), adds.start(2), at + length + struct.unpack("<q", adds[1] + adds[2])[0]))
            changes.add("s_getpc_b64 replaced by constants")
        if _NO_EFFECT.fullmatch(name):
            code[at : at + length] = _S_NOP * (length // len(_S_NOP))
            changes.add(f"{name} replaced by s_nop")
        may_reach_scratch |= bool(_MAY_REACH_SCRATCH.match(name))
        at += length
    entry = request["entry"]
    if _MOVED_LITERAL in changes:  # it starts beyond the image, with s_mov_b32 and a branch to its own start
        code += bytes(-len(code) % 4) + struct.pack("<I", 0xBE800000 | _TTMP12 << 16 | _LITERAL) + _UPPER_LANES
        if (words := (entry - len(code)) // 4 - 1) < -(2**15):
            raise NotImplementedError("the simulator lacks v_permlanex16_b32 with a literal, in so large a kernel")
        entry, code = len(code) - 8, code + struct.pack("<hH", words, 0xBFA0)
    prepared = {"code": bytes(code), "entry": entry, "addresses": addresses, "may_reach_scratch": may_reach_scratch}
    return prepared, changes


def _with_src2(instruction: bytes, step: int) -> bytes:
    return (int.from_bytes(instruction[:8], "little") + (step << _SRC2_SHIFT)).to_bytes(8, "little")


def _launch(emu: Any, request: dict[str, Any]) -> bytes:
    """Returns the tensors' memory afterwards."""
    code, tensors, packet, arguments = (Memory(request[part]) for part in ("code", "tensors", "packet", "arguments"))
    for word in request["address_words"]:
        ctypes.c_uint64.from_address(arguments.address + 8 * word).value += tensors.address
    for low, high, offset in request["addresses"]:
        for place, shift in ((low, 0), (high, 32)):
            ctypes.c_uint32.from_address(code.address + place).value = code.address + offset >> shift
    addresses = {"packet": packet.address, "arguments": arguments.address}
    registers = [
        addresses.get(name, 0) >> 32 * n & 0xFFFFFFFF for name, count in request["user_registers"] for n in range(count)
    ]
    entry, size, family = code.address + request["entry"], request["code_bytes"], request["family"]
    try:
        emu.run_asm(
            *(entry, size, *request["grid"], *request["block"], arguments.address),
            rsrc2=request["rsrc2"],
            scratch_size=request["scratch_bytes"],
            arch=family,
            user_data=registers,
        )
    except RuntimeError as error:
        if lacking := re.search(r"Failed to compile <?(\w+)", str(error)):
            raise NotImplementedError(f"the simulator lacks {lacking[1].lower()}") from None
        raise
    return tensors.read()


def _keep_subnormals(emu: Any) -> None:
    """As HIP's kernels ask the GPU to. The simulator would flush fp32's, and do fp16 in software that lacks them."""
    emu._MXCSRContext = contextlib.nullcontext
    renderer = emu.Device["CPU"].renderer
    renderer.supported_dtypes = (renderer.supported_dtypes() | {emu.dtypes.half}).copy


def main() -> None:
    requests, replies = Connection(os.dup(0), writable=False), Connection(os.dup(1), readable=False)
    os.dup2(2, 1)  # whatever the simulator prints must not get among the replies
    sys.path[0] = sys.argv[1]
    try:
        from test.mockgpu.amd import emu

        _keep_subnormals(emu)
        # It compiles each instruction as it meets it, so a broken compiler would look like a missing instruction.
        end = Memory(struct.pack("<I", 0xBFB00000))  # s_endpgm
        emu.run_asm(end.address, 4, 1, 1, 1, 1, 1, 1, 0, arch="rdna3", user_data=[0])
    except Exception as error:
        replies.send(("failed", f"{type(error).__name__}: {error}"))
        return
    replies.send(("done", None))
    while True:
        try:
            task, request = requests.recv()
        except EOFError:
            return
        try:
            replies.send(("done", {"prepare": _prepare, "launch": _launch}[task](emu, request)))
        except NotImplementedError as error:
            replies.send(("unsupported", str(error)))
        except Exception as error:
            replies.send(("failed", f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    main()
