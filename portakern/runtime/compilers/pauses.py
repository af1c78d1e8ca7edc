"""Turns each call to pk_pause in a kernel's LLVM text into a jump out and a way back in.

backends/opencl/software_waves.h says why, and holds the other half.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable

_ENTRY = re.compile(r"^(define [^\n]*@pk_entry\([^\n]*\{\n)(.*?)^\}", re.M | re.S)
_PAUSE = re.compile(r"^.* call .*@pk_pause\(i32 (?:noundef )?([^)]+)\).*\n", re.M)
_SPLIT = "  br label %pk.resume.{0}\npk.resume.{0}:\n"
_SPLIT_PAUSE = re.compile(_PAUSE.pattern + r"  br label %pk\.resume\.(\d+)\n", re.M)
_ALLOCA = re.compile(r"^.* = alloca .*\n", re.M)
_FOR_GOOD = 2  # pk::opencl::Pause

# The turns are pk::opencl::Turn's: 1 to go on, and 2 to finish.
_TURNS = """\
  %pk.place = alloca i32
  %pk.reason = alloca i32
  %pk.turn = alloca i32
  store i32 0, ptr %pk.place
  store i32 1, ptr %pk.turn
  br label %pk.round
pk.round:
  %pk.this_turn = load i32, ptr %pk.turn
  %pk.goes_on = icmp eq i32 %pk.this_turn, 1
  br i1 %pk.goes_on, label %pk.resume, label %pk.paused
pk.resume:
  %pk.where = load i32, ptr %pk.place
  switch i32 %pk.where, label %pk.start [ {places} ]
pk.start:
{body}
pk.paused:
  %pk.why = load i32, ptr %pk.reason
  %pk.next = call spir_func i32 @pk_next_turn(i32 %pk.why)
  store i32 %pk.next, ptr %pk.turn
  %pk.finished = icmp eq i32 %pk.next, 2
  br i1 %pk.finished, label %pk.finish, label %pk.round
pk.finish:
  ret void
"""


def lower(module: str, run_passes: Callable[[str, str], str]) -> str:
    """`run_passes(passes, module)` is LLVM's opt. The module must have no lifetime markers."""
    if _PAUSE.search(_ENTRY.sub("", module)):
        raise NotImplementedError("this OpenCL device cannot synchronise in a function that is not inlined")
    # A jump back in skips the definitions of values, so each one that outlives its block must be in memory.
    # The first pass removes the phis, which name the blocks that are about to be split.
    module = run_passes("instnamer,reg2mem", module)
    numbers = itertools.count(1)
    module = _PAUSE.sub(lambda call: call[0] + _SPLIT.format(next(numbers)), module)
    module = _ENTRY.sub(lambda entry: entry[1] + _take_turns(entry[2]) + "}", run_passes("reg2mem", module))
    # The jumps give some loops a second way in, which OpenCL drivers need not accept.
    return run_passes("always-inline,function(lower-switch,fix-irreducible)", module)


def _take_turns(body: str) -> str:
    label, _, body = body.partition("\n")
    places = " ".join(f"i32 {place}, label %pk.resume.{place}" for _, place in _SPLIT_PAUSE.findall(body))
    pause = "  store i32 {}, ptr %pk.reason\n  br label %pk.paused\n".format
    body = _SPLIT_PAUSE.sub(lambda call: f"  store i32 {call[2]}, ptr %pk.place\n" + pause(call[1]), body)
    body = body.replace("  ret void\n", pause(_FOR_GOOD))
    return f"{label}\n" + "".join(_ALLOCA.findall(body)) + _TURNS.format(places=places, body=_ALLOCA.sub("", body))
