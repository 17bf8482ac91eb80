"""The objects and images of a build as they are now: the journal's entries, held against the files themselves."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from passopt.cache import Cache, cache_key, code_identity
from passopt.cache_place import home_folder
from passopt.errors import PassoptError
from passopt.launcher.journal import Entry, latest_entries, real_path
from passopt.storage import parse_json, read_bytes

if TYPE_CHECKING:
    from passopt.driver.result import ProjectResult

_REPORT_BYTES = 64 << 20
_CLOCK_SLACK_NS = 50_000_000  # a file's time comes from a coarser clock


class Output(Struct, frozen=True):
    """The latest result for one object or image. Its sizes are 0 if it is bitcode, or of another format."""

    file: str  # from the project's folder, with the source in brackets for an object that a link made on its way
    path: str
    source: str | None
    baseline_bytes: int
    bytes: int
    fallback: str | None
    measured: bool  # by passopt, when it was built


def _reports() -> Cache:
    return Cache(Path(home_folder(), "reports"), _REPORT_BYTES)


def _report_key(path: str, source: str | None) -> bytes:
    return cache_key(code_identity(), os.fsencode(path), os.fsencode(source or ""))


def keep_report(output: str, source: str, report: bytes) -> None:
    """Store the figures of each function of `output`, if the disk allows."""
    with suppress(PassoptError, OSError):
        _reports().put(_report_key(real_path(output), source and os.path.abspath(source)), report)


def _size_now(path: str) -> int:
    from passopt.objects.object_file import read_object

    with suppress(PassoptError):
        return read_object(read_bytes(Path(path))).size
    return 0


def _current_size(entry: Entry, is_step: bool) -> int | None:
    """Return the size of the entry's file, or None if that is gone or is no longer the one that the entry describes."""
    if not os.path.isfile(entry.path):
        return None
    size = 0 if is_step else _size_now(entry.path)
    if entry.bytes and size:  # touching or stripping it changes nothing
        return size if size == entry.bytes else None
    return size if os.stat(entry.path).st_mtime_ns > entry.started - _CLOCK_SLACK_NS else None


def outputs_under(folder: str) -> list[Output]:
    """Return what `passopt cc` has built under `folder` and is still there, with the most bytes saved first."""
    root = os.path.join(os.path.realpath(folder), "")
    entries = [entry for entry in latest_entries() if entry.path.startswith(root)]
    outputs, shared = [], Counter(entry.path for entry in entries)
    for entry in entries:
        is_step = shared[entry.path] > 1 and bool(entry.source)
        if (size := _current_size(entry, is_step)) is not None:
            file = entry.path.removeprefix(root) + (f" ({os.path.relpath(entry.source, root)})" if is_step else "")
            sizes = (entry.baseline_bytes, entry.bytes) if entry.bytes else (size, size)
            source, fallback = entry.source or None, entry.fallback or None
            outputs.append(Output(file, entry.path, source, *sizes, fallback, measured=bool(entry.bytes)))
    return sorted(outputs, key=lambda each: (each.bytes - each.baseline_bytes, each.file))


def project_of(outputs: list[Output]) -> "ProjectResult":
    """Return `outputs` as the HTML report takes them, with the functions of those that were compared."""
    from passopt.driver.result import FileResult, FunctionResult, ProjectResult, Result

    files = []
    for each in outputs:
        if not each.measured:
            files.append(FileResult(each.file, error=each.fallback))
            continue
        stored = parse_json(_reports().get(_report_key(each.path, each.source)) or "{}", "a stored report")
        rows = () if each.fallback else stored.get("functions", ())
        result = Result(
            object_code=b"",
            plan="",
            baseline_bytes=each.baseline_bytes,
            bytes=each.bytes,
            tries=stored.get("tries", 0),
            timeouts=0,
            seconds=0,
            engine=stored.get("engine", ""),
            fallback=each.fallback,
            stale=False,
            functions=tuple(FunctionResult(**row) for row in rows),
        )
        files.append(FileResult(each.file, each.path, result))
    return ProjectResult(tuple(files), seconds=0)
