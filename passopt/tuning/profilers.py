"""Profilers: what each function of a program costs in one run."""

import importlib
import platform
from collections.abc import Mapping
from typing import Protocol

from passopt.compiler.toolchain import Compiler
from passopt.errors import InputError
from passopt.tuning.program import FunctionId, Program
from passopt.tuning.running import Runner

# A call out of the program, such as to memcpy, is charged to its caller, so moving work there earns nothing.
# What has no caller in the program stands under ELSEWHERE: the costs add up to the whole run's.
Profile = Mapping[FunctionId, float]

# Block counts predict timings nearly as well as callgrind (docs/results.md) at native speed, but on x86-64 only.
COUNTED_PROFILER = "blocks" if platform.machine() == "x86_64" else "callgrind"

PROFILERS = {
    "blocks": ("block_counts", "BlockCountProfiler"),
    "callgrind": ("callgrind", "CallgrindProfiler"),
    "perf": ("perf", "PerfProfiler"),
    "wall": ("wall_clock", "WallClockProfiler"),
}


class Profiler(Protocol):
    """Made from a Compiler. One that cannot work on this machine raises ToolchainError then."""

    name: str
    noisy: bool  # two runs of one program differ
    short: bool  # it is slow, or exact enough, so its Runner should take the workload's short command

    def profile(self, program: Program, runner: Runner) -> Profile:
        """Run it once. Raises RunFailure unless the output is right."""


def open_profiler(name: str, compiler: Compiler) -> Profiler:
    if name.lower() not in PROFILERS:
        raise InputError(f"there is no profiler {name[:80]!r}: choose from {', '.join(PROFILERS)}")
    module, kind = PROFILERS[name.lower()]
    profiler: Profiler = getattr(importlib.import_module(f"passopt.tuning.{module}"), kind)(compiler)
    return profiler
