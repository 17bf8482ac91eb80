"""What `passopt stats --project` shows: a log of what became of each object and image, which many calls append to."""

import os
import time

from passopt.cache_place import home_folder
from passopt.launcher.counts import append

VERSION = 1
_COMPACT_ABOVE_BYTES = 16 << 20
_LONGEST_REASON = 1000
_STARTED = time.time_ns()  # it also tells the entries of this command from those of earlier ones


class Entry:
    """One result. A link that compiles too has an entry for each source, and one with no source for itself."""

    def __init__(self, line: bytes) -> None:
        """Raises ValueError for a line that is cut short."""
        *texts, started, before, after, _ = line.split(b"\t")
        self.path, self.source, self.fallback = (text.decode("unicode_escape") for text in texts)
        self.started, self.baseline_bytes, self.bytes, self.line = int(started), int(before), int(after), line


def log_path() -> str:
    return os.path.join(home_folder(), f"outputs-{VERSION}.tsv")


def real_path(path: str) -> str:
    """Return the name of an output in the log. The compiler replaces a link, so only the folder's are resolved."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def latest_entries() -> list[Entry]:
    """Return the entries of the last command that wrote each path, oldest first."""
    latest: dict[str, list[Entry]] = {}
    if os.path.exists(log_path()):
        with open(log_path(), "rb") as log:
            for line in log:
                try:
                    entry = Entry(line)
                except ValueError:  # cut short by a full disk
                    continue
                same = [each for each in latest.pop(entry.path, ()) if each.started == entry.started]
                latest[entry.path] = [*same, entry]
    return [entry for entries in latest.values() for entry in entries]


def _compacted() -> list[bytes]:
    """Return the newest lines that still have a file, up to half of the bound."""
    lines, room = [], _COMPACT_ABOVE_BYTES // 2
    for entry in reversed(latest_entries()):
        if os.path.exists(entry.path) or entry.started > _STARTED - 3600 * 10**9:  # it may be under way
            if (room := room - len(entry.line)) < 0:
                break
            lines.append(entry.line)
    return lines[::-1]


def note(output: str, source: str, fallback: str | None, baseline_bytes: int = 0, size: int = 0) -> None:
    """Log the result for `output`, with no sizes if passopt did not measure it. A failure to do so is ignored."""
    try:
        texts = (real_path(output), source and os.path.abspath(source), (fallback or "")[:_LONGEST_REASON])
    except OSError:  # the working directory is gone
        return
    fields = (*(text.encode("unicode_escape") for text in texts), b"%d\t%d\t%d\t\n" % (_STARTED, baseline_bytes, size))
    append(log_path(), b"\t".join(fields), _COMPACT_ABOVE_BYTES, _compacted)
