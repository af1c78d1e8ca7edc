"""Rewrites the manual's tables of speeds, and its plots, from reports of `portakern bench --save`.

A comment above a table says what goes in it. Names are the benchmark's tables; one that the reports lack a row of
stays as it is, and so does a plot.

    <!-- times: name; name -->     each shape's time and rate, and its ratio to each peer
    <!-- ratios: name; name -->    a row for each name, with each shape's ratio to its first peer
    <!-- sweep -->                 the random shapes of the reports that follow --sweep
    <!-- types -->                 the two columns of speeds in the table of GGUF types
    <!-- printed: name -->         the file name.md that follows --printed, which ci/name.py prints

A link such as [1.07x](docs/performance.md "table, beside peer") gets that table's mean ratio. "table: start" takes only
the shapes that start so.
"""

import argparse
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from portakern.runtime import files
from portakern.tools import bench
from portakern.tools.bench import plot, sweep
from portakern.tools.bench.measure import Result

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARKED = re.compile(r"^(<!-- (times|ratios|sweep|types|printed):? ?(.*?) ?-->\n\n)((?:\|.*\n)*)", re.M)
TIMES = "\N{MULTIPLICATION SIGN}"
LINKED = re.compile(rf'\[[\d.]+{TIMES}\](\(\S+ "([^"]+), beside ([^"]+)"\))')
HEADLINES = (
    ("Llama 3 8B generation: compiled", "SDPA"),
    ("Llama 3 8B generation: eager", "SDPA"),
    ("Llama 3 8B prefill, int8 layers", "compiled"),
    ("GPT-2 124M training step", "compiled"),
    *((f"attention {way}", peer) for way in ("forward", "backward") for peer in ("cuDNN", "FA-4")),
    ("decode", "cuDNN"),
    ("softmax", "torch"),
    ("linear cross-entropy, forward and backward", "torch"),
    ("int8_linear, rotated rows", "bf16 linear"),
    ("Q4_K", "bf16 linear"),
    ("gated delta rule: forward", "FLA"),
    ("inverse, C <= 64", "FLA"),
)
UNLIKE_ROWS = ("host time", "Llama 3 8B generation")  # tables whose mean would say nothing
Tables = dict[str, list[Result]]


def read(paths: Iterable[Path], is_sweep: bool = False) -> tuple[Tables, str]:
    """The rows by table, and the GPU. A later report's row replaces an earlier one's."""
    rows, gpus = {}, set()
    for path in paths:
        report = json.loads(path.read_bytes())
        gpus.add(report["device"]["name"])
        for row in report["rows"]:
            result = Result(**{name: value for name, value in row.items() if name != "kernels"})
            if result.wrong:
                raise SystemExit(f"{path}: {result.table}, {result.shape} was wrong: {result.wrong}")
            rows[result.table, result.shape] = result
    if len(gpus) > 1:
        raise SystemExit(f"the reports are from different GPUs: {', '.join(sorted(gpus))}")
    partial = {row.table for own in bench.ROWS.values() for row in own if (row.table, row.shape) not in rows}
    tables: Tables = {}
    for result in rows.values():
        if not result.skipped and (is_sweep or result.table not in partial):
            tables.setdefault(result.table, []).append(result)
    return tables, "".join(gpus)


def speedups(tables: Tables, name: str, peer: str) -> list[float]:
    table, _, start = name.partition(": ")
    return [x.speedups[peer] for x in tables.get(table, ()) if x.shape.startswith(start) and peer in x.speedups]


def markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (head, ["---"] * len(head), *rows))


def mean(ratios: Iterable[float]) -> str:
    return f"**{statistics.geometric_mean(ratios):.2f}**"


def times(tables: Tables, names: Sequence[str]) -> str:
    results = [result for name in names for result in tables[name]]
    peers = list(dict.fromkeys(peer for result in results for peer in result.speedups))

    def with_peak(figure: str, result: Result, side: str) -> str:
        return figure + (f", {result.peak_bytes[side] / 2**30:.2f} GiB" if side in result.peak_bytes else "")

    def cells(result: Result) -> list[str]:
        label = result.shape if len(names) == 1 else f"{result.table}: {result.shape}"
        ratios = (with_peak(f"{result.speedups[x]:.2f}", result, x) if x in result.speedups else "" for x in peers)
        return [label, f"{result.microseconds:,.1f}", with_peak(result.rate, result, "portakern"), *ratios]

    rows = [cells(result) for result in results]
    is_one_job = len(names) == 1 and names[0] not in UNLIKE_ROWS
    if is_one_job and len(results) > 1 and all(list(result.speedups) == peers for result in results):
        rows.append(["mean", "", "", *(mean(result.speedups[peer] for result in results) for peer in peers)])
    title = names[0] if len(names) == 1 else "call"
    rows.insert(0, [title, "µs", "rate", *(f"{TIMES} {peer}" for peer in peers)])
    if not any(result.rate for result in results):
        rows = [row[:2] + row[3:] for row in rows]
    return markdown(rows[0], rows[1:])


