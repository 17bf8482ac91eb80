"""The plain and the launched build of a benchmark, side by side in a scratch folder."""

import os
import resource
import sys
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from passopt.bench.build_projects import Tree
from passopt.compiler.toolchain import find_toolchain
from passopt.errors import ToolchainError


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float  # of all processes that it started


def timed(work: Callable[[], object]) -> Timing:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start, spent = time.perf_counter(), cpu()
    work()
    return Timing(time.perf_counter() - start, cpu() - spent)


def tree_pair(scratch: Path, name: str, jobs: int, **variables: str) -> tuple[Tree, Tree]:
    """They differ only in the launcher, which starts with an empty cache and none of the user's settings."""
    cc = Path(find_toolchain(engine="libllvm").compiler.command[0])
    if not (command := Path(sysconfig.get_path("scripts"), "passopt")).exists():
        raise ToolchainError(f"{command} is missing: install passopt for {sys.executable}")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("PASSOPT_", "PYTHONDONT", "MAKE"))}
    # An installed package has its bytecode, which a checkout may lack.
    own = {"PASSOPT_CACHE_DIR": str(scratch / f"{name}-cache"), "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
    cxx = cc.with_name(cc.name.replace("clang", "clang++"))
    plain = Tree(scratch / f"{name}-plain", str(cc), str(cxx), (), kept | own | variables, jobs)
    return plain, replace(plain, folder=scratch / f"{name}-passopt", launcher=(str(command), "cc"))
