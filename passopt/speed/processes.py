"""Timing one command under a deadline and a memory cap. Nothing that it starts outlives it, or this process."""

import os
import resource
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

from passopt.errors import PassoptError, ToolchainError
from passopt.speed.workload import Command
from passopt.supervision import kill_on_hang_up

MAX_OUTPUT_BYTES = 4 << 30  # for each file that a run writes


class RunFailure(PassoptError):
    """A run gave no right result. `reason` is `crash`, `timeout` or `wrong output`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Caps(NamedTuple):
    seconds: float
    memory_bytes: int  # of address space


def _within_ours(kind: int, wanted: int) -> int:
    ours = resource.getrlimit(kind)[0]
    return wanted if ours == resource.RLIM_INFINITY else min(ours, wanted)


def _crash(status: int, stderr: IO[bytes]) -> RunFailure:
    stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - 300))
    said = stderr.read().decode(errors="replace").strip().splitlines()[-1:]
    how = f"exited with status {status}" if status > 0 else f"was killed: {signal.strsignal(-status)}"
    return RunFailure("crash", ": ".join((f"the command {how}", *said)))


def execute(
    command: Command, folder: Path, source: Path, sink: Path, caps: Caps, environment: Mapping[str, str] | None = None
) -> float:
    """The seconds that it took, reading `source` and writing `sink`."""
    memory = _within_ours(resource.RLIMIT_AS, caps.memory_bytes)
    file_size = _within_ours(resource.RLIMIT_FSIZE, MAX_OUTPUT_BYTES)
    theirs, ours = os.pipe()
    with (
        open(theirs, "rb"),
        open(ours, "wb") as lifeline,
        source.open("rb") as stdin,
        sink.open("wb") as stdout,
        tempfile.TemporaryFile() as stderr,
    ):
        started = time.perf_counter()
        try:
            process = subprocess.Popen(
                ("prlimit", f"--as={memory}", f"--fsize={file_size}", "--core=0", "--", *command),
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=folder,
                env={**os.environ, **(environment or {})},
                pass_fds=[theirs],
                process_group=0,
            )
        except FileNotFoundError as error:
            raise ToolchainError("running a workload needs prlimit: install util-linux") from error
        kill_on_hang_up(theirs, -process.pid)
        alarm = threading.Timer(caps.seconds, lifeline.close)  # waiting with a time-out would poll
        alarm.start()
        try:
            status, seconds = process.wait(), time.perf_counter() - started
        finally:
            alarm.cancel()
            lifeline.close()
            process.wait()
        if seconds >= caps.seconds:
            raise RunFailure("timeout", f"the run went past its deadline of {caps.seconds:.3g} s")
        if status:
            raise _crash(status, stderr)
        return seconds
