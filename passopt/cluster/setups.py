"""Finding, on this machine, the compiler and engine that another machine has."""

from dataclasses import dataclass
from typing import Self

from passopt import __version__
from passopt.compiler.toolchain import Toolchain, embedded_compiler, system_compilers, toolchain_for
from passopt.errors import ToolchainError


@dataclass(frozen=True)
class ToolchainSpec:
    """The engine, compiler and release that a node must have to give the same bytes."""

    engine: str
    compiler_version: str
    release: str = __version__

    @classmethod
    def of(cls, toolchain: Toolchain) -> Self:
        return cls(toolchain.engine, toolchain.compiler.version)

    def toolchain(self) -> Toolchain:
        """Return this machine's toolchain of that kind. Raises ToolchainError if it has none."""
        if self.release != __version__:
            raise ToolchainError(f"it has passopt {__version__}, not {self.release[:40]}")
        compilers = system_compilers()
        if self.engine == "llvmlite":
            compilers.insert(0, embedded_compiler())
        for compiler in compilers:
            if compiler.version == self.compiler_version:
                return toolchain_for(compiler, self.engine)
        raise ToolchainError(f"it has no clang {self.compiler_version[:40]} on its PATH")


def server_options(toolchain: Toolchain) -> dict[str, str | None]:
    """Return the `engine` and `cc` with which `passopt serve` takes this toolchain."""
    is_embedded = len(toolchain.compiler.command) > 1
    return {"engine": toolchain.engine, "cc": None if is_embedded else toolchain.compiler.command[0]}
