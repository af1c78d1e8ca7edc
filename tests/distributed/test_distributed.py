"""DTensors and context parallelism, in several processes: on gloo, and on NCCL where there are enough GPUs.

Each process runs this file as a script, and so the checks of one group.
"""

import datetime
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

import portakern as pk
from portakern.distributed import context_parallel_attention, join_tokens, shard_tokens
from portakern.suite.accuracy import error_share

HALF = torch.float16


@pytest.mark.slow
@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
@pytest.mark.parametrize(("checks", "count"), [("dtensors", 2), ("context_parallel", 2), ("four_processes", 4)])
def test_in_processes(device, tmp_path, checks, count):
    if device.type == "cuda" and torch.cuda.device_count() < count:
        pytest.skip(f"this needs {count} GPUs")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes, logs = [], [tmp_path / f"{rank}.log" for rank in range(count)]
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, __file__, checks, device.type, str(rank), str(count), str(tmp_path / "store")]
            with log.open("w") as output:
                processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        statuses = [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert statuses == [0] * count, "\n".join(log.read_text() for log in logs)


def normal(*shape, dtype=HALF):
    return torch.randn(shape).to(dtype)


def split(x, mesh, *dims):
    """By that dimension of x on each of the mesh's, or replicated for None."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    return distribute_tensor(x, mesh, [Replicate() if dim is None else Shard(dim) for dim in dims])


def require_same(function, *args, dims, transfers=0, **options):
    """On DTensors as on whole tensors, gradients too. `dims` is how the first result should be split."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.debug import CommDebugMode

    def whole(x):
        return x.full_tensor() if isinstance(x, DTensor) else x

    def is_learnt(x):
        return isinstance(x, DTensor) and x.is_floating_point()

    def results(convert):
        given = tree_map(
            lambda x: convert(x).detach().requires_grad_() if is_learnt(x) else convert(x), (args, options)
        )
        leaves = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor) and x.requires_grad]
        with CommDebugMode() as traffic:
            outs = tree_leaves(function(*given[0], **given[1]))
        loss = sum((whole(out).float() * torch.arange(out.numel()).view(out.shape).sin()).sum() for out in outs)
        return outs, torch.autograd.grad(loss, leaves) if leaves else (), traffic.get_total_counts()

    (outs, gradients, count), (expected_outs, expected_gradients, _) = results(lambda x: x), results(whole)
    assert [getattr(place, "dim", None) for place in outs[0].placements] == dims, outs[0].placements
    assert transfers is None or count == transfers, count
    for ours, expected in zip((*outs, *gradients), (*expected_outs, *expected_gradients), strict=True):
        # Only the order of sums differs: a partial gradient is rounded before it is added to the others.
        allowed = 2 * torch.finfo(HALF if ours.dtype == HALF else torch.float32).eps * expected.abs().max().item()
        torch.testing.assert_close(whole(ours), expected, rtol=0, atol=allowed)


