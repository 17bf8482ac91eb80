"""Starting child processes under limits, and stopping work that its caller no longer wants."""

import fcntl
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, TypeVar

from passopt.termination import is_terminating

Value = TypeVar("Value")

POLL_SECONDS = 0.1  # how long unwanted work may go on
RETRIES_AFTER_KILL = 5

# A program brings these on itself, or on its limits.
_OWN_SIGNALS = {signal.Signals[f"SIG{name}"] for name in "ABRT BUS FPE ILL PROF SEGV SYS TRAP XCPU XFSZ".split()}
_UNKNOWN_OPTION = b"Unknown command line argument"  # LLVM's answer to a question, and the same each time
_failed_runs = 0


class Cancelled(BaseException):
    """The work is no longer wanted. It is no Exception, so no handler takes it for a failed try and stores that."""


@dataclass(frozen=True)
class Supervisor:
    """Says whether its caller still wants some work, and how much each compiler run for that work may use."""

    is_wanted: Callable[[], bool]
    memory_bytes: int  # of address space for each run of the compiler
    file_bytes: int  # of each file that it writes


_SUPERVISOR: ContextVar[Supervisor | None] = ContextVar("supervisor", default=None)


@contextmanager
def supervised(supervisor: Supervisor | None) -> Iterator[None]:
    """Supervise this thread, and what it hands to SupervisedThreads. None lifts that, for work that others share."""
    token = _SUPERVISOR.set(supervisor)
    try:
        yield
    finally:
        _SUPERVISOR.reset(token)


def check_wanted() -> None:
    """Raise Cancelled if this process is terminating, or if the current supervisor no longer wants the work."""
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
    """A thread pool whose jobs keep the supervisor of the thread that submits them."""

    def submit(self, function: Callable[..., Value], /, *arguments: Any, **options: Any) -> Future[Value]:
        return super().submit(copy_context().run, function, *arguments, **options)


def kill_on_hang_up(pipe: int, owner: int) -> None:
    """Kill the process `owner`, or the group `-owner`, which holds this end of a pipe, when the other end closes.

    The kernel does it, so it works after `kill -9` of this process too.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, owner)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


@dataclass(frozen=True)
class ProcessLimits:
    """Caps on one process, which also dumps no core. Where this process has a lower cap, that one holds."""

    memory_bytes: int  # of address space
    file_bytes: int = sys.maxsize  # of each file that it writes

    def _lowered(self) -> Iterator[tuple[str, int, int]]:
        """Yield the name in `prlimit`, the resource and the value of each cap that is below the inherited one."""
        for name, wanted in (("as", self.memory_bytes), ("fsize", self.file_bytes), ("core", 0)):
            inherited, _ = resource.getrlimit(kind := getattr(resource, f"RLIMIT_{name.upper()}"))
            if inherited == resource.RLIM_INFINITY or inherited > wanted:
                yield name, kind, wanted

    def apply(self, pid: int) -> None:
        """Cap a process that has just started, and that takes a while to need much memory."""
        for _, kind, wanted in self._lowered():
            resource.prlimit(pid, kind, (wanted, wanted))

    def command(self, words: Sequence[str]) -> tuple[str, ...]:
        """Return a command that runs `words` under the caps from its first instruction."""
        return ("prlimit", *(f"--{name}={wanted}" for name, _, wanted in self._lowered()), "--", *words)


class TiedProcess(subprocess.Popen[bytes]):
    """A child that is killed when its `with` block is left, when `lifeline` is closed, or when this process dies.

    With `group` it leads a new process group, and all of that group is killed.
    """

    def __init__(self, command: Sequence[str], group: bool = False, pass_fds: Sequence[int] = (), **options: Any):
        theirs, ours = os.pipe()
        self._their_end, self.lifeline = os.fdopen(theirs, "rb"), os.fdopen(ours, "wb")
        with ExitStack() as on_failure:
            on_failure.push(self._their_end)
            on_failure.push(self.lifeline)
            super().__init__(command, pass_fds=[theirs, *pass_fds], process_group=0 if group else None, **options)
            kill_on_hang_up(theirs, -self.pid if group else self.pid)
            on_failure.pop_all()

    def __exit__(self, *error: Any) -> None:
        with self._their_end:
            self.lifeline.close()
            super().__exit__(*error)


def _run_once(command: Sequence[str], cwd: Path | None, timeout: float) -> subprocess.CompletedProcess[bytes]:
    check_wanted()
    supervisor, deadline, pipe = _SUPERVISOR.get(), time.monotonic() + timeout, subprocess.PIPE
    # A user's own compiler gets no group of its own, so that Ctrl-C reaches it.
    with TiedProcess(command, bool(supervisor), stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, cwd=cwd) as process:
        if supervisor:
            ProcessLimits(supervisor.memory_bytes, supervisor.file_bytes).apply(process.pid)
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                stdout, stderr = process.communicate(timeout=POLL_SECONDS)
                return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
            check_wanted()
    raise subprocess.TimeoutExpired(command, timeout)


def run_supervised(
    command: Sequence[str], cwd: Path | None, timeout: float, may_fail: bool = False
) -> subprocess.CompletedProcess[bytes]:
    """Run `command` and capture its output. The program outlives neither this call nor this process.

    One that is killed from outside is run again, so that the result does not depend on that. If it `may_fail`,
    the exit status 1 is an answer, and does not count among the failed runs.
    """
    global _failed_runs
    for _ in range(1 + RETRIES_AFTER_KILL):
        try:
            done = _run_once(command, cwd, timeout)
        except (OSError, subprocess.TimeoutExpired):
            _failed_runs += 1
            raise
        _failed_runs += done.returncode not in (0, int(may_fail)) and _UNKNOWN_OPTION not in done.stderr
        # Ctrl-C stops only the main thread by itself.
        if not was_killed(done.returncode) or (done.returncode == -signal.SIGINT and current_thread() != main_thread()):
            break
    return done
