"""Profilers say what each function of a program costs in one run. The default one samples the wall clock."""

import platform
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from passopt.compiler.toolchain import Compiler
from passopt.errors import InputError, ToolchainError
from passopt.tuning.block_counts import BlockCountProfiler
from passopt.tuning.callgrind import CallgrindProfiler
from passopt.tuning.perf import PerfProfiler
from passopt.tuning.program import ELSEWHERE, FunctionId, LinkedProgram, Profile
from passopt.tuning.running import Runner
from passopt.tuning.scratch import plainly_named

# Block counts predict timings nearly as well as callgrind (docs/results.md) at native speed, but on x86-64 only.
COUNTED_PROFILER = "blocks" if platform.machine() == "x86_64" else "callgrind"

_SAMPLES_A_RUN = 4000
_SHORTEST_PERIOD, _LONGEST_PERIOD = 1e-4, 1e-2  # seconds


class Profiler(Protocol):
    """Measures each function's cost. Its constructor takes a Compiler, and raises ToolchainError if it cannot work."""

    name: str
    noisy: bool  # two runs of one program differ
    short: bool  # it is slow, or exact enough, so its Runner should take the workload's short command

    def profile(self, program: LinkedProgram, runner: Runner) -> Profile:
        """Run it once. Raises RunFailure unless the output is right."""


class WallClockProfiler:
    """Gives costs in seconds, from a preloaded timer. Time spent waiting for a core is not sampled."""

    name, noisy, short = "wall", True, False

    def __init__(self, compiler: Compiler) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="passopt-")
        self._library = Path(self._folder.name, "sampler.so")
        source = Path(__file__).with_name("sampler.c")
        command = (*compiler.command, "-O2", "-shared", "-fPIC", "-xc", str(source), "-o", str(self._library))
        if (done := subprocess.run(command, capture_output=True, text=True, errors="replace")).returncode:
            raise ToolchainError(f"{compiler.name} cannot link a program here: {done.stderr.splitlines()[0]}")

    def profile(self, program: LinkedProgram, runner: Runner) -> Profile:
        period = min(_LONGEST_PERIOD, max(_SHORTEST_PERIOD, runner.baseline_seconds / _SAMPLES_A_RUN))
        # A signal would cut a wait short, or land on the thread that waits. The coarser CPU clock does neither.
        clock = {"PASSOPT_CPU_CLOCK": "1"} if program.waits else {}
        period = _LONGEST_PERIOD if clock else period
        with tempfile.NamedTemporaryFile(dir=self._folder.name) as samples, plainly_named(self._library) as library:
            environment = {
                "LD_PRELOAD": str(library),
                "PASSOPT_PROGRAM": str(program.executable),
                "PASSOPT_SAMPLES": samples.name,
                "PASSOPT_PERIOD_NS": str(int(period * 1e9)),
            }
            seconds = runner.run(program.executable, environment=environment | clock)
            addresses, counts = np.unique(np.fromfile(samples.name, np.uint64), return_counts=True)
        costs: dict[FunctionId, float] = defaultdict(float)
        for address, count in zip(addresses.tolist(), counts.tolist(), strict=True):
            costs[program.function_at(address)] += count * period
        return dict(costs) or {ELSEWHERE: seconds}


PROFILERS: dict[str, Callable[[Compiler], Profiler]] = {
    "blocks": BlockCountProfiler,
    "callgrind": CallgrindProfiler,
    "perf": PerfProfiler,
    "wall": WallClockProfiler,
}


def open_profiler(name: str, compiler: Compiler) -> Profiler:
    if name.lower() not in PROFILERS:
        raise InputError(f"there is no profiler {name[:80]!r}: choose from {', '.join(PROFILERS)}")
    return PROFILERS[name.lower()](compiler)
