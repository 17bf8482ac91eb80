"""Running a workload's command in a copy of its folder, and comparing its output with the baseline's.

A run is timed under a deadline and a memory cap. Nothing that it starts outlives it, or this process.
"""

import hashlib
import itertools
import os
import selectors
import shutil
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, TypeVar
from weakref import WeakSet

from passopt.errors import InputError, PassoptError, ToolchainError
from passopt.storage import attempting
from passopt.supervision import POLL_SECONDS, ProcessLimits, SupervisedThreads, TiedProcess, check_wanted
from passopt.tuning.file_watch import watching
from passopt.tuning.scratch import Copy, Scratch, Stamp, is_file, named_paths, plainly_named, stamp
from passopt.tuning.workload import EXECUTABLE, Command, Workload

MAX_OUTPUT_BYTES = 4 << 30  # for each file that a run writes
LIBRARIES = "passopt-libraries"  # a folder beside a program, with those of its shared libraries that are tuned
_TURN_SECONDS = 0.01  # long beside refilling the caches, and short beside a busy machine's changes of pace
_calls = itertools.count()
_started: WeakSet[TiedProcess] = WeakSet()

Item = TypeVar("Item")
Value = TypeVar("Value")

_DEADLINE_FACTOR, _DEADLINE_SLACK = 10, 30.0  # of the baseline's time, and seconds more
_PRINTED = "standard output"
_NOTHING = {_PRINTED: hashlib.sha256().digest()}
_REMOVED = b"removed"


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


@contextmanager
def copied(program: Path) -> Iterator[Path]:
    """Give a copy of `program`, with its own libraries, that lasts as long as the block."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        if (libraries := program.with_name(LIBRARIES)).is_dir():
            shutil.copytree(libraries, Path(scratch, LIBRARIES))
        yield Path(shutil.copy(program, scratch))


def _keeping(paths: Collection[Path]) -> AbstractContextManager[None]:
    return attempting(f"keep {', '.join(map(str, paths))} as one run leaves it")


class OutsideFiles:
    """The files that a run changes outside its copy of the folder. Later runs leave them as the first one did.

    That is safe only for a file which the workload names and writes anew. Any other change is refused.
    """

    def __init__(self, scratch: Path, named: Collection[Path]) -> None:
        self._scratch, self._named = scratch, set(named)
        self._before: dict[Path, tuple[Stamp | None, bool]] = {}  # and whether the first change replaced it whole
        self.saved: dict[Path, Path] = {}  # each file, and a copy of what the first run left in it
        self._lock = threading.Lock()

    def notice(self, path: Path, replaces: bool) -> None:
        """Note a file that the first run is about to change."""
        if path not in self._before and not path.is_relative_to(self._scratch):
            self._before[path] = (was := stamp(path)), replaces or not was

    def settle(self, workload: str) -> None:
        """Save the outputs of the first run, which has ended, or raise InputError if it cannot be repeated."""
        changed = [path for path, (was, _) in self._before.items() if stamp(path) != was]
        outputs = [path for path in changed if path in self._named and is_file(stamp(path)) and self._before[path][1]]
        for path in changed:
            is_anew = self._before[path][1]
            if path not in outputs and not (is_anew and any(path in output.parents for output in outputs)):
                advice = "use a short relative path inside the working folder"
                advice += ", or name it with --writes if each run writes it anew" * (is_anew and is_file(stamp(path)))
                raise InputError(
                    f"{workload}: stopped after one run, which changed {path} outside its copy of the folder: {advice}"
                )
        with _keeping(outputs):
            self.saved = {path: Path(shutil.copy2(path, tempfile.mkdtemp(dir=self._scratch))) for path in outputs}

    def written(self) -> list[Path]:
        """Return the saved files that the current run has written."""
        return [path for path in self.saved if path.is_file() and path.stat().st_mtime_ns]

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Let one run write the saved files, and then put back what the first run left."""
        if not self.saved:
            yield
            return
        with self._lock:
            try:
                with _keeping(self.saved):
                    for path in self.saved:  # so that an earlier run's file cannot pass for this one's
                        if self._before[path][0]:
                            os.utime(path, ns=(0, 0))
                        else:
                            path.unlink(missing_ok=True)
                yield
            finally:
                with _keeping(self.saved):
                    for path, saved in self.saved.items():
                        shutil.copy2(saved, path)


