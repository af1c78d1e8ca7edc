"""How each op may be split over a mesh. sharding.py explains the letters."""

from __future__ import annotations

import string
from typing import Any

import torch

from portakern.distributed.seeds import seed_of_part
from portakern.distributed.sharding import Arguments, Layout, Split, rule


def _rows(count: int) -> str:
    """Letters for dimensions that are all independent."""
    return string.ascii_uppercase[: max(count, 0)]


@rule("attention", "attention_backward")
def _attention(given: Arguments) -> Layout:
    b = "b" if given["cu_seqlens_q"] is None else "."  # a packed batch is split by heads alone
    by_token, by_head, mask = f"{b}.h.", f"{b}h.", f"{b}h.."
    cache = by_token if given["block_table"] is None else "..h."
    names = {"q": by_token, "k": cache, "v": cache, "mask": mask, "sinks": "h", "alibi_slopes": f"{b}h"}
    names |= dict.fromkeys(("k_scale", "v_scale"), cache[:-1]) if "k_scale" in given else {}
    names |= {"kv_lens": b, "block_table": f"{b}.", "key_spans": f"{b}.."}
    if "out_gradient" not in given:
        return Layout(names, (by_token, by_head, by_head), _with_own_seed)
    names |= dict.fromkeys(("out", "out_gradient"), by_token) | dict.fromkeys(
        ("lse", "residual", "lse_gradient"), by_head
    )
    return Layout(names, (by_token, cache, cache, mask, "h"), _with_own_seed)


def _with_own_seed(op: Any, parts: Arguments, split: Split) -> Any:
    """Replicas must drop the same weights, and different parts different ones, however each process was seeded."""
    if parts["seed"] is not None:
        part = split.part_number("b") * split.mesh.size() + split.part_number("h")
        parts = parts | {"seed": seed_of_part(split.of_first_device(parts["seed"]), part)}
    return op(*parts.values())


@rule("merge_attention", "merge_attention_backward")
def _merge(given: Arguments) -> Layout:
    out, lse = ("bth.", "bht") if given["outs"].dim() == 5 else ("th.", "ht")
    return Layout({"outs": out, "lses": lse, "out_gradient": out, "lse_gradient": lse}, (out, lse))


@rule("rope")
def _rope(given: Arguments) -> Layout:
    t = "." if given["positions"] is None else "t"
    return Layout({"x": f"b{t}h.", "positions": f"b{t}"}, [f"b{t}h."])


def _softmax_rows(x: torch.Tensor, dim: int, causal: bool) -> str:
    whole = {dim % max(x.dim(), 1), *((x.dim() - 2, x.dim() - 1) if causal else ())}
    return "".join("." if n in whole else letter for n, letter in enumerate(_rows(x.dim())))


@rule("softmax", "softmax_backward")
def _softmax(given: Arguments) -> Layout:
    rows = _softmax_rows(given["x" if "x" in given else "y"], given["dim"], given["causal"])
    return Layout(dict.fromkeys(("x", "mask", "y", "dy"), rows), [rows])


@rule("softmax_mask_backward")
def _softmax_mask(given: Arguments) -> Layout:
    def run(op: Any, parts: Arguments, split: Split) -> Any:
        sizes = zip(parts["shape"][::-1], parts["y"].shape[::-1], strict=False)
        return op(*(parts | {"shape": [1 if whole == 1 else own for whole, own in sizes][::-1]}).values())

    rows = _softmax_rows(given["y"], given["dim"], False)
    return Layout({"y": rows, "dy": rows}, [rows], run)


@rule("cross_entropy")
def _loss(given: Arguments) -> Layout:
    def reduced(op: Any, parts: Arguments, split: Split) -> Any:
        total, count, statistics = op(*(parts | {"reduction": "sum"}).values())
        total, count = split.summed(torch.stack([total, count]))
        return total / count if given["reduction"] == "mean" else total.clone(), count.clone(), statistics

    names = {"logits": "n.", "target": "n"}
    return (
        Layout(names, ("n", "n", "n.")) if given["reduction"] == "none" else Layout(names, (None, None, "n."), reduced)
    )


@rule("cross_entropy_backward")
def _loss_gradient(given: Arguments) -> Layout:
    return Layout({"logits": "n.", "target": "n", "statistics": "n.", "upstream": "n"}, ["n."])