def mesh_of(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(torch.empty(0).device.type, shape)


def dtensors():
    mesh = mesh_of(2)

    def cut(x, dim):
        return split(x, mesh, dim)

    for check in (attention_by_parts, dropout_by_parts, rows_by_parts, int8_by_parts):
        check(cut)
    if mesh.device_type == "cpu":
        page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text(encoding="utf-8")
        exec(page.split("```python\n")[1].split("```")[0], {})


def attention_by_parts(cut):
    q, k, v = normal(3, 9, 4, 32), normal(3, 9, 2, 32), normal(3, 9, 2, 32)
    for dim in (0, 2):
        qkv = [cut(x, dim) for x in (q, k, v)]
        extras = {
            "mask": cut(normal(3, 1, 9, 9), None),
            "sinks": cut(normal(4), None),
            "kv_lens": torch.tensor([9, 4, 7]),
        }
        require_same(pk.attention, *qkv, dims=[dim], causal=True, return_lse=True, **extras)
    # One key head serves every part. Three cannot be halved without cutting a group.
    require_same(pk.attention, cut(q[:, :, :2], 2), cut(k[:, :, :1], None), cut(v[:, :, :1], None), dims=[2])
    uneven = cut(normal(1, 9, 6, 32), 2), cut(normal(1, 9, 3, 32), 2), cut(normal(1, 9, 3, 32), 2)
    require_same(pk.attention, *uneven, dims=[None], transfers=3)
    require_same(pk.attention, cut(q, 1), cut(k, 1), cut(v, 1), dims=[None], transfers=3)

    offsets = torch.tensor([0, 2, 9], dtype=torch.int32)
    packed = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "causal": True}
    require_same(pk.attention, *(cut(x[0], 1) for x in (k, k, v)), dims=[1], **packed)
    by_head = [cut(x.transpose(1, 2), 1) for x in (q, k, v)]
    require_same(pk.scaled_dot_product_attention, *by_head, dims=[1], is_causal=True, enable_gqa=True)
    if torch.__version__ >= "2.7":  # 2.6 cannot differentiate a stack of DTensors
        lses = [cut(normal(3, 2, 9).float(), 1) for _ in range(2)]
        require_same(pk.merge_attention, [cut(k, 2), cut(v, 2)], lses, dims=[2])
    require_same(pk.rope, cut(q, 2), normal(9, 8), normal(9, 8), dims=[2])

    compiled = torch.compile(pk.attention, fullgraph=True, backend="aot_eager")
    leaves = [cut(x, 2).requires_grad_() for x in (q, k, v)]
    ours, expected = (attend(*leaves) for attend in (compiled, pk.attention))
    assert ours.placements == expected.placements and torch.equal(ours.to_local(), expected.to_local())
    for gradients in zip(
        *(torch.autograd.grad(out, leaves, expected.detach()) for out in (ours, expected)), strict=True
    ):
        torch.testing.assert_close(*(gradient.full_tensor() for gradient in gradients))

    with pytest.raises(TypeError, match="sinks is a plain tensor among DTensors"):
        pk.attention(*leaves, sinks=torch.zeros(4, requires_grad=True))


def require_one_dropout_mask(out, v, total):
    """The result is linear in v, so this holds only if the backward pass drops what the forward pass did."""
    (gradient,) = torch.autograd.grad(out, v, out.detach())
    torch.testing.assert_close(
        total(gradient.float() * v.detach()), total(out.detach().float() ** 2), rtol=2e-3, atol=0
    )


def dropout_by_parts(cut):
    twice = normal(1, 9, 1, 32).repeat(1, 1, 2, 1)
    replicated, by_heads = cut(twice, None), cut(twice, 2)
    with torch.random.fork_rng():
        torch.manual_seed(dist.get_rank())
        out = pk.attention(replicated, replicated, replicated, dropout_p=0.5).to_local()
        assert torch.equal(*join_tokens(out, 0))
        v = by_heads.clone().requires_grad_()
        require_one_dropout_mask(pk.attention(by_heads, by_heads, v, dropout_p=0.5), v, lambda x: x.full_tensor().sum())
    assert not torch.equal(*pk.attention(by_heads, by_heads, by_heads, dropout_p=0.5).full_tensor().unbind(2))


