"""CPU time and memory, summed over processes."""

import resource
import subprocess
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from passopt.errors import ToolchainError
from passopt.storage import attempting

_SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    resident_bytes: int  # at the peak; a page that several processes share counts in each
    proportional_bytes: int  # the same, with such a page divided among them
    output: str


def _ended_children_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def cpu_seconds(live_children: Iterable[int] = ()) -> float:
    """Return the CPU time of this process, of its children that have ended, and of those with these ids."""
    live = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in live_children)
    return float(time.process_time() + _ended_children_seconds() + live)


def _memory(process: psutil.Process) -> tuple[int, int]:
    resident = proportional = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                used = member.memory_full_info()
                resident, proportional = resident + used.rss, proportional + used.pss
    return resident, proportional


def usage_of(
    command: Sequence[object], folder: Path | None = None, variables: Mapping[str, str] | None = None
) -> Usage:
    """Run a command that waits for its own children, and return what they all used."""
    words, before, samples = [str(word) for word in command], _ended_children_seconds(), [(0, 0)]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        with attempting(f"run {words[0]}", ToolchainError):
            process = psutil.Popen(
                words, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
            )
        while process.poll() is None:
            samples.append(_memory(process))
            time.sleep(_SAMPLE_SECONDS)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise ToolchainError(f"{words[0]} failed: {errors.read().decode(errors='replace')[-300:]}")
        resident, proportional = map(max, zip(*samples, strict=True))
        return Usage(_ended_children_seconds() - before, resident, proportional, output.read().decode())
