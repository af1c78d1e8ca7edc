"""CUDA's usual device functions, in a user's own kernel, on every target."""

import pytest
import torch
from toolchains import require

import portakern as pk
from portakern.runtime import compilers, dispatch, targets

X = torch.tensor([0.1, 0.45, 0.7, 0.93])
Y = torch.tensor([2.5, -1.5, 0.25, 3.0])
SAME_NAME = "acos asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log log10 log1p log2 rsqrt"
MATH = {
    **{f"{name}f(x)": getattr(torch, name)(X) for name in f"{SAME_NAME} sin sinh sqrt tan tanh".split()},
    **{f"{name}f(x, y)": getattr(torch, name)(X, Y) for name in ("atan2", "copysign", "fmax", "fmin", "fmod", "hypot")},
    "acoshf(1 + x)": (1 + X).acosh(),
    "cbrtf(x)": X ** (1 / 3),
    "exp10f(x)": 10**X,
    "tgammaf(x)": X.lgamma().exp(),
    "powf(x, y)": X**Y,
    "fmaf(x, y, 2)": X * Y + 2,
    "fabsf(y) + truncf(y) + rintf(y)": Y.abs() + Y.trunc() + Y.round(),
    "roundf(y)": torch.tensor([3.0, -2, 0, 3]),
    "sin(x) + pow(x, 2) + sqrt(x) + abs(y)": X.sin() + X**2 + X.sqrt() + Y.abs(),
    "min(x, y) + max(int(y), 1)": X.minimum(Y) + Y.trunc().clamp(min=1),
    "__expf(x) + __logf(x) + __fdividef(x, y) + __saturatef(y)": X.exp() + X.log() + X / Y + Y.clamp(0, 1),
    "isnan(sqrtf(y)) + 2 * isinf(x) + 4 * isfinite(x)": 4.0 + (Y < 0),
    "__int_as_float(__float_as_int(y)) + __float2int_rn(y)": Y + Y.round(),
    "__popc(13) + 10 * __ffs(12) + 100 * __clz(1)": torch.full((4,), 3133.0),
}
FUNCTIONS = pk.Kernel(
    'extern "C" __global__ void functions(const float* xs, const float* ys, float* out) {\n'
    + "const float x = xs[threadIdx.x], y = ys[threadIdx.x];\n"
    + "".join(f"out[{4 * n} + threadIdx.x] = {call};\n" for n, call in enumerate(MATH))
    + "}",
    "functions",
)
TOGETHER = pk.Kernel(
    """
    extern "C" __global__ void together(int* x) {
      const int n = threadIdx.x;
      atomicAdd(x, n), atomicSub(x + 1, 2), atomicMin(x + 2, 5 - n), atomicMax(x + 3, n);
      atomicOr(x + 4, 1 << n % 5), atomicAnd(x + 5, ~(1 << n % 3)), atomicXor(x + 6, n == 7 ? 9 : 0);
      atomicInc(reinterpret_cast<unsigned*>(x + 7), 9);
      if (atomicCAS(x + 8, 0, 3) == 0) atomicExch(x + 9, 4);
      const auto votes = pk::ballot(n % 4 == 1);
      if (pk::lane_index() == 0) atomicAdd(x + 10, __popcll(votes)), atomicMax(x + 11, __ffsll(votes));
    }
    """,
    "together",
)
GREETING = pk.Kernel(
    'extern "C" __global__ void greet(const int* x) { if (threadIdx.x == 2) printf("lane %d has %d\\n", 2, x[2]); }',
    "greet",
)


@pytest.fixture(params=["host", "gfx942", "opencl", "gpu"])
def where(request):
    if request.param == "gpu":
        yield request.getfixturevalue("gpu")
        return
    if request.param == "opencl":
        require(lambda: dispatch.opencl_device(0).compiler())
    with pk.config(opencl=0) if request.param == "opencl" else pk.config(emulate=request.param):
        yield torch.device("cpu")


def test_arithmetic(where):
    out = torch.empty(len(MATH), 4, device=where)
    FUNCTIONS(X.to(where), Y.to(where), out, grid=1, block=4)
    torch.testing.assert_close(dict(zip(MATH, out.cpu(), strict=True)), MATH)


def test_atomics_and_a_ballot(where):
    x = torch.tensor([0, 0, 0, 0, 0, 255, 1, 0, 0, 0, 0, 0], dtype=torch.int32, device=where)
    TOGETHER(x, grid=1, block=128)
    assert x.tolist() == [127 * 64, -256, -122, 127, 31, 248, 8, 8, 3, 4, 32, 2]


def test_printf(where, capfd):
    x = torch.arange(10, 14, dtype=torch.int32, device=where)
    GREETING(x, grid=1, block=4)
    x.cpu()
    assert capfd.readouterr().out == "lane 2 has 12\n"


@pytest.mark.parametrize("name", ["sm_80", "gfx942", "gfx1100"])
def test_they_compile(name):
    target = targets.find(name)
    compiler = require(compilers.native, target)
    assert all(kernel.build(target, compiler).image for kernel in (FUNCTIONS, TOGETHER, GREETING))


def test_with_the_namespace_open_the_headers_own_are_chosen():
    body = "using namespace pk; *x = exp(-200.0f) + max(1, 2) + sqrt(4.0f) + abs(-1.0f) + fma(1.0f, 2.0f, 3.0f);"
    x = torch.zeros(1)
    pk.Kernel(f'extern "C" __global__ void k(float* x) {{ {body} }}', "k")(x, grid=1, block=1)
    assert x.item() == 10
