"""Plans the gated delta rule and its gradient."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from portakern.ops import checks, templates
from portakern.ops.delta_rule import tiles as tiling
from portakern.ops.operands import as_source, contiguous, present
from portakern.ops.plan import Plan
from portakern.ops.sizes import ceil_div, round_up
from portakern.runtime import tuning
from portakern.runtime.arguments import VECTOR_BYTES, is_source

FP32 = torch.float32

_FEW_TOKENS = 4  # for each sequence. Up to this, a step for each is quicker than a chunk
_KEY_GRADIENT_ROWS = 64  # in one block
_SOLVED = ("inverses", "scores", "state_factors")
_States = dict[str, torch.Tensor | None]
_NO_STATES: _States = {"states": None, "exact_states": None}


class Inputs(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor | None
    beta: torch.Tensor
    initial_state: torch.Tensor | None = None
    cu_seqlens: torch.Tensor | None = None
    scale: float | None = None
    normalize_qk: bool = False

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        sequences = self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        return sequences, self.v.shape[2], self.q.shape[3], self.v.shape[3]


def forward(plan: Plan, given: Inputs, returns_state: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    out = plan.empty(given.v.shape, given.v.dtype)
    state = plan.empty(given.state_shape, FP32) if returns_state else None
    if given.q.numel() == 0 or given.v.numel() == 0:
        return plan.fill(out), None if state is None else plan.fill(state, given.initial_state)

    problem = _Problem(plan, given)
    if given.q.shape[0] * given.q.shape[1] <= _FEW_TOKENS * given.state_shape[0]:
        problem.step(out, state)
    else:
        chunks = _Chunks(problem)
        chunks.scan(padded := chunks.writable(out), state)
        _unpad(plan, out, padded)
    return out, state


def backward(plan: Plan, given: Inputs, out_gradient: torch.Tensor, state_gradient: Any) -> list[Any]:
    """Of the first six inputs. Only those were kept, so it starts by going through the sequences again."""
    dq, dk, dv, dg, dbeta, dstate = results = [None if x is None else plan.empty(x.shape, x.dtype) for x in given[:6]]
    if given.q.numel() == 0 or given.v.numel() == 0:
        return [None if x is None else plan.fill(x, state_gradient if x is dstate else None) for x in results]
    assert dq is not None and dk is not None and dv is not None and dbeta is not None

    # A state that passes from end to end can make up nearly all of g's gradient, and its rounding would then show.
    passes_through = all(x is not None for x in (given.initial_state, state_gradient, given.g))
    chunks = _Chunks(_Problem(plan, given), records=True, exact=passes_through and given.q.dtype != FP32)
    errors, states = chunks.in_vectors(given.v.shape), chunks.new_states()
    chunks.scan(errors, None, states)
    dout, state_gradients = _source(plan, out_gradient), chunks.new_states()
    state_gradient = _with_rows(plan, state_gradient)
    chunks.scan_back(dout, state_gradient, padded_dv := chunks.writable(dv), dstate, state_gradients)
    _unpad(plan, dv, padded_dv)

    is_final = given.q.shape[2] == given.v.shape[2] and not given.normalize_qk and is_source(dq)
    q_parts, k_parts = (x if is_final else chunks.in_vectors((*dv.shape[:3], x.shape[3])) for x in (dq, dk))
    chunks.differentiate(
        out_gradient=dout, v_gradient=_by_head(padded_dv), errors=_by_head(errors), **states,
        state_gradients=state_gradients["states"], exact_gradients=state_gradients["exact_states"],
        q_gradient=_by_head(q_parts), k_gradient=_by_head(k_parts), g_gradient=_by_head(dg),
        beta_gradient=_by_head(dbeta),
    )  # fmt: skip
    if not is_final:
        chunks.sum_heads(q_parts, chunks.q, dq)
        chunks.sum_heads(k_parts, chunks.k, dk)
    return results


def _by_head(tensor: Any) -> Any:
    return None if tensor is None else tensor.transpose(1, 2)


def _source(plan: Plan, tensor: torch.Tensor) -> torch.Tensor:
    return as_source(plan, _by_head(tensor))


def _unpad(plan: Plan, result: torch.Tensor, padded: torch.Tensor) -> None:
    if padded is not result:
        plan.fill(result, padded[..., : result.shape[-1]])


def _with_rows(plan: Plan, tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor if tensor is None or tensor.stride(3) == 1 else contiguous(plan, tensor)


class _Problem:
    """What all the kernels are told."""

    def __init__(self, plan: Plan, given: Inputs) -> None:
        self.plan, self.given = plan.lowered_to(tiling.exact_enough(plan.site.target, given.q.dtype)), given
        q, _, _, g, beta, _, offsets, scale, normalizes = given
        self.sequences, self.heads, self.D, self.Dv = given.state_shape
        self.parts = self.sequences + 2 * (offsets is not None)
        self.types = {
            "element": q.dtype, "gate": FP32 if g is None else g.dtype, "beta": beta.dtype,
            "offset": torch.int32 if offsets is None else offsets.dtype,
        }  # fmt: skip
        self.first_state = _with_rows(plan, given.initial_state)
        self.layout: dict[str, Any] = {"offsets": offsets, "length": q.shape[1]}
        scale = self.D**-0.5 if scale is None else scale
        self.gates = {"g": _by_head(g), "beta": _by_head(beta), "scale": scale, "normalizes": normalizes}

    def jobs(self, count: int) -> int:
        checks.length("the number of jobs", count * self.heads)
        return count * self.heads

    def step(self, out: torch.Tensor, state: torch.Tensor | None) -> None:
        q, k, v = (_by_head(_with_rows(self.plan, x)) for x in self.given[:3])
        width = 4 if all(map(is_source, present(self.first_state, state))) else 1
        config = tiling.recurrence(self.plan.site.target, self.D, self.Dv)
        self.plan.launch(
            templates.kernel("delta_rule/recurrence", **self.types, **config, width=width),
            q=q, k=k, v=v, **self.gates, first_state=self.first_state, last_state=state,
            out=_by_head(out), **self.layout, grid=self.jobs(self.parts * ceil_div(self.Dv, config["cols"])),
        )  # fmt: skip


class _Chunks:
    """The launches of the chunked form."""

    def __init__(self, problem: _Problem, records: bool = False, exact: bool = False) -> None:
        self.problem, self.plan, self.records, self.exact = problem, problem.plan, records, exact
        plan, (batch, length), dtype = problem.plan, problem.given.q.shape[:2], problem.given.q.dtype
        self.tiles = tiles = tiling.Tiles.choose(plan.site.target, dtype, problem.D, problem.Dv)
        self.config = {**problem.types, "chunk": tiles.chunk, "tf32": tiling.allows_tf32(dtype)}
        self.config["coarse"] = dtype != FP32 and "bfloat16" in plan.site.target.matrix_types
        is_packed = problem.given.cu_seqlens is not None
        self.slots = length // tiles.chunk + problem.parts if is_packed else batch * ceil_div(length, tiles.chunk)
        self.q, self.k, self.v = (_source(plan, x) for x in problem.given[:3])

        # Few sequences leave most of the GPU idle. Their chunks are then solved beforehand, all at once, so that the
        # steps which must wait for each other are short; and their values are cut into narrower slices.
        widths = tiles.widths()
        busy = problem.sequences * problem.heads * self._slices(widths[0])
        self.solves = 2 * busy > plan.site.device.multiprocessors or length <= tiles.chunk
        self.waves = widths[0] if self.solves else widths[-1]
        tuning.explain(
            lambda: (
                f"gated delta rule: chunks of {tiles.chunk}, {16 * self.waves} value features to a job, and chunks "
                f"solved {'in the scan' if self.solves else 'beforehand'}, as {busy} jobs could run at once"
            )
        )

        rows = {"inverses": tiles.chunk, "scores": tiles.chunk, "state_factors": tiling.STATE_FACTORS}
        rows["pair_factors"] = tiling.PAIR_FACTORS
        kept = list(rows) if records else [] if self.solves else _SOLVED
        self.solved: dict[str, Any] = dict.fromkeys(rows)
        for name in kept:
            shape = (self.slots, problem.heads, rows[name], tiles.chunk)
            self.solved[name] = plan.empty(shape, FP32 if "factors" in name else dtype)

    def in_vectors(self, shape: Any) -> torch.Tensor:
        """A new tensor whose rows are padded to whole vectors."""
        dtype = self.tiles.dtype
        return self.plan.empty((*shape[:-1], round_up(shape[-1], VECTOR_BYTES // dtype.itemsize)), dtype)

    def writable(self, result: torch.Tensor) -> torch.Tensor:
        return result if is_source(result) else self.in_vectors(result.shape)

    def new_states(self) -> _States:
        rounded = self.in_vectors((self.slots, self.problem.heads, self.problem.Dv, self.problem.D))
        return {"states": rounded, "exact_states": self.plan.empty(rounded.shape, FP32) if self.exact else None}

    def scan(self, out: torch.Tensor, last_state: torch.Tensor | None, states: _States = _NO_STATES) -> None:
        problem, new = self.problem, {f"new_{name}": x for name, x in self.solved.items()}
        if not self.solves:
            self.plan.launch(
                templates.kernel("delta_rule/solve", **self.config, **self.tiles.solve()), q=self.q, k=self.k,
                **problem.gates, **new, **problem.layout, heads=problem.heads, jobs=problem.jobs(self.slots),
            )  # fmt: skip
        config = {**self.tiles.scan(self.waves, self.solves, self.exact), "records": self.records}
        self.plan.launch(
            templates.kernel("delta_rule/forward", **self.config, **config, resident=1),
            **self._scan_arguments(self.v, problem.first_state, out, last_state, states),
            **{name: None if self.solves else self.solved[name] for name in _SOLVED},
            **problem.gates, **(new if self.solves else dict.fromkeys(new)),
        )  # fmt: skip

    def scan_back(self, dout: torch.Tensor, first: Any, dv: torch.Tensor, last: Any, states: _States) -> None:
        config = self.tiles.scan(self.waves, False, self.exact)
        self.plan.launch(
            templates.kernel("delta_rule/backward", **self.config, **config, resident=1),
            **self._scan_arguments(dout, first, dv, last, states), **{name: self.solved[name] for name in _SOLVED},
        )  # fmt: skip

    def differentiate(self, **tensors: Any) -> None:
        config = self.tiles.chunk_gradients()
        self.plan.launch(
            templates.kernel("delta_rule/chunk_gradients", **self.config, **config, exact=self.exact, resident=1),
            q=self.q, k=self.k, **tensors, pair_factors=self.solved["pair_factors"], **self.problem.layout,
            jobs=self.problem.jobs(self.slots),
        )  # fmt: skip

    def sum_heads(self, parts: torch.Tensor, x: torch.Tensor, gradient: torch.Tensor) -> None:
        self.plan.launch(
            templates.kernel("delta_rule/key_gradients", element=self.tiles.dtype, key_size=self.tiles.key_size),
            parts=parts.unflatten(2, (gradient.shape[2], -1)), gradient=gradient,
            x=_by_head(x) if self.problem.given.normalize_qk else None,
            grid=ceil_div(gradient.shape[:3].numel(), _KEY_GRADIENT_ROWS),
        )  # fmt: skip

    def _slices(self, waves: int) -> int:
        return ceil_div(self.problem.Dv, 16 * waves)

    def _scan_arguments(self, v: torch.Tensor, first: Any, out: torch.Tensor, last: Any, states: Any) -> dict[str, Any]:
        return {
            "q": self.q, "k": self.k, "v": v, "first_state": first, "last_state": last,
            "out": _by_head(out), **states, **self.problem.layout,
            "jobs": self.problem.jobs(self.problem.parts * self._slices(self.waves)),
        }  # fmt: skip