def _digest(path: Path | None) -> bytes:
    if path is None:
        return _REMOVED
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class Runner:
    """Runs builds of one workload, and checks that each gives the output of `baseline`.

    However many runs there are, the user's files change no more than in one.
    """

    def __init__(self, workload: Workload, baseline: Path, short: bool = False) -> None:
        self._workload, self._folder = workload, (workload.folder or Path()).resolve()
        self._command = (short and workload.short_run) or workload.run
        self._declared = [self._name(Path(os.path.realpath(self._folder / name))) for name in workload.outputs]
        named = named_paths((*workload.outputs, *self._command), self._folder)
        self._scratch = Scratch(workload.folder and self._folder, named)
        self._outside = OutsideFiles(self._scratch.top, named)
        self.baseline_seconds = 0.0  # until it is known
        self.runs = 0  # so far
        try:
            self._expected = self._first_run(baseline)
            with copied(baseline) as elsewhere:  # as each candidate will be
                self.baseline_seconds = self.run(elsewhere)
        except RunFailure as failure:
            varies = failure.reason == "wrong output" and not workload.check
            advice = ", even between runs of the baseline: leave out times and the program's path, or give a check"
            raise InputError(f"{workload.name}: {failure}{advice * varies}") from failure
        if self._expected == _NOTHING:
            warnings.warn(
                f"{workload.name} prints and writes nothing, so only its exit status is checked", stacklevel=1
            )

    @property
    def command(self) -> Command:
        return self._command

    @property
    def isolated(self) -> bool:
        """Whether all that the baseline writes stays in its copy of the folder."""
        return not self._outside.saved

    def run(
        self,
        executable: Path,
        wrapper: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        slowdown: float = 1,
        turns: Executor | None = None,
    ) -> float:
        """Return a run's seconds, or raise RunFailure. `wrapper` goes first, and `slowdown` stretches the deadline."""
        self.runs += 1
        deadline = slowdown * _DEADLINE_FACTOR * self.baseline_seconds + _DEADLINE_SLACK
        deadline = deadline if self.baseline_seconds else self._workload.seconds
        with self._scratch.copy() as copy, self._outside.lent(), plainly_named(executable) as program:
            command = (*wrapper, *self._words(self._command, program))
            seconds = self._execute(command, copy, deadline, environment=environment, turns=turns)
            outputs = self._digests(copy)
            self._check(program, copy)
        for name in sorted(outputs.keys() | self._expected.keys()):
            if outputs.get(name) != self._expected.get(name):
                raise RunFailure("wrong output", f"{name} differs")
        return seconds

    def _first_run(self, baseline: Path) -> dict[str, bytes]:
        """Return the outputs of a run that is watched for what it changes."""
        with self._scratch.copy() as copy, plainly_named(baseline) as program:
            with self._watched() as starter:
                self._execute(self._words(self._command, program), copy, self._workload.seconds, starter=starter)
            self._outside.settle(self._workload.name)
            outputs = self._digests(copy)
            with self._watched() as starter:
                self._check(program, copy, starter)
            self._outside.settle(self._workload.name)
            return outputs

    def _watched(self) -> AbstractContextManager[Executor | None]:
        return watching(self._outside.notice) if self._workload.folder else nullcontext()  # passopt's own have none

    def _execute(self, command: Command, copy: Copy, deadline: float, is_check: bool = False, **how: Any) -> float:
        """Run `command` in `copy`. What the workload prints is kept, and the check reads that."""
        source, sink = (copy.top / _PRINTED, Path(os.devnull)) if is_check else (Path(os.devnull), copy.top / _PRINTED)
        return execute(command, copy.work, source, sink, self._workload.memory_bytes, deadline, **how)

    def _digests(self, copy: Copy) -> dict[str, bytes]:
        """Return the digest of each output that is compared, by its name."""
        outside = {self._name(path): path for path in self._outside.written()}
        files = copy.changed() | outside | {_PRINTED: copy.top / _PRINTED}
        if missing := [name for name in self._declared if not files.get(name)]:
            raise RunFailure("crash", f"the run wrote no {missing[0]}")
        return {name: _digest(files[name]) for name in (self._declared if self._workload.check else files)}

    def _check(self, program: Path, copy: Copy, starter: Executor | None = None) -> None:
        if check := self._words(self._workload.check, program):
            try:
                self._execute(check, copy, self._workload.seconds, is_check=True, starter=starter)
            except RunFailure as failure:
                raise RunFailure("wrong output", f"the check failed: {failure}") from failure

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self._folder) if path.is_relative_to(self._folder) else path)

    def _words(self, command: Command, executable: Path) -> Command:
        anchored = (f"{self._folder}/{word}" if word.startswith("../") else word for word in command)
        return tuple(w.replace(f"./{EXECUTABLE}", EXECUTABLE).replace(EXECUTABLE, str(executable)) for w in anchored)
