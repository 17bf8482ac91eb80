"""The launcher's policy on a compiler command: what it builds, or why passopt leaves it alone."""

import os
import re

from passopt.compiler.command import Argument, CommandLine, Input, arguments_in, last_of, with_response_files, words_of
from passopt.compiler.flags import level_of, reason_to_decline, without_side_files
from passopt.errors import InputError

NOT_LLD = "LTO with a linker other than lld"
LTO_OBJECT = "an LTO object, which is optimised at the link"
INSEPARABLE = "its sources cannot be compiled one by one"
COMPILER_FAILED = "the compiler failed"
EXCLUDED = "the file is excluded"
UNREADABLE = "a response file that passopt cannot read"
SETTINGS_FILE = "passopt.toml"
RECORD_VARIABLE = "PASSOPT_RECORD_CALLS"  # a folder that `passopt tune --build` shares with the calls of its build

_SPEED_LEVELS = ("-O2", "-O3")
# What these write would describe the compiler's code, not ours.
_REPORTS = ("-fsave-optimization-record", "-foptimization-record")
_UNKNOWN_EFFECT = ("-load", "-dump", "-working-directory", "--output", "--language", "-fmodule-output", "--driver-mode")
_OTHER_LINKERS = ("bfd", "gold", "mold")
_ASSEMBLY = (".s", ".S", ".sx")
_PROBE = re.compile(r"/conftest\.\w+$|CMake(Tmp/|Scratch/|LTOTest-|CX*Compiler(Id|ABI)\.)|meson-private/")


class Declined(Exception):
    """The call goes to the compiler untouched. The message is the reason that `passopt stats` shows."""


class Exempt(Declined):
    """The call is no work of passopt's even if it is for size, so it is no failure in strict mode."""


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
        self.link_plan = ""  # the speed plan of a link with LTO, whose merged module is then all of `tuned`
        self.lto = False  # the source becomes bitcode
        self.compiles = False  # the link has sources among its inputs
        self.image = ""  # the output of the link that this call is a step of
        self.calls_lld = is_lld(command[0])


def is_wasm_ld(program: str) -> bool:
    return "wasm-ld" in os.path.basename(program)


def is_lld(program: str) -> bool:
    """Return whether `program` is lld for ELF or WebAssembly, by its name or that of the file that it links to."""
    if "ld.lld" in (name := os.path.basename(program)) or is_wasm_ld(name):
        return True
    return name == "ld" and os.path.basename(os.path.realpath(program)) in ("lld", "ld.lld")


def is_source(each: Input) -> bool:
    """Return whether the compiler has work to do on an input before it can link it."""
    return bool(each.language) or each.named != "none" or each.path.endswith(_ASSEMBLY)


def object_for(source: str) -> str:
    """Return the name of a source's object, where the command names none."""
    return os.path.splitext(os.path.basename(source))[0] + ".o"


def lld_output(words: list[str]) -> str:
    """Return the output that a linker's own options name, if they name one. Raises InputError."""
    words = ["-o" if word == "--output" else word for word in with_response_files(words) if word != "-x"]
    return last_of(arguments_in(words), "-o", "--output=").value


def image_for(line: CommandLine) -> str:
    """Return the output of a link. One that is passed on to the linker, as with `-Wl,-o,app`, counts over `-o`."""
    passed: list[str] = []
    for each in line.options:
        if each.name == "-Xlinker" or each.name.startswith("-Wl,"):
            passed += each.words[1:] or each.words[0].split(",")[1:]
    try:
        return lld_output(passed) or line.output or "a.out"
    except InputError as error:
        raise Declined(UNREADABLE) from error


def speed_plan_path(source: str | os.PathLike[str]) -> str:
    """Return where `tune` leaves a source's plan: beside the source, so that a build finds it from any folder."""
    folder, name = os.path.split(os.path.realpath(source))
    return os.path.join(folder, "passopt-plans", f"{name}.speed.json")


def link_plan_name(output: str | os.PathLike[str]) -> str:
    """Return the path of a link's speed plan, from a folder at or above the one that the link runs in."""
    return os.path.join("passopt-plans", f"{os.path.basename(output)}.link.speed.json")


def find_link_plan(output: str | os.PathLike[str], folder: str) -> str:
    """Return the nearest speed plan for a link that runs in `folder`, or nothing."""
    while not os.path.isfile(path := os.path.join(folder, link_plan_name(output))):
        if folder == (folder := os.path.dirname(folder)):
            return ""
    return path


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
    if reason := reason_to_decline(flags if linking and tuned else without_side_files(flags), tuned):
        raise Declined(reason)
    unsupported: tuple[str, ...] = _UNKNOWN_EFFECT if linking and not tuned else _REPORTS + _UNKNOWN_EFFECT
    if linking and tuned:
        unsupported += tuple(set(flags).difference(without_side_files(flags)))
    if flag := next((flag for flag in flags if flag.startswith(unsupported) and flag != "-dumpdir"), None):
        raise Declined(f"{flag.partition('=')[0]} needs the compiler's own pipeline")


def reason_not_to_replay(flags: list[str], linking: bool) -> str | None:
    """Return why a call with these flags would not replay a source's speed plan, or None if it would."""
    if (level := level_of(flags)) not in _SPEED_LEVELS:
        return f"{level or '-O0'} does not ask for speed: compile it with -O2 or -O3"
    try:
        _check_flags(flags, linking, tuned=True)
    except Declined as reason:
        return str(reason)
    return None