def rows_by_parts(cut):
    x = normal(3, 6, 10, dtype=torch.float32)
    require_same(pk.softmax, cut(x, 0), dims=[0], causal=True, mask=cut(normal(6, 10).float(), None))
    require_same(pk.softmax, cut(x, 1), dims=[None], transfers=1, causal=True, mask=cut(normal(6, 10).float(), None))
    require_same(pk.log_softmax, cut(x, 1), dims=[1])
    require_same(pk.log_softmax, cut(x, 2), dims=[None], transfers=1)
    target = torch.tensor([1, -100, -100, 4, 9])
    for reduction in ("mean", "sum", "none"):
        how = {"dims": [0]} if reduction == "none" else {"dims": [None], "transfers": 1}
        require_same(pk.cross_entropy, cut(x[0, :5], 0), cut(target, 0), reduction=reduction, **how)
        head = {"bias": cut(x[2, 0], None), "reduction": reduction}
        require_same(
            pk.linear_cross_entropy,
            cut(x[0, :5], 0),
            cut(x[1:].flatten(0, 1)[:10] / 4, None),
            cut(target, 0),
            **head,
            **how,
        )

    a = normal(3, 16, 2, 16, dtype=torch.float32) / 4
    require_same(pk.chunked_inverse, cut(a.transpose(1, 2), 0), dims=[0])
    require_same(pk.chunked_inverse, cut(a, 2), dims=[2], layout="bsnd")
    require_same(pk.chunked_inverse, cut(a, 1), dims=[None], transfers=1, layout="bsnd")

    def delta_rule(q, k, v, g, beta, state=None, **options):
        return pk.gated_delta_rule(q, k, v, g, beta, initial_state=state, return_state=state is not None, **options)

    q, k, v = (normal(2, 20, heads, 16, dtype=torch.float32) / 4 for heads in (2, 2, 4))
    g, beta, state = -torch.rand(2, 20, 4), torch.rand(2, 20, 4), torch.randn(2, 4, 16, 16)
    for dim, of_state in ((0, 0), (2, 1)):
        require_same(delta_rule, *(cut(x, dim) for x in (q, k, v, g, beta)), cut(state, of_state), dims=[dim])
    q, k, v, beta = (cut(x[:1], 2) for x in (q, k, v, beta))
    require_same(delta_rule, q, k, v, None, beta, dims=[2], cu_seqlens=torch.tensor([0, 3, 20]))


def int8_by_parts(cut):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((2, 3, 32), (5, 32)))
    require_same(pk.int8_matmul, cut(a, None), cut(b, 0), dims=[2])
    require_same(pk.int8_matmul, cut(a, 1), cut(b, 0), 0.5, normal(5, 1), normal(5), dims=[2], transfers=1)
    require_same(pk.int8_matmul, cut(a, 1), b, normal(2, 3), normal(1, 5), dims=[1])
    require_same(pk.int8_matmul, cut(a, 1), b, normal(6), dims=[None], transfers=1)

    w = normal(6, 128)
    parts, whole = pk.quantize(cut(w, 0)), pk.quantize(w)
    assert parts.values.to_local().shape == (3, 128) and torch.equal(
        parts.dequantize().full_tensor(), whole.dequantize()
    )

    def layer(x, bias):
        return pk.int8_linear(x, parts if hasattr(x, "placements") else whole, bias, activations="row")

    require_same(layer, cut(normal(2, 3, 128), None), cut(normal(6), 0), dims=[2])

    codes, headers = torch.randint(256, (2, 6, 16), dtype=torch.uint8), normal(2, 6, 1).view(torch.uint8)

    def experts(x, *parts):
        return pk.grouped_linear(x, pk.PackedWeight(*parts, 32, "Q4_0"), torch.tensor([0, 1, 4]))

    require_same(experts, cut(normal(4, 32), 0), cut(codes, 1), cut(headers, 1), dims=[1], transfers=1)


def require_whole_attention(layout, tokens=16, keys=None, dtype=HALF, attend=context_parallel_attention, **options):
    """The suite's accuracy rule, on the result, the lse and every gradient."""
    inputs = [normal(2, tokens, 2, 32, dtype=dtype), *normal(2, 2, keys or tokens, 1, 32, dtype=dtype)]
    inputs += [normal(2, dtype=torch.float32)] * options.pop("sinks", False)
    upstream = [normal(2, tokens, 2, 32, dtype=dtype), normal(2, 2, tokens, dtype=torch.float32)]

    def results(attend, inputs, upstream):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outs = attend(*leaves[:3], sinks=leaves[3] if leaves[3:] else None, return_lse=True, **options)
        return [*(out.detach() for out in outs), *torch.autograd.grad(outs, leaves, upstream)]

    shard, join = (functools.partial(f, layout=layout) for f in (shard_tokens, join_tokens))
    own = [*map(shard, inputs[:3]), *inputs[3:]], [shard(upstream[0]), shard(upstream[1], 2)]
    out, lse, *gradients = results(functools.partial(attend, layout=layout), *own)
    for gradient in gradients[3:]:
        dist.all_reduce(gradient)
    ours = [join(out), join(lse, 2), *map(join, gradients[:3]), *gradients[3:]]
    truth = results(pk.reference.attention, *tree_map(torch.Tensor.double, (inputs, upstream)))
    for n, three in enumerate(zip(ours, truth, results(pk.reference.attention, inputs, upstream), strict=True)):
        assert error_share(*three, 2 if n < 2 else 3) <= 1, (layout, options, n)


