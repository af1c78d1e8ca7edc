"""`portakern quality`."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

from portakern.runtime import errors
from portakern.tools import quality
from portakern.tools.cli import common


def command(
    model: Annotated[str, typer.Argument(help="A Transformers causal language model: its name or folder.")],
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A text file.")],
    tokens: Annotated[int, typer.Option(min=2, help="How many of its first tokens to use.")] = 2048,
    modes: Annotated[
        list[str] | None, typer.Option("--mode", help=f"{', '.join(quality.MODES)}; may be repeated.")
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Compare a model's predictions in each int8 mode with its unquantised ones."""
    chosen = [mode.lower() for mode in modes or quality.MODES]
    if unknown := [mode for mode in chosen if mode not in quality.MODES]:
        raise typer.BadParameter(f"must be one of {', '.join(quality.MODES)}, got {unknown[0]!r}", param_hint="--mode")
    try:
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        raise errors.ToolchainError(
            "quality needs Transformers: install portakern with its `examples` extra."
        ) from None

    device = common.best_device()
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
        ids = torch.tensor(quality.read_tokens(text, lambda part: tokenizer(part, verbose=False).input_ids, tokens))
        if len(ids) < 2:
            raise ValueError(f"{text} must hold at least 2 tokens, got {len(ids)}")
        if getattr(AutoConfig.from_pretrained(model), "quantization_config", None):
            raise ValueError(f"{model} is quantised already: give the float model that it was made from")
        loaded = AutoModelForCausalLM.from_pretrained(model).float().to(device).eval()
    except ValueError as error:
        common.fail(str(error), common.WRONG_USAGE, as_json)
    window = min(getattr(loaded.config, "max_position_embeddings", 1024), 1024)
    measured = quality.measure(loaded, ids.to(device), chosen, window)
    rows = list(track(measured, "modes", len(chosen), console=Console(stderr=True), transient=True))

    if as_json:
        return common.print_json({"model": model, "tokens": len(ids), "modes": [vars(row) for row in rows]})
    title = f"{model} on {len(ids)} tokens; its fp32 perplexity is {rows[0].unquantised_perplexity:.3f}"
    common.print_table(title, ("mode", "perplexity", "KL divergence", "same top token"), map(_cells, rows))


def _cells(row: quality.Quality) -> list[str]:
    change = row.perplexity / row.unquantised_perplexity - 1
    return [
        row.mode,
        f"{row.perplexity:.3f} ({change:+.2%})",
        f"{row.kl_divergence:.5f}",
        f"{row.top_token_agreement:.1%}",
    ]
