"""What compiler flags mean to passopt. A launcher loads this for every call, so it imports next to nothing."""

import os
import re
from collections.abc import Sequence

LANGUAGES = {
    ".c": "c",
    **dict.fromkeys((".cc", ".cp", ".cpp", ".cxx", ".c++"), "c++"),
    ".i": "cpp-output",
    ".ii": "c++-cpp-output",
    **dict.fromkeys((".ll", ".bc"), "ir"),
}

_LEVEL = re.compile(r"-O(\d*|[szg]|fast)")
# These add passes of their own to the compiler's pipeline, or put the object's path in it. Under -fropi and -frwpi a
# table may hold no address, which passes run through LLVM's C API cannot be told.
_UNSUPPORTED = re.compile(
    r"-f(sanitize(=|-coverage)|profile-(arcs|(instr-)?(generate|use)|sample)|cs-profile|auto-profile|test-coverage"
    r"|coverage-mapping|instrument-function|xray-instrument|pass-plugin|plugin|embed-bitcode|fat-lto|enable-matrix"
    r"|memory-profile|pseudo-probe|record-(gcc-switches|command-line)|alloc-token|r[ow]pi$)"
    r"|--?coverage|-pg$|-gsplit-dwarf|-grecord-(gcc-switches|command-line)"
)
# Flags that write files beside the object, which must not happen twice, and those that passopt gives itself.
# Their rarer spellings show in the expanded command, but for those that the driver acts on itself.
_SIDE_EFFECT_WITH_VALUE = frozenset(
    {"-x", "-MF", "-MT", "-MQ", "-MJ", "--serialize-diagnostics", "-serialize-diagnostics", "-gen-cdb-fragment-path"}
)
_SIDE_EFFECT = re.compile(
    r"-(x.+|MM?D|MP|M[FTQJ].+|Wp,-MM?D,[^,]*|-?save-temps.*|fstack-usage|ftime-trace.*|fproc-stat-report.*|c"
    r"|-write-(user-)?dependencies)"
)


def level_of(flags: Sequence[str]) -> str | None:
    """The last -O flag, which is the one that counts."""
    return next((flag for flag in reversed(flags) if _LEVEL.fullmatch(flag)), None)


def reason_to_decline(flags: Sequence[str]) -> str | None:
    """Why passopt leaves a compilation with these flags alone. None if it can work with them."""
    if level_of(flags) == "-O0":
        return "-O0 turns every pass off: compile with -Os or -Oz"
    if flag := next(filter(_UNSUPPORTED.match, flags), None):
        return f"{flag} needs the compiler's own pipeline"
    return None


def without_side_effects(flags: Sequence[str]) -> tuple[str, ...]:
    kept, words = [], iter(flags)
    for word in words:
        if word in ("-Xclang", "-mllvm", "-Xpreprocessor", "-Xassembler", "-Xlinker"):
            kept += [word, next(words, "")]
        elif word in _SIDE_EFFECT_WITH_VALUE:
            next(words, None)
        elif not _SIDE_EFFECT.fullmatch(word):
            kept.append(word)
    return tuple(kept)


def frame_report_flags(report: str | os.PathLike[str]) -> tuple[str, ...]:
    """Flags that make clang write each function's stack use to `report`. They leave the object as it is."""
    return ("-Xclang", "-stack-usage-file", "-Xclang", os.fspath(report))
