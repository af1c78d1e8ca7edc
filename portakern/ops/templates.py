"""Instantiates the templates under kernels/: each is a struct over one config, which is written here."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from portakern.ops.shared_memory import SharedType
from portakern.runtime import targets
from portakern.runtime.cache import Binary
from portakern.runtime.compilers import Compiler
from portakern.runtime.kernel import C_TYPES, Kernel

# How the paths of the kernels start that have no tiles, and so need only the first half of the header.
_WITHOUT_MATRICES = (
    *("softmax/", "reduce/", "int8/quantize", "int8/requantize", "int8/decode"),
    *(f"attention/{name}" for name in ("prepare", "merge", "mask_", "rope", "cache_append", "quantized_append")),
)
_ENTRY = """#include "{path}.h"

struct Config {{
{members}
}};
using Kernel = {template}<Config>;
{extras}
PK_KERNEL_CALLING({name}, Kernel::run, Kernel::Args, Kernel::Shared, Kernel::threads, Kernel::resident)
"""


class Instance(Kernel):
    """`attention/forward` is attention::Forward, in kernels/attention/forward.h.

    A dtype or a SharedType in the config becomes a type, as `key_ring` becomes KeyRing. The rest become constants.
    """

    def __init__(self, path: str, config: Mapping[str, Any]) -> None:
        self.config, name = config, path.replace("/", "_")
        family, _, stem = path.partition("/")
        self._prelude = "#define PK_WITHOUT_MATRICES\n" * path.startswith(_WITHOUT_MATRICES)
        extras = []
        if config.get("cluster", 1) > 1:
            extras.append(f"PK_CLUSTERS({name}, Kernel::Args, Config::cluster)")
        if "shared_bytes" in config:
            extras.append(
                'static_assert(sizeof(Kernel::Shared) <= Config::shared_bytes, "the tile rule missed a part");'
            )
        members = "\n".join(_member(*item) for item in sorted(config.items()))
        template = f"{family}::{_type_name(stem)}"
        super().__init__(
            _ENTRY.format(path=path, members=members, template=template, extras="\n".join(extras), name=name), name
        )

    def build(self, target: targets.Target | str, compiler: Compiler | None = None) -> Binary:
        chosen = target if isinstance(target, targets.Target) else targets.find(target)
        if self._prelude:
            is_emulated = compiler is not None and compiler.platform == "HOST"
            chosen = chosen.without_tiles(self.config.get("cluster", 1) > 1, is_emulated)
        return super().build(chosen, compiler)


@functools.cache
def kernel(path: str, **config: Hashable) -> Instance:
    return Instance(path, config)


def _type_name(name: str) -> str:
    return name.title().replace("_", "")


def _member(name: str, value: Any) -> str:
    if isinstance(value, (torch.dtype, SharedType)):
        return f"  using {_type_name(name)} = {C_TYPES[value] if isinstance(value, torch.dtype) else value.source};"
    return f"  static constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {int(value)};"
