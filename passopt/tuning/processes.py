"""Timing one command under a deadline and a memory cap. Nothing that it starts outlives it, or this process."""

import itertools
import os
import selectors
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, TypeVar
from weakref import WeakSet

from passopt.errors import PassoptError, ToolchainError
from passopt.supervision import POLL_SECONDS, ProcessLimits, SupervisedThreads, TiedProcess, check_wanted
from passopt.tuning.workload import Command

MAX_OUTPUT_BYTES = 4 << 30  # for each file that a run writes
_TURN_SECONDS = 0.01  # long beside refilling the caches, and short beside a busy machine's changes of pace
_calls = itertools.count()
_started: WeakSet[TiedProcess] = WeakSet()

Item = TypeVar("Item")
Value = TypeVar("Value")


class RunFailure(PassoptError):
    """A run gave no right result. `reason` is `crash`, `timeout` or `wrong output`."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def on_threads(job: Callable[[Item], Value], items: Sequence[Item], pinned: bool = False) -> list[Value]:
    """Run `job` on all `items` at once. Ctrl-C kills every workload, so that it need not wait for them."""
    with threads_on_one_core(len(items)) if pinned else SupervisedThreads(len(items)) as threads:
        try:
            return list(threads.map(job, items))
        except (KeyboardInterrupt, SystemExit):
            for process in list(_started):
                process.lifeline.close()
            raise


def threads_on_one_core(count: int) -> Executor:
    """Return threads that are pinned to one core, with all that they start. Each call takes the next core."""
    cores = sorted(os.sched_getaffinity(0))
    return SupervisedThreads(count, initializer=os.sched_setaffinity, initargs=(0, {cores[next(_calls) % len(cores)]}))


def _crash(status: int, stderr: IO[bytes]) -> RunFailure:
    stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - 300))
    said = stderr.read().decode(errors="replace").strip().splitlines()[-1:]
    how = f"exited with status {status}" if status > 0 else f"was killed: {signal.strsignal(-status)}"
    return RunFailure("crash", ": ".join((f"the command {how}", *said)))


def _for_a_while(process: TiedProcess, seconds: float) -> float:
    """Let it run until it ends, or for `seconds` and then stop it. Returns how long it ran."""
    with open(os.pidfd_open(process.pid), "rb") as ended, selectors.DefaultSelector() as selector:
        selector.register(ended, selectors.EVENT_READ)
        started = time.perf_counter()
        os.killpg(process.pid, signal.SIGCONT)
        while not selector.select(min(POLL_SECONDS, started + seconds - time.perf_counter())):
            if time.perf_counter() >= started + seconds:
                os.killpg(process.pid, signal.SIGSTOP)
                break
            check_wanted()
        return time.perf_counter() - started


def execute(
    command: Command,
    folder: Path,
    source: Path,
    sink: Path,
    memory_bytes: int,
    deadline: float,
    environment: Mapping[str, str] | None = None,
    turns: Executor | None = None,
    starter: Executor | None = None,
) -> float:
    """Run `command` from `source` to `sink`, and return its wall-clock seconds, or raise RunFailure.

    Commands that share `turns`, an executor of one thread, run one at a time, for some milliseconds each.
    With `starter`, its thread starts the command.
    """
    limited = ProcessLimits(memory_bytes, MAX_OUTPUT_BYTES).command(command)
    turn, variables = _TURN_SECONDS if turns else deadline, {**os.environ, **(environment or {})}
    with source.open("rb") as stdin, sink.open("wb") as stdout, TemporaryFile() as stderr, ExitStack() as stack:

        def spawn() -> TiedProcess:
            process = TiedProcess(limited, True, stdin=stdin, stdout=stdout, stderr=stderr, cwd=folder, env=variables)
            _started.add(stack.enter_context(process))
            return process

        def start() -> tuple[TiedProcess, float]:
            started = time.perf_counter()
            process = starter.submit(spawn).result() if starter else spawn()
            return process, time.perf_counter() - started + _for_a_while(process, turn)

        try:
            process, seconds = turns.submit(start).result() if turns else start()
        except FileNotFoundError as error:
            raise ToolchainError("running a workload needs prlimit: install util-linux") from error
        while turns and process.poll() is None and seconds < deadline:
            seconds += turns.submit(_for_a_while, process, turn).result()
        if (status := process.poll()) is None:
            raise RunFailure("timeout", f"the run went past its deadline of {deadline:.3g} s")
        if status:
            raise _crash(status, stderr)
        return seconds
