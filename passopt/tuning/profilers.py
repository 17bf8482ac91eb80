"""Profilers say what each function of a program costs in one run.

The two that sample are here: the wall clock's, which is the default, and Linux perf's. The two that count are in
block_counts.py and callgrind.py.
"""

import platform
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from passopt.compiler.toolchain import Compiler
from passopt.errors import InputError, ToolchainError
from passopt.objects.object_file import read_contents
from passopt.tuning.block_counts import BlockCountProfiler
from passopt.tuning.callgrind import CallgrindProfiler
from passopt.tuning.program import ELSEWHERE, FunctionId, LinkedProgram, Profile
from passopt.tuning.running import Runner
from passopt.tuning.scratch import plainly_named

# Block counts predict timings nearly as well as callgrind (docs/results.md) at native speed, but on x86-64 only.
COUNTED_PROFILER = "blocks" if platform.machine() == "x86_64" else "callgrind"

_SAMPLES_A_RUN = 4000
_SHORTEST_PERIOD, _LONGEST_PERIOD = 1e-4, 1e-2  # seconds
_PERF_SAMPLES_A_RUN = 2000
_LOWEST_RATE, _HIGHEST_RATE = 10, 5000  # samples a second
_STACK_BYTES = 4096  # kept with each sample, to find who called a library
_FRAME = re.compile(r"^\s*([0-9a-f]+) \((.*)\)$", re.MULTILINE)
_MAPPING = re.compile(r"^.*PERF_RECORD_MMAP2? .*?\[(\w+)\((\w+)\) @ (\w+).*?\]: \S+ (.*)\n", re.MULTILINE)
_PERF_ADVICE = "use the wall, blocks or callgrind profiler"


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
                "PASSOPT_LIBRARIES": "".join(f"{path.name}/" for path in program.libraries),
                "PASSOPT_SAMPLES": samples.name,
                "PASSOPT_PERIOD_NS": str(int(period * 1e9)),
            }
            seconds = runner.run(program.executable, environment=environment | clock)
            addresses, counts = np.unique(np.fromfile(samples.name, np.uint64), return_counts=True)
        costs: dict[FunctionId, float] = defaultdict(float)
        for address, count in zip(addresses.tolist(), counts.tolist(), strict=True):
            costs[program.function_at(address)] += count * period
        return dict(costs) or {ELSEWHERE: seconds}


def _perf(*words: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        ("perf", *words), stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="surrogateescape"
    )


class PerfProfiler:
    """Gives costs in cycles outside the kernel."""

    name, noisy, short = "perf", True, False

    def __init__(self, compiler: Compiler, event: str = "cycles") -> None:
        self._event = f"{event}:u"
        if not shutil.which("perf"):
            raise ToolchainError("the perf profiler needs perf: apt install linux-perf")
        # Where there are no counters, `perf record` takes a timer instead and says nothing.
        asked = _perf("stat", "--field-separator=,", "--event", self._event, "true")
        if asked.returncode:
            raise ToolchainError(f"perf may not count {event} here (see kernel.perf_event_paranoid): {_PERF_ADVICE}")
        if not re.search(r"^\d", asked.stderr, re.MULTILINE):
            raise ToolchainError(f"this machine has no hardware counter of {event}: {_PERF_ADVICE}")

    def profile(self, program: LinkedProgram, runner: Runner) -> Profile:
        rate = round(min(_HIGHEST_RATE, max(_LOWEST_RATE, _PERF_SAMPLES_A_RUN / runner.baseline_seconds)))
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            record = str(Path(scratch, "perf.data"))
            wrapper = (
                *("perf", "record", "--quiet", "--no-buildid", "--no-buildid-cache", "--no-bpf-event"),
                *("--event", self._event, f"--freq={rate}", f"--call-graph=dwarf,{_STACK_BYTES}"),
                *("--output", record, "--"),
            )
            runner.run(program.executable, wrapper, slowdown=2)
            shown = ("--fields=period,ip,dso", "--show-mmap-events", "--no-inline", "--max-stack=32")
            script = _perf("script", "--input", record, *shown)
        if script.returncode:
            raise ToolchainError(f"perf cannot read its own record: {script.stderr.strip()[-300:]}")
        return _charged(script.stdout, program)


def _stacks(script: str, executable: str) -> list[tuple[int, list[int]]]:
    """Return each sample's period, and its frames in `executable` as offsets into that file, the innermost first."""
    mappings = [
        [int(each, 16) for each in numbers] for *numbers, path in _MAPPING.findall(script) if path == executable
    ]
    stacks = [
        (int(sample.split(maxsplit=1)[0]), [int(at, 16) for at, path in _FRAME.findall(sample) if path == executable])
        for sample in filter(str.strip, _MAPPING.sub("", script).split("\n\n"))
    ]
    frames = {at for _, stack in stacks for at in stack}
    offsets = {at: at - start + offset for start, size, offset in mappings for at in frames if 0 <= at - start < size}
    if 2 * len(offsets) <= len(frames):  # older releases of perf print offsets, and newer ones run-time addresses
        return stacks
    return [(period, [offsets[at] for at in stack if at in offsets]) for period, stack in stacks]


def _charged(script: str, program: LinkedProgram) -> Profile:
    """Return the profile in `script`. Each sample is charged to its innermost frame in the program."""
    code = [each for each in read_contents(program.executable.read_bytes()).sections if each.is_code]
    costs: dict[FunctionId, float] = defaultdict(float)
    for period, offsets in _stacks(script, str(program.executable.resolve())):
        functions = (
            program.function_at(offset - section.offset + section.address)
            for offset in offsets
            for section in code
            if 0 <= offset - section.offset < section.size
        )
        costs[next(filter(ELSEWHERE.__ne__, functions), ELSEWHERE)] += period
    return dict(costs)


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
