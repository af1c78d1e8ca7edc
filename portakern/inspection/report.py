"""Builds kernels and holds their binaries to the standard: no spills, a fit, and the target's matrix instructions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from portakern import ops
from portakern.inspection import amd, base, main_loop, nvidia, occupancy
from portakern.runtime import compilers, manifest, targets
from portakern.runtime.errors import CompileError, ToolchainError
from portakern.runtime.kernel import Kernel
from portakern.runtime.targets import Target

# Which matrix instructions a kernel must have: the lowering's own, any of the vendor's, or none.
Products = Literal["best", "any", "none"]

_READERS = {"nvidia": nvidia, "amd": amd}


@dataclass(frozen=True)
class KernelReport:
    compiler: str
    registers: int  # for each lane
    spilled_bytes: int  # for each lane
    scalar_spills: int  # AMD's scalar registers kept in vector ones, which touches no memory and is no problem
    scratch_bytes: int  # for each lane
    shared_bytes: int
    fits: bool
    occupancy: occupancy.Occupancy | None
    main_loop: main_loop.MainLoop | None  # on AMD, if a loop has matrix instructions
    matrix_instructions: dict[str, int] | None  # how many of each; None if it could not be disassembled
    async_copy_instructions: dict[str, int] | None
    wgmma_serialised: bool
    problems: list[str]
    suffix: str  # for a file that holds the image
    image: bytes = field(repr=False)

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in ("suffix", "image")}


@dataclass(frozen=True)
class OpReport:
    """The op is `compiled` for the target if there are no problems."""

    compiler: str
    kernels: dict[str, KernelReport]  # by label; those that the compiler refused are left out
    problems: list[str]


def inspect_op(op: str, target: Target | str) -> OpReport:
    """Builds and checks an op's default kernels. Raises ToolchainError if a compiler or its headers are missing."""
    if op not in ops.FAMILIES:
        raise ValueError(f"op must be one of {', '.join(ops.FAMILIES)}, got {op!r}")
    target = gpu_target(target)
    compiler = compilers.describe(compilers.offline(target), target)
    kernels, problems = {}, []
    for label, example in ops.FAMILIES[op].examples.items():
        is_on_unit = str(example.multiplies).removeprefix("torch.") in target.matrix_types
        try:
            kernel = example.kernel_for(target)
            kernels[label] = inspect_kernel(kernel, target, example.products if is_on_unit else "none")
            problems += [f"{label}: {problem}" for problem in kernels[label].problems]
        except CompileError as error:
            problems.append(f"{label}: {error}")
    return OpReport(compiler, kernels, problems)


def inspect_kernel(kernel: Kernel, target: Target | str, products: Products = "none") -> KernelReport:
    """Builds and checks one kernel. `products` is "best" or "any" for one that must use the matrix unit."""
    target = gpu_target(target)
    compiler, reader = compilers.offline(target), _READERS[target.vendor]
    binary = kernel.build(target, compiler)
    used: base.Resources = reader.resources(binary, kernel.name)
    described = manifest.read(binary.image)
    shared_bytes = used.static_shared_bytes + described.shared_bytes
    problems = list(_resource_problems(used, shared_bytes, target))

    matrix = copies = loop = None
    try:
        instructions = reader.instructions(binary.image)
    except ToolchainError as error:
        problems.append(str(error))
    else:
        any_matrix = sum(reader.MATRIX.values(), ())
        matrix, copies = _count(instructions, any_matrix), _count(instructions, sum(reader.ASYNC_COPY.values(), ()))
        if products != "none" and target.matrix != "plain":
            wanted = reader.MATRIX[target.matrix] if products == "best" else any_matrix
            if not _count(instructions, wanted):
                problems.append(f"has no {' or '.join(dict.fromkeys(wanted))} instruction")
        if matrix and reader is amd:
            loop = main_loop.describe(amd.listing(binary.image), target)

    return KernelReport(
        compiler=compilers.describe(compiler, target),
        registers=used.registers,
        spilled_bytes=used.spilled_bytes,
        scalar_spills=used.scalar_spills,
        scratch_bytes=used.scratch_bytes,
        shared_bytes=shared_bytes,
        fits=shared_bytes <= target.shared_limit,
        occupancy=occupancy.of(target, described.threads, used.registers, shared_bytes),
        main_loop=loop,
        matrix_instructions=matrix,
        async_copy_instructions=copies,
        wgmma_serialised=used.serialised is not None,
        problems=problems,
        suffix=compiler.suffix,
        image=binary.image,
    )


def resources_of(kernel: Kernel, target: Target, compiler: compilers.Compiler) -> dict[str, Any]:
    """The figures that need no disassembler, as JSON."""
    binary = kernel.build(target, compiler)
    used, described = _READERS[target.vendor].resources(binary, kernel.name), manifest.read(binary.image)
    shared_bytes = used.static_shared_bytes + described.shared_bytes
    found = occupancy.of(target, described.threads, used.registers, shared_bytes)
    figures = {name: getattr(used, name) for name in ("registers", "spilled_bytes", "scratch_bytes")}
    return {**figures, "shared_bytes": shared_bytes, "threads": described.threads, "occupancy": found and asdict(found)}


def gpu_target(target: Target | str) -> Target:
    found = target if isinstance(target, Target) else targets.find(target)
    if found.vendor not in _READERS:
        raise ValueError(f"target must be an NVIDIA or AMD architecture such as sm_90a or gfx942, got {found.name!r}")
    return found


def _resource_problems(used: base.Resources, shared_bytes: int, target: Target) -> Iterator[str]:
    if used.spilled_bytes:
        yield f"spills {used.spilled_bytes} bytes a lane"
    if used.scratch_bytes:
        yield f"uses {used.scratch_bytes} bytes of scratch a lane"
    if shared_bytes > target.shared_limit:
        yield f"needs {shared_bytes} bytes of shared memory, and {target.name} has {target.shared_limit}"
    if used.serialised:
        yield used.serialised


def _count(instructions: list[str], prefixes: tuple[str, ...]) -> dict[str, int]:
    return dict(Counter(name for name in instructions if name.startswith(prefixes)))
