"""What compiler flags mean to passopt. A launcher loads this for every call, so it imports next to nothing."""

import os
import re
from collections.abc import Sequence

from passopt.compiler.command import arguments_in, words_of

_OTHER_OUTPUT = ("-o", "-flto", "-flto=")
_LEVEL = re.compile(r"-O(\d*|[szg]|fast)")
# These add passes of their own to the compiler's pipeline, or put the object's path in it. Under -fropi and -frwpi a
# table may hold no address, which passes run through LLVM's C API cannot be told.
_UNSUPPORTED = re.compile(
    r"-f(sanitize(=|-coverage)|profile-(arcs|(instr-)?(generate|use)|sample)|cs-profile|auto-profile|test-coverage"
    r"|coverage-mapping|instrument-function|xray-instrument|pass-plugin|plugin|embed-bitcode|fat-lto|enable-matrix"
    r"|memory-profile|pseudo-probe|record-(gcc-switches|command-line)|alloc-token|r[ow]pi$)"
    r"|--?coverage|-pg$|-gsplit-dwarf|-grecord-(gcc-switches|command-line)"
)
_PROFILE_USE = re.compile(r"-fprofile-(instr-)?use(=.*)?", re.DOTALL)  # part of the baseline that a speed plan beats
# Flags that write files beside the object, which must not happen twice, and those that passopt gives itself.
# Their rarer spellings show in the expanded command, but for those that the driver acts on itself.
_SIDE_EFFECT = re.compile(
    r"-([xc]|MM?D|MP|M[FTQJ]|Wp,-MM?D,[^,]*|-?save-temps.*|fstack-usage|ftime-trace.*|fproc-stat-report.*"
    r"|-write-(user-)?dependencies|-?serialize-diagnostics|gen-cdb-fragment-path)"
)
_SIDE_FILE = re.compile(r"-(f(no-)?stack-usage|g(no-)?split-dwarf(=.*)?|-?save-temps(=.*)?)")


def level_of(flags: Sequence[str]) -> str | None:
    """Return the compiler's last -O flag, which is the one that counts. One for the linker or assembler is none."""
    own = (each.words[-1] for each in reversed(arguments_in(flags)) if len(each.words) == 1 or each.name == "-Xclang")
    return next(filter(_LEVEL.fullmatch, own), None)


def flag_against_object(flags: Sequence[str]) -> str | None:
    """Return the first flag that would keep the compiler from writing a machine-code object where passopt asks."""
    against = (each for each in arguments_in(flags) if each.stops_short_of_object or each.name in _OTHER_OUTPUT)
    return next((each.words[0] for each in against), None)


def reason_to_decline(flags: Sequence[str], for_speed: bool = False) -> str | None:
    """Return why passopt leaves a compilation with these flags alone, or None if it can work with them."""
    flags = [flag for flag in flags if not (for_speed and _PROFILE_USE.fullmatch(flag))]
    if level_of(flags) == "-O0":
        return "-O0 turns every pass off: compile with -Os or -Oz"
    if flag := next(filter(_UNSUPPORTED.match, flags), None):
        return f"{flag} needs the compiler's own pipeline"
    return None


def without_side_effects(flags: Sequence[str]) -> tuple[str, ...]:
    """Return `flags` less -c, -x, and those that write a file beside the object."""
    return words_of(
        each
        for each in arguments_in(flags)
        if not _SIDE_EFFECT.fullmatch(each.words[0] if "," in each.name else each.name)
    )


def without_side_files(flags: Sequence[str]) -> tuple[str, ...]:
    """Return `flags` less those that ask for a file which describes the object's code. They leave that as it is."""
    return words_of(each for each in arguments_in(flags) if not _SIDE_FILE.fullmatch(each.words[0]))


def frame_report_flags(report: str | os.PathLike[str]) -> tuple[str, ...]:
    """Return flags that make clang write each function's stack use to `report`. They leave the object as it is."""
    return ("-Xclang", "-stack-usage-file", "-Xclang", os.fspath(report))
