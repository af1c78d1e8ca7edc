"""Each limit in docs/limits.md. Past one, the refusal names it, and comes before anything is allocated or compiled."""

import pytest
import torch

import portakern as pk
from portakern.runtime import settings

BF16, FP32, INT8, INT32 = torch.bfloat16, torch.float32, torch.int8, torch.int32
PAST = 2**30 + 1


def huge(*shape, dtype=BF16):
    """It takes no memory."""
    return torch.zeros((), dtype=dtype).expand(shape)


def attend(q, k=None, **options):
    return pk.attention(huge(*q), huge(*(k or q)), huge(*(k or q)), **options)


def paged(page_size, most_pages):
    table, lengths = huge(1, most_pages, dtype=INT32), huge(1, dtype=INT32)
    return attend((1, 1, 1, 64), (1, page_size, 1, 64), block_table=table, kv_lens=lengths)


def merge(*shape):
    return pk.merge_attention([huge(*shape)] * 2, [huge(shape[1], shape[0], dtype=FP32)] * 2)


def linear(rows, outputs, depth):
    return pk.int8_linear(
        huge(rows, depth), pk.Int8Weight(huge(outputs, depth, dtype=INT8), huge(outputs, 1, dtype=FP32), depth)
    )


REFUSALS = [
    (lambda: attend((1, 1, 1, 577)), "head sizes must be from 1 to 576, got D=577"),
    (lambda: attend((1, 1, 1, 64), (1, 2**29, 1, 64)), r"together must be at most 2\*\*29, got 536870913"),
    (lambda: paged(16, 2**25), r"together must be at most 2\*\*29"),
    (lambda: attend((2**15, 1, 2**15 + 1, 64)), r"number of tiles must be at most 2\*\*30"),
    (lambda: paged(24, 1), "page size must be a multiple of 16, got 24"),
    (lambda: merge(2**29, 3, 64), r"rows to merge must be at most 2\*\*30"),
    (lambda: merge(1, 1, PAST), r"D must be at most 2\*\*30"),
    (lambda: pk.rope(huge(PAST, 1, 1, 2), huge(1, 1), huge(1, 1)), r"B x T must be at most 2\*\*30"),
    (lambda: pk.rope(huge(1, 1, 2**29, 4), huge(1, 1), huge(1, 1)), r"H x D must be at most 2\*\*30"),
    (lambda: pk.softmax(huge(PAST)), r"along dim must be at most 2\*\*30, got 1073741825"),
    (lambda: pk.log_softmax(huge(PAST, 2), 0), r"along dim must be at most 2\*\*30"),
    (lambda: pk.cross_entropy(huge(PAST, 2), huge(PAST, dtype=INT32)), r"N must be at most 2\*\*30"),
    (lambda: pk.cross_entropy(huge(1, PAST), huge(1, dtype=INT32)), r"V must be at most 2\*\*30"),
    (lambda: pk.int8_matmul(*[huge(1, 131072, dtype=INT8)] * 2), "K must be under 131072"),
    (lambda: pk.quantize(huge(1, 131072)), "K must be under 131072"),
    (lambda: linear(1, 1, 131072), "K must be under 131072"),
    (lambda: pk.int8_matmul(huge(PAST, 1, dtype=INT8), huge(1, 1, dtype=INT8)), r"a's rows must be at most"),
    (lambda: pk.int8_matmul(huge(1, 1, dtype=INT8), huge(PAST, 1, dtype=INT8)), r"b's rows must be at most"),
    (lambda: pk.quantize(huge(PAST, 1)), r"w's rows must be at most 2\*\*30"),
    (lambda: linear(PAST, 1, 16), r"x's rows must be at most 2\*\*30"),
    (lambda: linear(1, PAST, 16), r"rows must be at most 2\*\*30"),
    (lambda: pk.chunked_inverse(huge(129, 129)), "chunk size must be at most 128, got 129"),
    (lambda: pk.chunked_inverse(huge(1, PAST, 1, 16), layout="bsnd"), r"T must be at most 2\*\*30"),
    (lambda: pk.chunked_inverse(huge(2, PAST, 1, 16, 16)), r"number of chunks must be at most 2\*\*30"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_refusal(call, message, monkeypatch):
    monkeypatch.setattr(pk.Kernel, "build", lambda *_: pytest.fail("it compiled"))
    with (
        settings.override(allocate=lambda *_, **__: pytest.fail("it allocated")),
        pytest.raises(ValueError, match=message),
    ):
        call()


def test_the_backward_pass_takes_smaller_heads():
    q = torch.zeros(1, 20, 1, 576, dtype=BF16, requires_grad=True)
    out = pk.attention(q, q, q)
    with pytest.raises(NotImplementedError, match="head sizes up to 512, got D=576"):
        out.sum().backward()


def test_the_backward_pass_counts_tiles_of_keys():
    q, k = huge(2**10, 1, 1, 64), huge(2**10, 2**28, 1, 64)
    lse, extras, options = huge(2**10, 1, 1, dtype=FP32), [None] * 8, (-1, -1, False, None, 0.0, 0.0, False)
    with pytest.raises(ValueError, match=r"number of tiles must be at most 2\*\*30"):
        torch.ops.portakern.attention_backward(q, k, k, q, lse, None, q, None, False, *extras, *options)
