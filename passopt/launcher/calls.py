"""Reading a compiler's command line: what it builds, or why passopt leaves it alone."""

import os
import re

from passopt.compiler.flags import LANGUAGES, level_of, reason_to_decline
from passopt.errors import InputError
from passopt.launcher.plan_places import speed_plan_path

NOT_LLD = "LTO with a linker other than lld"

_WITH_VALUE = frozenset(
    """-o -x -D -U -I -L -l -B -F -T -e -u -z -G -MF -MT -MQ -MJ -include -include-pch -imacros -isystem -iquote
    -idirafter -isysroot -iprefix -iwithprefix -iwithprefixbefore -iwithsysroot -isystem-after -cxx-isystem
    -ivfsoverlay -Xclang -Xlinker -Xassembler -Xpreprocessor -mllvm -target -arch -meabi -mthread-model -rpath
    -resource-dir --sysroot --config --param --serialize-diagnostics""".split()
)
_SPEED_LEVELS = ("-O2", "-O3")
_NO_OBJECT = frozenset({"-E", "-S", "-M", "-MM", "-fsyntax-only", "-emit-llvm", "--analyze", "--precompile", "-###"})
# What these write would describe the compiler's code, not ours.
_REPORTS = ("-fstack-usage", "-save-temps", "--save-temps", "-fsave-optimization-record", "-foptimization-record")
_UNKNOWN_EFFECT = ("-load", "-working-directory", "--output", "--language", "-fmodule-output", "--driver-mode")
_OTHER_LINKERS = (["-fuse-ld=bfd"], ["-fuse-ld=gold"], ["-fuse-ld=mold"])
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


def _expanded(words: list[str]) -> list[str]:
    if not any(word.startswith("@") for word in words):
        return words
    from passopt.compiler.response_files import with_response_files

    try:
        return with_response_files(words)
    except InputError as error:
        raise Declined("a response file that passopt cannot read") from error


def _command_of(words: list[str]) -> list[str]:
    for length, subcommand in ((2, words[1:2]), (4, words[3:4] if words[1:3] == ["-m", "ziglang"] else [])):
        if subcommand in (["cc"], ["c++"], ["clang"]):
            return words[:length]
    return words[:1]


def _check_compiler(command: list[str]) -> None:
    """By name, since asking costs a process. A name that tells nothing is asked later."""
    program = command[0]
    if "clang-cl" in program:
        raise Declined("the compiler is not clang")
    if len(command) > 1 or "clang" in os.path.basename(program):
        return
    folders = [""] if "/" in program else os.get_exec_path()
    found = next((path for folder in folders if os.path.isfile(path := os.path.join(folder, program))), program)
    if re.search(r"(^|-)g(cc|\+\+)(-|$)", os.path.basename(os.path.realpath(found))):
        raise Declined("the compiler is not clang")


def _lto_of(flags: list[str]) -> str | None:
    last = next((flag for flag in reversed(flags) if flag.startswith(("-flto=", "-fno-lto")) or flag == "-flto"), "")
    return None if last in ("", "-fno-lto") else "thin" if last == "-flto=thin" else "full"


def _check_flags(flags: list[str], linking: bool, tuned: bool) -> None:
    level = level_of(flags)
    if level in _SPEED_LEVELS and not tuned:
        raise Declined(f"{level} has no speed plan")
    if level not in ("-Os", "-Oz", *_SPEED_LEVELS) and not (linking and level is None):
        raise Declined(f"{level or '-O0'} does not ask for size")
    if reason := reason_to_decline(flags):
        raise Declined(reason)
    if flag := next((flag for flag in flags if flag.startswith(_REPORTS + _UNKNOWN_EFFECT)), None):
        raise Declined(f"{flag.partition('=')[0]} needs the compiler's own pipeline")


def _language_of(source: str, named: str, command: list[str]) -> str | None:
    if named != "none":
        return named if named in LANGUAGES.values() else None
    suffix = os.path.splitext(source)[1]
    language = "c++" if suffix == ".C" else LANGUAGES.get(suffix)
    # clang++ takes a .c file for C++. zig c++ does not.
    return "c++" if language == "c" and "++" in os.path.basename(command[0]) else language


def read_calls(given: list[str]) -> list[Call]:
    """A call for each source, or one for a link with full LTO or of tuned sources. Raises Declined for all else."""
    command = _command_of(given)
    flags: list[str] = []
    inputs: list[tuple[str, str]] = []
    output, named, compiling = "", "none", False
    expanded = _expanded(given[len(command) :])
    words = iter(expanded)
    for word in words:
        option = [word, next(words, "")] if word in _WITH_VALUE else [word]
        if word in _NO_OBJECT or word.startswith(("--version", "--help", "-print-", "--print-", "-dump")):
            raise Declined("it writes no object")
        if word == "--":  # flags of ours after it would be taken for files
            raise Declined("the inputs follow --")
        if word == "-c":
            compiling = True
        elif word.startswith("-o") and not word.startswith("-obj"):
            output = "".join(option)[2:]
        elif word.startswith("-x"):
            named = "".join(option)[2:]
        elif word.startswith("-") and word != "-":
            flags += option
        else:
            inputs.append((word, named))
    if not inputs:
        raise Declined("it has no input file")
    if any(_PROBE.search(os.path.abspath(path)) for path in (output, *(path for path, _ in inputs))):
        raise Declined("a build system's probe")
    if output == "-" or (os.path.exists(output) and not os.path.isfile(output)):
        raise Declined("the output is not a file")
    languages = [_language_of(path, named, command) for path, named in inputs]
    if (lto := _lto_of(flags)) == "thin":
        raise Declined("ThinLTO")
    tuned = [
        (path, language)
        for (path, _), language in zip(inputs, languages, strict=True)
        if language and level_of(flags) in _SPEED_LEVELS and not lto and os.path.isfile(speed_plan_path(path))
    ]
    if not compiling and not (tuned and all(named == "none" for _, named in inputs)):
        if any(language not in (None, "ir") for language in languages):
            raise Declined("it compiles and links in one call")
        if not lto:
            raise Declined("a link without LTO")
        if [flag for flag in flags if flag.startswith("-fuse-ld=")][-1:] in _OTHER_LINKERS:
            raise Declined(NOT_LLD)
    elif lto:
        raise Declined("an LTO object, which is optimised at the link")
    elif compiling and (None in languages or "ir" in languages or (output and len(inputs) > 1)):
        raise Declined("the input is not C or C++")
    elif not all(os.path.isfile(path) and path != "-" for path, _ in inputs):
        raise Declined("the input is not a file")
    _check_flags(flags, not compiling, bool(tuned))
    _check_compiler(command)
    if not compiling:
        link = Call(command, flags, [*command, *expanded] if tuned else given, "", output or "a.out")
        link.tuned = tuned
        return [link]
    calls = []
    for (source, named), language in zip(inputs, languages, strict=True):
        target = output or os.path.splitext(os.path.basename(source))[0] + ".o"
        alone = given if len(inputs) == 1 else [*command, *flags, "-c", "-x", named, source]
        calls.append(Call(command, flags, alone, source, target))
        calls[-1].language = str(language)
        calls[-1].tuned = [each for each in tuned if each[0] == source]
    return calls
