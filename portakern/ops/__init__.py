"""One module for each op: argument checks, tile choice and launch. None knows any vendor."""

from collections.abc import Callable

from portakern.kernel import Kernel
from portakern.ops import attention, int8, inverse, softmax
from portakern.targets import Target

# For each op, the kernels that its usual calls use on a target, by a label.
DEFAULT_KERNELS: dict[str, Callable[[Target], dict[str, Kernel]]] = {
    "attention": attention.default_kernels,
    "softmax": softmax.default_kernels,
    "int8": int8.default_kernels,
    "inverse": inverse.default_kernels,
}
