"""The HIP driver, through the real hipRTC and hip-python, over a stand-in for the runtime and for torch's GPUs.

The stand-in runs the same source on the host with the parameters that it was given, so results can be checked too.
"""

import contextlib
import ctypes
import io
import json
import multiprocessing
import os
import shutil
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from toolchains import require, require_module
from typer.testing import CliRunner

import portakern as pk
from portakern import suite
from portakern.runtime import compilers, dispatch, first_contact, manifest, rocm, settings, targets
from portakern.runtime.compilers import hiprtc
from portakern.runtime.drivers import hip, host
from portakern.runtime.drivers.base import Geometry
from portakern.suite.accuracy import require_equal
from portakern.suite.case import Cases
from portakern.tools import cli
from portakern.tools.matrix import plan, runner, worker

pytestmark = pytest.mark.skipif(bool(torch.version.hip), reason="this process has the real HIP runtime")

ON_LAUNCH = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_uint), *[ctypes.c_void_p] * 2
)
SIDE_STREAM = 0x7F00_1234_5600  # plus the device
SCALE = """extern "C" __global__ void scale(char tag, float* x, short count, double by) {
  if (pk::thread_index() < count) x[pk::thread_index()] *= by; }"""


@pytest.fixture(scope="session")  # hip-python keeps the first library that it has called
def stand_in(tmp_path_factory):
    require_module("hip")
    path = tmp_path_factory.mktemp("torch lib") / "libamdhip64.so.7"
    source = Path(__file__).with_name("hip_stand_in.cpp").read_text() + "\n"
    options = ["-std=c++17", "-shared", "-fPIC"]
    path.write_bytes(compilers.native(targets.HOST).compile(source, options).image)
    return path


def declared_sizes(image):
    """Each parameter's size as the code object states it, which is how many bytes the real runtime copies."""
    import msgpack
    from elftools.elf.elffile import ELFFile

    note = next(ELFFile(io.BytesIO(image)).get_section_by_name(".note").iter_notes())
    (kernel,) = msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]
    return [entry[".size"] for entry in kernel[".args"] if not entry[".value_kind"].startswith("hidden")]


class Machine:
    """Makes torch look like a ROCm build with two GPUs, whose memory is the host's."""

    def __init__(self, library, monkeypatch):
        self.runtime = ctypes.CDLL(str(library))
        self.architectures = [("gfx90a:sramecc+:xnack-", 64), ("gfx1100", 32)]
        self.streams, self.captured_stream = [0, 0], None
        self.launches, self.built, self.status = [], {}, 0
        self.name, self.is_broken = f"Stand-in {time.time_ns()}", lambda target: False  # no cache has met it
        self._monkeypatch, self._callback = monkeypatch, ON_LAUNCH(self._on_launch)
        ctypes.c_void_p.in_dll(self.runtime, "on_launch").value = ctypes.cast(self._callback, ctypes.c_void_p).value
        self.runtime.hipSetDevice(0)
        self.capture(None)

        build = hiprtc.Hiprtc.build

        def remembering_build(compiler, source, target):
            binary = build(compiler, source, target)
            self.built[ctypes.cast(binary.image, ctypes.c_void_p).value] = (binary.image, source, target)
            return binary

        monkeypatch.setattr(hiprtc.Hiprtc, "build", remembering_build)
        monkeypatch.setattr(torch.version, "hip", "7.0.0")
        monkeypatch.setattr(torch._C, "_cuda_getDevice", self.current_device, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", self.streams.__getitem__, raising=False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_device_properties", self._properties)
        monkeypatch.setattr(torch.cuda, "Stream", lambda index: SIDE_STREAM + 0x100 + index)
        monkeypatch.setattr(torch.cuda, "stream", self.on_stream)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.captured_stream in self.streams)

    def current_device(self):
        index = ctypes.c_int()
        self.runtime.hipGetDevice(ctypes.byref(index))
        return index.value

    def capture(self, stream):
        self.captured_stream = stream
        ctypes.c_int.in_dll(self.runtime, "capturing").value = stream is not None

    @contextlib.contextmanager
    def on_stream(self, stream):
        index = stream & 0xFF
        before, self.streams[index] = self.streams[index], stream
        try:
            yield
        finally:
            self.streams[index] = before

    def use(self, index):
        """From here on, CPU tensors count as being on that GPU."""
        device = dispatch.gpu(index)
        device.torch_device = torch.device("cpu")
        self.launches.clear()
        contact = first_contact.settle(device, device.target)
        self.self_tests, self.launches = self.launches, []
        site = dispatch.Site(device, contact.target, lambda s, t: lambda: torch.empty(s, dtype=t), contact=contact)
        self._monkeypatch.setattr(dispatch, "site_of", lambda where: site)
        return site

    def _properties(self, index):
        name, wave_size = self.architectures[index]
        sizes = {"multi_processor_count": 8, "L2_cache_size": 2**22, "total_memory": 2**34}
        return SimpleNamespace(name=self.name, gcnArchName=name, warp_size=wave_size, **sizes)

    def _on_launch(self, image, name, device, sizes, stream, parameters):
        image, source, target = self.built[image]
        pointers = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))
        launch = SimpleNamespace(
            name=name.decode(),
            device=device,
            stream=stream or 0,
            geometry=Geometry(tuple(sizes[:3]), tuple(sizes[3:6]), sizes[6]),
            arguments=[ctypes.string_at(pointers[n], size) for n, size in enumerate(declared_sizes(image))],
            manifest=manifest.read(image),
        )
        self.launches.append(launch)
        if not self.status and not self.is_broken(target):
            twin = compilers.native(targets.HOST).build(source, target).image
            host.HostDevice(target).load(twin, launch.name, launch.manifest).launcher(launch.geometry, ())(parameters)
        return self.status


