"""Exclusions under LTO. By the link, a function may be inlined and has no file, so its object is marked beforehand.

The mark is a block of its own after the bitcode's, which LLVM's readers skip. The module itself is the compiler's.
"""

import os
import struct
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from msgspec import DecodeError, Struct, json

from passopt.compiler.flags import without_side_effects
from passopt.compiler.invocation import expand, run_compiler
from passopt.compiler.remarks import inlinings_in, remark_flags
from passopt.compiler.unit import front_end_bitcode
from passopt.driver.settings import Exclusions, Settings, load_settings
from passopt.engines.interface import BITCODE_MAGIC
from passopt.engines.names import ModuleNames
from passopt.errors import PassoptError, warn
from passopt.launcher.baseline import run_as_typed
from passopt.launcher.calls import LTO_OBJECT, Call, Exempt
from passopt.launcher.counts import count
from passopt.launcher.journal import note
from passopt.launcher.links.inputs import file_of, first_module
from passopt.launcher.results import CompilerFailed
from passopt.launcher.units import open_driver
from passopt.plans.call_graph import CallGraph
from passopt.plans.exclusions import FunctionPatterns, spread
from passopt.storage import write_atomically

_BLOCK_ID = 112  # LLVM's own end below 30
_NO_LTO = ("-fno-lto", "-fno-whole-program-vtables", "-fno-virtual-function-elimination")  # the last two need LTO
_OPENING = b'{"passopt":1,'


class Mark(Struct, frozen=True, tag=1, tag_field="passopt"):
    """What exclusions mean for one object, or for all those of a link."""

    patterns: Exclusions = Exclusions()  # that held when it was compiled
    excluded: tuple[str, ...] = ()  # functions that keep their code, as do all that they call
    fixed: tuple[str, ...] = ()  # functions that keep their code: those of an excluded file, or that inlined one


def _block(text: bytes) -> bytes:
    """Return a block of LLVM's bitstream format that holds `text`, as the string table's block holds its own."""
    text += b" " * (-len(text) % 4)
    digits = [len(text) >> shift & 31 for shift in range(0, len(text).bit_length(), 5)]
    # An abbreviation for a record of kind 1 with a blob, and then such a record, whose length has 5 bits a piece.
    fields = [(2, 3), (2, 5), (1, 1), (1, 8), (0, 1), (5, 3), (4, 3)]
    fields += [(digit | 32 * (number < len(digits)), 6) for number, digit in enumerate(digits, 1)]
    bits = width = 0
    for value, size in fields:
        bits, width = bits | value << width, width + size
    body = bits.to_bytes((width + 31) // 32 * 4, "little") + text + bytes(4)
    return struct.pack("<II", 1 | _BLOCK_ID << 2 | 3 << 10, len(body) // 4) + body


def _mark_in(content: bytes) -> Mark | None:
    text = _OPENING + content.rpartition(_OPENING)[2][:-4]
    with suppress(DecodeError):
        if content.endswith(_block(text)):
            return json.decode(text, type=Mark)
    return None


def _mark_for(call: Call, settings: Settings, built: bytes) -> Mark:
    patterns, source = settings.config.exclude, Path(call.source)
    if not (patterns.functions or settings.source_excluded):
        return Mark(patterns)
    with open_driver(call, settings) as (_, compiler, pool), tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        fixed = pool.names(built).functions if settings.source_excluded else frozenset()
        flags = (*call.flags, *_NO_LTO)  # the front end's bitcode is then one module
        expansion = expand(compiler, flags, source, call.language)
        bitcode = front_end_bitcode(compiler, flags, source, call.language, expansion=expansion)
        names, is_excluded = pool.names(bitcode), FunctionPatterns(patterns.functions)
        matched = {names.aliases.get(name, name) for name in (*names.functions, *names.aliases) if is_excluded(name)}
        if not (matched := matched & names.functions):
            return Mark(patterns, (), tuple(sorted(fixed)))
        asking = (*expansion.muting_flags, "-w", "-emit-llvm", *remark_flags(record := Path(scratch, "remarks")))
        run_compiler(compiler, (*without_side_effects(call.flags), *asking), source, call.language)
        before, after = (CallGraph(pool.survey(each)) for each in (bitcode, built))
        excluded, holders = spread(matched, (), before, after, inlinings_in(record.read_bytes()))
    # What they call in other files is excluded too, though they themselves may be gone by the link.
    elsewhere = {callee for name in excluded for callee in before.functions[name].calls}
    return Mark(patterns, tuple(sorted(excluded | elsewhere)), tuple(sorted(fixed | holders)))


def compile_marked(call: Call, settings: Settings) -> None:
    """Run a compile with -flto, and mark its object. Raises CompilerFailed, or Exempt if nothing is excluded."""
    if settings.config.exclude == Exclusions():
        raise Exempt(LTO_OBJECT)
    settings.warn_of_idle_patterns(call.source)
    if status := run_as_typed(call.words):
        raise CompilerFailed(status)
    count(("passed", LTO_OBJECT, 0, 0))
    note(call.image or call.output, call.source, LTO_OBJECT)
    with suppress(PassoptError, OSError):  # the link then excludes the whole object, and says so
        if (built := (output := Path(call.output)).read_bytes()).startswith(BITCODE_MAGIC[0]):
            written, mark = output.stat(), _mark_for(call, settings, first_module(built))
            write_atomically(output, built + _block(json.encode(mark)), like=written)


def marks_of(inputs: Mapping[str, bytes], names: Mapping[str, ModuleNames]) -> Mark:
    """Return what the inputs of a link exclude. One whose mark lacks a pattern that may apply to it is all excluded."""
    patterns_in = cache(lambda folder: load_settings(os.path.join(folder, "source")).config.exclude)
    excluded, fixed, unmarked = set[str](), set[str](), []
    for name, content in inputs.items():
        # The source's path may be relative to the folder of the link, or to that of the object.
        source, beside = os.path.dirname(names[name].source), os.path.dirname(file_of(name))
        held = [patterns_in(folder) for folder in (source, os.path.join(beside, source))]
        mark = _mark_in(content) or Mark()
        files, functions = set(mark.patterns.files), set(mark.patterns.functions)
        if not all(files.issuperset(each.files) and functions.issuperset(each.functions) for each in held):
            unmarked.append(name)
            excluded |= names[name].functions
        excluded.update(mark.excluded)
        fixed.update(mark.fixed)
    if len(unmarked) == len(inputs):
        raise PassoptError("no object was compiled through passopt under today's exclusions: build them again")
    if unmarked:
        more = f" and {len(unmarked) - 1} more" if unmarked[1:] else ""
        warn(f"excluding all of {unmarked[0]}{more}, which passopt did not compile under today's exclusions")
    return Mark(Exclusions(), tuple(sorted(excluded)), tuple(sorted(fixed)))
