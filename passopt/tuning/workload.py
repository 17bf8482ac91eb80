"""A workload is a program's sources, a command that runs it, and a check of its output.

Users declare theirs in a TOML file of `[[workload]]` tables, with paths relative to the file.
"""

import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from passopt.compiler.unit import language_of
from passopt.corpus.projects import SPLITS
from passopt.errors import InputError, LimitError
from passopt.storage import read_bytes, read_toml

EXECUTABLE = "{exe}"
_SHELL_OPERATOR = re.compile(r"(\d*[<>]|&>)[^<>]*|>>.*|[|&;]{1,2}")  # <b> is more likely the program's own

Command = tuple[str, ...]
MAX_FILE_BYTES = 1 << 20
MAX_WORKLOADS = 1000
MAX_SOURCES = 1000  # of one workload
MAX_RUNS = 16  # of one workload, holdouts included

_Words = str | list[str]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A program's sources and flags, with the commands that run it and check its output."""

    name: str
    sources: tuple[Path, ...]
    run: Command  # {exe} stands for the program
    more_runs: tuple[Command, ...] = ()  # on other input. Each counts as much as `run`
    holdouts: tuple[Command, ...] = ()  # runs that have no part in the search, and are timed only at its end
    flags: tuple[str, ...] = ()  # for compiling and linking; -O3 unless they name a level
    link_flags: tuple[str, ...] = ()  # they go after the objects
    short_run: Command = ()  # the same work, but less of it, for slow profilers. Without it, `run`
    check: Command = ()  # reads a run's output, and exits 0 if it is right. Without it, output must equal -O3's
    outputs: tuple[str, ...] = ()  # files to compare too, beside those that a run makes in its working folder
    folder: Path | None = None  # where relative paths in the flags and commands start
    memory_bytes: int = 8 << 30  # of address space for a run
    seconds: float = 600.0  # for a run of the baseline. A candidate's deadline follows from what that took
    split: str = "training"
    project: str = ""

    def running(self, command: Command) -> "Workload":
        """Return the workload whose one run is `command`, named so that an error says which run it is."""
        return replace(self, name=shlex.join(command), run=command, short_run=(), more_runs=(), holdouts=())


def parse_command(text: str, what: str, needs_executable: bool = True) -> Command:
    """Split a command into words as a shell would. `what` names it in errors."""
    if not (words := _words(text, what)):
        raise InputError(f"{what} is not a command")
    if operator := next(filter(_SHELL_OPERATOR.fullmatch, words), None):
        raise InputError(f"{what} has {operator[:80]}, but no shell runs it: write it as sh -c '...'")
    if needs_executable and EXECUTABLE not in text:
        raise InputError(f"{what} must have {EXECUTABLE} where the program goes")
    return words


class _Declared(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(max_length=200)]
    sources: _Words
    run: _Words
    flags: _Words = ""
    link_flags: _Words = ""
    short_run: _Words = ""
    check: _Words = ""
    outputs: _Words = msgspec.field(default_factory=list)
    memory_mib: Annotated[int, msgspec.Meta(ge=16, le=1 << 24)] = Workload.memory_bytes >> 20
    seconds: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = Workload.seconds
    split: str = Workload.split
    project: str = ""


def load_workloads(path: Path) -> list[Workload]:
    read_bytes(path, MAX_FILE_BYTES)
    document = _plain_keys(read_toml(path), str(path))
    tables = document.pop("workload", [])
    if document:
        raise InputError(f"{path} has {next(iter(document))!r:.80}, but only [[workload]] tables belong in it")
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path} has no [[workload]] table")
    if len(tables) > MAX_WORKLOADS:
        raise LimitError(f"{path} has more workloads than the limit of {MAX_WORKLOADS}")
    folder = path.absolute().parent
    workloads = [_workload(table, folder, f"{path}, workload {number}") for number, table in enumerate(tables, 1)]
    _check_together(workloads, str(path))
    return workloads


def load_workload_files(paths: Iterable[Path]) -> list[Workload]:
    workloads = [workload for path in paths for workload in load_workloads(path)]
    _check_together(workloads, "the workload files")
    return workloads


