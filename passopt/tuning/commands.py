"""The commands that compile and link a project, as one run of its own build shows them."""

import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from passopt.compiler.command import CommandLine, arguments_in, words_of
from passopt.compiler.flags import without_side_effects
from passopt.compiler.invocation import run_program
from passopt.compiler.toolchain import Compiler
from passopt.compiler.unit import language_of
from passopt.errors import CompileFailure, InputError
from passopt.launcher.calls import RECORD_VARIABLE, Declined, image_for, object_for
from passopt.launcher.recording import recorded_calls
from passopt.storage import attempting
from passopt.supervision import TiedProcess
from passopt.tuning.program import LTO_FLAGS, check_workload, compile_flags
from passopt.tuning.workload import Command, Workload

_SECONDS_TO_CLEAN_UP = 10
_CMAKE_OBJECT = re.compile(r"(.*)/CMakeFiles/[^/]+\.dir(?=/)")
_ERROR = re.compile(r"\berror\b|\*\*\*|^passopt:")


def resolved(folder: Path, name: str) -> Path:
    return Path(os.path.realpath(folder / name))


@dataclass(frozen=True)
class Compile:
    """The compilation of one C or C++ source."""

    folder: Path  # where it runs
    compiler: Command
    flags: Command
    source: str  # as the command names it
    language: str
    output: Path | None  # None in a call that also links
    line: CommandLine = field(compare=False)  # of the whole call, which may have other inputs

    @property
    def path(self) -> Path:
        return resolved(self.folder, self.source)


@dataclass(frozen=True, eq=False)
class LinkCall:
    """A call that writes a program or a shared library."""

    folder: Path
    line: CommandLine
    output: Path
    name: str  # of the output, as the command gives it: the build may since have made that a symbolic link
    launched: bool = True  # it goes through `passopt cc`

    @property
    def compiles(self) -> list[Compile]:
        """The C and C++ sources among its inputs."""
        return _compiles(self.folder, self.line)


def _compiles(folder: Path, line: CommandLine) -> list[Compile]:
    found, compiler, flags = [], tuple(line.compiler), words_of(line.options)
    for each in line.inputs:
        if each.language and each.language != "ir":
            output = resolved(folder, line.output or object_for(each.path)) if line.mode == "compile" else None
            found.append(Compile(folder, compiler, flags, each.path, each.language, output, line))
    return found


@dataclass
class Commands:
    """The last command that wrote each object and each image, by the output's resolved path."""

    compiles: dict[Path, Compile] = field(default_factory=dict)
    links: dict[Path, LinkCall] = field(default_factory=dict)

    def add(self, folder: Path, words: Sequence[str], launched: bool = True) -> None:
        """Note a call. One that did not go through `passopt cc` takes the place of no other."""
        with suppress(InputError, Declined, FileNotFoundError):  # a probe's folder has gone
            line = CommandLine(words, folder)
            if line.mode == "link" and (line.inputs or line.output):  # -Wl may name every input
                with chdir(folder):  # for the linker's own response files
                    name = image_for(line)
                if (output := resolved(folder, name)) not in self.links or launched:
                    self.links[output] = LinkCall(folder, line, output, name, launched)
            elif launched:
                self.compiles |= {each.output: each for each in _compiles(folder, line) if each.output}


def _cmake_scripts(compiles: Iterable[Compile]) -> Iterator[tuple[Path, str]]:
    """Yield the commands that CMake has written for the targets of these objects, each with its working folder."""
    targets = {found[0]: (Path(found[1]), each.folder) for each in compiles if (found := _cmake_target(each))}
    scripts = {Path(target, "link.txt"): folder for target, (folder, _) in targets.items()}
    yield from ((folder, os.fsdecode(script.read_bytes())) for script, folder in scripts.items() if script.is_file())
    for folder in {folder for _, folder in targets.values() if (folder / "build.ninja").is_file()}:
        with suppress(CompileFailure, ValueError):  # -x fills in the response files, which ninja has deleted
            listing = os.fsdecode(run_program(["ninja", "-t", "compdb", "-x"], folder).stdout)
            yield from ((folder, each["command"]) for each in json.loads(listing, strict=False))


def _cmake_target(compile_: Compile) -> re.Match[str] | None:
    return _CMAKE_OBJECT.match(str(compile_.output))


def _add_cmake_links(commands: Commands) -> None:
    """Add the links that CMake runs without the launcher, as it does unless it is given one for links too."""
    compilers = {os.path.realpath(program) for program in {each.compiler[0] for each in commands.compiles.values()}}
    for folder, script in _cmake_scripts(list(commands.compiles.values())):
        for line in script.splitlines():
            with suppress(ValueError):
                for _, step in groupby(shlex.split(line), "&&".__eq__):
                    if os.path.realpath((words := list(step))[0]) in compilers:
                        commands.add(folder, words, launched=False)


def one_command(workload: Workload, compiler: Compiler) -> list[str]:
    """Return the call that compiles and links a workload's sources, less its output."""
    sources, is_cxx = list[str](), False
    for source in workload.sources:
        sources += ["-x", language := language_of(source, workload.flags), str(source)]
        is_cxx |= "++" in language
    flags = without_side_effects((*compile_flags(workload), *workload.link_flags))
    return [*compiler.command, *["--driver-mode=g++"] * is_cxx, *sources, "-x", "none", *flags, "-lm"]


def commands_for(workload: Workload, compiler: Compiler, output: Path) -> Commands:
    """Return the one command that builds a workload's sources into `output`. It is not run. Raises InputError."""
    for_all, for_link = (
        words_of(each for each in arguments_in(given) if each.name not in LTO_FLAGS)
        for given in (workload.flags, workload.link_flags)
    )
    check_workload(replace(workload, flags=for_all, link_flags=for_link))
    folder = (workload.folder or Path()).resolve()
    line = CommandLine(one_command(workload, compiler), folder)
    link = LinkCall(folder, line, resolved(Path(), str(output)), output.name)
    return Commands(links={link.output: link})


def _cause(log: str) -> str:
    """Return the line of a failed build's output that says most about why."""
    lines = log.strip().splitlines() or ["it printed nothing"]
    at = next((at for at, line in enumerate(lines) if _ERROR.search(line)), -1)
    # GNU ld does not say "error", and clang's line after its last only says that it failed.
    return lines[at - (at > 0 and "linker command failed" in lines[at])].strip()[:500]


def _run_build(build: Command, records: Path) -> None:
    variables = os.environ | {RECORD_VARIABLE: str(records)}
    with tempfile.TemporaryFile() as log:
        with attempting(f"run {build[0]}", InputError):
            process = TiedProcess(build, True, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables)
        with process:
            try:
                status = process.wait()
            except BaseException:  # as after Ctrl-C in a terminal, make must get to delete what is half written
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGINT)
                    process.wait(_SECONDS_TO_CLEAN_UP)
                raise
        if status:
            log.seek(0)
            raise InputError(f"the build failed: {_cause(log.read().decode(errors='replace'))}")


def record_build(build: Command) -> Commands:
    """Run the user's build once, with no speed plan replayed, and return its commands."""
    commands = Commands()
    with tempfile.TemporaryDirectory(prefix="passopt-") as records:
        _run_build(build, Path(records))
        for folder, words in recorded_calls(Path(records)):
            commands.add(folder, words)
    _add_cmake_links(commands)
    return commands
