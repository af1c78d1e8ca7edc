"""Builds the main kernels for AMD's targets, and rewrites the table of their figures in docs/tuning.md."""

from collections.abc import Iterator
from pathlib import Path

from portakern import inspection, ops
from portakern.runtime import files, targets

PAGE = Path(__file__).resolve().parents[1] / "docs" / "tuning.md"
START, END = "<!-- amd figures: start -->", "<!-- amd figures: end -->"
TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
KERNELS = {
    "forward": ("attention", "bf16 D=128"),
    "backward": ("attention", "backward bf16 D=128"),
    "int8": ("int8", "scaled bf16"),
    "experts": ("int8", "experts"),
    "Q4_K": ("int8", "Q4_K, M=64"),
}
KINDS = {"vector": "Vector", "lds": "LDS", "memory": "Memory", "waits": "Waits", "scalar": "Scalar"}


def lines() -> Iterator[str]:
    columns = ["Target", "Kernel", "Registers", "KiB of LDS", "Waves", "Products", *KINDS.values(), "Modelled rate"]
    yield from (f"| {' | '.join(columns)} |", "|---" * len(columns) + "|")
    compilers: dict[str, dict[str, None]] = {}
    for name in TARGETS:
        for label, (op, example) in KERNELS.items():
            report = inspection.inspect_kernel(ops.FAMILIES[op].examples[example].kernel_for(targets.find(name)), name)
            if report.problems or not (report.main_loop and report.occupancy):
                raise SystemExit(f"{label} on {name}: {report.problems or 'no main loop'}")
            counts, rate = report.main_loop.counts, report.main_loop.modelled_rate
            room = [report.registers, f"{report.shared_bytes / targets.KIB:g}", f"{report.occupancy.waves_per_simd:g}"]
            shares = [f"{counts[kind] / counts['products']:.2f}" for kind in KINDS]
            yield f"| {' | '.join(map(str, [name, label, *room, counts['products'], *shares, rate or '-']))} |"
            compilers.setdefault(report.compiler, {})[name] = None
    yield ""
    yield " ".join(f"Built by {compiler}: {', '.join(names)}." for compiler, names in compilers.items())


if __name__ == "__main__":
    before, rest = PAGE.read_text(encoding="utf-8").split(START)
    files.write(PAGE, "\n\n".join([before + START, "\n".join(lines()), END + rest.split(END)[1]]))
