"""Running a workload's command: in a scratch folder, with its output held to the baseline's."""

import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from passopt.errors import InputError
from passopt.speed.processes import Caps, RunFailure, execute
from passopt.speed.scratch import Scratch, named_paths, stamp
from passopt.speed.workload import EXECUTABLE, Command, Workload

__all__ = ["RunFailure", "Runner"]

_DEADLINE_FACTOR, _DEADLINE_SLACK = 10, 30.0  # of the baseline's time, and seconds more
_PRINTED = "standard output"
_NOTHING = {_PRINTED: hashlib.sha256().digest()}


@dataclass(frozen=True)
class _Run:
    seconds: float
    outputs: Mapping[str, bytes]  # digests, by file
    written: frozenset[str]  # in the scratch folder


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class Runner:
    """Runs builds of one workload, and holds each to what `baseline` does."""

    def __init__(self, workload: Workload, baseline: Path, short: bool = False) -> None:
        self._workload, self._scratch = workload, Scratch(workload.folder)
        self._folder = (workload.folder or Path()).absolute()
        self._command = (short and workload.short_run) or workload.run
        self._declared = named_paths(workload.outputs, self._folder)
        self._outside: list[Path] = []
        try:
            first = self._learn_what_it_writes(baseline)
            self._expected, self.baseline_seconds = first.outputs, first.seconds
            with tempfile.TemporaryDirectory(prefix="passopt-") as elsewhere:  # as each candidate will be
                self.run(Path(shutil.copy(baseline, elsewhere)))
        except RunFailure as failure:
            varies = failure.reason == "wrong output" and not workload.check
            advice = ", even between runs of the baseline: leave out times and the program's path, or give a check"
            raise InputError(f"{workload.name}: {failure}{advice * varies}") from failure
        if self._expected == _NOTHING:
            warnings.warn(
                f"{workload.name} prints and writes nothing, so only its exit status is checked", stacklevel=1
            )

    def _learn_what_it_writes(self, baseline: Path) -> _Run:
        """Later runs get copies of those files, which a wrong one may spoil."""
        scratch, named = self._scratch, [*self._declared, *named_paths(self._command, self._folder)]
        scratch.copied = {path for path in named if scratch.holds(path) and stamp(path)}
        outside = [path for path in dict.fromkeys(named) if not scratch.holds(path)]
        before = scratch.stamps() | {path: stamp(path) for path in outside}
        first = self._run(baseline, self._workload.seconds, learning=True)
        after = scratch.stamps() | {path: stamp(path) for path in outside}
        changed = {path for path, now in after.items() if now and now != before.get(path)}
        rewritten = {path for path in scratch.copied if str(path.relative_to(self._folder)) in first.written}
        scratch.copied = rewritten | set(filter(scratch.holds, changed))
        self._outside = [path for path in outside if path in changed or path in self._declared]
        return self._run(baseline, self._workload.seconds) if changed or self._declared else first

    @property
    def isolated(self) -> bool:
        """As far as the workload shows, all that a run writes stays in its scratch folder."""
        return not self._outside

    def run(
        self,
        executable: Path,
        wrapper: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        slowdown: float = 1,
        turns: Executor | None = None,
    ) -> float:
        """The seconds that a right run took. `wrapper` goes before the command; `slowdown` stretches the deadline."""
        deadline = slowdown * _DEADLINE_FACTOR * self.baseline_seconds + _DEADLINE_SLACK
        done = self._run(executable, deadline, wrapper, environment, turns)
        for name in sorted(done.outputs.keys() | self._expected.keys()):
            if done.outputs.get(name) != self._expected.get(name):
                raise RunFailure("wrong output", f"{name} differs")
        return done.seconds

    def _run(
        self,
        executable: Path,
        deadline: float,
        wrapper: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        turns: Executor | None = None,
        learning: bool = False,
    ) -> _Run:
        with tempfile.TemporaryDirectory(prefix="passopt-") as top:
            work, printed = Path(top, "work"), Path(top, "printed")
            self._scratch.fill(work)
            for path in filter(stamp, self._outside):  # so that an earlier run's file cannot pass for this one's
                os.utime(path, ns=(0, 0))
            command = (*wrapper, *self._words(self._command, executable))
            caps = Caps(deadline, self._workload.memory_bytes)
            seconds = execute(command, work, Path(os.devnull), printed, caps, environment, turns)
            written = self._scratch.written(work)
            files = written | {str(path): path for path in filter(stamp, self._outside)} | {_PRINTED: printed}
            declared = [str(p.relative_to(self._folder) if self._scratch.holds(p) else p) for p in self._declared]
            if not learning and (missing := [name for name in declared if name not in files]):
                raise RunFailure("crash", f"the run wrote no {missing[0]}")
            compared = files.keys() & declared if self._workload.check else files.keys()
            outputs = {name: _digest(files[name]) for name in compared}
            self._check(executable, work, printed)
            return _Run(seconds, outputs, frozenset(written))

    def _check(self, executable: Path, work: Path, printed: Path) -> None:
        if check := self._words(self._workload.check, executable):
            try:
                execute(
                    check, work, printed, Path(os.devnull), Caps(self._workload.seconds, self._workload.memory_bytes)
                )
            except RunFailure as failure:
                raise RunFailure("wrong output", f"the check failed: {failure}") from failure

    def _words(self, command: Command, executable: Path) -> Command:
        anchored = (f"{self._folder}/{word}" if word.startswith("../") else word for word in command)
        return tuple(
            word.replace(f"./{EXECUTABLE}", EXECUTABLE).replace(EXECUTABLE, str(executable)) for word in anchored
        )