@pytest.fixture
def machine(stand_in, monkeypatch):
    require(hiprtc.find), require_module("elftools"), require_module("msgpack")
    dispatch.gpu.cache_clear()
    with settings.override(allocate=lambda *args, **options: None):  # a scope of its own, so that no plan is shared
        yield Machine(stand_in, monkeypatch)
    dispatch.gpu.cache_clear()


def test_argument_bytes_and_geometry(machine):
    machine.use(0)
    x = torch.ones(8)
    pk.Kernel(SCALE, "scale")(7, x, 5, 2.5, grid=(1, 1, 1), block=(64, 1, 1), shared_bytes=48)
    (launch,) = machine.launches
    assert launch.arguments == [b"\7", struct.pack("P", x.data_ptr()), struct.pack("h", 5), struct.pack("d", 2.5)]
    assert (launch.name, launch.geometry) == ("scale", Geometry((1, 1, 1), (64, 1, 1), 48))
    assert x.tolist() == [2.5] * 5 + [1] * 3


def test_each_axis_arrives_in_its_place(machine):
    machine.use(0)
    pk.Kernel(SCALE, "scale")(0, torch.ones(1), 0, 1.0, grid=(3, 5, 7), block=(16, 2, 4))
    assert machine.launches[0].geometry == Geometry((3, 5, 7), (16, 2, 4), 0)


@pytest.mark.parametrize("index", [0, 1])
def test_the_ops(machine, index):
    machine.use(index)
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(1, 70, 2, 64, generator=generator).half()
    a = torch.randint(-128, 128, (40, 96), generator=generator, dtype=torch.int8)
    chunks = torch.randn(3, 64, 64, generator=generator) / 10
    torch.testing.assert_close(pk.attention(q, q, q), pk.reference.attention(q, q, q), atol=4e-3, rtol=4e-3)
    torch.testing.assert_close(pk.softmax(chunks), pk.reference.softmax(chunks))
    torch.testing.assert_close(pk.int8_matmul(a, a), pk.reference.int8_matmul(a, a))
    torch.testing.assert_close(pk.chunked_inverse(chunks), pk.reference.chunked_inverse(chunks))
    assert [launch.device for launch in machine.launches] == [index] * 4
    assert all(list(map(len, launch.arguments)) == [launch.manifest.size] for launch in machine.launches)


def test_the_stream_is_read_at_each_launch(machine):
    machine.use(0)
    x = torch.ones(1)
    launch = pk.Kernel(SCALE, "scale").prepare(0, x, 1, 2.0, grid=1, block=64)
    with machine.on_stream(SIDE_STREAM):
        launch(x)
    launch(x)
    assert [launch.stream for launch in machine.launches] == [SIDE_STREAM, 0]


