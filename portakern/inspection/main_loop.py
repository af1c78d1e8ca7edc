"""One turn of an AMD kernel's main loop: its instructions, and LLVM's model of their rate."""

from __future__ import annotations

import re
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from portakern.runtime.compilers import hip_clang
from portakern.runtime.targets import Target

if TYPE_CHECKING:
    import networkx

_KINDS = {
    "products": r"v_mfma|v_wmma",
    "vector": r"v_",
    "lds": r"ds_",
    "memory": r"global_(load|store|atomic)|(buffer|flat|scratch)_(load|store|atomic)",
    "waits": r"s_wait|s_barrier",
    "scalar": r"",
}
# A turn leaves none of these out. It does leave out other work that a branch can skip, such as a mask at an edge.
_WORK = re.compile(r"v_mfma|v_wmma|global_load|ds_|s_barrier|v_exp")
_LINE = re.compile(r"^\t(\w.*?)\s*// ([0-9A-F]+):", re.MULTILINE)
_TURNS = 20  # in the model
_MOST_SECONDS = 10  # it needs a fraction of one, but its model of gfx90a can deadlock


@dataclass(frozen=True)
class MainLoop:
    counts: dict[str, int]  # of instructions, by kind
    operations: int  # of its products, for a wave
    modelled_rate: int | None  # operations for each cycle of llvm-mca's model of one wave; never a speed


def describe(listing: str, target: Target) -> MainLoop | None:
    """None if no loop has a matrix instruction."""
    if not (turn := instructions(listing)):
        return None
    kinds = Counter(next(kind for kind, start in _KINDS.items() if re.match(start, line)) for line in turn)
    shapes = re.findall(r"^v_(?:mfma|wmma)_\w+?_(\d+)x(\d+)x(\d+)", "\n".join(turn), re.MULTILINE)
    operations = sum(2 * int(m) * int(n) * int(k) for m, n, k in shapes)
    cycles = _modelled_cycles(turn, target)
    return MainLoop({kind: kinds[kind] for kind in _KINDS}, operations, round(operations / cycles) if cycles else None)


def instructions(listing: str) -> list[str]:
    """In the order in which they run, wherever the compiler put them, and without the branches."""
    import networkx

    code = {int(address, 16): line for line, address in _LINE.findall(listing)}
    if not any(re.match(_KINDS["products"], line) for line in code.values()):
        return []
    flow = networkx.DiGraph()
    for (here, line), following in zip(code.items(), list(code)[1:], strict=False):
        if jump := re.match(r"s_c?branch\w* (\d+)", line):
            flow.add_edge(here, following + 4 * ((int(jump[1]) + 2**15) % 2**16 - 2**15))  # signed, in words
        if not line.startswith(("s_branch", "s_endpgm", "s_setpc")):
            flow.add_edge(here, following)

    turns = [[code[at] for at in _busiest_turn(body, start, ends, code)] for body, start, ends in _loops(flow, flow)]
    products = [sum(bool(re.match(_KINDS["products"], line)) for line in turn) for turn in turns]
    if not any(products):
        return []
    # A loop over jobs holds the loop over steps, and may add its first and last products.
    turn = min((turn for turn, count in zip(turns, products, strict=True) if 2 * count > max(products)), key=len)
    return [line for line in turn if not re.match(r"s_c?branch", line)]


def _loops(flow: networkx.DiGraph, within: Iterable[int]) -> Iterator[tuple[networkx.DiGraph, int, list[int]]]:
    """Each loop's body with no edge back, where it starts, and where it goes back from. `flow` loses those edges."""
    import networkx

    for members in [part for part in networkx.strongly_connected_components(flow.subgraph(within)) if len(part) > 1]:
        start = min((at for at in members if set(flow.pred[at]) - members), default=min(members))
        ends = [at for at in flow.pred[start] if at in members]
        flow.remove_edges_from((end, start) for end in ends)
        yield from _loops(flow, members)
        yield flow.subgraph(members), start, ends


def _busiest_turn(body: networkx.DiGraph, start: int, ends: list[int], code: dict[int, str]) -> list[int]:
    """Of the ways from the start to an end that do the most work, the shortest."""
    import networkx

    best: dict[int, tuple[int, int, int | None]] = {start: (0, 0, None)}  # work, minus the length, the step before
    for at in networkx.topological_sort(body):
        for following in body.succ[at] if at in best else ():
            way = best[at][0] + bool(_WORK.match(code[following])), best[at][1] - 1, at
            best[following] = max(best.get(following, way), way)
    turn = sorted((end for end in ends if end in best), key=best.__getitem__)[-1:]
    while turn and (before := best[turn[-1]][2]) is not None:
        turn.append(before)
    return turn[::-1]


def _modelled_cycles(turn: Sequence[str], target: Target) -> float | None:
    """LLVM gives MFMA its real cost, but WMMA that of any vector instruction."""
    options = ["-mtriple=amdgcn-amd-amdhsa", f"-mcpu={target.name}", f"-iterations={_TURNS}", "-all-views=false"]
    for path in hip_clang.llvm_tools("llvm-mca") if target.wave_size == 64 else ():
        try:
            done = subprocess.run(
                [path, *options, "-summary-view"], input="\n".join(turn), capture_output=True, text=True, check=False,
                timeout=_MOST_SECONDS,
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            return None
        # It goes on past an instruction that it cannot read.
        if "error" not in done.stderr and (total := re.search(r"Total Cycles:\s+(\d+)", done.stdout)):
            return int(total[1]) / _TURNS
    return None
