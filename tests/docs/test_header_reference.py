"""docs/header.md covers every name that the header offers."""

import re

from paths import ROOT

from portakern.runtime import sources

MANUAL = (ROOT / "docs" / "header.md").read_text(encoding="utf-8")
FILES = [
    *sorted(sources.KERNELS.glob("pk/*.h")),
    *(sources.BACKENDS / name for name in ("common/fragments.h", "common/no_cluster.h", "nvidia/platform.h")),
]
DECLARATION = re.compile(
    r"(?:struct|class|using|enum(?: class)?) (\w+)|constexpr \w+ (\w+) =|PK_DEVICE [^(=]*?(\w+)\(|#define (PK_\w+)"
)
# What a platform defines for the header itself, the aliased library's types, keywords, and members that only it reads.
PLUMBING = re.compile(
    r"PK_(HIDE|MEMCPY|GLOBAL_TABLE|(CLUSTER_)?ENTRY|EXPORT|MANIFEST|KERNEL_CALLING|SPLITS_STORES|HAS_\w+)"
    r"|vendor_\w+|operator|float|decltype|Bits|side|rank|gathers|products|Cut|may_end_early|is_in_vectors"
)


def public_names(text):
    """Those declared in a namespace or as public members, which the house style indents by at most two spaces."""
    text = re.sub(
        r"//.*", "", re.sub(r"namespace (?:pk::)?detail \{.*?\}  // namespace (?:pk::)?detail", "", text, flags=re.S)
    )
    text = re.sub(r"template <(?:[^<>]|<[^<>]*>)*>\s*", "", text)
    text = re.sub(r"alignas\(.*\) (?=\w+ \{)", "", text)
    is_public = False
    for line in text.splitlines():
        if re.match(r"\S| public:| private:", line):
            is_public = bool(re.match(r"struct .*\{\s*$| public:", line))
        if (found := DECLARATION.search(line)) and re.match(r"\S|  \S" if is_public else r"\S", line):
            yield found[found.lastindex]


def test_every_name_is_documented():
    names = {name for path in FILES for name in public_names(path.read_text()) if not PLUMBING.fullmatch(name)}
    assert {"Team", "mma_sync", "to_operand", "wave_size", "PK_KERNEL", "gathered", "cluster_limit"} <= names
    assert not {"afresh", "PanelTile", "per_row"} & names
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL))))
    assert sorted(names - documented) == []
