"""The user's own files that a run changes, beyond its copy of their folder."""

import os
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from passopt.errors import InputError, PassoptError
from passopt.tuning.scratch import Stamp, is_file, stamp


class OutsideFiles:
    """Learns them from the first run, and sees that later runs leave them as that one did.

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
        with self._keeping():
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
                with self._keeping():
                    for path in self.saved:  # so that an earlier run's file cannot pass for this one's
                        if self._before[path][0]:
                            os.utime(path, ns=(0, 0))
                        else:
                            path.unlink(missing_ok=True)
                yield
            finally:
                with self._keeping():
                    for path, saved in self.saved.items():
                        shutil.copy2(saved, path)

    @contextmanager
    def _keeping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PassoptError(f"cannot keep {error.filename} as one run leaves it: {error.strerror}") from error
