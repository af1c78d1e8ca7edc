"""What every compiler has in common: the options that select a lowering, and the cache."""

from __future__ import annotations

from abc import ABC, abstractmethod

from portakern.runtime import cache, sources
from portakern.runtime.cache import Binary
from portakern.runtime.compilers import fingerprints
from portakern.runtime.targets import Target


class Compiler(ABC):
    platform: str  # which PK_PLATFORM_* it is
    suffix: str  # of a file that holds its output
    identity: str  # its name and version
    fingerprint: str = ""  # of its own files

    def build(self, source: str, target: Target) -> Binary:
        options, headers = self._all_options(target), (sources.header_digest(), fingerprints.of_includes(source))
        includes = [f"-I{folder}" for folder in sources.INCLUDE_DIRS]

        def headers_are_unchanged() -> bool:
            """The package may have been upgraded under a running process."""
            return headers == (sources.header_digest.__wrapped__(), fingerprints.of_includes(source))

        key = self._key(source, options, headers)
        return cache.get_or_build(key, lambda: self.compile(source, options + includes), headers_are_unchanged)

    def key(self, source: str, target: Target) -> list[str]:
        """All that the binary depends on."""
        return self._key(source, self._all_options(target), (sources.header_digest(), fingerprints.of_includes(source)))

    def _key(self, source: str, options: list[str], headers: tuple[str, str]) -> list[str]:
        # The headers count by their contents, so that every copy of one release shares the cache.
        return [self.identity, self.fingerprint, *options, *headers, source]

    def _all_options(self, target: Target) -> list[str]:
        macros = {f"PK_PLATFORM_{self.platform}": 1, **target.macros()}
        return [*self.options(target), *(f"-D{name}={value}" for name, value in macros.items())]

    @abstractmethod
    def options(self, target: Target) -> list[str]:
        """Raises ToolchainError if this compiler cannot build for the target."""

    @abstractmethod
    def compile(self, source: str, options: list[str]) -> Binary:
        """Raises CompileError with the diagnostics."""
