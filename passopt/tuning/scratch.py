"""The folder that a run works in: a copy of the user's, which is put back as it was for the next run."""

import os
import re
import shutil
import stat
import tempfile
import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from passopt.errors import LimitError
from passopt.storage import attempting

MAX_ENTRIES = 20_000  # of the folder itself
COPIED_ENTRIES, COPIED_BYTES = 5000, 256 << 20  # the nearest are copied, and a link stands for each of the others
_LONGEST_NAME = 4096
_SHELL_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s'"<>|&;()]+)""")

Stamp = tuple[int, ...]


def stamp(path: Path | str) -> Stamp | None:
    """Return what differs after any change to this entry, its mode first, or None if there is no such entry."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    content = (status.st_size, status.st_mtime_ns, status.st_ctime_ns) if stat.S_ISREG(status.st_mode) else ()
    return status.st_mode, status.st_ino, status.st_uid, status.st_gid, *content


def is_file(found: Stamp | None) -> bool:
    return found is not None and stat.S_ISREG(found[0])


def named_paths(words: Iterable[str], folder: Path) -> list[Path]:
    """Return the resolved paths that a command's words might name, also after an `=` or inside `sh -c`."""
    parts = [part for word in words for part in (word, *map("".join, _SHELL_WORD.findall(word)))]
    names = dict.fromkeys(name for part in parts for name in (part, part.rpartition("=")[2]))
    return [Path(os.path.realpath(folder / name)) for name in names if 0 < len(name) < _LONGEST_NAME]


@contextmanager
def plainly_named(path: Path) -> Iterator[Path]:
    """Give this user's processes a name for `path` that no shell, loader or pattern splits, whatever TMPDIR is."""
    if re.fullmatch(r"[\w./-]+", str(path.parent)):
        yield path
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield Path(f"/proc/{os.getpid()}/fd/{folder}", path.name)
    finally:
        os.close(folder)


def _entries(folder: Path) -> list[Path]:
    ours = "passopt-" if folder == Path(tempfile.gettempdir()).resolve() else ()
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(ours)]


def _layout(folder: Path, named: Collection[Path]) -> dict[Path, bool]:
    """Return the entries that a copy has, parents first, and whether each is copied or stood for by a link."""
    if len(entries := _entries(folder)) > MAX_ENTRIES:
        raise LimitError(f"{folder} has more entries than the limit of {MAX_ENTRIES}")
    needed = {*named, *(parent for path in named for parent in path.parents)}
    layout, pending, room, device = dict.fromkeys(entries, False), deque(entries), COPIED_BYTES, folder.stat().st_dev
    while pending:
        with suppress(OSError):  # what has gone, or may not be read, is linked
            status = (path := pending.popleft()).lstat()
            if stat.S_ISLNK(status.st_mode):
                layout[path] = True
            elif stat.S_ISREG(status.st_mode) and (path in needed or status.st_size <= room):
                layout[path] = os.access(path, os.R_OK)
                room -= 0 if path in needed else status.st_size
            elif stat.S_ISDIR(status.st_mode) and (path in needed or status.st_dev == device):
                entries = _entries(path)
                if len(layout) + len(entries) <= (MAX_ENTRIES if path in needed else COPIED_ENTRIES):
                    layout |= {path: True} | dict.fromkeys(entries, False)
                    pending += entries
    return layout


def _stamps(root: Path) -> dict[str, Stamp]:
    """Return the stamp of everything under `root` by its relative name, parents first. No link is followed."""
    found, pending = {}, [""]
    for prefix in pending:
        for name in os.listdir(f"{root}/{prefix}"):
            if now := stamp(path := f"{root}/{prefix}{name}"):
                found[prefix + name] = now
                if stat.S_ISDIR(now[0]):
                    if ~now[0] & stat.S_IRWXU:
                        os.chmod(path, stat.S_IRWXU)
                    pending.append(f"{prefix}{name}/")
    return found


def _remove(root: Path) -> None:
    with suppress(OSError):
        _stamps(root)  # which opens any folder that a run has locked
    shutil.rmtree(root, ignore_errors=True)


class Copy:
    """One copy of a folder. A run works in `work`, and `top`, which holds it, has room for other files."""

    def __init__(self, top: Path, folder: Path, layout: dict[str, bool]) -> None:
        self.top, self.work, self._folder, self._layout = top, Path(tempfile.mkdtemp(dir=top)), folder, layout
        self._fresh: dict[str, Stamp] = {}

    def refresh(self) -> None:
        """Undo what the last run did. The folder gets a new name, so that output which has it always differs."""
        self.work = self.work.replace(tempfile.mkdtemp(dir=self.top))
        found = _stamps(self.work)
        for name, now in reversed(found.items()):  # children first, while no link can have taken a parent's place
            if now != self._fresh.get(name):
                (shutil.rmtree if stat.S_ISDIR(now[0]) else os.unlink)(self.work / name)
        if found != self._fresh or not found:
            kept = _stamps(self.work)
            for name in self._layout:
                if name not in kept:
                    with suppress(FileNotFoundError):  # the user has removed it since
                        self._make(name)
            self._fresh = _stamps(self.work)

    def _make(self, name: str) -> None:
        theirs, ours = self._folder / name, self.work / name
        if not self._layout[name]:
            ours.symlink_to(theirs)
        elif theirs.is_symlink():
            target = Path(os.path.realpath(theirs))
            ours.symlink_to(os.path.relpath(target, theirs.parent) if target.is_relative_to(self._folder) else target)
        elif theirs.is_dir():
            ours.mkdir()
        else:
            shutil.copy2(theirs, ours)

    def changed(self) -> dict[str, Path | None]:
        """Return the files that the run made or changed, by their relative names, and None for each that it removed."""
        found = _stamps(self.work)
        removed = dict.fromkeys(name for name, was in self._fresh.items() if is_file(was) and name not in found)
        written = (name for name, now in found.items() if is_file(now) and now != self._fresh.get(name))
        return removed | {name: self.work / name for name in written}


class Scratch:
    """The copies of `folder`, one for each run that is going on. Whatever their size, `named` files are copied."""

    def __init__(self, folder: Path | None, named: Collection[Path]) -> None:
        self._folder, self.top = folder or Path(), Path(tempfile.mkdtemp(prefix="passopt-")).resolve()
        self._action = f"copy {self._folder} to {self.top.parent}"
        weakref.finalize(self, _remove, self.top)
        with attempting(self._action):
            layout = _layout(folder, named) if folder else {}
        self._layout = {str(path.relative_to(self._folder)): copied for path, copied in layout.items()}
        self._idle: list[Copy] = []

    @contextmanager
    def copy(self) -> Iterator[Copy]:
        """Give a copy that is as the user's folder is."""
        with attempting(self._action):
            try:
                copy = self._idle.pop()
            except IndexError:
                copy = Copy(Path(tempfile.mkdtemp(dir=self.top)), self._folder, self._layout)
            copy.refresh()
        try:
            yield copy
        finally:
            self._idle.append(copy)
