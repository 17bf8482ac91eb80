"""The folder that a run works in: it looks like the user's, and takes what the run writes."""

import os
import shutil
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from passopt.errors import LimitError

MAX_ENTRIES = 20_000  # of one folder; and of the whole tree, the nearest that are watched for writes
_LONGEST_NAME = 256


def stamp(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns if path.is_file() else None
    except OSError:
        return None


def named_paths(words: Iterable[str], folder: Path) -> list[Path]:
    """What the words of a command might name, also after an `=`."""
    names = (word.rpartition("=")[2] for word in words)
    return [Path(os.path.normpath(folder / name)) for name in names if 0 < len(name) < _LONGEST_NAME]


class Scratch:
    """A link stands for each entry of `folder`, but a copy for each file in `copied`."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder and folder.absolute()
        self.copied: set[Path] = set()

    def holds(self, path: Path) -> bool:
        return bool(self.folder and path.is_relative_to(self.folder))

    def stamps(self) -> dict[Path, int | None]:
        """Of the user's files, less those in hidden folders."""
        found: dict[Path, int | None] = {}
        pending = deque([self.folder] if self.folder else [])
        while pending and len(found) < MAX_ENTRIES:
            for folder, folders, files in os.walk(pending.popleft()):
                found |= {(path := Path(folder, name)): stamp(path) for name in files}
                pending += (Path(folder, name) for name in folders if not name.startswith((".", "passopt-")))
                found |= dict.fromkeys(Path(folder, name) for name in folders)
                break
        return found

    def fill(self, work: Path) -> None:
        work.mkdir()
        if self.folder:
            self._mirror(self.folder, work, {parent for path in self.copied for parent in path.parents})

    def _mirror(self, theirs: Path, ours: Path, opened: set[Path]) -> None:
        if len(entries := list(theirs.iterdir())) > MAX_ENTRIES:
            raise LimitError(f"{theirs} has more entries than the limit of {MAX_ENTRIES}")
        for entry in entries:
            if entry in opened:
                (ours / entry.name).mkdir()
                self._mirror(entry, ours / entry.name, opened)
            else:
                (shutil.copy2 if entry in self.copied else os.symlink)(entry, ours / entry.name)

    def written(self, work: Path) -> dict[str, Path]:
        """The files that a run made or changed in `work`, by their relative names."""
        paths = (Path(folder, name) for folder, _, names in os.walk(work) for name in names)
        own = {str(path.relative_to(work)): path for path in paths if not path.is_symlink() and path.is_file()}
        return {name: path for name, path in own.items() if not self.folder or stamp(path) != stamp(self.folder / name)}
