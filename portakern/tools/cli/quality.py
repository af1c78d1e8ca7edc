"""`portakern quality`."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import track

from portakern.integrations import transformers as hf
from portakern.runtime import errors
from portakern.tools import quality
from portakern.tools.cli import common

_MODE_HELP = f"{', '.join(quality.MODES)}; for a GGUF file {', '.join(quality.GGUF_MODES)}. May be repeated."


def command(
    model: Annotated[str, typer.Argument(help="A Transformers causal model's name or folder, or a GGUF file.")],
    text: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A text file.")],
    tokens: Annotated[int, typer.Option(min=2, help="How many of its first tokens to use.")] = 2048,
    window: Annotated[int, typer.Option(min=2, help="How many tokens the model sees at once, at most.")] = 1024,
    context: Annotated[int, typer.Option(min=0, help="How many predictions to leave out in each window.")] = 0,
    modes: Annotated[list[str] | None, typer.Option("--mode", help=_MODE_HELP)] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Compare a model's predictions in each int8 mode, or a GGUF file's, with those of its weights in fp32."""
    is_gguf = Path(model).is_file() or (model.lower().endswith(".gguf") and not Path(model).is_dir())
    known = quality.GGUF_MODES if is_gguf else quality.MODES
    chosen = [mode.lower() for mode in modes or known]
    if unknown := [mode for mode in chosen if mode not in known]:
        raise typer.BadParameter(f"must be one of {', '.join(known)}, got {unknown[0]!r}", param_hint="--mode")
    if min(window, tokens) < context + 2:
        raise typer.BadParameter(f"must be at most {min(window, tokens) - 2}, got {context}", param_hint="--context")
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise errors.ToolchainError(
            "quality needs Transformers: install portakern with its `examples` extra."
        ) from None

    device = common.best_device()
    try:
        if is_gguf:
            packed, tokenizer = hf.load_gguf(model, device=device)
        else:
            tokenizer = AutoTokenizer.from_pretrained(model)
        if tokenizer is None:
            raise ValueError(f"{model} has no tokeniser")
        ids = torch.tensor(quality.read_tokens(text, lambda part: tokenizer(part, verbose=False).input_ids, tokens))
        if len(ids) < context + 2:
            raise ValueError(f"{text} must hold at least {context + 2} tokens, got {len(ids)}")
        exact = _in_fp32(model, is_gguf, device)
        window = min(getattr(exact.config, "max_position_embeddings", window), window)
        first = tokenizer.bos_token_id if tokenizer("").input_ids[:1] == [tokenizer.bos_token_id] else None
        if not (windows := quality.windows_of(ids.to(device), window, context, first)):
            raise ValueError(f"--context must be at most {window - 2} for {model}, got {context}")
    except ValueError as error:
        common.fail(str(error), common.WRONG_USAGE, as_json)
    if is_gguf:
        measured = quality.measure_packed(exact, packed, windows, chosen, context)
    else:
        measured = quality.measure(exact, windows, chosen, context)
    rows = list(track(measured, "modes", len(chosen), console=Console(stderr=True), transient=True))

    if as_json:
        return common.print_json({"model": model, "tokens": len(ids), "modes": [vars(row) for row in rows]})
    title = f"{model} on {len(ids)} tokens; its fp32 perplexity is {rows[0].unquantised_perplexity:.3f}"
    common.print_table(title, ("mode", "perplexity", "KL divergence", "same top token"), map(_cells, rows))


def _in_fp32(model: str, is_gguf: bool, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    if is_gguf:
        from portakern.integrations.transformers import gguf_model

        return gguf_model.load(model, device, torch.float32, with_tokenizer=False, packs=False)[0]
    if getattr(AutoConfig.from_pretrained(model), "quantization_config", None):
        raise ValueError(f"{model} is quantised already: give the float model that it was made from")
    return AutoModelForCausalLM.from_pretrained(model).float().to(device).eval()


def _cells(row: quality.Quality) -> list[str]:
    change = row.perplexity / row.unquantised_perplexity - 1
    return [
        row.mode,
        f"{row.perplexity:.3f} ({change:+.2%})",
        f"{row.kl_divergence:.5f}",
        f"{row.top_token_agreement:.1%}",
    ]
