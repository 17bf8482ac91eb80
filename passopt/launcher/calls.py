"""The launcher's policy on a compiler command: what it builds, or why passopt leaves it alone."""

import os
import re

from passopt.compiler.command import CommandLine, last_of, words_of
from passopt.compiler.flags import level_of, reason_to_decline
from passopt.errors import InputError

NOT_LLD = "LTO with a linker other than lld"

_SPEED_LEVELS = ("-O2", "-O3")
# What these write would describe the compiler's code, not ours.
_REPORTS = ("-fstack-usage", "-save-temps", "--save-temps", "-fsave-optimization-record", "-foptimization-record")
_UNKNOWN_EFFECT = ("-load", "-dump", "-working-directory", "--output", "--language", "-fmodule-output", "--driver-mode")
_OTHER_LINKERS = ("bfd", "gold", "mold")
_PROBE = re.compile(r"(^|/)conftest\.\w+$|CMakeTmp/|CMakeScratch/|CMakeCX*Compiler(Id|ABI)\.|meson-private/")


class Declined(Exception):
    """The call goes to the compiler untouched. The message is the reason that `passopt stats` shows."""


class Call:
    """One compilation or one link. Not a dataclass: that module alone would double a passed-through call's cost."""

    def __init__(self, command: list[str], flags: list[str], words: list[str], source: str, output: str) -> None:
        self.command = command  # the words that name the compiler
        self.flags = flags  # all but the inputs, -x, -c and -o
        self.words = words  # the whole command line
        self.source = source  # empty for a link
        self.output = output
        self.language = ""
        self.for_speed = level_of(flags) in _SPEED_LEVELS
        self.tuned: list[tuple[str, str]] = []  # the sources that have a speed plan, with their languages


def speed_plan_path(source: str | os.PathLike[str]) -> str:
    """Return where `tune` leaves a source's plan: beside the source, so that a build finds it from any folder."""
    folder, name = os.path.split(os.path.realpath(source))
    return os.path.join(folder, "passopt-plans", f"{name}.speed.json")


def _check_compiler(command: list[str]) -> None:
    """Raise Declined if the compiler's name shows that it is not clang. Asking it costs a process, so that waits."""
    program = command[0]
    if "clang-cl" in program:
        raise Declined("the compiler is not clang")
    if len(command) > 1 or "clang" in os.path.basename(program):
        return
    folders = [""] if "/" in program else os.get_exec_path()
    found = next((path for folder in folders if os.path.isfile(path := os.path.join(folder, program))), program)
    if re.search(r"(^|-)g(cc|\+\+)(-|$)", os.path.basename(os.path.realpath(found))):
        raise Declined("the compiler is not clang")


def _check_flags(flags: list[str], linking: bool, tuned: bool) -> None:
    """Raise Declined unless the flags ask for size, or for speed with a plan, and passopt can work under them."""
    level = level_of(flags)
    if level in _SPEED_LEVELS and not tuned:
        raise Declined(f"{level} has no speed plan")
    if level not in ("-Os", "-Oz", *_SPEED_LEVELS) and not (linking and level is None):
        raise Declined(f"{level or '-O0'} does not ask for size")
    if reason := reason_to_decline(flags):
        raise Declined(reason)
    if flag := next((flag for flag in flags if flag.startswith(_REPORTS + _UNKNOWN_EFFECT)), None):
        raise Declined(f"{flag.partition('=')[0]} needs the compiler's own pipeline")


def _parsed(given: list[str]) -> CommandLine:
    """Return the command if it turns input files into objects or a program. Raises Declined for all else."""
    try:
        line = CommandLine(given)
    except InputError as error:
        raise Declined("a response file that passopt cannot read") from error
    if line.mode == "other":
        raise Declined("it writes no object")
    if last_of(line.arguments, "--").name:  # flags of ours after it would be taken for files
        raise Declined("the inputs follow --")
    if not line.inputs:
        raise Declined("it has no input file")
    if any(_PROBE.search(os.path.abspath(path)) for path in (line.output, *(each.path for each in line.inputs))):
        raise Declined("a build system's probe")
    if line.output == "-" or (os.path.exists(line.output) and not os.path.isfile(line.output)):
        raise Declined("the output is not a file")
    return line


def read_calls(given: list[str]) -> list[Call]:
    """Return a call for each source, or one for a link with full LTO or of tuned sources. Raises Declined otherwise."""
    line = _parsed(given)
    command, inputs, output, compiling = line.compiler, line.inputs, line.output, line.mode == "compile"
    flags, languages = list(words_of(line.options)), {each.language for each in inputs}
    asked = last_of(line.options, "-flto", "-flto=", "-fno-lto")
    lto = asked.name.startswith("-flto")
    if asked.value == "thin":
        raise Declined("ThinLTO")
    tunable = inputs if level_of(flags) in _SPEED_LEVELS and not lto else []
    tuned = [
        (each.path, each.language) for each in tunable if each.language and os.path.isfile(speed_plan_path(each.path))
    ]
    if not compiling and not (tuned and all(each.named == "none" for each in inputs)):
        if languages - {None, "ir"}:
            raise Declined("it compiles and links in one call")
        if not lto:
            raise Declined("a link without LTO")
        if last_of(line.options, "-fuse-ld=").value in _OTHER_LINKERS:
            raise Declined(NOT_LLD)
    elif lto:
        raise Declined("an LTO object, which is optimised at the link")
    elif compiling and (languages & {None, "ir"} or (output and len(inputs) > 1)):
        raise Declined("the input is not C or C++")
    elif not all(os.path.isfile(each.path) and each.path != "-" for each in inputs):
        raise Declined("the input is not a file")
    _check_flags(flags, not compiling, bool(tuned))
    _check_compiler(command)
    if not compiling:
        link = Call(command, flags, [*command, *words_of(line.arguments)] if tuned else given, "", output or "a.out")
        link.tuned = tuned
        return [link]
    calls = []
    for source in inputs:
        target = output or os.path.splitext(os.path.basename(source.path))[0] + ".o"
        alone = given if len(inputs) == 1 else [*command, *flags, "-c", "-x", source.named, source.path]
        calls.append(Call(command, flags, alone, source.path, target))
        calls[-1].language = str(source.language)
        calls[-1].tuned = [each for each in tuned if each[0] == source.path]
    return calls
