"""Attention over a sequence whose tokens are shared out among processes.

Queries stay, and keys and values go round a ring. Each block's result is merged into the total by its lse. In the
backward pass the total's lse gives each block its true weights, and the keys' gradients travel with the keys.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from portakern.distributed.ring import Ring
from portakern.distributed.seeds import seed_of_part
from portakern.ops import autocast, checks
from portakern.ops.attention import backward, forward, validation
from portakern.ops.attention.api import draw_seed
from portakern.ops.attention.merge import merge_attention
from portakern.ops.attention.options import UNBOUNDED, Extras, Options, joined, parse
from portakern.ops.attention.problem import keeps_residual
from portakern.runtime import settings


def context_parallel_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    group: Any = None,
    layout: str = "contiguous",
    causal: bool = False,
    scale: float | None = None,
    window: Any = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """This process's rows of `pk.attention` over all the group's tokens. Every process must make the same call.

    Args:
        q, k, v: this process's tokens, as `shard_tokens` cuts them.
        group: a process group; all processes by default.
        layout: "contiguous", or "zigzag", which gives every process the same share of causal attention's work.
        sinks: the same on every process. Their gradient is for this process's queries, as any weight's is.
    """
    ring, options = Ring(group, layout), Options(*parse(causal, scale, window, softcap, dropout_p, deterministic))
    q, k, v = autocast.factors(q, k, v)
    if sinks is not None:
        checks.tensor("sinks", sinks, checks.FLOATS)
        sinks = sinks.float()
    # Transfers overlap with kernels by their order in Python, which a compiler would not keep.
    run = torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run
    out, lse = run(q, k, v, sinks, ring, options)
    return (out, lse) if return_lse else out


def shard_tokens(x: torch.Tensor, dim: int = 1, *, group: Any = None, layout: str = "contiguous") -> torch.Tensor:
    """This process's tokens of a tensor that every process holds whole."""
    ring, tokens = Ring(group, layout), x.shape[dim]
    if tokens % (ring.size * ring.runs_each) != 0:
        raise ValueError(f"x's tokens must be a multiple of {ring.size * ring.runs_each} in this layout, got {tokens}")
    return torch.cat(
        [x.narrow(dim, run.position, run.length) for run in ring.runs(ring.rank, tokens // ring.size)], dim
    )


def join_tokens(x: torch.Tensor, dim: int = 1, *, group: Any = None, layout: str = "contiguous") -> torch.Tensor:
    """Undoes `shard_tokens`, on every process. Its gradient is this process's share of the result's."""
    ring = Ring(group, layout)
    _check_runs("x", x.shape[dim], ring)
    parts = ring.gathered(x.detach())
    parts[ring.rank] = x
    runs = [(run, part) for rank, part in enumerate(parts) for run in ring.runs(rank, x.shape[dim])]
    runs.sort(key=lambda each: each[0].position)
    return torch.cat([part.narrow(dim, run.row, run.length) for run, part in runs], dim)


def _run(q: Any, k: Any, v: Any, sinks: Any, ring: Ring, options: Options) -> Any:
    _check(q, k, v, sinks, ring, options)
    return _Attention.apply(q, k, v, sinks, ring, options)


def _check_runs(name: str, tokens: int, ring: Ring) -> None:
    if tokens % ring.runs_each != 0:
        raise ValueError(f"{name} must have an even number of tokens in the zigzag layout, got {tokens}")


def _check(q: Any, k: Any, v: Any, sinks: Any, ring: Ring, options: Options) -> None:
    validation.check(q, k, v, Extras(sinks=sinks))
    if hasattr(q, "to_local"):
        raise TypeError("q, k and v must be this process's own tensors, got a DTensor: call .to_local()")
    if (options.left, options.right) != (UNBOUNDED, UNBOUNDED) and q.shape[1] != k.shape[1]:
        raise ValueError(f"k must have q's {q.shape[1]} tokens for causal or windowed attention, got {k.shape[1]}")
    _check_runs("q", q.shape[1], ring)
    _check_runs("k", k.shape[1], ring)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        backward.check(q, v, Extras())  # now, and not while other processes wait
    # Transfers of unequal sizes hang, or deliver garbage. Asking waits for a GPU, which a capture does not allow.
    if not (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        shapes = [part.tolist() for part in ring.gathered(torch.tensor([*k.shape, v.shape[3]], device=q.device))]
        if any(shape != shapes[0] for shape in shapes):
            raise ValueError(f"k and v must have one [B, T, Hkv, D, Dv] on every process, got {shapes}")


class _Block(NamedTuple):
    """One call of attention: a run of this process's queries, and a run of the visiting keys."""

    queries: slice
    keys: slice
    extras: Extras
    options: Options


def _blocks(ring: Ring, step: int, tokens: tuple[int, int], extras: Extras, options: Options) -> Iterator[_Block]:
    """Those in which a query sees a key."""
    pairs = itertools.product(ring.runs(ring.rank, tokens[0]), ring.runs((ring.rank - step) % ring.size, tokens[1]))
    for n, (queries, keys) in enumerate(pairs):
        # Query i sees key j if low <= j - i <= high, counting within the runs.
        ahead = queries.position - keys.position
        low = -queries.length if options.left == UNBOUNDED else ahead - options.left
        high = keys.length if options.right == UNBOUNDED else ahead + options.right
        # A window must contain its query's own position. So the corner that a band cuts off becomes the block.
        first_key, first_query = max(low, 0), max(-high, 0)
        cut, shift = first_key + first_query, first_query - first_key
        if cut >= queries.length:
            continue
        left, right = -(low + shift), high + shift
        own_options = options._replace(
            left=UNBOUNDED if left >= queries.length - cut - 1 else left,
            right=UNBOUNDED if right >= keys.length - cut - 1 else right,
        )
        part = ((ring.rank * ring.size + step) * ring.runs_each**2) + n
        own_extras = Extras(
            sinks=extras.sinks if step == 0 and n in (0, 3) else None,  # once for each query: with its own run
            seed=None if extras.seed is None else seed_of_part(extras.seed, part),
        )
        rows = slice(queries.row + first_query, queries.row + queries.length - first_key)
        yield _Block(rows, slice(keys.row + first_key, keys.row + keys.length - first_query), own_extras, own_options)


def _block_gradients(whole: backward.Saved, block: _Block) -> Sequence[torch.Tensor]:
    q, k, v, out, lse, residual, out_gradient, lse_gradient = whole
    rows, columns, extras, options = block
    if extras.sinks is None and columns.stop - columns.start == 1:
        # The kernel would take a lone key's weight to be 1. An empty sink tells it that the key has rivals.
        extras = extras._replace(sinks=lse.new_full(lse.shape[1:2], -torch.inf))
    residual, lse_gradient = (None if x is None else x[..., rows] for x in (residual, lse_gradient))
    saved = q[:, rows], k[:, columns], v[:, columns], out[:, rows], lse[..., rows], residual, out_gradient[:, rows]
    return torch.ops.portakern.attention_backward(*saved, lse_gradient, False, *joined(extras, options))


def _add(totals: Sequence[torch.Tensor | None], terms: Sequence[torch.Tensor]) -> None:
    for total, term in zip(totals, terms, strict=True):
        if total is not None and term.numel():  # an op gives an empty tensor for a gradient that it lacks
            total.add_(term)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, sinks: Any, ring: Ring, options: Options) -> Any:
        extras = Extras(sinks=sinks, seed=draw_seed(q.device) if options.dropout_p > 0 else None)
        out_shape, lse_shape = forward.result_shapes(q, v)
        out, lse = q.new_zeros(out_shape, dtype=torch.float32), q.new_full(lse_shape, -torch.inf, dtype=torch.float32)
        for step, keys, values in _round_trip(ring, k, v):
            for rows, columns, own_extras, own_options in _blocks(
                ring, step, (q.shape[1], k.shape[1]), extras, options
            ):
                part, part_lse, _ = torch.ops.portakern.attention(
                    q[:, rows], keys[:, columns], values[:, columns], *joined(own_extras, own_options)
                )
                out[:, rows], lse[..., rows] = merge_attention([out[:, rows], part.float()], [lse[..., rows], part_lse])
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse, sinks, extras.seed)
        ctx.ring, ctx.options, ctx.settings = ring, options, settings.current().settings
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_gradient: torch.Tensor, lse_gradient: torch.Tensor) -> Any:
        q, k, v, out, lse, sinks, seed = ctx.saved_tensors
        ring, extras = ctx.ring, Extras(sinks=sinks, seed=seed)
        dq, dsinks = torch.zeros_like(q, dtype=torch.float32), None if sinks is None else torch.zeros_like(sinks)
        residual = torch.zeros_like(lse) if keeps_residual(q, None) else None
        earlier_sums: Any = None
        with settings.override(**vars(ctx.settings)):
            for step, keys, values in _round_trip(ring, k, v):
                dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
                whole = backward.Saved(q, keys, values, out, lse, residual, out_gradient, lse_gradient)
                for block in _blocks(ring, step, (q.shape[1], k.shape[1]), extras, ctx.options):
                    totals = dq[:, block.queries], dk[:, block.keys], dv[:, block.keys], None, dsinks
                    _add(totals, _block_gradients(whole, block))
                if step > 0:
                    _add((dk, dv), earlier_sums())  # they arrived while this step ran
                earlier_sums = ring.pass_on(dk, dv)
        dk, dv = earlier_sums()  # the last pass brings them home
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), dsinks, None, None


def _round_trip(ring: Ring, k: torch.Tensor, v: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Each process's keys and values in turn. The next ones travel while these are in use."""
    for step in range(ring.size - 1):
        arrival = ring.pass_on(k, v)
        yield step, k, v
        k, v = arrival()
    yield ring.size - 1, k, v
