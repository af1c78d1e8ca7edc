"""The table of targets: what each architecture offers, and so which lowering of the header it gets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

Matrix = Literal["wgmma", "mma", "mfma", "wmma", "alias", "plain"]
Copy = Literal["tma", "cp_async", "lds_direct", "plain"]

KIB = 1024
_PORTABLE_CLUSTER = 8  # blocks; the most that CUDA promises on any GPU that has clusters


@dataclass(frozen=True)
class Target:
    name: str
    vendor: str
    wave_size: int
    matrix: Matrix
    copy: Copy
    shared_limit: int  # bytes for one block
    generation: int = 0  # of CDNA or RDNA
    multiplies_bfloat16: bool = True  # if the matrix unit does not, bf16 and fp32 products are plain arithmetic
    chiplets: int = 1  # that take blocks in turn, each with its own cache. A wrong count costs only speed
    cluster_limit: int = 1  # the most blocks in a pk::Cluster
    has_idle_copy_engine: bool = False  # and clusters, which only the mma_tma lowering uses

    @property
    def matrix_types(self) -> tuple[str, ...]:
        """The operand types whose products run on the matrix unit. fp32 goes there as three bf16 terms."""
        if self.matrix == "plain":
            return ()
        return ("float16", "bfloat16", "float32", "int8") if self.multiplies_bfloat16 else ("float16", "int8")

    @property
    def asynchronous_products(self) -> bool:
        """Whether groups of four waves multiply from shared memory while they do other work."""
        return self.matrix == "wgmma"

    @property
    def products_hide_arithmetic(self) -> bool:
        """Whether a wave's products leave it time for an instruction on each of their sums."""
        return self.asynchronous_products or (self.matrix == "mfma" and self.generation < 4)

    @property
    def persistent_blocks(self) -> bool:
        """Whether a pipeline's block stays resident and takes job after job."""
        return self.copy == "tma"

    @property
    def prefetches_in_registers(self) -> bool:
        """Whether a ring's next tile waits in registers, so that a second stage in shared memory gains little."""
        return self.copy not in ("tma", "cp_async")

    @property
    def lands_tiles_directly(self) -> bool:
        """Whether a ring with two stages is instead filled by loads that go straight to shared memory."""
        return self.copy == "lds_direct" and self.generation >= 4

    @property
    def stages_results(self) -> bool:
        """Whether a team writes by way of a scratch in shared memory."""
        return self.matrix != "mfma"

    @property
    def works_in_scratch(self) -> bool:
        """Whether it needs that scratch for more than writes."""
        return self.matrix == "alias"

    @property
    def shared_pool(self) -> int:
        """The bytes of shared memory that four SIMDs' blocks have between them, where the vendor is AMD."""
        return self.shared_limit * 64 // self.wave_size

    @property
    def least_waves(self) -> int:
        """That should share that pool: two on each SIMD, of which one multiplies while the other loads."""
        return 8 if self.matrix in ("mfma", "wmma") else 0

    @property
    def bulky_operands(self) -> bool:
        """Whether operands are repeated across lanes or staged, which leaves fewer registers for sums."""
        return self.matrix in ("plain", "alias") or (self.matrix == "wmma" and self.generation == 3)

    @property
    def has_met_hardware(self) -> bool:
        """Whether the lowering needs no self-test.

        PTX gives mma.sync, ldmatrix and cp.async one meaning on every GPU, so Hopper's runs vouch for them. Its copy
        engine vouches for no other, and an alias is only as good as the library that is installed.
        """
        is_native = self.vendor == "nvidia" and self.matrix in ("wgmma", "mma")
        return is_native and (self.copy != "tma" or self.name == "sm_90a")

    @property
    def instructions(self) -> str:
        """The lowering, in words."""
        products = f"{self.matrix} products" if self.matrix != "plain" else "plain arithmetic"
        family = f" of {'CDNA' if self.wave_size == 64 else 'RDNA'} {self.generation}" if self.generation else ""
        return f"the {products} and {self.copy} copies{family}"

    def and_older(self) -> Iterator[Target]:
        """This lowering, and then each that asks less of the GPU than the one before."""
        yield (target := self)
        if target.copy == "tma":
            yield (target := replace(target.restricted("mma"), has_idle_copy_engine=False))
        if target.wave_size == 64 and target.generation > _CDNA3.generation:
            yield (target := replace(target.restricted(shared_limit=_CDNA3.shared_limit), generation=_CDNA3.generation))
        if target.copy == "lds_direct":
            yield (target := replace(target, copy="plain"))
        if target.matrix != "plain" or target.generation:
            yield (target := replace(target, matrix="plain", generation=0))
        if target.copy != "plain":
            yield replace(target, copy="plain")

    def without_tiles(self, has_clusters: bool, is_emulated: bool) -> Target:
        """For a kernel that has none, NVIDIA's lowerings are all alike, and so are the emulated ones of a wave size.

        So they share one quickly made binary. The shared limit stays, since the build checks it.
        """
        alike = replace(self, copy="plain", cluster_limit=self.cluster_limit if has_clusters else 1)
        if is_emulated:
            return replace(alike, matrix="plain", generation=0, chiplets=1, multiplies_bfloat16=True)
        return replace(alike, matrix="mma") if self.vendor == "nvidia" else self

    def macros(self) -> dict[str, int]:
        """What selects this lowering in portakern.h."""
        return {
            f"PK_MATRIX_{self.matrix.upper()}": 1,
            f"PK_COPY_{self.copy.upper()}": 1,
            "PK_WAVE_SIZE": self.wave_size,
            "PK_SHARED_LIMIT": self.shared_limit,
            "PK_GENERATION": self.generation,
            "PK_CHIPLETS": self.chiplets,
            "PK_CLUSTER_LIMIT": self.cluster_limit,
            "PK_MULTIPLIES_BFLOAT16": int(self.multiplies_bfloat16),
        }

    def restricted(self, lowering: str = "auto", async_copy: bool = True, shared_limit: int | None = None) -> Target:
        """The same target, held back as `pk.config` asks."""
        matrix, copy, clusters = self.matrix, self.copy, self.cluster_limit
        if matrix == "wgmma" and (lowering != "auto" or not async_copy):
            matrix = "mma"
        if lowering == "mma_tma" and self.has_idle_copy_engine:
            copy, clusters = "tma", _PORTABLE_CLUSTER
        if copy == "tma" and (lowering in ("mma", "alias") or not async_copy):
            copy, clusters = "cp_async", 1
        if lowering == "alias" and matrix != "plain":
            matrix = "alias"
        limit = min(self.shared_limit, shared_limit or self.shared_limit)
        copy = copy if async_copy else "plain"
        return replace(self, matrix=matrix, copy=copy, shared_limit=limit, cluster_limit=clusters)


