"""The OpenCL back end, on the first device. In CI that is PoCL."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import tutorial

import portakern as pk
from portakern import suite
from portakern.runtime import dispatch
from portakern.runtime.compilers import spirv
from portakern.runtime.drivers import opencl, staging
from portakern.runtime.drivers.base import Extent

CASES = [
    "header/fragments[dtype=float16]",
    "header/fragments[dtype=float16,offset=1]",
    "attention/random[dtype=float16,D=64,B=2,Tq=200,H=4,Hkv=2,causal=True]",
    "attention/random[dtype=bfloat16,D=128,Tq=300,Tk=100,causal=True]",
    "attention/views[kind=fused]",
    "attention/empty",
    "attention/random[cache=int8,Tq=1,H=4,Hkv=1,kv_lens=(0,1,300,128),page=16]",  # copies that overlap
    # Only what a kernel's arguments cover is copied back, and this one is wrong without its sums' corrections.
    pytest.param("attention/gradients[B=2,Tq=2048,Tk=24,H=4,D=32,mask=float:K,dtype=float32]", marks=pytest.mark.slow),
    "softmax/random[dtype=bfloat16,rows=70,width=255]",
    "softmax/random[dtype=float32,rows=3,width=1025]",
    "softmax/non_finite_rows[dtype=bfloat16,width=77]",
    "softmax/other_dimensions[dim=1,shape=(2,200,40)]",
    "int8/exact[M=257,N=300,K=144]",
    "int8/scaled[dtype=bfloat16]",
    "int8/views",
    "int8/near_the_top_of_fp16[rotate=True]",  # copies between differently aligned places
    "inverse/contiguous[C=7]",
    "inverse/bsnd[C=32,T=33,dtype=float16]",
    "inverse/views",
]
CPU = torch.device("cpu")


@pytest.fixture
def on_opencl():
    try:
        device = dispatch.opencl_device(0)
        device.compiler()
    except pk.ToolchainError as error:
        (pytest.fail if os.environ.get("PORTAKERN_REQUIRE_TOOLCHAINS") == "1" else pytest.skip)(str(error))
    with pk.config(opencl=0):
        yield device


def kernel(fields, body, threads=32):
    return pk.Kernel(f"struct Args {{ {fields} }};\nPK_KERNEL(k, Args, pk::NoShared, {threads}, 1) {{ {body} }}", "k")


def python(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PORTAKERN_EMULATE"}
    command = [sys.executable, "-c", f"import torch, portakern as pk\n{code}"]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", CASES)
def test_suite(on_opencl, name):
    outcome = suite.run({case.id: case for case in suite.CASES}[name], "cpu")
    assert outcome.status == "passed", outcome.message


def test_numpy_arrays(on_opencl):
    x = np.linspace(-3, 3, 60, dtype=np.float32).reshape(3, 20)
    y = pk.softmax(x)
    assert isinstance(y, np.ndarray)
    torch.testing.assert_close(torch.from_numpy(y), torch.from_numpy(x).softmax(-1))


def test_waves_may_take_different_paths(on_opencl):
    body = """
      int x = pk::lane_index();
      for (int n = 0; n < pk::wave_index(); ++n) x = pk::shuffle(x, pk::lane_index() + 1) + 100;
      pk::dynamic_shared<int>()[pk::thread_index()] = x;
      pk::sync_block();
      args.out[pk::thread_index()] = pk::dynamic_shared<int>()[127 - pk::thread_index()];
    """
    out, size = torch.zeros(128, dtype=torch.int32), on_opencl.target.wave_size
    kernel("int* out;", body, threads=128)(out, grid=1, shared_bytes=512)
    assert out.tolist()[::-1] == [(t + t // size) % size + 100 * (t // size) for t in range(128)]


@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.float32, "float"), (torch.int32, "int"), (torch.int64, "pk::int64")]
)
def test_atomic_add(on_opencl, dtype, name):
    total = torch.tensor([5, 7], dtype=dtype)
    kernel(f"{name}* total;", f"pk::atomic_add<{name}>(args.total + pk::thread_index() % 2, 3);")(total, grid=(9, 2))
    assert total.tolist() == [5 + 3 * 16 * 18, 7 + 3 * 16 * 18]


def test_an_array_shifts_within_itself(on_opencl):
    """The optimiser makes a memmove of each loop."""
    body = """
      int *down = args.down, *up = args.up;
      const int count = args.count;
      for (int i = 1; i < 4; ++i) down[i - 1] = down[i];
      for (int i = count; i > 0; --i) up[i] = up[i - 1];"""
    down, up = torch.arange(4, dtype=torch.int32), torch.arange(100, dtype=torch.int32)
    kernel("int *down, *up; int count;", body, threads=1)(down, up, 99, grid=1)
    assert (down.tolist(), up.tolist()) == ([1, 2, 3, 3], [0, *range(99)])


def test_the_tutorial(on_opencl):
    assert tutorial.run(tutorial.FUSED, tutorial.TILED, tutorial.PORTED)["c"].any()


def test_a_kernel_in_cuda_words(on_opencl):
    source = """extern "C" __global__ void reverse(bool negate, const float* from, float* to, int add, int* none) {
      __shared__ float staged[6];
      const int t = threadIdx.y * blockDim.x + threadIdx.x;
      staged[t] = from[6 * blockIdx.x + t];
      __syncthreads();
      to[6 * blockIdx.x + t] = (negate ? -1 : 1) * staged[5 - t] + add + (none != nullptr);
    }"""
    x, y = torch.arange(12.0).view(2, 6), torch.zeros(2, 6)
    pk.Kernel(source, "reverse")(True, x, y, 10, None, grid=2, block=(3, 2))
    assert torch.equal(y, 10 - x.flip(1))


def test_only_a_views_own_elements_come_back(on_opencl):
    whole = torch.zeros(4, 8)
    scribble = kernel("pk::Tensor<float, 2> x;", "if (pk::thread_index() < 27) args.x.data[pk::thread_index()] = 1;")
    scribble(whole[:, 1:4], grid=1)
    assert whole.tolist() == [[0, 1, 1, 1, 0, 0, 0, 0]] * 4


def test_copies_keep_their_overlap_and_alignment(on_opencl):
    body = (
        "args.out[0] = args.b - args.a, args.out[1] = pk::uint64(args.a) % 16, args.out[2] = pk::uint64(args.c) % 16;"
    )
    x, c, out = (
        torch.zeros(64, dtype=torch.int8),
        torch.zeros(9, dtype=torch.int8)[7:],
        torch.zeros(3, dtype=torch.int64),
    )
    kernel("const pk::int8 *a, *b, *c; pk::int64* out;", body, threads=1)(x[3:40], x[20:], c, out, grid=1)
    assert out.tolist() == [17, x[3:].data_ptr() % 16, c.data_ptr() % 16]


def test_a_region_covers_a_tensor_that_holds_another():
    extents = [Extent(0, 4, (2,), (1,), True), Extent(1, 4, (100,), (1,), False), Extent(2, 4, (5,), (1,), False)]
    staged = staging.Staging(np.array([4104, 4096, 0], np.uint64).tobytes(), extents)
    assert staged.inputs == [staging.Region(4096, 400, 128)]
    assert staged.header.tolist() == [1, 1, 0, 136, 128, 0]


def test_a_block_over_the_devices_limit_is_unsupported(on_opencl, monkeypatch):
    fill, out = kernel("int* out;", "args.out[0] = 1;"), torch.zeros(1, dtype=torch.int32)
    monkeypatch.setattr(fill._load(dispatch.site_of(CPU))[0], "_most_threads", 16)
    with pytest.raises(NotImplementedError, match="at most 16 threads"):
        fill(out, grid=1)


def test_local_memory_is_all_usable_and_no_more(on_opencl):
    limit, out = on_opencl.target.shared_limit, torch.zeros(1, dtype=torch.int32)
    body = (
        "char& last = pk::dynamic_shared<char>()[pk::shared_limit - 1]; last = 7; pk::sync_block(); *args.out = last;"
    )
    kernel("int* out;", body, threads=1)(out, grid=1, shared_bytes=limit)
    assert out.item() == 7
    with pytest.raises(ValueError, match="shared_bytes"):
        kernel("int* out;", body, threads=1)(out, grid=1, shared_bytes=limit + 1)


def test_a_compile_error_names_the_line(on_opencl):
    with pytest.raises(pk.CompileError, match=r"k\.cpp:2:.*nonsense"):
        kernel("int* out;", "nonsense();")(torch.zeros(1, dtype=torch.int32), grid=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["header/fragments[dtype=float16]", "softmax/random[dtype=float32,rows=3,width=1025]", "int8/views"]
)
def test_sub_groups_as_waves(on_opencl, name):
    """A CPU's sub-groups serve for these, whose waves all take one path. Devices are opened once in a process."""
    code = f"""from portakern import suite
case = {{case.id: case for case in suite.CASES}}[{name!r}]
print(pk.runtime.dispatch.opencl_device(0).uses_sub_groups, suite.run(case, "cpu"))"""
    done = python(code, PORTAKERN_OPENCL="0", PORTAKERN_OPENCL_WAVES="sub_groups")
    assert done.stdout.startswith("True Outcome(status='passed'"), done.stdout + done.stderr