def _parsed(given: list[str]) -> CommandLine:
    """Return the command if it turns input files into objects or a program. Raises Declined for all else."""
    try:
        line = CommandLine(given)
    except InputError as error:
        raise Declined(UNREADABLE) from error
    if line.mode == "other":
        raise Exempt("it writes no object")
    if last_of(line.arguments, "--").name:  # flags of ours after it would be taken for files
        raise Declined("the inputs follow --")
    if not line.inputs:
        raise Declined("it has no input file")
    check_files(line.output, [each.path for each in line.inputs])
    return line


def check_files(output: str, inputs: list[str]) -> None:
    """Raise Exempt unless a command with these files builds something that is kept."""
    if any(_PROBE.search(os.path.abspath(path)) for path in (output, *inputs)):
        raise Exempt("a build system's probe")
    if output == "-" or (os.path.exists(output) and not os.path.isfile(output)):
        raise Exempt("the output is not a file")


def _check_bitcode(arguments: list[Argument]) -> None:
    from passopt.launcher.links.inputs import names_bitcode

    if not names_bitcode(arguments):
        raise Exempt("a link without LTO")


def _lld_call(given: list[str]) -> Call:
    """Return the call for lld's own command line. Raises Declined unless it names its output and some bitcode."""
    try:
        words = with_response_files(given[1:])
    except InputError as error:
        raise Declined(UNREADABLE) from error
    if not (output := lld_output(words)):
        raise Declined("the link names no output")
    check_files(output, [])
    _check_bitcode(arguments_in(word for word in words if word != "-x"))
    return Call(given[:1], [], given, "", output)


def _link_call(line: CommandLine, given: list[str], lto: bool) -> Call:
    """Return the call for a link that has bitcode, or C or C++ sources, among its inputs. Raises Declined."""
    link = Call(line.compiler, list(words_of(line.options)), given, "", image_for(line))
    check_files(link.output, [])
    link.compiles, has_code = (
        any(map(is_source, line.inputs)),
        any(each.language not in (None, "ir") for each in line.inputs),
    )
    if lto or not has_code:
        if not lto:
            _check_bitcode(line.arguments)
        if last_of(line.options, "-fuse-ld=").value in _OTHER_LINKERS:
            raise Declined(NOT_LLD)
    if not all(os.path.isfile(each.path) and each.path != "-" for each in filter(is_source, line.inputs)):
        raise Declined("the input is not a file")
    may_replay = (link.for_speed or not (has_code or level_of(link.flags))) and (lto or not has_code)
    if may_replay and RECORD_VARIABLE not in os.environ and (plan := find_link_plan(link.output, os.getcwd())):
        link.link_plan, link.tuned = plan, [("", "ir")]
    _check_flags(link.flags, linking=not has_code, tuned=bool(link.tuned))
    return link


def settings_files(source: str) -> set[str]:
    """Return each passopt.toml above the working directory or above `source`, by any of its paths."""
    through_shell, found = os.path.join(os.environ.get("PWD", ""), source), set()
    for path in {os.path.realpath(source), *map(os.path.abspath, (source, through_shell, SETTINGS_FILE))}:
        while path != (path := os.path.dirname(path)):
            if os.path.isfile(file := os.path.join(path, SETTINGS_FILE)):
                found.add(file)
    return found


def _tuned(line: CommandLine) -> list[tuple[str, str]]:
    replays = level_of(words_of(line.options)) in _SPEED_LEVELS and RECORD_VARIABLE not in os.environ
    tunable = line.inputs if replays else []
    return [
        (each.path, each.language) for each in tunable if each.language and os.path.isfile(speed_plan_path(each.path))
    ]


def read_calls(given: list[str]) -> list[Call]:
    """Return a call for each source that is compiled, or one for a link. Raises Declined for all else."""
    if is_lld(given[0]):
        return [_lld_call(given)]
    line = _parsed(given)
    command, inputs, output, compiling = line.compiler, line.inputs, line.output, line.mode == "compile"
    flags, languages = list(words_of(line.options)), {each.language for each in inputs}
    lto = last_of(line.options, "-flto", "-flto=", "-fno-lto").name.startswith("-flto")
    tuned = [] if lto else _tuned(line)
    if not compiling and not (tuned and all(each.named == "none" for each in inputs)):
        link = _link_call(line, given, lto)
        _check_compiler(command)
        return [link]
    if lto:
        _check_compiler(command)
        if not any(settings_files(each.path) for each in inputs):  # so there are no exclusions to mark
            raise Exempt(LTO_OBJECT)
    if compiling and (languages & {None, "ir"} or (output and len(inputs) > 1)):
        raise (Exempt if lto else Declined)("the input is not C or C++")
    if not all(os.path.isfile(each.path) and each.path != "-" for each in inputs):
        raise (Exempt if lto else Declined)("the input is not a file")
    if not lto:
        _check_flags(flags, not compiling, bool(tuned))
        _check_compiler(command)
    if not compiling:
        link = Call(command, flags, [*command, *words_of(line.arguments)], "", output or "a.out")
        link.tuned = tuned
        return [link]
    calls = []
    for source in inputs:
        target = output or object_for(source.path)
        alone = given if len(inputs) == 1 else [*command, *flags, "-c", "-x", source.named, source.path]
        calls.append(Call(command, flags, alone, source.path, target))
        calls[-1].language, calls[-1].lto = str(source.language), lto
        calls[-1].tuned = [each for each in tuned if each[0] == source.path]
    return calls
