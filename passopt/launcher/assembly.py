"""Whether a unit's inline assembly may read files. The compiler lists none that its assembler reads."""

import re

from msgspec.structs import replace

from passopt.compiler.invocation import run_compiler
from passopt.compiler.unit import Unit
from passopt.errors import CompileFailure
from passopt.launcher.results import Result

_MAY_READ = re.compile(rb"incbin|\.(include|macro|irpc?)\b", re.IGNORECASE)  # a macro can spell any directive


def _may_read_files(unit: Unit) -> bool:
    """Look in the IR, where literals are joined and macros, escapes and constant expressions are worked out."""
    flags = (*unit.quiet_flags, "-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes")
    try:
        return bool(_MAY_READ.search(run_compiler(unit.compiler, flags, unit.bitcode, "ir")[0]))
    except CompileFailure:
        return True


def checked_for_cache(result: Result, unit: Unit) -> Result:
    """Return `result`, marked as not to be stored if the assembler may have read a file for it."""
    return replace(result, repeatable=result.repeatable and not _may_read_files(unit))
