"""Reading a compilation database, compile_commands.json."""

import shlex
import warnings
from dataclasses import dataclass
from os.path import normpath
from pathlib import Path

import msgspec

from passopt.compiler.command import CommandLine, words_of
from passopt.errors import InputError
from passopt.storage import read_json

DATABASE_FILE = "compile_commands.json"
_LAUNCHERS = frozenset({"ccache", "sccache", "distcc", "icecc", "buildcache", "env"})


@dataclass(frozen=True)
class CompileCommand:
    """One entry of a compilation database: how the build compiles one source."""

    source: Path  # absolute
    directory: Path  # absolute; paths in the flags are relative to it
    compiler: tuple[str, ...]  # such as ("clang",) or ("zig", "cc"), without launchers
    flags: tuple[str, ...]  # all but -c, -o and the source, with response files read in
    output: Path | None  # absolute
    spelling: str = ""  # the source as the command names it, which is what __FILE__ gives


class _Record(msgspec.Struct):
    directory: str
    file: str
    arguments: list[str] = []
    command: str = ""
    output: str = ""


def _without_launchers(words: list[str]) -> list[str]:
    while words:
        program = Path(words[0]).name
        if program == "passopt" and words[1:2] == ["cc"]:
            words = words[2:]
        elif program in _LAUNCHERS or (words[0].partition("=")[0].isidentifier() and "=" in words[0]):
            words = words[1:]
        else:
            return words
    raise InputError("it names no compiler")


def _command(record: _Record, folder: Path) -> CompileCommand:
    directory = folder / record.directory

    def located(name: str) -> Path:
        return Path(normpath(directory / name))

    words = _without_launchers(record.arguments or shlex.split(record.command))
    if any("\0" in word for word in (*words, record.directory, record.file)):
        raise InputError("it has a null character")
    line, source, spelling, flags = CommandLine(words, directory), located(record.file), record.file, []
    for each in line.arguments:
        if not each.name and (located(each.value) == source or (directory / each.value).resolve() == source.resolve()):
            spelling = each.value
        elif each.name not in ("-c", "-o", "--"):
            flags.append(each)
    output = located(named) if (named := line.output or record.output) else None
    return CompileCommand(source, located("."), tuple(line.compiler), words_of(flags), output, spelling)


def read_database(path: Path) -> tuple[list[CompileCommand], dict[str, str]]:
    """Return every distinct command in order, and what is wrong with each entry that cannot be read."""
    if not isinstance(entries := read_json(path), list):
        raise InputError(f"{path} is not a compilation database: it holds no list")
    commands, bad = [], {}
    for number, entry in enumerate(entries, 1):
        name = f"entry {number}"
        try:
            record = msgspec.convert(entry, _Record)
            name += f" ({record.file[:200]})"
            commands.append(_command(record, path.absolute().parent))
        except msgspec.ValidationError as error:
            bad[name] = f"it is not a compile command: {error}"
        except (InputError, ValueError, OSError, RuntimeError) as error:  # the last is a loop of links
            bad[name] = str(error)
    if bad and not commands:
        raise InputError("{}, {}: {}".format(path, *next(iter(bad.items()))))
    return list(dict.fromkeys(commands)), bad


def read_compile_commands(path: Path) -> list[CompileCommand]:
    """Return every distinct command in order. An entry that cannot be read is left out, with a warning."""
    commands, bad = read_database(path)
    for name, reason in bad.items():
        warnings.warn(f"left out {name!r} of {path}: {reason}", stacklevel=1)
    return commands
