"""An alias lowering is trusted on a GPU only after a known product comes out right there."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

import portakern as pk
from portakern.runtime import compilers, dispatch, self_test, targets
from portakern.runtime.drivers import host
from portakern.runtime.drivers.gpu import Gpu

FILL = 'extern "C" __global__ void fill(int* x) { x[0] = 1; }'
# What a wmma library does on an architecture that it does not know, here for one size of element.
SILENT = """#include <portakern.h>
namespace pk::vendor_wmma {{ template <class D, class A, class B>
void maybe_mma(D& d, const A& a, const B& b, const D& c) {{
  if (sizeof(a.x[0]) != {}) mma_sync(d, a, b, c); }} }}
#define mma_sync maybe_mma
"""


class HostGpu(Gpu):
    """A GPU that is really the host."""

    def __init__(self, architecture, silent_bytes=None):
        super().__init__(0)
        self.architecture, self.torch_device, self.loaded = architecture, torch.device("cpu"), []
        self._silent_bytes = silent_bytes

    def compiler(self):
        def build(source, target):
            broken = self._silent_bytes and target.matrix == "alias"
            prelude = SILENT.format(self._silent_bytes) if broken else ""
            return compilers.native(targets.HOST).build(prelude + source, target)

        return SimpleNamespace(build=build)

    def relaxed_capture(self):
        return contextlib.nullcontext()

    def load(self, image, name, manifest):
        self.loaded.append(name)
        return host.HostDevice(self.architecture).load(image, name, manifest)


@pytest.fixture
def run_on(monkeypatch):
    properties = SimpleNamespace(name="Stand-in", multi_processor_count=2, L2_cache_size=2**20)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "Stream", lambda index: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def run(device, lowering="auto"):
        self_test.settle(device)
        site = dispatch.Site(device, device.target.restricted(lowering), device.allocator)
        monkeypatch.setattr(dispatch, "site_of", lambda where: site)
        pk.Kernel(FILL, "fill")(torch.zeros(1, dtype=torch.int32), grid=1, block=1)
        return site.target

    return run


def test_unknown_architectures_start_from_the_alias():
    old, new = targets.for_nvidia_gpu(7, 2, 1000), targets.for_nvidia_gpu(13, 0, 2000)
    assert (old.matrix, old.copy, old.multiplies_bfloat16, old.shared_limit) == ("alias", "plain", False, 1000)
    assert (new.name, new.matrix, new.copy, new.multiplies_bfloat16) == ("sm_130", "alias", "cp_async", True)
    assert targets.for_nvidia_gpu(9, 0, 227 * 1024) == targets.find("sm_90a")
    assert targets.for_amd_gpu("gfx942:sramecc+:xnack-", 64) == targets.find("gfx942")


def test_an_unknown_gpu_keeps_a_working_alias_and_is_tested_once(run_on):
    device, seed = HostGpu(targets.for_amd_gpu("gfx908:xnack-", 64)), torch.get_rng_state()
    assert run_on(device).matrix == run_on(device).matrix == "alias"
    assert device.loaded == [self_test.KERNEL] * len(self_test.ELEMENTS) + ["fill"] * 2
    assert torch.equal(seed, torch.get_rng_state())


def test_an_unknown_gpu_whose_alias_is_wrong_gets_plain_arithmetic(run_on):
    with pytest.warns(UserWarning, match="plain arithmetic on gfx1300.*float16 product wrong"):
        assert run_on(HostGpu(targets.for_amd_gpu("gfx1300", 32), silent_bytes=2)).matrix == "plain"


@pytest.mark.parametrize(("silent_bytes", "dtype"), [(2, "float16"), (1, "int8")])
def test_a_wrong_alias_that_was_asked_for_raises(run_on, silent_bytes, dtype):
    device = HostGpu(targets.find("gfx1201"), silent_bytes)
    run_on(device)
    assert device.loaded == ["fill"]
    with pytest.raises(pk.DeviceError, match=f"alias lowering gets a known torch.{dtype} product wrong.*gfx1201"):
        run_on(device, "alias")
    assert device.loaded.count("fill") == 1


def test_on_hardware_under_capture(gpu):
    device, x = dispatch.gpu(gpu.index), torch.zeros(1, dtype=torch.int32, device=gpu)
    try:
        device.compiler().options(device.target.restricted("alias"))
    except pk.ToolchainError as error:
        pytest.skip(str(error))
    device.trusted.clear()
    graph = torch.cuda.CUDAGraph()
    with pk.config(lowering="alias"), torch.cuda.graph(graph):
        pk.Kernel(FILL, "fill")(x, grid=1, block=1)
    assert x.item() == 0
    graph.replay()
    assert x.item() == 1
    assert device.trusted == {"alias"} or device.target.matrix == "plain"
