"""The gated delta rule's cases."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.nn.functional import logsigmoid, normalize

from portakern import reference
from portakern.ops import checks
from portakern.ops.checks import FLOATS
from portakern.ops.delta_rule import gated_delta_rule
from portakern.suite.accuracy import require_equal
from portakern.suite.case import Cases, Scale, Trial, widened

FP16, BF16, FP32 = FLOATS


def inputs(
    trial: Trial, T: int, B: int = 1, H: int = 1, Hk: int = 1, D: int = 32, Dv: int = 32, dtype: torch.dtype = BF16,
    unit: bool = True,
) -> list[Any]:  # fmt: skip
    """q, k, v, g and beta. The state remembers for about 20 tokens."""
    q, k = (trial.normal(B, T, Hk, D, dtype=FP32) for _ in range(2))
    q, k = (trial.tensor(normalize(x, dim=-1) if unit else x, dtype) for x in (q, k))
    g, beta = (trial.normal(B, T, H, dtype=FP32) for _ in range(2))
    gates = trial.tensor(logsigmoid(g + 3.5), FP32), trial.tensor(beta.sigmoid(), dtype)
    return [q, k, trial.normal(B, T, H, Dv, dtype=dtype), *gates]


def compare(trial: Trial, given: list[Any], learns: bool = True, return_state: bool = False, **options: Any) -> None:
    """With a state going in. `return_state` is for the gradients, which then have other kernels."""
    q, _, v, *_ = given
    sequences = len(options["cu_seqlens"]) - 1 if "cu_seqlens" in options else len(q)
    options |= {"initial_state": trial.normal(sequences, v.shape[2], q.shape[3], v.shape[3], dtype=FP32)}
    if learns:
        trial.compare_gradients(gated_delta_rule, *given, wrt=["initial_state"], return_state=return_state, **options)
    if not learns or not return_state:
        trial.compare(gated_delta_rule, *given, return_state=True, **options)


def dense(
    trial: Trial, T: int, learns: bool = True, return_state: bool = False, normalize_qk: bool = False, **sizes: Any
) -> None:
    compare(trial, inputs(trial, T, unit=not normalize_qk, **sizes), learns, return_state, normalize_qk=normalize_qk)


def no_state_and_no_decay(trial: Trial, T: int) -> None:
    q, k, v, _, beta = inputs(trial, T)
    trial.compare_gradients(gated_delta_rule, q, k, v, None, beta, scale=0.7)


def decays(trial: Trial, g: float, everywhere: bool = True, **sizes: Any) -> None:
    given = inputs(trial, 70, **sizes)
    given[3][:, slice(None) if everywhere else 37] = g
    compare(trial, given)


def identical_keys(trial: Trial, beta: float, spread: float = 0, **sizes: Any) -> None:
    """The powers of each chunk's triangle are astronomically large. With a beta of 2, no error ever fades."""
    q, k, v, g, betas = inputs(trial, 70, **sizes)
    unit = torch.zeros_like(k).index_fill(3, torch.arange(16, device=k.device), 0.25)
    k.copy_(normalize(unit.float() + spread * k.float(), dim=-1))
    compare(trial, [q, k, v, g.zero_(), betas.fill_(beta)], return_state=True)


def zeros(trial: Trial, **sizes: Any) -> None:
    """As padding has them: in keys and queries that are to be normalised, and in beta."""
    q, k, v, g, beta = inputs(trial, 40, unit=False, **sizes)
    q[:, 3], k[:, 5:9], beta[:, 7:20] = 0, 0, 0
    compare(trial, [q, k, v, g, beta], normalize_qk=True)


def packed(trial: Trial, offsets: tuple[int, ...], T: int, index: torch.dtype = torch.int32, **sizes: Any) -> None:
    given = inputs(trial, T, unit=False, **sizes)
    for x in given:
        x[:, : offsets[0]], x[:, offsets[-1] :] = torch.nan, torch.nan
    compare(trial, given, cu_seqlens=trial.tensor(offsets, index), normalize_qk=True, return_state=len(offsets) > 2)


def wrong_offsets(trial: Trial) -> None:
    """Those past the ends are clamped, and no others lead outside the tensors, as the guards show."""
    if checks.reads_indices():
        return
    given = inputs(trial, 70)
    compare(trial, given, cu_seqlens=trial.tensor([-5, 30, 2**31 - 1], torch.int32))
    offsets = trial.tensor([60, -(2**31), 500, 3, 69, 0], torch.int32)
    out = gated_delta_rule(*(x.requires_grad_() for x in given), cu_seqlens=offsets)
    torch.autograd.grad(out, given, torch.ones_like(out))


def token_by_token(trial: Trial, T: int = 6, **sizes: Any) -> None:
    """Decoding goes on from a prompt as one call would."""
    given, outs = inputs(trial, 35 + T, unit=False, **sizes), []
    state: Any = None
    options: dict[str, Any] = {"normalize_qk": True, "return_state": True}
    for begin, end in itertools.pairwise([0, *range(35, 36 + T)]):
        out, state = gated_delta_rule(*(x[:, begin:end] for x in given), initial_state=state, **options)
        outs.append(out)
    truth, baseline = (reference.gated_delta_rule(*x, **options) for x in (widened(given), given))
    for n, ours in enumerate((torch.cat(outs, 1), state)):
        trial.judge(f"result {n}'s error", ours, truth[n], baseline[n], 2)


