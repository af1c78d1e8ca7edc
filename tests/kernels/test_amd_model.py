"""The host's models of AMD's instructions. The lanes are from AMD's Matrix Instruction Calculator (commit 2ef9189).

It lacks gfx950, whose lanes are those of Composable Kernel: each 16 lanes take the next quarter of the depth.
"""

import pytest
import torch

import portakern as pk
from portakern.runtime import targets

FP16, BF16, INT8 = torch.float16, torch.bfloat16, torch.int8

SOURCE = """
struct Args { const ELEMENT* a; const ELEMENT* b; TOTAL* d; int* k; };
PK_KERNEL(one_instruction, Args, pk::NoShared, pk::wave_size, 1) {
  const int lane = pk::lane_index();
  using Registers = const pk::uint32*;
  pk::isa::PRODUCT(args.d + 8 * lane, Registers(args.a + 16 * lane), Registers(args.b + 16 * lane));
  for (int e = 0; e < 16; ++e) args.k[16 * lane + e] = pk::isa::AmdLanes<pk::isa::Input::INPUT, DEEP>::k(lane, e);
}
"""
NAMES = {FP16: ("product_f16", "f16"), BF16: ("product_bf16", "bf16"), INT8: ("product_i8", "s8")}

# For a lane: its row of A and column of B and of D; then in register order, its k in A and B, and its rows of D.
CDNA_16 = {0: (0, range(4), range(4)), 21: (5, range(4, 8), range(4, 8)), 63: (15, range(12, 16), range(12, 16))}
CDNA_32 = {0: (0, range(8), range(4)), 21: (5, range(8, 16), range(4, 8)), 63: (15, range(24, 32), range(12, 16))}
CDNA_64 = {0: (0, range(16), range(4)), 21: (5, range(16, 32), range(4, 8)), 63: (15, range(48, 64), range(12, 16))}
RDNA3 = {
    0: (0, range(16), range(0, 16, 2)),
    16: (0, range(16), range(1, 16, 2)),
    5: (5, range(16), range(0, 16, 2)),
    21: (5, range(16), range(1, 16, 2)),
}
RDNA4_FLOAT = {
    0: (0, (0, 1, 2, 3, 8, 9, 10, 11), range(8)),
    21: (5, (4, 5, 6, 7, 12, 13, 14, 15), range(8, 16)),
    31: (15, (4, 5, 6, 7, 12, 13, 14, 15), range(8, 16)),
}
RDNA4_INT = {0: (0, range(8), range(8)), 21: (5, range(8, 16), range(8, 16)), 31: (15, range(8, 16), range(8, 16))}

INSTRUCTIONS = [
    ("gfx90a", "v_mfma_f32_16x16x16f16", FP16, CDNA_16),
    ("gfx90a", "v_mfma_f32_16x16x16bf16_1k", BF16, CDNA_16),
    ("gfx90a", "v_mfma_i32_16x16x16i8", INT8, CDNA_16),
    ("gfx942", "v_mfma_f32_16x16x16_f16", FP16, CDNA_16),
    ("gfx942", "v_mfma_f32_16x16x16_bf16", BF16, CDNA_16),
    ("gfx942", "v_mfma_i32_16x16x32_i8", INT8, CDNA_32),
    ("gfx950", "v_mfma_f32_16x16x16_bf16", BF16, CDNA_16),
    ("gfx950", "v_mfma_f32_16x16x32_f16", FP16, CDNA_32),
    ("gfx950", "v_mfma_f32_16x16x32_bf16", BF16, CDNA_32),
    ("gfx950", "v_mfma_i32_16x16x64_i8", INT8, CDNA_64),
    ("gfx1100", "v_wmma_f32_16x16x16_f16", FP16, RDNA3),
    ("gfx1100", "v_wmma_f32_16x16x16_bf16", BF16, RDNA3),
    ("gfx1100", "v_wmma_i32_16x16x16_iu8", INT8, RDNA3),
    ("gfx1201", "v_wmma_f32_16x16x16_f16", FP16, RDNA4_FLOAT),
    ("gfx1201", "v_wmma_f32_16x16x16_bf16", BF16, RDNA4_FLOAT),
    ("gfx1201", "v_wmma_i32_16x16x16_iu8", INT8, RDNA4_INT),
]


def registers(target, dtype):
    """Zeros for A, B and D, with a row for each lane."""
    lanes = targets.find(target).wave_size
    total = torch.int32 if dtype == INT8 else torch.float32
    return *torch.zeros(2, lanes, 16, dtype=dtype), torch.zeros(lanes, 8, dtype=total)


def execute(target, a, b, d, is_deep=False):
    """Adds the product to d, and returns the k of each operand register, which a product alone cannot show."""
    product, kind = NAMES[a.dtype]
    defines = {"ELEMENT": a.dtype, "TOTAL": d.dtype, "PRODUCT": "deep_" * is_deep + product, "INPUT": kind}
    k = torch.zeros(a.shape, dtype=torch.int32)
    with pk.config(emulate=target):
        pk.Kernel(SOURCE, "one_instruction", {**defines, "DEEP": is_deep})(a, b, d, k, grid=1)
    return k


