"""`portakern demo`."""

import time
from collections.abc import Callable
from typing import Any

import torch
import typer

from portakern import attention, chunked_inverse, gated_delta_rule, int8_matmul, softmax
from portakern.runtime import dispatch
from portakern.suite.accuracy import Mismatch
from portakern.suite.case import Trial
from portakern.tools.bench import timing
from portakern.tools.cli import common


def _problems(trial: Trial) -> list[tuple[Callable[..., Any], str, list[torch.Tensor], dict[str, Any]]]:
    on_gpu = trial.device.type == "cuda"
    tokens, heads, side = (2048, 16, 4096) if on_gpu else (256, 2, 256)
    qkv = [trial.normal(1, tokens, heads, 128, dtype=torch.bfloat16) for _ in range(3)]
    logits = trial.normal(tokens if on_gpu else 16, 50257, dtype=torch.bfloat16)
    factors = [trial.integers(side, side), trial.integers(side, side), trial.normal(side, dtype=torch.float32)]
    chunks = trial.normal(4, tokens, heads, 64, dtype=torch.float32, scale=0.1)
    decay, beta = trial.normal(2, 1, tokens // 2, heads, dtype=torch.float32).sigmoid()
    recurrent = [*(x[:, : tokens // 2] for x in qkv), decay.log(), beta]
    return [
        (attention, f"T{tokens} H{heads} D128 causal, bf16", qkv, {"causal": True}),
        (softmax, f"{len(logits)} x 50257, bf16", [logits], {}),
        (int8_matmul, f"{side} x {side} x {side}, scaled to bf16", factors, {"out_dtype": torch.bfloat16}),
        (chunked_inverse, f"B4 T{tokens} H{heads} C64, fp32", [chunks], {"layout": "bsnd"}),
        (gated_delta_rule, f"T{tokens // 2} H{heads} D128, bf16", recurrent, {"normalize_qk": True}),
    ]


def _run(
    device: torch.device, op: Callable[..., Any], args: list[torch.Tensor], options: dict[str, Any]
) -> dict[str, Any]:
    start = time.perf_counter()
    op(*args, **options)
    report: dict[str, Any] = {"first_call_s": time.perf_counter() - start}
    trial = Trial(device, 0)
    try:
        result = trial.compare(op, *args, factor=4 if op is chunked_inverse else 2, **options)
    except Mismatch as mismatch:
        return {**report, "passed": False, "message": str(mismatch)}
    took = timing.microseconds(lambda: op(*args, **options), device)
    return {
        **report,
        "passed": True,
        "max_error": trial.largest_error,
        "relative_error": trial.largest_error / result.abs().max().item(),
        "error_share": trial.worst,
        "microseconds": took,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    if not row["passed"]:
        return [row["op"], row["problem"], f"FAILED: {row['message']}"]
    error = f"{row['relative_error']:.1e} ({row['error_share']:.0%} of allowed)"
    return [row["op"], row["problem"], error, f"{row['microseconds']:,.0f} us", f"{row['first_call_s']:.1f} s"]


def command(as_json: common.JsonOption = False) -> None:
    """Run an op of each family on the best device present, and show each one's error and speed."""
    device = common.best_device()
    site = dispatch.site_of(device)
    rows = [
        {"op": op.__name__, "problem": problem, **_run(device, op, args, options)}
        for op, problem, args, options in _problems(Trial(device, 0))
    ]
    if as_json:
        common.print_json({"device": site.device.name, "target": site.target.name, "ops": rows})
    else:
        title = f"{site.device.name}: target {site.target.name}, {site.target.matrix} products"
        common.print_table(title, ("op", "problem", "relative error", "time", "first call"), map(_cells, rows))
        if device.type == "cpu":
            print(
                "torch sees no GPU, so the kernels ran on the host back end, which is for checking and not for speed."
            )
    if not all(row["passed"] for row in rows):
        raise typer.Exit(common.CHECK_FAILED)
