"""A request's typed options as compiler flags. No other word of a client's reaches a command line."""

import re
from collections.abc import Sequence

from env_service.v1 import sequence_pb2 as messages
from passopt.compiler.command import arguments_in, last_of
from passopt.compiler.flags import level_of
from passopt.errors import InputError

_TARGET = re.compile(
    r"(x86_64|i[3-6]86|aarch64|(arm|thumb)(v[4-9][a-z0-9.]{0,10})?|riscv(32|64))"
    r"(-(pc|unknown|none|alpine|redhat|suse|conda))?"
    r"-(linux|freebsd[\d.]{0,8}|none|unknown|elf|eabi(hf)?)"
    r"(-(elf|(gnu|musl)?(eabi(hf)?)|gnu|musl|android(eabi)?\d{0,2}))?",
    re.ASCII,
)
_CPU = re.compile(r"(?!native$)[a-z][a-z0-9._-]{0,39}")  # clang refuses a name that it does not know
_STANDARD = re.compile(r"(c|gnu)(89|90|99|11|17|18|2x|23)|(c|gnu)\+\+(98|03|11|14|17|20|23|26)")
_LEVELS = {
    messages.LEVEL_UNSPECIFIED: "-Oz",
    messages.LEVEL_OZ: "-Oz",
    messages.LEVEL_OS: "-Os",
    messages.LEVEL_O2: "-O2",
    messages.LEVEL_O3: "-O3",
}
# The first is the default.
_LEVELS_FOR = {"size": (messages.LEVEL_OZ, messages.LEVEL_OS), "speed": (messages.LEVEL_O3, messages.LEVEL_O2)}
_RELOCATIONS = {
    messages.RELOCATION_UNSPECIFIED: "",
    messages.RELOCATION_STATIC: "-fno-pic",
    messages.RELOCATION_PIE: "-fPIE",
    messages.RELOCATION_PIC: "-fPIC",
}


def check_target(triple: str) -> None:
    """Raise InputError unless `triple` is empty or names a target that the server compiles for."""
    if triple and not _TARGET.fullmatch(triple):
        raise InputError(f"the target {triple[:80]!r} is not an ELF triple for x86, Arm, AArch64 or RISC-V")


def options_for(objective: str, options: messages.CompileOptions) -> messages.CompileOptions:
    """Return `options`, with the objective's own level where they name none."""
    levels = _LEVELS_FOR[objective]
    if options.level and options.level not in levels:
        raise InputError(f"the level for {objective} is {' or '.join(_LEVELS[level] for level in levels)}")
    filled = messages.CompileOptions(level=levels[0])
    filled.MergeFrom(options)
    return filled


def options_like(flags: Sequence[str]) -> messages.CompileOptions:
    """Return the options nearest to a client's own flags, for IR that was made with them. The IR holds the rest."""
    given = arguments_in(flags)
    relocations = {flag.lower(): number for number, flag in _RELOCATIONS.items()}
    relocation = last_of(given, *(f"-f{no}{kind}" for no in ("", "no-") for kind in ("pic", "pie", "PIC", "PIE"))).name
    cpu = last_of(given, "-mcpu=").value
    return messages.CompileOptions(
        cpu=cpu if _CPU.fullmatch(cpu) else "",
        level={flag: number for number, flag in _LEVELS.items()}.get(level_of(flags) or "", messages.LEVEL_UNSPECIFIED),
        relocation=relocations[relocation.lower().replace("no-pie", "no-pic")],
        function_sections=last_of(given, "-ffunction-sections", "-fno-function-sections").name == "-ffunction-sections",
        data_sections=last_of(given, "-fdata-sections", "-fno-data-sections").name == "-fdata-sections",
    )


def compiler_flags(options: messages.CompileOptions, default_machine: str) -> tuple[str, ...]:
    """Return the flags for `options`, or raise InputError. `default_machine` holds where they name no target."""
    check_target(options.target)
    if options.cpu and not _CPU.fullmatch(options.cpu):
        raise InputError(f"{options.cpu[:80]!r} is not the name of a processor")
    if options.standard and not _STANDARD.fullmatch(options.standard):
        raise InputError(f"{options.standard[:80]!r} is not a language standard, such as c11 or gnu++20")
    if options.level not in _LEVELS or options.relocation not in _RELOCATIONS:
        raise InputError("the level or the relocation is not one that this server knows")
    cpu_flag = "-march" if re.match(r"x86|i.86", options.target or default_machine) else "-mcpu"
    flags = (
        _LEVELS[options.level],
        _RELOCATIONS[options.relocation],
        f"--target={options.target}" if options.target else "",
        f"{cpu_flag}={options.cpu}" if options.cpu else "",
        f"-std={options.standard}" if options.standard else "",
        "-ffunction-sections" if options.function_sections else "",
        "-fdata-sections" if options.data_sections else "",
    )
    return tuple(filter(None, flags))