def context_parallel():
    for layout in ("contiguous", "zigzag"):
        require_whole_attention(layout, keys=24)
        require_whole_attention(layout, causal=True, scale=0.3, sinks=True)
        for window in ((1, 1), (5, 0), (10, 2)):
            require_whole_attention(layout, window=window)
    require_whole_attention("zigzag", dtype=torch.float32, causal=True)
    require_whole_attention(
        "zigzag", attend=torch.compile(context_parallel_attention, backend="aot_eager"), causal=True
    )

    q, k, v = (shard_tokens(x).requires_grad_() for x in normal(3, 1, 16, 1, 32))
    out = context_parallel_attention(q, k, v, dropout_p=0.5)
    assert not torch.allclose(out, context_parallel_attention(q, k, v), atol=0.1)
    require_one_dropout_mask(out, v, lambda x: join_tokens(x).sum())

    with pytest.raises(ValueError, match="k must have q's 4 tokens"):
        context_parallel_attention(q[:, :4], k, v, causal=True)
    with pytest.raises(ValueError, match="an even number of tokens"):
        context_parallel_attention(q[:, :3], k, v, layout="zigzag")
    with pytest.raises(ValueError, match="a multiple of 4"):
        shard_tokens(q[:, :6], layout="zigzag")
    with pytest.raises(ValueError, match="on every process"):
        context_parallel_attention(q, *(x[:, dist.get_rank() :] for x in (k, v)))

    own, weights = q.detach().requires_grad_(), normal(1, 16, 1, 32)
    (join_tokens(own, layout="zigzag") * weights).sum().backward()
    assert torch.equal(own.grad, shard_tokens(weights, layout="zigzag"))


def four_processes():
    """Two processes cannot tell the next from the previous, nor one mesh dimension from another."""
    for layout in ("contiguous", "zigzag"):
        require_whole_attention(layout, tokens=32, causal=True, scale=0.3, sinks=True)
        require_whole_attention(layout, tokens=32, window=(10, 2))
    mesh = mesh_of(2, 2)
    q, k, v = normal(3, 9, 4, 32), normal(3, 9, 2, 32), normal(3, 9, 2, 32)
    require_same(pk.attention, *(split(x, mesh, 0, 2) for x in (q, k, v)), dims=[0, 2])
    require_same(pk.attention, *(split(x, mesh, 2, 2) for x in (q, k, v)), dims=[2, None], transfers=None)

    group = mesh.get_group(0)  # whose ranks are not the world's
    out = context_parallel_attention(*(shard_tokens(x[:, :8], group=group) for x in (q, k, v)), group=group)
    truth, baseline = (pk.reference.attention(*(x[:, :8].to(t) for x in (q, k, v))) for t in (torch.float64, HALF))
    assert error_share(join_tokens(out, group=group), truth, baseline) <= 1


def test_context_parallelism_needs_a_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        context_parallel_attention(*torch.zeros(3, 1, 4, 1, 32))


if __name__ == "__main__":
    checks, kind, rank, count, store = sys.argv[1:]
    if kind == "cuda":
        torch.cuda.set_device(int(rank))
        torch.set_default_device("cuda")
    dist.init_process_group(
        "nccl" if kind == "cuda" else "gloo", f"file://{store}", datetime.timedelta(minutes=3), int(count), int(rank)
    )
    torch.manual_seed(0)
    globals()[checks]()
    dist.barrier()
    dist.destroy_process_group()
