"""Prints the manual's table of the gated delta rule's largest errors, beside FLA's."""

import torch
from figures import markdown
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch.nn.functional import normalize

import portakern as pk
from portakern.tools.bench.gated_delta import inputs

torch.manual_seed(0)
q, k, v, g, beta = inputs(torch.accelerator.current_accelerator(), B=1, T=512, H=16, D=128, dtype=torch.bfloat16)
alike = normalize(k[:, :1] + k / 20, dim=-1)


def errors(k: torch.Tensor, g: torch.Tensor) -> list[str]:
    truth = pk.reference.gated_delta_rule(*(x.double() for x in (q, k, v, g, beta)))
    outs = pk.gated_delta_rule(q, k, v, g, beta), chunk_gated_delta_rule(q, k, v, g=g, beta=beta)[0]
    return [f"{(out - truth).abs().max():.4f}" for out in outs]


kinds = {"random": (k, g), "nearly equal keys": (alike, g), "nearly equal keys, no decay": (alike, 0 * g)}
print(markdown(["Inputs", "Ours", "FLA's"], ([name, *errors(*given)] for name, given in kinds.items())), end="")