def test_another_gpu_runs_it_and_the_current_one_stays(machine):
    assert machine.use(1).target.name == "gfx1100"
    kernel, x = pk.Kernel(SCALE, "scale"), torch.ones(1)
    kernel(0, x, 1, 2.0, grid=1, block=32)
    with ThreadPoolExecutor(1) as pool:  # as a backward pass does
        pool.submit(kernel, 0, x, 1, 2.0, grid=1, block=32).result()
    assert [launch.device for launch in machine.launches] == [1, 1]
    assert machine.current_device() == 0 and x.item() == 4


def test_a_first_call_under_capture(machine):
    machine.use(0)
    machine.capture(SIDE_STREAM)
    with machine.on_stream(SIDE_STREAM):
        pk.Kernel(SCALE, "scale")(0, torch.ones(1), 1, 2.0, grid=1, block=64)
    assert [launch.stream for launch in machine.launches] == [SIDE_STREAM]
    assert machine.runtime.current_capture_mode() == 0


def test_an_unknown_gpu_without_rocwmma_is_tested_outside_the_capture(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("ROCWMMA_INCLUDE", str(tmp_path))
    machine.architectures[0] = ("gfx1031", 32)
    machine.capture(SIDE_STREAM)
    with machine.on_stream(SIDE_STREAM), pytest.warns(UserWarning, match="plain arithmetic .* on gfx1031.*rocWMMA"):
        assert machine.use(0).target.matrix == "plain"
    assert {(launch.name, launch.stream) for launch in machine.self_tests} == {("known_answers", SIDE_STREAM + 0x100)}


def test_a_gpu_whose_loads_to_lds_fail_does_without_them_from_then_on(machine):
    machine.architectures[0], machine.is_broken = ("gfx942", 64), lambda target: target.copy == "lds_direct"
    for self_tests in (2, 0):
        dispatch.gpu.cache_clear()
        with pytest.warns(UserWarning, match="uses the mfma products and plain copies of CDNA 3 on gfx942"):
            machine.use(0)
        assert len(machine.self_tests) == self_tests
    a = torch.randint(-128, 128, (40, 96), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    assert torch.equal(pk.int8_matmul(a, a), pk.reference.int8_matmul(a, a))

    dispatch.gpu.cache_clear()
    found = pk.probe()[0]
    assert (found.lowering, found.copy) == ("mfma", "plain")
    assert found.self_test.startswith("passed, with") and "lds_direct copies" in found.notes[0]


def test_the_matrix_tells_all_that_is_known_of_a_gpu_that_stepped_down(machine, monkeypatch):
    machine.architectures[0], machine.is_broken = ("gfx942", 64), lambda target: target.copy == "lds_direct"
    with pytest.warns(UserWarning, match="which is slower"):
        machine.use(0)
    cases = Cases("int8")
    cases.add(multiplies)
    monkeypatch.setattr(suite, "CASES", tuple(cases))
    monkeypatch.setattr(worker.multiprocessing, "get_context", lambda method: multiprocessing.context.ForkContext())
    run = runner.run(plan.Plan([plan.Job("gfx942", "hardware")], ["int8"], False, {}), most_workers=1)
    (series,) = json.loads(json.dumps(run))["series"]
    self_test, case = series["results"]
    assert (self_test["status"], case["status"], case["kernels"]) == ("failed", "passed", [0])
    assert "lds_direct copies of CDNA 3" in self_test["message"] and "plain copies" in case["departures"][0]
    assert (series["device"]["copy"], series["device"]["driver"][:7]) == ("plain", "HIP 7.0")
    (kernel,) = series["kernels"]
    assert kernel["config"]["wave_rows"] and kernel["registers"] > 16 and kernel["occupancy"]["blocks"] >= 1


def multiplies(trial):
    torch.set_num_threads(1)  # a forked child would wait for ever for its parent's OpenMP threads
    a = trial.integers(40, 96, dtype=torch.int8)
    require_equal(pk.int8_matmul(a, a), pk.reference.int8_matmul(a, a))


def test_an_architecture_that_hiprtc_lacks(machine):
    machine.architectures[0] = ("gfx9999:xnack-", 64)
    with pytest.raises(pk.ToolchainError, match="cannot build for gfx9999"):
        machine.use(0)


def test_too_many_threads_for_a_dispatch(machine):
    machine.use(0)
    kernel, args = pk.Kernel(SCALE, "scale"), (0, torch.ones(1), 0, 1.0)
    kernel.prepare(*args, grid=2**24 - 1, block=256)
    with pytest.raises(ValueError, match=r"under 2\*\*32.*16777216"):
        kernel.prepare(*args, grid=2**24, block=256)


def test_failures_are_told_and_not_left_for_torch(machine):
    device = machine.use(1).device
    with pytest.raises(
        pk.DeviceError, match=r"load scale for gfx1100: device kernel image is invalid \(hipErrorInvalidImage"
    ):
        device.load(b"rubbish", "scale", None)
    machine.status = 719
    with pytest.raises(pk.DeviceError, match=r"launch scale.*hipErrorLaunchFailure"):
        pk.Kernel(SCALE, "scale")(0, torch.ones(1), 1, 2.0, grid=1, block=32)
    assert (machine.runtime.hipGetLastError(), machine.current_device()) == (0, 0)


def test_probe(machine, monkeypatch):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    report = json.loads(CliRunner().invoke(cli.app, ["probe", "--json"]).stdout)
    told = [
        (gpu["device"], gpu["vendor"], gpu["arch"], gpu["wave_size"], gpu["async_copy"]) for gpu in report["devices"]
    ]
    assert told[:2] == [("cuda:0", "amd", "gfx90a", 64, False), ("cuda:1", "amd", "gfx1100", 32, False)]
    assert "HSA_OVERRIDE_GFX_VERSION=11.0.0" in report["devices"][1]["notes"][0]
    assert report["devices"][0]["driver"].startswith("HIP 7.0.51831, ")
    assert (report["devices"][0]["self_test"], machine.launches) == ("not run yet", [])
    assert "hip" not in report["missing"] and "cuda" in report["missing"]


def test_no_gpu_is_one_sentence(machine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(pk.ToolchainError, match="found no GPU"):
        hip.device_count()


@pytest.mark.parametrize("already_bound", [False, True])
def test_never_a_second_runtime(stand_in, tmp_path, already_bound):
    """Left alone, hip-python would open the copy that ROCM_PATH or the loader's path leads to."""
    (tmp_path / "lib").mkdir()
    shutil.copy(stand_in, tmp_path / "lib" / "libamdhip64.so")
    (tmp_path / "torch" / "lib").mkdir(parents=True)
    torchs = shutil.copy(stand_in, tmp_path / "torch" / "lib" / "libamdhip64.so.6")
    script = """
import ctypes, sys, torch
from hip import hip
from portakern.runtime import rocm
from portakern.runtime.drivers import hip_binding
torch.__file__ = sys.argv[1] + "/torch/__init__.py"
ctypes.CDLL(sys.argv[2])
if sys.argv[3] == "True":
    hip.hipGetDevice()
hip_binding.runtime()[0].hipGetDevice()
print(*rocm.loaded(rocm.RUNTIME))
"""
    environment = {**os.environ, "ROCM_PATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path / "lib")}
    command = [sys.executable, "-c", script, tmp_path, torchs, str(already_bound)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if already_bound:
        assert "ToolchainError: hip-python already uses a HIP runtime other than" in done.stderr
    else:
        assert done.stdout.strip() == str(torchs), done.stderr


def test_libraries_are_found_beside_torchs_runtime_and_then_under_rocm_path(tmp_path, monkeypatch):
    in_rocm, in_torch = tmp_path / "lib" / "libhiprtc.so.7", tmp_path / "wheel" / "libhiprtc-0123abcd.so"
    for path in (in_rocm, in_torch, in_rocm.with_name("libhiprtc-builtins.so")):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert rocm.locate(rocm.HIPRTC) == in_rocm
    monkeypatch.setattr(rocm, "loaded", lambda name: [in_torch.with_name("libamdhip64.so")] * (name == rocm.RUNTIME))
    assert rocm.locate(rocm.HIPRTC) == in_torch
    in_torch.with_name("libamd_comgr.so").touch()
    with pytest.raises(pk.ToolchainError, match=r"does not work.*reinstall ROCm"):
        hiprtc.Hiprtc(in_torch)
