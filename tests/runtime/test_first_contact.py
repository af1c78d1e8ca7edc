"""A lowering that has never met hardware is trusted on a GPU only after it gets known answers right there."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from toolchains import require_inspection

import portakern as pk
from portakern import inspection
from portakern.inspection import amd
from portakern.runtime import cache, compilers, dispatch, first_contact, self_test, settings, sources, targets
from portakern.runtime.drivers import host
from portakern.runtime.drivers.gpu import Gpu

FILL = 'extern "C" __global__ void fill(int* x) { x[0] = 1; }'
CUDA = torch.device("cuda", 0)
FLOATS, ALL_PRODUCTS = "float16 products, bfloat16 products", "float16 products, bfloat16 products, int8 products"

# Each is planted in the host's model of the hardware: the file, what is there, and what takes its place.
FAULTS = {
    "deep products": ("host/amd_model.h", "product.b[Lanes::k(l, e)]", "product.b[Lanes::k(l, e ^ Deep)]"),
    "shallow products": ("host/amd_model.h", "product.b[Lanes::k(l, e)]", "product.b[Lanes::k(l, e ^ !Deep)]"),
    "transposing read": ("host/amd_model.h", "4 * e + l % 16 / 4]->read[l % 4]", "4 * e + l % 4]->read[l % 16 / 4]"),
    "loads to LDS": ("host/amd_model.h", "lds_load_bytes * lane_index()", "lds_load_bytes * (lane_index() ^ 1)"),
    "loads past 64 KiB": (
        "host/amd_model.h", "if (!active) return;",
        "if (!active || static_cast<uint8*>(mine.base) - dynamic_shared<uint8>() >= 65536) return;",
    ),
    "permutation of bytes": ("host/amd_model.h", "return high ?", "return !high ?"),
    "exchange of half-waves": (
        "host/platform.h", "lane_index() ^ mask)", "lane_index() ^ (PK_GENERATION && mask == 16 ? 17 : mask))",
    ),
    "copy engine": ("host/tma_model.h", "swizzles ? row_bytes : 16)", "16)"),
    "clusters": ("host/cluster.h", "if (thread_index() == 0) host", "if (thread_index() < 0) host"),
    "silent library": ("host/scrambled_wmma.h", "host::meet<", "if (0) host::meet<"),
    "barrier": ("host/platform.h", "inline void sync_block() {", "inline void sync_block() { return;"),
}  # fmt: skip


class HostGpu(Gpu):
    """A GPU that is really the host."""

    driver = "none"

    def __init__(self, target, fault=None):
        super().__init__(0)
        self.target, self.torch_device, self.loaded, self._fault = target, torch.device("cpu"), [], fault

    def compiler(self):
        real = compilers.native(targets.HOST)
        faulty = SimpleNamespace(build=self._build, key=real.key, options=real.options, **vars(real), platform="HOST")
        return faulty if self._fault else real

    def _build(self, source, target):
        """The faulty header is found first."""
        (name, right, wrong), real = FAULTS[self._fault], compilers.native(targets.HOST)
        text = (sources.BACKENDS / name).read_text()
        assert right in text
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text.replace(right, wrong))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(real, "compile", lambda s, o: type(real).compile(real, s, [f"-I{self.folder}", *o]))
            return real.build(f"{source}// {FAULTS[self._fault]}", target)

    def relaxed_capture(self):
        return contextlib.nullcontext()

    def load(self, image, name, manifest):
        self.loaded.append(name)
        return host.HostDevice(self.target).load(image, name, manifest)

    def tensor_map(self, *given):
        return host.HostDevice(self.target).tensor_map(*given)


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    """Each call is as a new process, with the same GPU in it. No other test has met one of that name."""
    sizes = {"multi_processor_count": 2, "L2_cache_size": 2**20, "total_memory": 2**30}
    properties = SimpleNamespace(name=f"Stand-in {tmp_path.stat().st_ctime_ns}", **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch.cuda, "Stream", lambda index: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def plug(target, fault=None):
        device = HostGpu(targets.find(target) if isinstance(target, str) else target, fault)
        device.folder = tmp_path / "backends"
        monkeypatch.setattr(dispatch, "gpu", lambda index: device)
        dispatch._site.cache_clear()
        return device

    yield plug
    dispatch._site.cache_clear()


def lowering(**config):
    with pk.config(**config):
        return dispatch.site_of(CUDA).target


def test_unknown_architectures_start_from_the_alias():
    old, new = targets.for_nvidia_gpu(7, 2, 1000), targets.for_nvidia_gpu(13, 0, 2000)
    assert (old.matrix, old.copy, old.multiplies_bfloat16, old.shared_limit) == ("alias", "plain", False, 1000)
    assert (new.name, new.matrix, new.copy, new.multiplies_bfloat16) == ("sm_130", "alias", "cp_async", True)
    assert targets.for_nvidia_gpu(9, 0, 227 * 1024) == targets.find("sm_90a")
    assert targets.for_amd_gpu("gfx942:sramecc+:xnack-", 64) == targets.find("gfx942")


@pytest.mark.parametrize(
    ("name", "config"),
    [*(("sm_90a", {"lowering": way}) for way in ("auto", "mma", "mma_tma")), ("sm_90a", {"async_copy": False}),
     ("sm_80", {}), ("sm_89", {}), ("sm_120", {"lowering": "mma"})],
)  # fmt: skip
def test_what_has_met_hardware_costs_nothing(plug_in, monkeypatch, name, config):
    device = plug_in(name)
    monkeypatch.setattr(device, "compiler", None)
    assert lowering(**config) == device.target.restricted(**config)
    assert device.loaded == []


@pytest.mark.parametrize("name", ["gfx90a", "gfx950", "gfx1030", "gfx1201", "sm_75"])
def test_a_sound_gpu_is_tested_once_for_each_cache(plug_in, name, recwarn):
    device, seed = plug_in(name), torch.get_rng_state()
    assert dispatch.expected_site(CUDA).contact.summary == "not run yet"
    assert device.loaded == []
    assert lowering() == device.target
    assert lowering(shared_limit=50000).shared_limit == 50000
    assert device.loaded == ["known_answers"]
    assert torch.equal(seed, torch.get_rng_state())

    device = plug_in(name)
    assert dispatch.expected_site(CUDA).contact.summary == "passed"
    assert (lowering(), device.loaded, len(recwarn)) == (device.target, [], 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "wrong", "left"),
    [
        ("gfx950", "deep products", ALL_PRODUCTS, ("mfma", "lds_direct", 3)),
        ("gfx950", "transposing read", FLOATS, ("mfma", "lds_direct", 3)),
        ("gfx950", "loads past 64 KiB", f"{ALL_PRODUCTS}, copies", ("mfma", "lds_direct", 3)),
        ("gfx950", "loads to LDS", f"{FLOATS}, copies", ("mfma", "plain", 3)),
        ("gfx950", "shallow products", ALL_PRODUCTS, ("plain", "plain", 0)),
        ("gfx942", "permutation of bytes", FLOATS, ("plain", "plain", 0)),
        ("gfx1201", "exchange of half-waves", FLOATS, ("plain", "plain", 0)),
        ("sm_120", "copy engine", ALL_PRODUCTS, ("mma", "cp_async", 0)),
        ("sm_100", "clusters", "clusters", ("mma", "cp_async", 0)),
        ("sm_75", "silent library", "float16 products, int8 products", ("plain", "plain", 0)),
    ],
)
def test_a_wrong_instruction_is_left_out_from_then_on(plug_in, name, fault, wrong, left):
    for is_first in (True, False):
        device = plug_in(name, fault)
        with pytest.warns(UserWarning, match=rf"which is slower\. With .*\({name}\) gets known {wrong} wrong"):
            target = lowering(lowering="mma_tma")
        assert (target.matrix, target.copy, target.generation, target.cluster_limit) == (*left, 1)
        assert bool(device.loaded) == is_first
    plug_in(name, fault)
    with pk.config(lowering="mma_tma"):
        assert dispatch.expected_site(CUDA).target == target


def test_ops_are_right_on_a_gpu_that_stepped_down(plug_in, monkeypatch):
    device = plug_in("gfx950", "transposing read")
    q = torch.randn(1, 70, 1, 64, generator=torch.Generator().manual_seed(0)).half()

    def error(target):
        site = dispatch.Site(device, target, lambda shape, dtype: lambda: torch.empty(shape, dtype=dtype))
        with monkeypatch.context() as patch, settings.override(allocate=lambda: None):  # a scope with no plans yet
            patch.setattr(dispatch, "site_of", lambda where: site)
            return (pk.attention(q, q, q) - pk.reference.attention(q, q, q)).abs().max()

    with pytest.warns(UserWarning, match="CDNA 3"):
        assert error(lowering()) < 4e-3 < 0.1 < error(device.target)


def test_a_gpu_that_fails_with_every_lowering_is_refused(plug_in):
    plug_in("gfx1030", "barrier")
    with pytest.raises(pk.DeviceError, match=r"(?s)RDNA 2.*plain arithmetic and plain copies, the"):
        lowering()


def test_a_wrong_alias_that_was_asked_for_raises(plug_in):
    plug_in("sm_80", "silent library")
    with pytest.raises(pk.DeviceError, match=r"alias products.*sm_80\) gets known float16 products"):
        lowering(lowering="alias")
    assert lowering().matrix == "mma"


def test_another_driver_is_tested_again(plug_in):
    plug_in("gfx90a")
    lowering()
    device = plug_in("gfx90a")
    device.driver = "newer"
    lowering()
    assert device.loaded == ["known_answers"]


def test_a_cache_that_keeps_nothing_costs_a_test_in_each_process(plug_in, monkeypatch):
    def refuse(*given):
        raise PermissionError

    monkeypatch.setattr(cache, "_write", refuse)
    for _ in range(2):
        device = plug_in("gfx90a")
        assert lowering() == lowering(lowering="mma") == device.target
        assert device.loaded == ["known_answers"]


def test_a_refusal_to_load_is_not_remembered(plug_in, monkeypatch):
    def load_the_second(*given):
        monkeypatch.delattr(device, "load")
        raise pk.DeviceError("out of memory")

    device = plug_in("gfx90a")
    device.load = load_the_second
    with pytest.warns(UserWarning, match="cannot run a self-test: out of memory"):
        assert lowering().matrix == "plain"
    plug_in("gfx90a")
    assert lowering().matrix == "mfma"


def test_a_fault_that_spoils_the_process_is_avoided_by_the_next(plug_in, monkeypatch):
    def fault(tensor):
        raise RuntimeError("an illegal instruction was encountered\nand advice")

    plug_in("sm_120")
    with monkeypatch.context() as patch, pytest.raises(pk.DeviceError, match=r"encountered\. Start the program again"):
        patch.setattr(torch.Tensor, "cpu", fault)
        lowering(lowering="mma_tma")
    plug_in("sm_120")
    with pytest.warns(UserWarning, match="illegal instruction"):
        assert lowering(lowering="mma_tma").copy == "cp_async"


@pytest.mark.parametrize(
    ("name", "starts"),
    [
        ("gfx950", ("v_mfma_f32_16x16x32_f16", "v_mfma_f32_16x16x32_bf16", "v_mfma_i32_16x16x64_i8",
                    "v_mfma_f32_16x16x16_bf16", "v_mfma_i32_16x16x32_i8", "ds_read_b64_tr_b16", "v_cvt_pk_bf16_f32",
                    "global_load_lds_dwordx4")),
        ("gfx942", ("v_mfma_f32_16x16x16_bf16", "v_mfma_i32_16x16x32_i8", "v_perm_b32", "global_load_lds_dword")),
        ("gfx1100", ("v_wmma_f32_16x16x16_bf16", "v_wmma_i32_16x16x16_iu8", "v_permlanex16_b32")),
        ("gfx1201", ("v_wmma_f32_16x16x16_bf16", "v_wmma_i32_16x16x16_iu8", "v_permlanex16_b32", "s_wait_dscnt")),
    ],
)  # fmt: skip
def test_the_machine_code_has_what_it_vouches_for(name, starts):
    target = require_inspection(name)
    image = compilers.offline(target).build(self_test.kernel_sources(target)["known_answers"], target).image
    found = amd.instructions(image)
    assert [start for start in starts if not any(word.startswith(start) for word in found)] == []


@pytest.mark.parametrize("name", ["gfx950", "gfx1201"])
def test_older_lowerings_build_an_op(name):
    example = pk.ops.FAMILIES["attention"].examples["fp16 D=64"]
    for target in list(require_inspection(name).and_older())[1:]:
        assert inspection.inspect_kernel(example.kernel_for(target), target, "best").problems == []


@pytest.mark.parametrize("way", ["auto", "mma_tma", "alias"])
def test_on_hardware_with_each_older_lowering(gpu, way):
    device = dispatch.gpu(gpu.index)
    wanted = device.target.restricted(way)
    try:
        device.compiler().options(wanted)
    except pk.ToolchainError as error:
        pytest.skip(str(error))
    for target in wanted.and_older():
        assert self_test.wrong_answers(device, target) == [], target


def test_on_hardware_under_capture(gpu, monkeypatch, tmp_path):
    device, x = dispatch.gpu(gpu.index), torch.zeros(1, dtype=torch.int32, device=gpu)
    alias = device.target.restricted("alias")
    try:
        device.compiler().options(alias)
    except pk.ToolchainError as error:
        pytest.skip(str(error))
    monkeypatch.setenv("PORTAKERN_CACHE", str(tmp_path / "cache"))
    device.verdicts.clear(), dispatch._site.cache_clear()
    graph = torch.cuda.CUDAGraph()
    with pk.config(lowering="alias"), torch.cuda.graph(graph):
        pk.Kernel(FILL, "fill")(x, grid=1, block=1)
    assert x.item() == 0
    graph.replay()
    assert x.item() == 1
    assert first_contact.recall(device, alias) == first_contact.Outcome(alias, is_tested=True)
