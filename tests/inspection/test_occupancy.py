"""Occupancy, beside what LLVM and the CUDA driver work out."""

import re

import pytest
import torch
from toolchains import require

import portakern as pk
from portakern import inspection, ops
from portakern.inspection import occupancy
from portakern.runtime import dispatch, manifest, targets
from portakern.runtime.compilers import hip_clang

GPUS = [target for target in targets.TARGETS.values() if target.vendor != "host"]
REGISTERS = (40, 97, 129, 170, 256)
HOLDS = 'extern "C" __attribute__((global)) void k{0}() {{ asm volatile("" ::: "v{1}"); }}\n'


@pytest.mark.parametrize("target", [t for t in GPUS if t.vendor == "amd"], ids=lambda target: target.name)
def test_registers_allow_as_many_waves_as_llvm_says(target):
    compiler, source = require(hip_clang.find), "".join(HOLDS.format(n, n - 1) for n in REGISTERS)
    options = [*require(compiler.options, target), "-Rpass-analysis=kernel-resource-usage"]
    source = source.replace("global", "global, amdgpu_flat_work_group_size(1, 256)")
    said = re.findall(r"Occupancy \[waves/SIMD\]: (\d+)", compiler.compile(source, options).log)
    assert [occupancy.of(target, 4 * target.wave_size, n, 0).waves_per_simd for n in REGISTERS] == list(map(int, said))


@pytest.mark.parametrize(
    ("name", "threads", "registers", "shared_bytes", "expected"),
    [
        ("gfx942", 256, 128, 32768, (2, 2, 4, 2)),
        ("gfx942", 256, 128, 32769, (1, 1, 4, 1)),
        ("gfx950", 512, 136, 65536, (1, 2, 1, 2)),
        ("gfx1100", 256, 200, 65536, (2, 4, 3, 2)),
        ("sm_80", 128, 168, 0, (3, 3, 3, 164)),
        ("sm_90a", 32, 16, 0, (32, 8, 128, 228)),
        ("sm_86", 256, 32, 50 * 1024, (1, 2, 8, 1)),
    ],
)
def test_the_tightest_limit_holds(name, threads, registers, shared_bytes, expected):
    held_back = targets.find(name).restricted(shared_limit=49152)
    assert occupancy.of(held_back, threads, registers, shared_bytes) == occupancy.Occupancy(*expected)


def test_every_row_has_its_limits():
    assert all(occupancy.of(target, 128, 32, 1024) for target in GPUS)


@pytest.mark.skipif(bool(torch.version.hip), reason="it asks the CUDA driver")
@pytest.mark.parametrize("label", ["bf16 D=128", "merge of split keys", "bf16 rope"])
def test_on_hardware_the_driver_agrees(gpu, label):
    from cuda.bindings import driver

    with pk.config(lowering="mma"):
        site = dispatch.site_of(gpu)
    kernel = ops.FAMILIES["attention"].examples[label].kernel_for(site.target)
    image = kernel.build(site.target).image
    described = manifest.read(image)
    handle = site.device.load(image, kernel.name, described)._handle
    with site.device.current():
        sizes = described.threads, described.shared_bytes
        _, blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(handle, *sizes)
    assert inspection.resources_of(kernel, site.target, site.device.compiler())["occupancy"]["blocks"] == blocks
