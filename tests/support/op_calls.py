"""A call of every public op at any length, for the tests of what all ops have in common."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

import portakern as pk
from portakern.flash_attn import flash_attn_with_kvcache

BF16, FP32, INT8 = torch.bfloat16, torch.float32, torch.int8
HEADS, SIZE, CLASSES = 2, 64, 301


@dataclass(frozen=True)
class Call:
    function: Callable
    make: Callable  # the arguments, from a length
    learnt: tuple[int, ...] = ()  # the arguments that get a gradient

    def inputs(self, length, device, seed=0, learning=False):
        if seed is not None:
            torch.manual_seed(seed)
        tensors = [tensor.to(device) for tensor in self.make(length)]
        return [tensor.requires_grad_(learning and n in self.learnt) for n, tensor in enumerate(tensors)]

    def __call__(self, *inputs):
        results = self.function(*inputs)
        return results if isinstance(results, tuple) else (results,)


def both_passes(function, inputs):
    """The results, and then the gradients of the inputs that want one."""
    results, leaves = function(*inputs), [tensor for tensor in inputs if tensor.requires_grad]
    upstream = [result.detach().float().nan_to_num().cos().to(result.dtype) for result in results]
    return (*results, *(torch.autograd.grad(results, leaves, upstream) if leaves else ()))


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def heads(*leading):
    return normal(*leading, HEADS, SIZE)


def offsets(length):
    return torch.tensor([0, length // 3, length], dtype=torch.int32)


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=INT8)


@functools.cache
def _weight():
    weight = pk.reference.quantize(torch.linspace(-9, 9, 48 * 200).view(48, 200).sin())
    return weight.values, weight.scales


def _packed_experts(*shape):
    return torch.randint(256, (*shape, 32), dtype=torch.uint8), normal(*shape, 2, dtype=torch.half).view(torch.uint8)


def _quantize(w):
    weight = pk.quantize(w)
    return weight.values, weight.scales, weight.dequantize()


def _head(length):
    return [normal(length, SIZE), normal(CLASSES, SIZE) / 8, torch.randint(CLASSES, (length,)), normal(CLASSES)]


def _paged(length):
    pages = length // 16 + 8  # unlike every other size, or the compiler would take the two for one
    table = torch.randperm(2 * pages, dtype=torch.int32).view(2, pages)
    return [heads(2, 1), heads(2 * pages, 16), heads(2 * pages, 16), offsets(length)[1:], table]


def _append_and_attend(q, k_cache, v_cache, lengths, table):
    k_cache, v_cache = k_cache.clone(), v_cache.clone()
    return (
        flash_attn_with_kvcache(q, k_cache, v_cache, q, q, cache_seqlens=lengths, block_table=table),
        k_cache,
        v_cache,
    )


def _quantize_and_attend(q, k_cache, v_cache, lengths, table):
    caches = [(20 * x).to(INT8) for x in (k_cache, v_cache)]
    given = {
        "block_table": table,
        "k_scale": k_cache[..., 0].float() / 20,
        "v_scale": q.new_full((HEADS,), 0.05).float(),
    }
    pk.append_to_cache(*caches, q, q, lengths, **given)
    return pk.attention(q, *caches, kv_lens=lengths + 1, **given), *caches, given["k_scale"]


def _delta_rule_inputs(batch, length, sequences):
    q, k, v = (normal(batch, length, count, 32) for count in (HEADS, HEADS, 2 * HEADS))
    g, beta = torch.rand(2, batch, length, 2 * HEADS)
    return [q, k, v, -g, beta.to(BF16), normal(sequences, 2 * HEADS, 32, 32, dtype=FP32)]


def _delta_rule(q, k, v, g, beta, state):
    return pk.gated_delta_rule(q, k, v, g, beta, initial_state=state, return_state=True, normalize_qk=True)


CALLS = {
    "attention": Call(
        lambda q, k, v: pk.attention(q, k, v, causal=True, return_lse=True),
        lambda T: [heads(2, T) for _ in range(3)],
        (0, 1, 2),
    ),
    "attention with a bias, sinks and dropout": Call(
        lambda q, k, v, mask, sinks: pk.attention(q, k, v, mask=mask, sinks=sinks, dropout_p=0.25),
        lambda T: [*(heads(2, T) for _ in range(3)), normal(T, T), normal(HEADS)],
        (0, 1, 2, 3, 4),
    ),
    "packed attention": Call(
        lambda q, k, v, cuts: pk.attention(q, k, v, cu_seqlens_q=cuts, cu_seqlens_k=cuts, max_seqlen_q=q.shape[0]),
        lambda T: [*(heads(T) for _ in range(3)), offsets(T)],
        (0, 1, 2),
    ),
    "paged attention": Call(
        lambda q, k, v, lens, table: pk.attention(q, k, v, kv_lens=lens, block_table=table), _paged
    ),
    "flash_attn_with_kvcache": Call(_append_and_attend, _paged),
    "an int8 cache": Call(_quantize_and_attend, _paged),
    "scaled_dot_product_attention": Call(
        lambda q, k, v: pk.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda T: [normal(2, HEADS, T, SIZE) for _ in range(3)],
        (0, 1, 2),
    ),
    "broadcast scaled_dot_product_attention": Call(
        lambda q, k, v: pk.scaled_dot_product_attention(q, k, v),
        lambda T: [normal(3, 2, HEADS, T, SIZE), normal(HEADS, T, SIZE), normal(2, HEADS, T, SIZE)],
        (0, 1, 2),
    ),
    "merge_attention": Call(
        lambda a, b, a_lse, b_lse: pk.merge_attention([a, b], [a_lse, b_lse]),
        lambda T: [heads(2, T), heads(2, T), *(normal(2, HEADS, T, dtype=FP32) for _ in range(2))],
        (0, 1, 2, 3),
    ),
    "rope": Call(
        lambda x, cos, sin, positions: pk.rope(x, cos, sin, positions=positions),
        lambda T: [heads(2, T), *(normal(T, SIZE // 2, dtype=FP32) for _ in range(2)), torch.randperm(T)],
        (0,),
    ),
    "softmax": Call(
        lambda x, mask: pk.softmax(x, scale=0.5, causal=True, mask=mask),
        lambda T: [normal(3, T, SIZE), normal(T, SIZE)],
        (0, 1),
    ),
    "log_softmax": Call(pk.log_softmax, lambda T: [normal(T, CLASSES)], (0,)),
    "cross_entropy": Call(pk.cross_entropy, lambda T: [normal(T, CLASSES), torch.randint(CLASSES, (T,))], (0,)),
    "linear_cross_entropy": Call(
        lambda x, weight, target, bias: pk.linear_cross_entropy(x, weight, target, bias=bias),
        _head,
        (0, 1, 3),
    ),
    "each row's linear_cross_entropy": Call(
        lambda x, weight, target, bias: pk.linear_cross_entropy(x, weight, target, bias=bias, reduction="none"),
        _head,
        (0, 1, 3),
    ),
    "int8_matmul": Call(pk.int8_matmul, lambda T: [int8(T, SIZE), int8(48, SIZE), normal(T, dtype=FP32)]),
    "int8_linear": Call(
        lambda x, bias, values, scales: pk.int8_linear(x, pk.Int8Weight(values, scales, 200), bias),
        lambda T: [normal(T, 200), normal(48), *(tensor.clone() for tensor in _weight())],
        (0, 1),
    ),
    "grouped_linear": Call(
        lambda x, bias, cuts, *parts: pk.grouped_linear(x, pk.PackedWeight(*parts, 64, "Q4_0"), cuts, bias),
        lambda T: [normal(T, 64), normal(2, 48), offsets(T), *_packed_experts(2, 48)],
        (0, 1),
    ),
    "quantize": Call(_quantize, lambda T: [normal(T, 200, dtype=FP32)]),
    "chunked_inverse": Call(pk.chunked_inverse, lambda T: [normal(T, 16, 16, dtype=FP32).mT / 8], (0,)),
    "packed chunked_inverse": Call(
        lambda a, cuts: pk.chunked_inverse(a, layout="bsnd", cu_seqlens=cuts),
        lambda T: [normal(1, T, HEADS, 16, dtype=FP32) / 8, offsets(T)],
        (0,),
    ),
    "gated_delta_rule": Call(_delta_rule, lambda T: _delta_rule_inputs(2, T, 2), (0, 1, 2, 3, 4, 5)),
    "packed gated_delta_rule": Call(
        lambda q, k, v, g, beta, _, cuts: pk.gated_delta_rule(q, k, v, None, beta, normalize_qk=True, cu_seqlens=cuts),
        lambda T: [*_delta_rule_inputs(1, T, 2), offsets(T)],
        (0, 1, 2, 4),
    ),
}
TRAINED = [name for name, call in CALLS.items() if call.learnt]
