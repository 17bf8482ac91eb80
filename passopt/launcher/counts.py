"""What `passopt stats` shows: a log of events that many calls append to, added up when it grows."""

import fcntl
import os
import time

from passopt.cache_place import home_folder, make_cache_folder

TYPE_CHECKING = False  # importing typing would slow every call of a build
if TYPE_CHECKING:
    from collections.abc import Callable

VERSION = 1
_COMPACT_ABOVE_BYTES = 1 << 20
_LONGEST_REASON = 160
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 20, 0.005

Event = tuple[str, str, int, int]  # kind, reason, baseline bytes, bytes
Totals = dict[tuple[str, str], tuple[int, int, int]]  # by kind and reason: count, baseline bytes, bytes


def log_path() -> str:
    return os.path.join(home_folder(), f"counts-{VERSION}.tsv")


def _took_lock(folder: int) -> bool:
    for _ in range(_LOCK_TRIES):
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            time.sleep(_LOCK_PAUSE_SECONDS)
    return False


def _locked(change: "Callable[[bool], None]") -> None:
    """Call `change` with whether the lock is ours. Whoever holds it may have been stopped, so the wait is short."""
    make_cache_folder(home := home_folder())
    folder = os.open(home, os.O_RDONLY)
    try:
        change(_took_lock(folder))
    finally:
        os.close(folder)


def _line(kind: str, reason: str, *numbers: int) -> bytes:
    fields = (kind, " ".join(reason.split())[:_LONGEST_REASON], *map(str, numbers))
    return "\t".join(fields).encode(errors="replace") + b"\n"


def read_totals() -> Totals:
    """Return the log's events, added up by kind and reason."""
    totals: Totals = {}
    if not os.path.exists(log_path()):
        return totals
    with open(log_path(), encoding="utf-8", errors="replace") as log:
        for line in log:
            try:
                kind, reason, *numbers = line.split("\t")
                times, before, after = map(int, numbers)
            except ValueError:  # cut short by a full disk
                continue
            old = totals.get((kind, reason), (0, 0, 0))
            totals[kind, reason] = (old[0] + times, old[1] + before, old[2] + after)
    return totals


def _rewrite(path: str, lines: list[bytes]) -> None:
    with open(f"{path}.partial", "wb") as partial:
        partial.writelines(lines)
    os.replace(partial.name, path)


def append(path: str, text: bytes, most_bytes: int, compacted: "Callable[[], list[bytes]]") -> None:
    """Add `text` to a log, and past `most_bytes` replace that by `compacted()`. A failure must not fail a build."""

    def change(has_lock: bool) -> None:
        with open(path, "ab") as log:
            log.write(text)
        if has_lock and os.path.getsize(path) > most_bytes:
            _rewrite(path, compacted())

    try:
        _locked(change)
    except OSError:
        return


def _added_up() -> list[bytes]:
    return [_line(*key, *numbers) for key, numbers in read_totals().items()]


def count(*events: Event) -> None:
    """Add `events` to the log. If it cannot be written they are dropped."""
    text = b"".join(_line(kind, reason, 1, before, after) for kind, reason, before, after in events)
    append(log_path(), text, _COMPACT_ABOVE_BYTES, _added_up)


def zero() -> None:
    _locked(lambda _: _rewrite(log_path(), []))