def test_shared_memory_over_the_devices_limit_is_unsupported(on_opencl):
    source = "struct Args { int* out; }; struct Big { char x[pk::shared_limit + 1]; }; PK_KERNEL(k, Args, Big, 1, 1) {}"
    with pytest.raises(NotImplementedError, match="k needs more local memory"):
        pk.Kernel(source, "k")(torch.zeros(1, dtype=torch.int32), grid=1)


def test_the_innermost_of_emulate_and_opencl_wins(on_opencl):
    with pk.config(emulate="gfx942"):
        assert dispatch.site_of(CPU).target.name == "gfx942"
        with pk.config(opencl=0), pk.config(async_copy=False):
            assert dispatch.site_of(CPU).device is on_opencl
    with pk.config(emulate="host"):
        assert dispatch.site_of(CPU).target.name == "host"


def test_the_environment_chooses_the_device(on_opencl):
    done = python("print(pk.runtime.dispatch.site_of(torch.device('cpu')).target.name)", PORTAKERN_OPENCL="0")
    assert done.stdout == "opencl\n", done.stderr


def test_a_missing_device_is_named(on_opencl):
    with pk.config(opencl=opencl.device_count()), pytest.raises(ValueError, match=r"there are: 0 \("):
        pk.softmax(torch.ones(3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opencl": -1}, ValueError, "opencl must be at least 0"),
        ({"opencl": "gpu"}, TypeError, "opencl must be an integer"),
        ({"opencl": True}, TypeError, "opencl must be a device's number"),
        ({"opencl": 0, "emulate": "gfx942"}, ValueError, "give one of them"),
    ],
)
def test_bad_config(options, error, message):
    with pytest.raises(error, match=message):
        pk.config(**options)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"PORTAKERN_OPENCL": "gpu"}, "PORTAKERN_OPENCL must be a device's number"),
        ({"PORTAKERN_OPENCL": "0", "PORTAKERN_EMULATE": "gfx942"}, "set one of them"),
    ],
)
def test_bad_environment(environment, message):
    assert message in python("pk.softmax(torch.ones(3))", **environment).stderr


def test_a_bad_kind_of_waves(on_opencl, monkeypatch):
    monkeypatch.setenv("PORTAKERN_OPENCL_WAVES", "fast")
    with pytest.raises(ValueError, match="PORTAKERN_OPENCL_WAVES must be"):
        opencl.OpenclDevice(0)


def test_missing_tools_say_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PORTAKERN_CLANG", str(tmp_path / "clang"))
    with pytest.raises(pk.ToolchainError, match="install clang-22"):
        spirv.find.__wrapped__(False)
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    with pytest.raises(pk.ToolchainError, match="`opencl` extra"):
        opencl._api.__wrapped__()