def views(trial: Trial, T: int) -> None:
    q, k, v, g, beta = inputs(trial, T, B=2, H=2, Hk=2)
    state = trial.normal(1, 2, 30, 32, dtype=FP32).mT.expand(2, -1, -1, -1)
    q, v = q.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0), v[..., 1:31]
    given = (q, k[:1].expand_as(k), v, g.mT.contiguous().mT, beta[..., :1].expand_as(beta))
    trial.compare_gradients(gated_delta_rule, *given, wrt=["initial_state"], initial_state=state, return_state=True)


def gradient_of_a_sum(trial: Trial) -> None:
    """The upstream gradient is one number, with strides of zero; and the other result has none."""
    given = [x.requires_grad_() for x in inputs(trial, 20)]
    for result in gated_delta_rule(*given, return_state=True):
        ways = (torch.autograd.grad(y, given, torch.ones_like(y), retain_graph=True) for y in (result.sum(), result))
        for of_sum, of_each in zip(*ways, strict=True):
            require_equal(of_sum, of_each)


def empty(trial: Trial) -> None:
    for sizes in ({"T": 0}, {"T": 5, "B": 0}, {"T": 5, "H": 0}, {"T": 5, "D": 0}, {"T": 5, "Dv": 0}):
        compare(trial, inputs(trial, **sizes), return_state=True)  # type: ignore[arg-type]
    trial.compare_gradients(gated_delta_rule, *inputs(trial, 0), return_state=True)
    compare(trial, inputs(trial, 5), return_state=True, cu_seqlens=trial.tensor([2], torch.int32))


def beyond_32_bits(trial: Trial) -> None:
    given = inputs(trial, 128, H=4, Hk=4, D=128, Dv=128)
    q, k, v, g, beta = (x.expand(2**15 + 1, *x.shape[1:]) for x in given)
    out = gated_delta_rule(q, k, v.contiguous(), g, beta)
    require_equal(out[-1], out[0])
    truth, baseline = (reference.gated_delta_rule(*x) for x in (widened(given), given))
    trial.judge("the error", out[-1:], truth, baseline, 2)


CASES = Cases("delta_rule")
CASES.add(dense, T=70)
CASES.add(dense, T=33, B=2, H=4, Hk=2, D=20, Dv=27, normalize_qk=True, return_state=True)
CASES.add(dense, T=1, B=2, H=4, Hk=2, D=20, Dv=27, normalize_qk=True, return_state=True)
CASES.add(dense, T=3, learns=False)
CASES.add(dense, T=130, H=2, Dv=128, learns=False)
CASES.add(no_state_and_no_decay, T=40)
CASES.add(no_state_and_no_decay, T=2)
CASES.add(decays, g=-30)
CASES.add(decays, g=0)
CASES.add(decays, g=-torch.inf, everywhere=False)
CASES.add(identical_keys, beta=1)
CASES.add(identical_keys, beta=2)
CASES.add(identical_keys, beta=0.95, spread=0.1)
CASES.add(zeros)
CASES.add(packed, offsets=(0, 1, 1, 65, 200), T=200)
CASES.add(packed, offsets=(7, 50), T=60, H=2)
CASES.add(packed, offsets=(1, 2, 2, 5), T=7)
CASES.add(wrong_offsets)
CASES.add(token_by_token)
CASES.add(views, T=20)
CASES.add(views, T=1)
CASES.add(gradient_of_a_sum)
CASES.add(empty)
for _dtype, _D, _Dv in ((BF16, 128, 128), (FP16, 64, 64), (FP32, 128, 128), (BF16, 256, 256), (FP32, 200, 7)):
    CASES.add(dense, Scale.FULL, T=130, D=_D, Dv=_Dv, dtype=_dtype, normalize_qk=_D != 128)
    CASES.add(dense, Scale.GPU, T=200, B=3, H=32, Hk=16, D=_D, Dv=_Dv, dtype=_dtype, normalize_qk=_D != 64)
    CASES.add(token_by_token, Scale.FULL, T=2, D=_D, Dv=_Dv, dtype=_dtype)
for _sizes in ({"dtype": BF16, "D": 128, "Dv": 128}, {"dtype": FP32, "D": 128, "Dv": 128}):
    CASES.add(decays, Scale.FULL, g=-30, **_sizes)
    CASES.add(decays, Scale.FULL, g=-torch.inf, everywhere=False, **_sizes)
    CASES.add(identical_keys, Scale.FULL, beta=2, **_sizes)
    CASES.add(identical_keys, Scale.FULL, beta=0.95, spread=0.1, **_sizes)
CASES.add(zeros, Scale.FULL, dtype=FP16, D=64, Dv=64)
CASES.add(packed, Scale.FULL, offsets=(3, 4, 4, 68, 200), T=230, index=torch.int64, D=128, Dv=128)
CASES.add(packed, Scale.GPU, offsets=(3, 4, 4, 68, 200, 470), T=500, H=32, Hk=16, D=128, Dv=128)
CASES.add(dense, Scale.GPU, T=700, H=4, Hk=2, D=128, Dv=128)
CASES.add(beyond_32_bits, Scale.GPU)
