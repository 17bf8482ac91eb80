"""Writing down the compiler calls of a build, from which `passopt tune --build` learns how the program is made."""

import os
import shutil
import time
from pathlib import Path

from passopt.compiler.command import CommandLine, words_of
from passopt.errors import InputError
from passopt.storage import write_atomically


def record_call(folder: str, words: list[str]) -> None:
    """Add a file to `folder` with the working folder and the call's words. Names sort in the order of the calls."""
    try:
        line = CommandLine(words)  # now, since a build deletes its response files
    except InputError:
        return
    if program := shutil.which(words[0]):
        fields = (os.getcwd(), os.path.abspath(program), *line.compiler[1:], *words_of(line.arguments))
        write_atomically(Path(folder, f"{time.time_ns():020}-{os.getpid()}.call"), os.fsencode("\0".join(fields)))


def recorded_calls(folder: Path) -> list[tuple[Path, list[str]]]:
    """Return the working folder and the words of each call that was recorded in `folder`, in order."""
    calls = (os.fsdecode(path.read_bytes()).split("\0") for path in sorted(folder.glob("*.call")))
    return [(Path(place), words) for place, *words in calls]
