"""The cores that a build leaves free for a link, which is often the last job and runs alone."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from passopt.engines.pool import available_cores

_JOBSERVER = re.compile(r"--jobserver-(?:auth|fds)=(?:fifo:((?:\\.|\S)+)|(\d+),(\d+))")
_JOB_LIMIT = re.compile(r"(?:^| )-j(\d+)")


def _open_jobserver(flags: str) -> int | None:
    """Return a descriptor of our own for make's pipe of tokens, or None if make has passed on none."""
    for fifo, reading, writing in _JOBSERVER.findall(flags)[-1:]:
        # Opening the pipe anew lets it be non-blocking here alone.
        ends = [re.sub(r"\\(.)", r"\1", fifo)] if fifo else [f"/proc/self/fd/{end}" for end in (reading, writing)]
        with suppress(OSError):  # make closes the pipe for most recipes, and its numbers may then be other files'
            inherited = fifo or all(os.get_inheritable(int(end)) for end in (reading, writing))
            if inherited and stat.S_ISFIFO(os.stat(ends[0]).st_mode) and os.path.samefile(ends[0], ends[-1]):
                return os.open(ends[0], os.O_RDWR | os.O_NONBLOCK)
    return None


def _idle_cores(flags: str) -> int:
    """Return the cores that no other process is running on, within make's -j."""
    others = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0]) - 1
    idle = min(available_cores(), (os.cpu_count() or 1) - others)
    return max(1, min([idle, *(int(limit) - others for limit in _JOB_LIMIT.findall(flags)[-1:])]))


@contextmanager
def free_cores(variable: str = "MAKEFLAGS") -> Iterator[int]:
    """Yield how many workers may run. Make's free tokens are held for as long, and then given back."""
    flags = os.environ.get(variable, "")
    if (jobserver := _open_jobserver(flags)) is None:
        yield _idle_cores(flags)
        return
    tokens = b""
    try:
        with suppress(BlockingIOError):
            tokens = os.read(jobserver, available_cores() - 1)
        yield 1 + len(tokens)
    finally:
        os.write(jobserver, tokens)
        os.close(jobserver)