def chosen_names(known: Sequence[str], wanted: Sequence[str] | None, kind: str) -> list[str]:
    """Return each of `wanted` once, in lower case, or all that are `known` for None. Refuse an unknown name."""
    names = list(dict.fromkeys(name.lower() for name in (known if wanted is None else wanted)))
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"there is no {kind} workload {unknown[0]!r:.80}: choose from {', '.join(known)}")
    return names


def _check_together(workloads: list[Workload], where: str) -> None:
    names = Counter(workload.name.lower() for workload in workloads)
    if twice := [name for name, count in names.items() if count > 1]:
        raise InputError(f"{where}: two workloads are named {twice[0]!r}")
    splits: dict[str, str] = {}
    for workload in workloads:
        if (first := splits.setdefault(workload.project.lower(), workload.split)) != workload.split:
            raise InputError(f"{where}: the project {workload.project!r:.80} is in both {first} and {workload.split}")


def _plain_keys(table: dict[str, Any], where: str) -> dict[str, Any]:
    plain = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(plain) < len(table):
        raise InputError(f"{where} has one key in two spellings")
    return plain


def _workload(table: dict[str, Any], folder: Path, where: str) -> Workload:
    try:
        declared = msgspec.convert(_plain_keys(table, where), _Declared, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {str(error).replace('$.', '').removeprefix('Object '):.300}") from error
    name, split = declared.name.strip(), declared.split.strip().lower()
    if not name or any(unicodedata.category(letter) == "Cc" for letter in name):
        raise InputError(f"{where}: its name must be one line of text")
    if split not in SPLITS:
        raise InputError(f"{where}: there is no split {declared.split!r:.80}: choose from {', '.join(SPLITS)}")
    flags = _words(declared.flags, f"{where}: flags")
    return Workload(
        name=name,
        sources=_sources(_listed(declared.sources), folder, flags, where),
        run=_command(declared.run, f"{where}: run"),
        flags=flags,
        link_flags=_words(declared.link_flags, f"{where}: link_flags"),
        short_run=_command(declared.short_run, f"{where}: short_run") if declared.short_run else (),
        check=_command(declared.check, f"{where}: check", needs_executable=False) if declared.check else (),
        outputs=_words(_listed(declared.outputs), f"{where}: outputs"),
        folder=folder,
        memory_bytes=declared.memory_mib << 20,
        seconds=declared.seconds,
        split=split,
        project=declared.project.strip() or name,
    )


def _listed(words: _Words) -> list[str]:
    return [words] if isinstance(words, str) else words


def _command(words: _Words, what: str, needs_executable: bool = True) -> Command:
    return parse_command(words if isinstance(words, str) else shlex.join(words), what, needs_executable)


def _words(words: _Words, what: str) -> tuple[str, ...]:
    try:
        flags = tuple(shlex.split(words) if isinstance(words, str) else words)
    except ValueError as error:
        raise InputError(f"{what} cannot be split into words: {error}") from error
    if any("\0" in flag for flag in flags):
        raise InputError(f"{what} has a NUL character")
    return flags


def _sources(patterns: list[str], folder: Path, flags: tuple[str, ...], where: str) -> tuple[Path, ...]:
    found: dict[Path, None] = {}
    for pattern in patterns:
        try:
            path = folder / pattern
            root = Path(path.anchor) if Path(pattern).is_absolute() else folder
            matches = [path] if path.is_file() else sorted(filter(Path.is_file, root.glob(str(path.relative_to(root)))))
        except (OSError, ValueError, IndexError) as error:
            raise InputError(f"{where}: the source {pattern!r:.200} is not a usable path") from error
        if not matches:
            raise InputError(f"{where}: there is no source file {pattern!r:.200} in {folder}")
        found |= dict.fromkeys(matches)
        if len(found) > MAX_SOURCES:
            raise LimitError(f"{where} has more sources than the limit of {MAX_SOURCES}")
    if not found:
        raise InputError(f"{where} has no sources")
    for source in found:
        try:
            language_of(source, flags)
        except InputError as error:
            raise InputError(f"{where}: {source.name} is not C or C++: give libraries in link_flags") from error
    return tuple(found)
