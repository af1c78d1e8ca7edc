"""Measures rows past one another's errors, and writes the report of `portakern bench --save`."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from portakern.runtime import dispatch, files
from portakern.tools import provenance
from portakern.tools.bench import measure

FORMAT, VERSION = "portakern-bench", 1


def measure_all(rows: Iterable[measure.Row], device: torch.device) -> list[measure.Result]:
    dispatch.site_of(device)  # a GPU that fails its self-test would fail every row alike
    return [_measure(row, device) for row in rows]


def _measure(row: measure.Row, device: torch.device) -> measure.Result:
    """One row's error is a finding, and the others are still worth timing."""
    try:
        return measure.measure(row, device)
    except NotImplementedError as lack:
        return measure.Result(row.table, row.shape, skipped=str(lack))
    except RuntimeError as error:
        return measure.Result(row.table, row.shape, wrong=f"{type(error).__name__}: {error}")


def measure_into(path: Path, rows: Iterable[measure.Row], device: torch.device) -> list[measure.Result]:
    """The file is written before each row, so that it names the one that ends the process, if one does."""
    report: dict[str, Any] = {
        "format": FORMAT, "version": VERSION, "unfinished": "the self-test", "error": None,
        "machine": provenance.machine(), "versions": provenance.versions(), "device": None, "rows": [], "kernels": [],
    }  # fmt: skip

    def write(**fields: Any) -> None:
        report.update(fields)
        files.write(path, json.dumps(provenance.without_paths(report), indent=1) + "\n")

    results = []
    write()
    try:
        report["device"] = provenance.device(dispatch.site_of(device))
        for row in rows:
            write(unfinished=f"{row.table}: {row.shape}")
            with provenance.noting_kernels() as kernels:
                results.append(_measure(row, device))
            report["rows"].append({**vars(results[-1]), "kernels": provenance.numbers_in(report["kernels"], kernels)})
    except Exception as error:
        write(error=f"{type(error).__name__}: {error}")
        raise
    write(unfinished=None, means=measure.mean_speedups(results))
    return results