HOST = Target("host", "host", 32, "plain", "plain", 64 * KIB)

TARGETS = {
    target.name: target
    for target in (
        HOST,
        Target("sm_75", "nvidia", 32, "alias", "plain", 64 * KIB, multiplies_bfloat16=False),
        Target("sm_80", "nvidia", 32, "mma", "cp_async", 163 * KIB),
        Target("sm_86", "nvidia", 32, "mma", "cp_async", 99 * KIB),
        Target("sm_87", "nvidia", 32, "mma", "cp_async", 163 * KIB),
        Target("sm_89", "nvidia", 32, "mma", "cp_async", 99 * KIB),
        Target("sm_90a", "nvidia", 32, "wgmma", "tma", 227 * KIB, cluster_limit=_PORTABLE_CLUSTER),
        Target("sm_100", "nvidia", 32, "mma", "cp_async", 227 * KIB, has_idle_copy_engine=True),
        Target("sm_103", "nvidia", 32, "mma", "cp_async", 227 * KIB, has_idle_copy_engine=True),
        Target("sm_120", "nvidia", 32, "mma", "cp_async", 99 * KIB, has_idle_copy_engine=True),
        Target("sm_121", "nvidia", 32, "mma", "cp_async", 99 * KIB, has_idle_copy_engine=True),
        Target("gfx90a", "amd", 64, "mfma", "plain", 64 * KIB, generation=2),
        Target("gfx942", "amd", 64, "mfma", "lds_direct", 64 * KIB, generation=3, chiplets=8),
        Target("gfx950", "amd", 64, "mfma", "lds_direct", 160 * KIB, generation=4, chiplets=8),
        Target("gfx1030", "amd", 32, "plain", "plain", 64 * KIB, generation=2),
        Target("gfx1100", "amd", 32, "wmma", "plain", 64 * KIB, generation=3),
        Target("gfx1101", "amd", 32, "wmma", "plain", 64 * KIB, generation=3),
        Target("gfx1102", "amd", 32, "wmma", "plain", 64 * KIB, generation=3),
        Target("gfx1103", "amd", 32, "wmma", "plain", 64 * KIB, generation=3),
        Target("gfx1150", "amd", 32, "wmma", "plain", 64 * KIB, generation=3),
        Target("gfx1151", "amd", 32, "wmma", "plain", 64 * KIB, generation=3),
        Target("gfx1200", "amd", 32, "wmma", "plain", 64 * KIB, generation=4),
        Target("gfx1201", "amd", 32, "wmma", "plain", 64 * KIB, generation=4),
        # Only the host runs these: the alias lowering over a wmma whose layout is scrambled.
        Target("alias32", "host", 32, "alias", "cp_async", 99 * KIB),
        Target("alias64", "host", 64, "alias", "plain", 64 * KIB),
    )
}
_CDNA3 = TARGETS["gfx942"]


def canonical_name(name: str) -> str:
    """`GFX90A:sramecc+:xnack-` is gfx90a, and `SM90` is sm_90a."""
    plain = name.strip().lower().partition(":")[0]
    if plain.startswith("sm") and not plain.startswith("sm_"):
        plain = "sm_" + plain[2:]
    return plain + "a" if plain + "a" in TARGETS and plain.startswith("sm_") else plain


def find(name: str) -> Target:
    if not isinstance(name, str):
        raise TypeError(f"a target is named by a string such as 'gfx942', got {name!r}")
    if canonical_name(name) not in TARGETS:
        raise ValueError(f"unknown target {name!r}; the known ones are {', '.join(TARGETS)}")
    return TARGETS[canonical_name(name)]


def for_nvidia_gpu(major: int, minor: int, shared_limit: int) -> Target:
    """Its row of the table, or else the alias lowering, which must pass a self-test before it is used."""
    name, ampere = canonical_name(f"sm_{major}{minor}"), major >= 8
    guess = Target(name, "nvidia", 32, "alias", "cp_async" if ampere else "plain", 0, multiplies_bfloat16=ampere)
    return replace(TARGETS.get(name, guess), shared_limit=shared_limit)


def for_amd_gpu(architecture: str, wave_size: int) -> Target:
    """Its row of the table, or else the alias lowering, which must pass a self-test before it is used."""
    name = canonical_name(architecture)
    return TARGETS.get(name) or Target(name, "amd", wave_size, "alias", "plain", 64 * KIB)
