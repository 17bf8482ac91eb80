"""Running a workload's command in a copy of its folder, and comparing its output with the baseline's."""

import hashlib
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from passopt.errors import InputError
from passopt.storage import attempting
from passopt.tuning.file_watch import watching
from passopt.tuning.processes import RunFailure, execute
from passopt.tuning.scratch import Copy, Scratch, Stamp, is_file, named_paths, plainly_named, stamp
from passopt.tuning.workload import EXECUTABLE, Command, Workload

_DEADLINE_FACTOR, _DEADLINE_SLACK = 10, 30.0  # of the baseline's time, and seconds more
_PRINTED = "standard output"
_NOTHING = {_PRINTED: hashlib.sha256().digest()}
_REMOVED = b"removed"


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
        try:
            self._expected = self._first_run(baseline)
            with tempfile.TemporaryDirectory(prefix="passopt-") as elsewhere:  # as each candidate will be
                self.baseline_seconds = self.run(Path(shutil.copy(baseline, elsewhere)))
        except RunFailure as failure:
            varies = failure.reason == "wrong output" and not workload.check
            advice = ", even between runs of the baseline: leave out times and the program's path, or give a check"
            raise InputError(f"{workload.name}: {failure}{advice * varies}") from failure
        if self._expected == _NOTHING:
            warnings.warn(
                f"{workload.name} prints and writes nothing, so only its exit status is checked", stacklevel=1
            )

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
