"""Work done for somebody else: it stops when they no longer want it, and its compilers run under caps."""

import fcntl
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, TypeVar

from passopt.termination import is_terminating

Result = TypeVar("Result")

POLL_SECONDS = 0.1  # how long unwanted work may go on
RETRIES_AFTER_KILL = 5

# A program brings these on itself, or on its limits.
_OWN_SIGNALS = {signal.Signals[f"SIG{name}"] for name in "ABRT BUS FPE ILL PROF SEGV SYS TRAP XCPU XFSZ".split()}
_UNKNOWN_OPTION = b"Unknown command line argument"  # LLVM's answer to a question, and the same each time
_failed_runs = 0


class Cancelled(BaseException):
    """Not an Exception, so that no handler takes it for a failed try and stores a wrong result."""


@dataclass(frozen=True)
class Supervisor:
    is_wanted: Callable[[], bool]
    memory_bytes: int  # of address space for each run of the compiler
    file_bytes: int  # of each file that it writes


_SUPERVISOR: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)


@contextmanager
def supervised(supervisor: Supervisor | None) -> Iterator[None]:
    """For this thread, and for what it hands to SupervisedThreads. None lifts it, for work that others will share."""
    token = _SUPERVISOR.set(supervisor)
    try:
        yield
    finally:
        _SUPERVISOR.reset(token)


def check_wanted() -> None:
    if is_terminating() or ((supervisor := _SUPERVISOR.get()) and not supervisor.is_wanted()):
        raise Cancelled


def was_killed(status: int) -> bool:
    """Return whether an exit status, a process's own or a wrapping shell's, tells of a signal from outside."""
    number = -status if status < 0 else status - 128
    return 0 < number < signal.NSIG and number not in _OWN_SIGNALS


def failed_runs() -> int:
    """Return how many runs of `run_supervised` have failed in this process, for a cause that might pass."""
    return _failed_runs


class SupervisedThreads(ThreadPoolExecutor):
    def submit(self, function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        return super().submit(copy_context().run, function, *arguments, **options)


def kill_on_hang_up(pipe: int, owner: int) -> None:
    """Kill the process `owner`, or the group `-owner`, which holds this end of a pipe, when the other end closes.

    The kernel does it, so it works after `kill -9` of this process too.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, owner)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _cap(pid: int, supervisor: Supervisor) -> None:
    caps = {resource.RLIMIT_AS: supervisor.memory_bytes, resource.RLIMIT_FSIZE: supervisor.file_bytes}
    for kind, wanted in {**caps, resource.RLIMIT_CORE: 0}.items():
        inherited, ceiling = resource.getrlimit(kind)
        if inherited == resource.RLIM_INFINITY or inherited > wanted:
            resource.prlimit(pid, kind, (wanted, ceiling))


def _wait(process: subprocess.Popen[bytes], timeout: float) -> tuple[bytes, bytes]:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=POLL_SECONDS)
        check_wanted()
    raise subprocess.TimeoutExpired(process.args, timeout)


def _run_once(command: Sequence[str], cwd: Path | None, timeout: float) -> subprocess.CompletedProcess[bytes]:
    check_wanted()
    supervisor, (theirs, ours) = _SUPERVISOR.get(), os.pipe()
    with (
        open(theirs, "rb"),
        open(ours, "wb") as lifeline,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
            pass_fds=[theirs],
            process_group=0 if supervisor else None,  # a user's own compiler stays where Ctrl-C reaches it
        ) as process,
        lifeline,  # closes first, so that leaving the Popen waits for a process that is dying
    ):
        kill_on_hang_up(theirs, -process.pid if supervisor else process.pid)
        if supervisor:
            _cap(process.pid, supervisor)
        stdout, stderr = _wait(process, timeout)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def run_supervised(command: Sequence[str], cwd: Path | None, timeout: float) -> subprocess.CompletedProcess[bytes]:
    """As `subprocess.run` with its output captured, but the program does not outlive this call or this process.

    One that is killed from outside is run again, so that the result does not depend on that.
    """
    global _failed_runs
    for _ in range(1 + RETRIES_AFTER_KILL):
        try:
            done = _run_once(command, cwd, timeout)
        except (OSError, subprocess.TimeoutExpired):
            _failed_runs += 1
            raise
        _failed_runs += done.returncode != 0 and _UNKNOWN_OPTION not in done.stderr
        # Ctrl-C stops only the main thread by itself.
        if not was_killed(done.returncode) or (done.returncode == -signal.SIGINT and current_thread() != main_thread()):
            break
    return done
