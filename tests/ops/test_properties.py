"""Seeded random shapes, strides, dtypes and options for each op, with guards round every tensor.

`--cases 10000 --cases-in-form 40` is the long mode, and `--first-case N` gives other cases.
"""

import random

import pytest
import torch
from configs import EMULATED, GPU_CONFIGS
from random_trial import RandomTrial

import portakern as pk
from portakern.ops.checks import BYTES, FLOATS, INDICES
from portakern.reference.int8 import rotated
from portakern.suite import attention_inputs
from portakern.suite.accuracy import require_equal
from portakern.suite.attention_gradients import deterministic
from portakern.suite.int8_linear import on_the_grid
from portakern.suite.packed import random_weight
from portakern.weights import packing

FP16, BF16, FP32 = FLOATS


def attention(trial):
    form, sizes = trial.form, trial.sizes
    kind = form.choice(("dense", "masked", "masked", "lengths", "packed", "packed", "paged", "packed and paged"))
    size, page = form.choice((8, 32, 64, 64, 96, 128, 128, 192, 256, 320)), form.choice((16, 48, 64))
    kv_heads, count = sizes.randint(1, 2), sizes.randint(1, 3)
    most_queries, most_keys = form.choice(((4, 2500), (60, 400), (300, 300), (300, 300)))
    shape = {"dtype": form.choice((BF16, BF16, FP16, FP32)), "index": form.choice(INDICES)}
    shape |= {"D": size - sizes.choice((0, 0, 1, 7)), "Hkv": kv_heads, "H": kv_heads * form.choice((1, 1, 2, 3))}
    shape |= trial.maybe(0.3, Dv=form.choice((8, 48, 128)) - sizes.choice((0, 3)), sinks=True, alibi=True)
    queries, keys = ([trial.size(most) for _ in range(count)] for most in (most_queries, most_keys))
    shape |= {"B": count, "Tq": max(*queries, 1), "Tk": max(*keys, 1)}
    if "packed" in kind:
        shape |= {"packed": queries, "packed_keys": keys}
    if kind == "lengths" or "paged" in kind:
        shape |= {"kv_lens": keys, "page": page * ("paged" in kind)}
    if kind == "masked" or (kind in ("lengths", "paged") and form.random() < 0.3):
        shape["mask"] = form.choice(("bool:", "float:")) + "".join(sizes.sample("BHQK", sizes.randint(1, 4)))
    options = trial.maybe(
        causal=sizes.choice((True, "top_left")), scale=sizes.choice((0.05, 0.2)), return_lse=True,
        window=(trial.size(most_keys), sizes.choice((None, 0, trial.size(40)))),
    ) | trial.maybe(0.2, softcap=sizes.uniform(1, 5), dropout_p=sizes.uniform(0.05, 0.6))  # fmt: skip
    shape |= trial.maybe(0.15, cache=form.choice(BYTES))
    if "packed" not in kind:
        shape |= trial.maybe(0.15, spans=trial.size(200, 1))
    tensors, options = attention_inputs.problem(trial, **shape, **options)
    learnt = [name for name in ("mask", "sinks") if name in options and options[name].is_floating_point()]
    with deterministic(form.random() < 0.3):
        trial.check(pk.attention, *tensors, learns="cache" not in shape and "paged" not in kind, wrt=learnt, **options)


def scaled_dot_product_attention(trial):
    form, sizes = trial.form, trial.sizes
    dtype, groups = form.choice(FLOATS), form.choice((1, 2))
    leading = [*(sizes.randint(1, 3) for _ in range(sizes.randint(0, 2))), 2]
    queries, keys = trial.size(100), trial.size(200)

    def broadcastable(*shape):
        return [sizes.choice((size, size, 1)) for size in shape]

    q = trial.normal(*broadcastable(*leading[:-1]), leading[-1] * groups, queries, 64, dtype=dtype)
    k, v = (trial.normal(*broadcastable(*leading), keys, 64, dtype=dtype) for _ in range(2))
    mask = trial.normal(*broadcastable(*q.shape[:-1], keys)[sizes.randint(0, 1) :], dtype=dtype)
    options = form.choice(({}, {"is_causal": True}, {"attn_mask": mask > -1}, {"attn_mask": mask}))
    trial.check(pk.scaled_dot_product_attention, q, k, v, enable_gqa=groups > 1, **options)


