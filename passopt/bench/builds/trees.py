"""Folders to build in, with and without the launcher."""

import compileall
import os
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import passopt
from passopt.bench.usage import Usage, usage_of
from passopt.compiler.toolchain import Toolchain
from passopt.errors import ToolchainError


@dataclass(frozen=True)
class Tree:
    """A folder, with the clang, the launcher and the environment that its commands use."""

    folder: Path
    cc: str
    launcher: tuple[str, ...]
    environment: Mapping[str, str]

    def require(self, *command: str | Path) -> str:
        """Run a command that must succeed, and return its output."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            done = subprocess.run(
                command, cwd=self.folder, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True
            )
        except OSError as error:
            raise ToolchainError(f"cannot run {command[0]}: {error.strerror}") from error
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip()[-400:]
            raise ToolchainError(f"{command[0]} failed in {self.folder.name}: {cause}")
        return done.stdout.decode()

    def usage(self, *command: str) -> Usage:
        """Run a command that must succeed, and return its CPU time and peak memory."""
        return usage_of(command, self.folder, self.environment)


def tree_pair(scratch: Path, name: str, toolchain: Toolchain, **variables: str) -> tuple[Tree, Tree]:
    """Return a plain tree, and one with a launcher that has an empty cache and none of the user's settings."""
    if toolchain.engine != "libllvm":
        raise ToolchainError("real builds need clang and its libLLVM: `passopt doctor` says what to install")
    if not (command := Path(sysconfig.get_path("scripts"), "passopt")).exists():
        raise ToolchainError(f"{command} is missing: install passopt for {sys.executable}")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("PASSOPT_", "PYTHONDONT", "MAKE"))}
    compileall.compile_dir(Path(passopt.__file__).parent, quiet=2)  # as pip does; a checkout may lack its bytecode
    own = {"PASSOPT_CACHE_DIR": str(scratch / f"{name}-cache")}
    plain = Tree(scratch / f"{name}-plain", toolchain.compiler.command[0], (), kept | own | variables)
    return plain, replace(plain, folder=scratch / f"{name}-passopt", launcher=(str(command), "cc"))
