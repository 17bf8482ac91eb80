"""Processor cycles by function, sampled by Linux's perf from the hardware's counters."""

import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from passopt.compiler.toolchain import Compiler
from passopt.errors import ToolchainError
from passopt.objects.object_file import read_contents
from passopt.tuning.program import ELSEWHERE, FunctionId, LinkedProgram, Profile
from passopt.tuning.running import Runner

_PERF_SAMPLES_A_RUN = 2000
_LOWEST_RATE, _HIGHEST_RATE = 10, 5000  # samples a second
_STACK_BYTES = 4096  # kept with each sample, to find who called a library
_FRAME = re.compile(r"^\s*([0-9a-f]+) \((.*)\)$", re.MULTILINE)
_MAPPING = re.compile(r"^.*PERF_RECORD_MMAP2? .*?\[(\w+)\((\w+)\) @ (\w+).*?\]: \S+ (.*)\n", re.MULTILINE)
_ADVICE = "use the wall, blocks or callgrind profiler"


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
        probe = _perf("stat", "--field-separator=,", "--event", self._event, "true")
        if probe.returncode:
            raise ToolchainError(f"perf may not count {event} here (see kernel.perf_event_paranoid): {_ADVICE}")
        if not re.search(r"^\d", probe.stderr, re.MULTILINE):
            raise ToolchainError(f"this machine has no hardware counter of {event}: {_ADVICE}")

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
