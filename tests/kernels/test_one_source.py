"""Nothing under kernels/ but the selector knows which GPU it is for, and no op does."""

import re
from pathlib import Path

import pytest

import portakern
from portakern.runtime import sources

VENDOR_WORDS = re.compile(
    r"nvidia|\bamd|cuda|\bhip(?:rtc)?\b|\brocm|rocwmma|opencl|hopper|ampere|[cr]dna|\bsm_?\d|\bgfx|wgmma|mfma|\btma\b"
    r"|ldmatrix|cp[._]async|\bptx|\blds\b",
    re.IGNORECASE,
)
VENDOR_CODE = re.compile(
    r"\basm\b|\b__[a-z]\w+|isa::|PK_(?:PLATFORM|MATRIX|COPY|GENERATION)|threadIdx|blockIdx|[wW]arp"
)
FIXED_WAVE = re.compile(r"(?:lane|thread|wave)\w*(?:\(\))? *(?:[%/&*<>]|[=!<>]?=) *(?:31|32|63|64)\b|0xffffffff\b")

KERNEL_FILES = [path for path in sorted(sources.KERNELS.rglob("*.*")) if path.name != "portakern.h"]


def offences(text):
    return [found.group() for pattern in (VENDOR_WORDS, VENDOR_CODE, FIXED_WAVE) for found in pattern.finditer(text)]


@pytest.mark.parametrize("path", KERNEL_FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_kernel_names_no_vendor(path):
    assert offences(path.read_text()) == []


@pytest.mark.parametrize(
    "path", sorted(Path(portakern.__file__).parent.glob("ops/**/*.py")), ids=lambda path: path.name
)
def test_op_names_no_vendor(path):
    assert not re.findall(r"nvidia|\bamd|\bsm_\d|\bgfx|wgmma|mfma|\.vendor", path.read_text(), re.IGNORECASE)


@pytest.mark.parametrize(
    "path", [path for path in KERNEL_FILES if path.parent.name != "pk"], ids=lambda path: path.name
)
def test_scheduling_and_lane_layouts_belong_to_the_header(path):
    assert not re.findall(r"::asynchronous|\bAtom\b|in_turn|\.x\[\w+\]\[", path.read_text())


def test_no_kernel_hides_in_a_back_end():
    assert KERNEL_FILES
    assert [path for path in sources.BACKENDS.rglob("*.*") if re.search(r"^PK_KERNEL", path.read_text(), re.M)] == []


@pytest.mark.parametrize(
    "line",
    ['asm("x");', "__shfl_sync(m, x, 0)", "// fast on Hopper", "thread_index() % 32", "lane & 63", "#if PK_MATRIX_MMA"],
)
def test_the_rule_catches(line):
    assert offences(line)
