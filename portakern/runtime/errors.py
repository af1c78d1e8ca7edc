"""Failures of a toolchain or a device. Bad arguments raise ValueError or TypeError instead."""


class Error(RuntimeError):
    """The base of every toolchain and device failure."""


class ToolchainError(Error):
    """A compiler, a driver or a header is missing, or too old for the target."""


class CompileError(Error):
    """The compiler refused a kernel. The message holds its diagnostics."""


class DeviceError(Error):
    """A device refused to load or run a kernel."""
