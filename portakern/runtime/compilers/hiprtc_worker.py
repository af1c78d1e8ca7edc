"""One call of hipRTC, as a program. It imports only the standard library, so that it starts quickly.

Usage: hiprtc_worker.py COMGR HIPRTC SOURCE OUTPUT [OPTION]...
The binary goes to OUTPUT, the diagnostics to stderr, and the architectures that comgr knows to stdout.
"""

import ctypes
import os
import sys

REFUSED = 3  # the exit status for a source with errors


def _architectures(comgr: ctypes.CDLL) -> set[str]:
    count, name, names = ctypes.c_size_t(), ctypes.c_char_p(), set()
    comgr.amd_comgr_get_isa_count(ctypes.byref(count))
    for index in range(count.value):
        comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
        names.add((name.value or b"").decode().partition("--")[2].partition(":")[0])  # amdgcn-amd-amdhsa--gfx942
    return names


def _fetch(hiprtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    hiprtc[f"hiprtcGet{what}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value + 1)
    hiprtc[f"hiprtcGet{what}"](program, buffer)
    return buffer.raw[: size.value]


def main(comgr_path: str, hiprtc_path: str, source: str, output: str, *options: str) -> int:
    try:
        comgr, hiprtc = ctypes.CDLL(comgr_path), ctypes.CDLL(hiprtc_path)  # hipRTC asks for comgr by name alone
    except OSError as error:
        print(error, file=sys.stderr)
        return 1
    print(*sorted(_architectures(comgr)), flush=True)
    with open(source, "rb") as text:
        program, code = ctypes.c_void_p(), text.read()
    if hiprtc.hiprtcCreateProgram(ctypes.byref(program), code, b"kernel.cpp", 0, None, None):
        print("hiprtcCreateProgram failed", file=sys.stderr)
        return 1
    status = hiprtc.hiprtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    )
    sys.stderr.buffer.write(_fetch(hiprtc, program, "ProgramLog").rstrip(b"\0"))
    if status:
        return REFUSED
    with open(output, "wb") as file:
        file.write(_fetch(hiprtc, program, "Code"))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
