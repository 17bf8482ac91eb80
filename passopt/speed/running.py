"""Running a workload's command: in a scratch folder, with its output held to the baseline's."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from passopt.errors import InputError, LimitError
from passopt.speed.processes import Caps, RunFailure, execute
from passopt.speed.workload import EXECUTABLE, Command, Workload

__all__ = ["RunFailure", "Runner"]

MAX_FOLDER_ENTRIES = 20_000
_DEADLINE_FACTOR, _DEADLINE_SLACK = 10, 30.0  # of the baseline's time, and seconds more
_LONGEST_NAME = 256
_PRINTED = "standard output"


@dataclass(frozen=True)
class _Run:
    seconds: float
    outputs: Mapping[str, bytes]  # digests, by file


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class Runner:
    """Runs builds of one workload, and holds each to what `baseline` does.

    The scratch folder has a link to each entry of the workload's folder, so relative paths work, and new files do
    not land among the user's.
    """

    def __init__(self, workload: Workload, baseline: Path, short: bool = False) -> None:
        self._workload = workload
        self._command = (short and workload.short_run) or workload.run
        self._entries = list(workload.folder.absolute().iterdir()) if workload.folder else []
        if len(self._entries) > MAX_FOLDER_ENTRIES:
            raise LimitError(f"{workload.folder} has more entries than the limit of {MAX_FOLDER_ENTRIES}")
        self._rewritten: set[Path] = set()
        self._outputs = workload.outputs
        try:
            stamps = self._stamps()
            first = self._run(baseline, workload.seconds)
            # What the baseline overwrites is output too. From here on runs get a copy, which a wrong one may spoil.
            written = {path for path, stamp in self._stamps().items() if stamps.get(path) != stamp}
            self._rewritten = set(filter(Path.is_file, written.intersection(self._entries)))
            self._shared_writes = written - self._rewritten
            self._outputs += tuple(str(path) for path in sorted(self._shared_writes) if path.is_file())
            first = self._run(baseline, workload.seconds) if written else first
            self._expected = first.outputs
            self.baseline_seconds = first.seconds
            self.run(baseline)
        except RunFailure as failure:
            varies = failure.reason == "wrong output" and not workload.check
            advice = ", even from run to run of the baseline: leave times out of it, or give a check" if varies else ""
            raise InputError(f"{workload.name}: {failure}{advice}") from failure

    @property
    def isolated(self) -> bool:
        """As far as the workload shows, all that a run writes stays in its scratch folder."""
        return not self._workload.outputs and not self._shared_writes

    def _stamps(self) -> dict[Path, int]:
        """Of what the command names, and of the folders beside it."""
        folder = (self._workload.folder or Path()).absolute()
        words = [word.rpartition("=")[2] for word in self._command if EXECUTABLE not in word]
        paths = [*self._entries, *(folder / word for word in words if 0 < len(word) < _LONGEST_NAME)]
        return {path: path.stat().st_mtime_ns for path in paths if os.path.isfile(path) or os.path.isdir(path)}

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
    ) -> _Run:
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            work, printed = Path(scratch, "work"), Path(scratch, "printed")
            work.mkdir()
            for entry in self._entries:
                (shutil.copy2 if entry in self._rewritten else os.symlink)(entry, work / entry.name)
            command = (*wrapper, *self._words(self._command, executable))
            caps = Caps(deadline, self._workload.memory_bytes)
            seconds = execute(command, work, Path(os.devnull), printed, caps, environment, turns)
            if self._workload.check:
                check = self._words(self._workload.check, executable)
                try:
                    execute(check, work, printed, Path(os.devnull), caps._replace(seconds=self._workload.seconds))
                except RunFailure as failure:
                    raise RunFailure("wrong output", f"the check failed: {failure}") from failure
                return _Run(seconds, {})
            made = [Path(folder, name) for folder, _, names in os.walk(work) for name in names]
            files = {str(path.relative_to(work)): path for path in made if path.is_file() and not path.is_symlink()}
            files |= {name: work / name for name in self._outputs} | {_PRINTED: printed}
            if missing := [name for name, path in files.items() if not path.is_file()]:
                raise RunFailure("crash", f"the run wrote no {missing[0]}")
            return _Run(seconds, {name: _digest(path) for name, path in files.items()})

    def _words(self, command: Command, executable: Path) -> Command:
        folder = (self._workload.folder or Path()).absolute()
        anchored = (f"{folder}/{word}" if word.startswith("../") else word for word in command)
        return tuple(word.replace(EXECUTABLE, str(executable)) for word in anchored)
