"""What a GPU's compiler made of a kernel: the evidence for the level `compiled`. None of it needs that GPU."""

from portakern.inspection.report import KernelReport, OpReport, gpu_target, inspect_kernel, inspect_op, resources_of

__all__ = ["KernelReport", "OpReport", "gpu_target", "inspect_kernel", "inspect_op", "resources_of"]
