"""A workload: a program's sources, a command that runs it, and a check of its output."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from passopt.errors import InputError

EXECUTABLE = "{exe}"
_SHELL_OPERATOR = re.compile(r"(\d*[<>]|&>)[^<>]*|>>.*|[|&;]{1,2}")  # <b> is more likely the program's own

Command = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    sources: tuple[Path, ...]
    run: Command  # {exe} stands for the program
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


def parse_command(text: str, what: str, needs_executable: bool = True) -> Command:
    """Split a command into words as a shell would. `what` names it in errors."""
    try:
        words = tuple(shlex.split(text))
    except ValueError as error:
        raise InputError(f"{what} is not a command: {error}") from error
    if not words or "\0" in text:
        raise InputError(f"{what} is not a command")
    if operator := next(filter(_SHELL_OPERATOR.fullmatch, words), None):
        raise InputError(f"{what} has {operator[:80]}, but no shell runs it: write it as sh -c '...'")
    if needs_executable and EXECUTABLE not in text:
        raise InputError(f"{what} must have {EXECUTABLE} where the program goes")
    return words