def merge_attention(trial):
    dtype, parts = trial.form.choice(FLOATS), trial.size(40, 1)
    *batch, tokens, heads, size = [trial.size(most) for most in (3, 20, 3, 200)][trial.sizes.randint(0, 1) :]
    outs = trial.normal(parts, *batch, tokens, heads, size, dtype=dtype)
    lses = trial.normal(parts, *batch, heads, tokens, dtype=FP32, scale=3)
    lses.masked_fill_(lses < -4, -torch.inf)
    trial.check(pk.merge_attention, *(trial.sizes.choice((list, torch.clone))(x) for x in (outs, lses)))


def rope(trial):
    form, grain = trial.form, trial.form.choice((1, 16))
    shape = [trial.size(3), trial.size(40), trial.size(9), grain * trial.size(256 // grain)]
    pairs = trial.sizes.randint(0, shape[3] // max(grain, 2)) * max(grain // 2, 1)
    angles = trial.normal(shape[1] + 5, pairs, dtype=form.choice(FLOATS), scale=3)
    positions = trial.integers(
        *shape[trial.sizes.randint(0, 1) : 2], low=0, high=len(angles) - 1, dtype=form.choice(INDICES)
    )
    options = trial.maybe(0.5, positions=positions, interleaved=True)
    trial.check(pk.rope, trial.normal(*shape, dtype=form.choice(FLOATS)), cos=angles.cos(), sin=angles.sin(), **options)


def _rows(trial, least_rank):
    """A tensor, and the dimension to sum along."""
    form, most = trial.form, trial.form.choice((20, 300, 3000, 70000))
    shape = [trial.size(3 if most > 3000 else 9) for _ in range(form.randint(least_rank, 4))]
    dim = form.choice((-1, form.randrange(len(shape))))
    shape[dim] = trial.size(most)
    return trial.normal(*shape, dtype=form.choice(FLOATS), scale=3), dim


def softmax(trial):
    x, dim = _rows(trial, 2)
    shape = [trial.sizes.choice((1, size)) for size in x.shape][trial.sizes.randint(0, 1) :]
    mask = trial.normal(*shape, dtype=trial.form.choice(FLOATS))
    mask = trial.form.choice((mask > -1, mask, mask.masked_fill(mask < -1, -torch.inf)))
    options = trial.maybe(scale=trial.sizes.uniform(-1, 1), causal=True) | trial.maybe(0.6, mask=mask)
    learnt = ["mask"] if "mask" in options and mask.is_floating_point() else []
    trial.check(pk.softmax, x, dim, trial.form.choice((None, None, FP32)), wrt=learnt, **options)


def log_softmax(trial):
    trial.check(pk.log_softmax, *_rows(trial, 1), trial.form.choice((None, None, FP32)))


def cross_entropy(trial):
    form, sizes = trial.form, trial.sizes
    most_rows, most_classes = form.choice(((20000, 9), (300, 300), (9, 70000)))
    rows, classes, ignored = trial.size(most_rows), trial.size(most_classes, 1), sizes.choice((-100, 0))
    target = trial.integers(rows, low=0, high=classes - 1, dtype=form.choice(INDICES))
    target[:: sizes.randint(1, 9)] = ignored
    options = {"ignore_index": ignored, "reduction": sizes.choice(("mean", "sum", "none"))}
    options |= trial.maybe(label_smoothing=sizes.uniform(0.01, 1))
    trial.check(pk.cross_entropy, trial.normal(rows, classes, dtype=form.choice(FLOATS), scale=3), target, **options)


def linear_cross_entropy(trial):
    form, sizes = trial.form, trial.sizes
    most_rows, most_classes = form.choice(((600, 40), (70, 600)))
    rows, depth, classes, dtype = (
        trial.size(most_rows),
        trial.size(70),
        trial.size(most_classes, 1),
        form.choice(FLOATS),
    )
    target, ignored = trial.integers(rows, low=0, high=classes - 1, dtype=form.choice(INDICES)), sizes.choice((-100, 0))
    target[:: sizes.randint(1, 9)] = ignored
    options = {"ignore_index": ignored, "reduction": sizes.choice(("mean", "sum", "none"))}
    options |= trial.maybe(0.3, label_smoothing=sizes.uniform(0.01, 1), softcap=sizes.uniform(1, 30))
    bias = trial.maybe(bias=trial.normal(classes, dtype=dtype))
    x, weight = trial.normal(rows, depth, dtype=dtype), trial.normal(classes, depth, dtype=dtype, scale=0.4)
    trial.check(pk.linear_cross_entropy, x, weight, target, wrt=list(bias), **bias, **options)


def _product_sizes(trial):
    most_rows, most_cols, most_depth = trial.form.choice(((9, 70, 5000), (300, 300, 300)))
    rows = [trial.size(most_rows)] if trial.sizes.random() < 0.6 else [trial.size(3), trial.size(most_rows // 3)]
    return rows, trial.size(most_cols), trial.size(most_depth)


def int8_matmul(trial):
    form, (rows, cols, depth) = trial.form, _product_sizes(trial)
    a, b = trial.integers(*rows, depth), trial.integers(cols, depth)
    scale_a, scale_b = (
        trial.normal(*trial.sizes.choice((shape, [])), dtype=FP32, scale=0.01) for shape in (rows, [cols])
    )
    if extras := trial.maybe(scale_a=scale_a, scale_b=scale_b, bias=trial.normal(cols, dtype=form.choice(FLOATS))):
        trial.check(pk.int8_matmul, a, b, learns=False, out_dtype=form.choice((BF16, FP32)), **extras)
    else:
        factors, _ = trial.arguments(a, b)
        require_equal(pk.int8_matmul(*factors), pk.reference.int8_matmul(*factors))


def quantize(trial):
    form, options = trial.form, {"block": trial.form.choice((None, 32, 128)), **trial.maybe(rotate=True)}
    shape = (trial.size(20), trial.size(form.choice((300, 20000))))
    (w,), _ = trial.arguments(trial.normal(*shape, dtype=form.choice(FLOATS)), **options)
    ours, expected = pk.quantize(w, **options), pk.reference.quantize(w, **options)
    steps = ours.scales.repeat_interleave(ours.block or ours.values.shape[1], 1)[:, : ours.values.shape[1]]
    if not ours.rotated:
        require_equal(ours.values, expected.values)
        require_equal(ours.scales, expected.scales)
        require_equal(ours.dequantize(), (ours.values * steps)[:, : shape[1]])
    elif w.numel():  # rounding in the rotation may tip a value that lies within a thousandth of a step of a tie
        trial.within((ours.values - rotated(w.double()) / steps).abs().max().item() / 0.501)
        stood_for = [rotated(ours.values * steps.to(dtype))[:, : shape[1]] for dtype in (torch.float64, FP32)]
        trial.judge("the dequantised weight's error", ours.dequantize(), *stood_for, 2)


def int8_linear(trial):
    form, (rows, cols, depth) = trial.form, _product_sizes(trial)
    dtype, mode, rotates = form.choice(FLOATS), form.choice(("row", "block", "15bit")), form.random() < 0.3
    if rotates:  # only such activations are rounded alike by every implementation
        depth, mode = (depth // 128 + 1) * 128, "row"
        x = on_the_grid(trial, rows[-1], depth, dtype)
    else:
        x = trial.normal(*rows, depth, dtype=dtype)
    w = trial.normal(cols, depth, dtype=FP32, scale=max(depth, 1) ** -0.5)
    weight = pk.reference.quantize(w, block=form.choice((None, 32, 128)), rotate=rotates)
    (values, scales), _ = trial.arguments(weight.values, weight.scales)
    weight = pk.Int8Weight(values, scales, depth, weight.block, rotates)
    bias = trial.maybe(0.5, bias=trial.normal(cols, dtype=dtype)).values()
    trial.check(pk.int8_linear, x, weight, *bias, activations=mode, block=form.choice((32, 128)))


def chunked_inverse(trial):
    form, sizes = trial.form, trial.sizes
    kind, padded = form.choice(("contiguous", "bsnd", "packed")), form.choice((16, 32, 64, 128))
    chunk = sizes.choice((padded, sizes.randint(1 if padded == 16 else padded // 2 + 1, padded)))
    options = trial.maybe(upper=True, out_dtype=form.choice(FLOATS))
    if kind == "contiguous":
        shape = [*(trial.size(3) for _ in range(sizes.randint(0, 4))), chunk, chunk]
    else:
        shape = [1 if kind == "packed" else trial.size(3), trial.size(300), trial.size(3), chunk]
        options["layout"] = "bsnd"
    if kind == "packed":
        offsets = sorted(sizes.randint(0, shape[1]) for _ in range(sizes.randint(1, 6)))
        options["cu_seqlens"] = trial.tensor(offsets, form.choice(INDICES))
    a = trial.normal(*shape, dtype=form.choice(FLOATS), scale=chunk**-0.5)
    trial.check(pk.chunked_inverse, a, factor=4, **options)


def gated_delta_rule(trial):
    form, sizes, packs = trial.form, trial.sizes, trial.form.random() < 0.4
    D, Dv = (form.choice((32, 64, 128, 128, 256)) - sizes.choice((0, 0, 1, 9)) for _ in range(2))
    B, T, Hk = 1 if packs else trial.size(3), trial.size(form.choice((4, 200, 200))), sizes.randint(1, 2)
    H, dtype = Hk * form.choice((1, 2, 3)), form.choice(FLOATS)
    options = trial.maybe(0.5, scale=sizes.uniform(0.1, 1), return_state=True, normalize_qk=True)
    if packs:
        offsets = sorted(sizes.randint(0, T) for _ in range(sizes.randint(2, 5)))
        options["cu_seqlens"] = trial.tensor([offsets[0] // 2, *offsets[1:]], form.choice(INDICES))
    states = len(options["cu_seqlens"]) - 1 if packs else B
    options |= trial.maybe(0.5, initial_state=trial.normal(states, H, D, Dv, dtype=FP32, scale=0.3))
    q, k = (trial.normal(B, T, Hk, D, dtype=dtype, scale=(4 * D) ** -0.5) for _ in range(2))
    g, beta = (trial.normal(B, T, H, dtype=form.choice((dtype, FP32))).sigmoid() for _ in range(2))
    g = g * -sizes.choice((0.05, 0.5, 5)) if sizes.random() < 0.8 else None
    v, learnt = trial.normal(B, T, H, Dv, dtype=dtype), [name for name in options if name == "initial_state"]
    trial.check(pk.gated_delta_rule, q, k, v, g, beta, wrt=learnt, **options)


def packed_linear(trial):
    form, (rows, cols, depth) = trial.form, _product_sizes(trial)
    dtype, kind, is_grouped = form.choice(FLOATS), form.choice(list(packing.TYPES)), form.random() < 0.5
    depth = max(depth // packing.TYPES[kind].elements, 1) * packing.TYPES[kind].elements
    experts, mode = [trial.size(5, 1)] * is_grouped, form.choice(("float", "row", "block"))
    weight = random_weight(trial, kind, *experts, cols, depth)
    (values, scales), _ = trial.arguments(weight.values, weight.scales)
    x = trial.normal(*rows[-1 if is_grouped else 0 :], depth, dtype=dtype)
    offsets = [trial.integers(count + 1, low=0, high=len(x), dtype=torch.int32).sort().values for count in experts]
    bias = trial.maybe(0.5, bias=trial.normal(*experts, cols, dtype=dtype)).values()
    function = pk.grouped_linear if is_grouped else pk.int8_linear
    trial.check(function, x, pk.PackedWeight(values, scales, depth, kind), *offsets, *bias, activations=mode)


OPS = [
    *(attention, attention, attention, scaled_dot_product_attention, merge_attention, rope),
    *(softmax, softmax, log_softmax, cross_entropy, int8_matmul, quantize, int8_linear, chunked_inverse),
    *(packed_linear, packed_linear, gated_delta_rule, linear_cross_entropy),
]


def pytest_generate_tests(metafunc):
    if "number" in metafunc.fixturenames:
        first, count, in_form = map(metafunc.config.getoption, ("first_case", "cases", "cases_in_form"))
        numbers = range(first, first + (count or len(OPS) * in_form))
        cases = [pytest.param(n // in_form, n, id=f"{op_of(n // in_form).__name__}-{n}") for n in numbers]
        metafunc.parametrize(("form", "number"), cases)


def op_of(form):
    return OPS[form % len(OPS)]


def test_a_merge_in_which_one_part_nearly_cancels_the_mean(device):
    RandomTrial(device, 648, 7777).run(merge_attention)


def test_a_rotated_layer_whose_input_is_the_same_along_each_row(device):
    RandomTrial(device, 40, 1617).run(int8_linear)


@pytest.mark.slow
def test_random_case(form, number, device):
    trial, draw = RandomTrial(device, form, number), random.Random(f"{form} target")
    on_host = {"emulate": draw.choice(EMULATED), "shuffle_lanes": draw.randint(0, 1)}
    config = on_host if device.type == "cpu" else draw.choice([{}, *GPU_CONFIGS.values()])
    try:
        with pk.config(**config):
            trial.run(op_of(form))
    finally:
        print(config, *trial.calls[:2], sep="\n")  # shown if it failed