def ratios(tables: Tables, names: Sequence[str]) -> str:
    peer = next(iter(tables[names[0]][0].speedups))
    found = {name: [result.speedups[peer] for result in tables[name]] for name in names}
    rows = ([name, *(f"{x:.2f}" for x in own), mean(own)] for name, own in found.items())
    return markdown([f"{TIMES} {peer}", *(result.shape for result in tables[names[0]]), "mean"], rows)


def swept(tables: Tables, old: str) -> str:
    def cells(name: str, results: list[Result]) -> list[str]:
        ranked = sweep.against_best_peers(results)
        (lowest, peer, worst), all_ratios = ranked[0], [ratio for ratio, *_ in ranked]
        return [name, str(len(ranked)), mean(all_ratios), f"{lowest:.2f}", f"{worst.shape}, beside {peer}"]

    earlier = ([cell.strip() for cell in line.split("|")[1:-1]] for line in old.splitlines()[2:])
    rows = [*(cells(*table) for table in sorted(tables.items())), *(row for row in earlier if row[0] not in tables)]
    return markdown(["call", "shapes", "mean", "lowest", "where"], rows)


def types(tables: Tables, old: str) -> str:
    def with_speeds(row: re.Match[str]) -> str:
        by_rows = {result.shape.split()[0]: result.speedups["bf16 linear"] for result in tables[row[2]]}
        return f"{row[1]}{by_rows['M1']:.2f} | {by_rows['M512']:.2f} |"

    return re.sub(r"^(\| (\w+) \| [\d.]+ \| )[\d.]+ \| [\d.]+ \|", with_speeds, old, flags=re.M)


def draw_headlines(tables: Tables, gpu: str) -> None:
    found = {f"{name} / {peer}": own for name, peer in HEADLINES if (own := speedups(tables, name, peer))}
    figure = plot.new_figure()
    figure.set_size_inches(9, 0.33 * len(found) + 0.6)
    axes, means = figure.subplots(), [statistics.geometric_mean(own) for own in found.values()]
    axes.barh(list(found), means, 0.6, color="#9ec3e6", label="geometric mean")
    dots = [(ratio, place) for place, own in enumerate(found.values()) for ratio in own]
    axes.scatter(*zip(*dots, strict=True), s=18, color="#12355b", label="one shape", zorder=2)
    for place, value in enumerate(means):
        axes.text(0.04, place, f"{value:.2f}", verticalalignment="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"times the peer's speed, on an {gpu}")
    axes.legend(frameon=False)
    figure.savefig(DOCS / "speed.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--sweep", nargs="*", type=Path, default=[])
    parser.add_argument("--printed", nargs="*", type=Path, default=[])
    given = parser.parse_args()
    printed = {path.stem: path.read_text() for path in given.printed}
    (tables, gpu), (sweeps, _) = read(given.reports), read(given.sweep, is_sweep=True)

    def rewritten(marked: re.Match[str]) -> str:
        comment, kind, names, old = marked[1], marked[2], marked[3].split("; "), marked[4]
        try:
            if kind == "sweep":
                return comment + swept(sweeps, old)
            if kind == "printed":
                return comment + printed[names[0]]
            if kind == "types":
                return comment + types(tables, old)
            return comment + (times if kind == "times" else ratios)(tables, names)
        except KeyError as lacking:
            print(f"the reports lack some of {lacking}, so its table stays")
            return marked[0]

    def relinked(link: re.Match[str]) -> str:
        found = speedups(tables, link[2], link[3])
        return f"[{statistics.geometric_mean(found):.2f}{TIMES}]{link[1]}" if found else link[0]

    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        if (text := LINKED.sub(relinked, MARKED.sub(rewritten, old := page.read_text()))) != old:
            files.write(page, text)
    if all(name.partition(": ")[0] in tables for name, _ in HEADLINES):
        draw_headlines(tables, gpu)
    if widths := tables.get("softmax of 256 MiB, by width"):
        plot.save(plot.new_figure(), widths, gpu, DOCS / "softmax-widths.png")


if __name__ == "__main__":
    main()
