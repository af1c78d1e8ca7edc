"""pk.Kernel, as someone with a kernel of their own uses it."""

import numpy
import pytest
import torch
from toolchains import require

import portakern as pk
from portakern.runtime import compilers, targets

SCALE = """
#include <portakern.h>
extern "C" __global__ void scale(const T* x, T* y, float factor, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = float(x[i]) * factor + N;
}
"""

# Written as for CUDA's wmma, but for the namespace and the wave size.
PORTED = """
#include <portakern.h>
using namespace pk;
extern "C" __global__ void product(const pk::half* a, const pk::half* b, float* c) {
  __shared__ __align__(32) float staged[256];
  wmma::fragment<wmma::matrix_a, 16, 16, 16, pk::half, wmma::col_major> left;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, pk::half, wmma::row_major> right;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sum;
  wmma::fill_fragment(sum, 1.0f);
  wmma::load_matrix_sync(left, a, 16);
  wmma::load_matrix_sync(right, b, 16);
  wmma::mma_sync(sum, left, right, sum);
  for (int i = 0; i < sum.num_elements; i++) sum.x[i] *= 2;
  wmma::store_matrix_sync(staged, sum, 16, wmma::mem_col_major);
  __syncthreads();
  for (int i = threadIdx.x; i < 256; i += wave_size) c[i] = staged[i];
}
"""


def scale(dtype=torch.float32):
    return pk.Kernel(SCALE, "scale", defines={"T": dtype, "N": -1})


def check_ported(device, wave_size):
    a, b = torch.randint(-5, 5, (2, 16, 16), device=device).half()
    c = torch.empty(16, 16, device=device)
    pk.Kernel(PORTED, "product")(a, b, c, grid=1, block=wave_size)
    assert torch.equal(c.T.round(), 2 * (a.T.float() @ b.float() + 1))


def test_plain_parameters(device):
    x = torch.arange(100, device=device).half()
    y = torch.empty_like(x)
    scale(torch.float16)(x, y, 2, 100, grid=(4,), block=(32,))
    assert torch.equal(y, 2 * x - 1)


def test_numpy_arrays_are_written_in_place():
    x, y = numpy.ones(3, numpy.float32), numpy.zeros(3, numpy.float32)
    scale()(x, y, 3.0, numpy.int64(3), grid=1, block=3)
    assert y.tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="argument 1 is written to"):
        scale()(x, y[::-1], 3.0, 3, grid=1, block=3)


@pytest.mark.parametrize(
    ("target", "wave_size"), [("host", 32), ("sm_80", 32), ("gfx942", 64), ("gfx1100", 32), ("alias64", 64)]
)
def test_ported_wmma_kernel_emulated(target, wave_size):
    with pk.config(emulate=target):
        check_ported("cpu", wave_size)


@pytest.mark.parametrize("lowering", ["auto", "alias"])
def test_ported_wmma_kernel_on_hardware(gpu, lowering):
    with pk.config(lowering=lowering):
        check_ported(gpu, torch.cuda.get_device_properties(gpu).warp_size)


GRID = """
struct Args { int* blocks; pk::Jobs jobs; };
PK_KERNEL(grid, Args, pk::NoShared, 32, RESIDENT) { *args.blocks = pk::block_count(); }
"""


@pytest.mark.parametrize(
    ("target", "resident", "jobs", "expected"),
    [("sm_90a", 1, 9, 2), ("sm_90a", 3, 9, 6), ("sm_90a", 3, 5, 5), ("sm_80", 3, 9, 9), ("gfx942", 3, 9, 9)],
)
def test_the_default_grid_on_the_hosts_two_multiprocessors(target, resident, jobs, expected):
    blocks = torch.zeros(1, dtype=torch.int32)
    with pk.config(emulate=target):
        pk.Kernel(GRID, "grid", {"RESIDENT": resident})(blocks, jobs)
    assert blocks.item() == expected


X = torch.zeros(4)


@pytest.mark.parametrize(
    ("args", "launch", "error", "message"),
    [
        ((X, X, 1.0), {}, TypeError, "scale takes 4 arguments, got 3"),
        ((X.half(), X, 1.0, 4), {}, TypeError, "argument 0 of scale must have dtype torch.float32, got torch.float16"),
        ((X, X, 1.0, 4.5), {}, TypeError, "argument 3 of scale must be an integer"),
        ((X, X, 1.0, 2**31), {}, ValueError, "argument 3 of scale must fit torch.int32"),
        ((X, X.to("meta"), 1.0, 4), {}, ValueError, "must be one device; got cpu, meta"),
        ((X, X, 1.0, 4), {"block": 2048}, ValueError, "block must have at most 1024 threads"),
        ((X, X, 1.0, 4), {"grid": (1, 70000)}, ValueError, "grid must be at most"),
        ((X, X, 1.0, 4), {"shared_bytes": 10**6}, ValueError, "shared_bytes must be from 0 to 65536"),
    ],
)
def test_bad_launch(args, launch, error, message):
    with pytest.raises(error, match=message):
        scale()(*args, **{"grid": 1, "block": 4, **launch})


@pytest.mark.parametrize("defines", [{"A B": 1}, {"A": "1\n#include <x>"}, {"A": "1 \\"}, {"A": "/* 1"}])
def test_a_define_stays_one_define(defines):
    with pytest.raises(ValueError, match="define"):
        pk.Kernel(SCALE, "scale", defines)


@pytest.mark.parametrize(
    ("name", "line", "blamed"),
    [
        ("broken", "nonsense;", "broken.cpp:3: nonsense;"),
        ("broken", "pk::bit_cast<double>(*x);", "broken.cpp:3: pk::bit_cast<double>(*x);"),  # fails inside the header
        ("misspelt", "", "the source must define a kernel called misspelt"),
    ],
)
@pytest.mark.parametrize("target", ["host", "sm_80", "gfx942"])
def test_a_compile_error_begins_with_the_users_line(target, name, line, blamed):
    source = f'extern "C" __global__ void broken(float* x) {{\r\n  int unused;\r\n  {line}\r\n}}'
    require(compilers.offline, targets.find(target))
    with pytest.raises(pk.CompileError) as raised:
        pk.Kernel(source, name, {"A": 1, "B": 2}).build(target)
    assert str(raised.value).startswith(blamed)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if (pk::lane_index()) pk::sync_wave(); else pk::sync_block();", "deadlock"),
        ("if (pk::lane_index()) pk::sync_wave(); else pk::shuffle(1, 0);", "skip this shuffle"),
        ("pk::load_vector<4>(x + 1);", "misaligned vector access"),
    ],
)
def test_the_host_reports_what_would_hang_or_fault_a_gpu(body, message):
    with pytest.raises(pk.DeviceError, match=message):
        pk.Kernel(f'extern "C" __global__ void bad(float* x) {{ {body} }}', "bad")(X, grid=1, block=32)


def test_square_root_and_logarithm(device):
    body = "const int i = threadIdx.x; roots[i] = pk::sqrt(x[i]), logs[i] = pk::log(x[i]);"
    kernel = pk.Kernel(
        f'extern "C" __global__ void both(const float* x, float* roots, float* logs) {{ {body} }}', "both"
    )
    x = torch.tensor([0, 1, 1.001, 2, 1e-30, 1e30, -1, torch.inf], device=device)
    roots, logs = torch.empty_like(x), torch.empty_like(x)
    kernel(x, roots, logs, grid=1, block=len(x))
    torch.testing.assert_close((roots, logs), (x.sqrt(), x.log()), rtol=4e-7, atol=0, equal_nan=True)