@pytest.mark.parametrize(
    ("target", "dtype", "lanes"), [pytest.param(t, d, lanes, id=f"{t}-{name}") for t, name, d, lanes in INSTRUCTIONS]
)
def test_pinned_lanes(target, dtype, lanes):
    generator = torch.Generator().manual_seed(0)
    A, B, C = (torch.randint(-9, 10, shape, generator=generator) for shape in ((16, 64), (64, 16), (16, 16)))
    a, b, d = registers(target, dtype)
    held = torch.zeros(16, 64, dtype=torch.bool)
    for lane, (line, ks, rows) in lanes.items():
        a[lane, : len(ks)], b[lane, : len(ks)], d[lane, : len(rows)] = A[line, ks], B[ks, line], C[rows, line]
        held[line, ks] = True
    k = execute(target, a, b, d, is_deep=target == "gfx950" and lanes is not CDNA_16)
    D = C + (A * held) @ (B * held.T)
    for lane, (line, ks, rows) in lanes.items():
        assert k[lane, : len(ks)].tolist() == list(ks)
        assert d[lane, : len(rows)].round().tolist() == D[rows, line].tolist() != C[rows, line].tolist()


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("side", [0, 1], ids=["a", "b"])
@pytest.mark.parametrize(("target", "flushes"), [("gfx90a", True), ("gfx942", False)])
def test_only_gfx90a_flushes_subnormal_operands(target, flushes, side, dtype):
    least_normal = torch.finfo(dtype).tiny
    for value, kept in ((least_normal, True), (least_normal / 2, not flushes), (-least_normal / 4, not flushes)):
        *operands, d = registers(target, dtype)
        operands[side][0, 0], operands[1 - side][0, 0] = value, 1024
        execute(target, *operands, d)
        assert d[0, 0].item() == (1024 * value if kept else 0)


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize(("start", "expected"), [(1, 57), (-1, 55 + 2**-18)])
def test_rdna3_is_not_exact_where_signs_differ(dtype, start, expected):
    """start + 3 x 8 + 8 x 4, as in ROCm/rocm-systems issue 12056."""
    a, b, d = registers("gfx1100", dtype)
    a[::16, :2], b[::16, :2], d[0, 0] = torch.tensor([3, 8], dtype=dtype), torch.tensor([8, 4], dtype=dtype), start
    execute("gfx1100", a, b, d)
    assert d[0, 0].item() == expected


def test_rdna3_refuses_half_waves_that_disagree():
    a, b, d = registers("gfx1100", FP16)
    a[3, 0] = 1
    with pytest.raises(pk.DeviceError, match="both halves of the wave"):
        execute("gfx1100", a, b, d)


TRANSPOSING = """
struct Args { short* to; int active; };
struct alignas(8) Shared { short rows[16][20]; };
PK_KERNEL(transposing, Args, Shared, 64, 1) {
  const int lane = pk::lane_index();
  for (int i = lane; i < 256; i += 64) shared.rows[i / 16][i % 16] = i;
  pk::sync_block();
  auto* mine = reinterpret_cast<pk::uint32*>(args.to + 4 * lane);
  if (lane < args.active) pk::isa::read_transposed(mine, &shared.rows[lane / 4][lane % 4 * 4]);
}"""
DIRECT = """
struct Args { const int* from; int* before; int* after; };
struct alignas(16) Shared { int words[320]; };
PK_KERNEL(direct, Args, Shared, 64, 1) {
  const int lane = pk::lane_index(), width = pk::isa::lds_load_bytes / 4;
  for (int i = lane; i < 320; i += 64) shared.words[i] = -1;
  pk::sync_block();
  pk::isa::global_load_lds(shared.words, 64 + 16 * (lane > 1), args.from + (63 - lane) * width, lane != 0 && lane != 5);
  for (int i = lane; i < 320; i += 64) args.before[i] = shared.words[i];
  pk::sync_block();
  pk::isa::wait_for_loads();
  pk::sync_block();
  for (int i = lane; i < 320; i += 64) args.after[i] = shared.words[i];
}"""


def test_a_transposing_read_gives_each_lane_a_column_of_four_rows():
    to, kernel = torch.zeros(64, 4, dtype=torch.int16), pk.Kernel(TRANSPOSING, "transposing")
    with pk.config(emulate="gfx950"):
        kernel(to, 64, grid=1)
        assert torch.equal(to, torch.arange(256).view(4, 4, 16).transpose(1, 2).reshape(64, 4).short())
        with pytest.raises(pk.DeviceError, match="needs every lane"):
            kernel(to, 48, grid=1)


@pytest.mark.parametrize(("target", "width"), [("gfx942", 1), ("gfx950", 4)])
def test_loads_to_lds_land_by_lane_from_the_first_active_lanes_base(target, width):
    words, (before, after) = torch.arange(256, dtype=torch.int32), torch.zeros(2, 320, dtype=torch.int32)
    with pk.config(emulate=target):
        pk.Kernel(DIRECT, "direct")(words, before, after, grid=1)
    landed = words[: 64 * width].view(64, width).flip(0)
    landed[[0, 5]] = -1
    assert after.tolist() == [-1] * 16 + landed.flatten().tolist() + [-1] * (304 - 64 * width)
    assert not (before[16 + width : 16 + 5 * width] == after[16 + width : 16 + 5 * width]).any()