_HEAD = {"x": "n.", "target": "n", "upstream": "n"}  # the weight and the bias are needed whole


def _head_gradients(given: Arguments) -> list[str | None]:
    return [names if wants else None for names, wants in zip(("n.", "..", "."), given["wanted"], strict=True)]


@rule("linear_cross_entropy")
def _linear_loss(given: Arguments) -> Layout:
    def reduced(op: Any, parts: Arguments, split: Split) -> Any:
        total, count, *gradients = op(*(parts | {"reduction": "sum"}).values())
        total, count = split.summed(torch.stack([total, count]))
        if given["reduction"] == "sum":
            return total.clone(), count.clone(), *gradients
        for gradient in gradients:
            torch.ops.portakern.scale_gradient(gradient, 1 / count.clamp(min=1))
        return total / count, count.clone(), *gradients

    if given["reduction"] == "none":
        return Layout(_HEAD, ("n", "n", *_head_gradients(given)))
    return Layout(_HEAD, (None, None, *_head_gradients(given)), reduced)


@rule("linear_cross_entropy_backward")
def _linear_loss_gradient(given: Arguments) -> Layout:
    return Layout(_HEAD, _head_gradients(given))


@rule("scaled_gradient")
def _scaled_gradient(given: Arguments) -> Layout:
    rows = "n."[: given["gradient"].dim()]
    return Layout({"gradient": rows, "upstream": "n"}, [rows])


@rule("chunked_inverse", "chunked_inverse_backward")
def _inverse(given: Arguments) -> Layout:
    chunks = "b.h." if given["layout"] == "bsnd" else _rows(given["a" if "a" in given else "x"].dim() - 2) + ".."
    return Layout(dict.fromkeys(("a", "x", "gradient"), chunks), [chunks])


@rule("gated_delta_rule", "gated_delta_rule_backward")
def _delta_rule(given: Arguments) -> Layout:
    b = "b" if given["cu_seqlens"] is None else "."  # a packed batch is split by heads alone
    by_token, gate, state = f"{b}.h.", f"{b}.h", f"{b}h.."
    names = {"v": by_token, "q": by_token, "k": by_token, "g": gate, "beta": gate, "initial_state": state}
    if "out_gradient" not in given:
        return Layout(names, (by_token, state if given["return_state"] else None))
    results = [None if given[name] is None else names[name] for name in ("q", "k", "v", "g", "beta", "initial_state")]
    return Layout(names | {"out_gradient": by_token, "state_gradient": state}, results)


# The weights come first, so that where activations are split on the same mesh dimension, those are what moves.
_WEIGHT = {"values": "n.", "scales": "n."}


@rule("int8_matmul")
def _int8_matmul(given: Arguments) -> Layout:
    a, scale_a, scale_b = given["a"], given["scale_a"], given["scale_b"]
    rows = _rows(a.dim() - 1)
    if scale_a is not None and scale_a.numel() != 1 and scale_a.dim() < len(rows):  # one run over several dimensions
        rows = "." * len(rows)
    names = {"b": "n.", "a": rows + ".", "bias": "n"}
    names["scale_a"] = rows + "." if scale_a is not None and scale_a.dim() == a.dim() else rows
    names["scale_b"] = "n." if scale_b is not None and scale_b.shape[-1:] == (1,) else "n"
    return Layout(names, [rows + "n"])


@rule("int8_linear")
def _int8_linear(given: Arguments) -> Layout:
    rows = _rows(given["x"].dim() - 1)
    return Layout(_WEIGHT | {"x": rows + ".", "bias": "n"}, [rows + "n"])


@rule("grouped_linear")
def _grouped_linear(given: Arguments) -> Layout:
    return Layout(_WEIGHT | {"x": "..", "bias": "n"}, [".n"])  # offsets count all the rows


@rule("int8_gradient")
def _int8_gradient(given: Arguments) -> Layout:
    rows = _rows(given["upstream"].dim() - 1) if given["offsets"] is None else "."
    return Layout(_WEIGHT | {"upstream": rows + "n"}, [rows + "."])


@rule("quantize")
def _quantize(given: Arguments) -> Layout:
    return Layout({"w": "n."}, ("n.", "n."))


@rule("dequantize")
def _dequantize(given: Arguments) -> Layout:
    return Layout(_WEIGHT, ["n."])
