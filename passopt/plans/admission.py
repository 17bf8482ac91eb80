"""Whether passopt understands a compile well enough to work on it."""

import re
from dataclasses import replace

from passopt.checks.checker import reason_not_to_check
from passopt.compiler.cc1_options import is_plain, keeps_options, unsupported_option
from passopt.compiler.flags import level_of, reason_to_decline
from passopt.compiler.unit import Unit
from passopt.errors import CompileFailure
from passopt.objects.object_file import ObjectFile
from passopt.plans.builder import Builder

# The code generator numbers what it makes, such as merged globals, from a count that bitcode does not keep.
_SERIAL_NUMBER = re.compile(r"(\.L\w+)\.\d+$")
LOST_SETTING = "a setting is lost when the compiler writes the object from IR"
_NO_OPTIMISATION = (
    "every function is marked optnone, as in IR from -O0, so no pass can change it: "
    "make the IR with clang -Oz -Xclang -disable-llvm-passes -emit-llvm"
)
_NO_FUNCTIONS = "there are no functions to optimise"
NOTHING_TO_DO = (_NO_FUNCTIONS, _NO_OPTIMISATION)  # the reasons that lie in the code, not in passopt
_PROFILE_PASSES = {"pgo-instr-use", "pgo-icall-prom", "pgo-memop-opt", "pgo-force-function-attrs"}
# IR may have been instrumented before it came here, and then no option shows it.
_INSTRUMENTATION = re.compile(
    r"__(a|hwa|t|m|n|ty|df)san_init|__sanitizer_cov_.*|__cyg_profile_func_.*|llvm_gcda_.*|__llvm_profile_raw_version"
    r"|_?mcount|__gnu_mcount_nc|__fentry__"
)


def _pass_names(pipeline: str) -> set[str]:
    return set(re.findall(r"[\w-]+", re.sub(r"<[^>]*>", "", pipeline))) - {"verify"}


def _foreign_pass(unit: Unit, for_speed: bool) -> str | None:
    if not (passes := _pass_names(unit.pipeline())):
        return "the compiler does not show its pipeline"
    if foreign := passes - _pass_names(unit.stock_pipeline()) - (_PROFILE_PASSES if for_speed else set()):
        return f"the pass {min(foreign)} needs the compiler's own pipeline"
    return None


def _loaded_sections(built: ObjectFile) -> list[tuple[object, ...]]:
    """Return all that an object adds to a program's memory, whatever the order of its sections and symbols."""
    contents = built.contents

    def relocations(index: int) -> list[tuple[object, ...]]:
        return [
            (offset, kind, addend, "" if symbol.name.startswith(".L") else symbol.name, symbol.value)
            for offset, kind, symbol, addend in contents.relocations.get(index, ())
        ]

    return sorted(
        (
            _SERIAL_NUMBER.sub(r"\1", each.name),
            each.flags,
            each.alignment,
            each.size,
            contents.data(each) if each.loaded else b"",
            relocations(n),
        )
        for n, each in enumerate(contents.sections)
        if each.size and (each.loaded or each.in_ram)
    )


def same_code(ours: ObjectFile, theirs: ObjectFile) -> bool:
    """Return whether two objects add the same to a program's memory. That is the test of the null plan."""
    return _loaded_sections(ours) == _loaded_sections(theirs)


def _reason_in_command(unit: Unit, for_speed: bool = False) -> str | None:
    return unsupported_option(unit.expansion, level_of(unit.flags), for_speed)


def is_plainly_understood(unit: Unit) -> bool:
    """Return whether the command alone shows that a compile is understood, with no need of its baseline."""
    if reason_to_decline(unit.flags) or _reason_in_command(unit) or not is_plain(unit.expansion):
        return False
    return not unit.expansion.wrapped or keeps_options(replace(unit, source_expansion=None).expansion, unit.expansion)


def reason_not_to_try(builder: Builder) -> str | None:
    """Return why the compiler's result must stand, or None if passopt may look for a better one."""
    unit = builder.unit
    if reason := reason_to_decline(unit.flags, builder.for_speed):
        return reason
    if hook := min(filter(_INSTRUMENTATION.fullmatch, unit.baseline.symbols), default=None):
        return f"instrumented code needs the compiler's own pipeline: it has {hook}"
    if reason := _reason_in_command(unit, builder.for_speed) or reason_not_to_check(unit.baseline):
        return reason
    if not (unit.baseline.functions and builder.source.functions):
        return _NO_FUNCTIONS
    if all("optnone" in function.attributes for function in builder.source.functions.values()):
        return _NO_OPTIMISATION
    if unit.from_linker or (is_plain(unit.expansion) and not unit.expansion.wrapped):  # a link has had its null plan
        return None
    try:
        foreign = _foreign_pass(unit, builder.for_speed)
        return foreign or (None if same_code(unit.null_object, unit.baseline) else LOST_SETTING)
    except CompileFailure as failure:
        return f"the module stage failed: {failure}"
