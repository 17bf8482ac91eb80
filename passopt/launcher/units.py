"""Making a call's unit and handing it to the driver. This is where the launcher first loads the compiler side."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from passopt.compiler.flags import without_side_effects, without_side_files
from passopt.compiler.invocation import expand, run_compiler, run_program
from passopt.compiler.side_files import SideFiles
from passopt.compiler.toolchain import EMBEDDED_LIBRARY, Compiler, identify, toolchain_for
from passopt.compiler.unit import Unit, front_end_bitcode, load_unit
from passopt.driver.driver import Driver, Options, Request
from passopt.driver.result import Result
from passopt.driver.settings import Settings
from passopt.driver.shared_server import SharedServer
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError, PassoptError, ToolchainError, warn
from passopt.launcher.baseline import Baseline, build_baseline, redirect
from passopt.launcher.calls import EXCLUDED, Call
from passopt.launcher.counts import count
from passopt.launcher.plans import (
    REPLAY_DIGEST_VERSION,
    Order,
    ReplayDigest,
    conclude,
    digest_of,
    order_for,
    replay_digest_path,
)
from passopt.launcher.results import CallResult, kept_after
from passopt.objectives.size import SizeObjective
from passopt.objects.contents import Processor, Symbol
from passopt.objects.object_file import ObjectFile, read_object
from passopt.plans.admission import is_plainly_understood
from passopt.plans.plan import load_plan
from passopt.search.outcome import Outcome
from passopt.storage import read_versioned, stamp

_FRONT_END_ONLY = ("-emit-llvm", "-Xclang", "-disable-llvm-passes", "-Xclang", "-emit-llvm-uselists")
_BACK_END_DIAGNOSTICS = ("-R", "-Wframe-larger", "-Wstack-usage", "-Werror=frame-larger")
_MAY_READ = re.compile(rb"incbin|\.(include|macro|irpc?)\b", re.IGNORECASE)  # a macro can spell any directive


@contextmanager
def open_driver(
    call: Call, settings: Settings, compiler: Compiler | None = None
) -> Iterator[tuple[Driver, Compiler, EnginePool]]:
    """Yield a driver with the user's settings and cache, `compiler` or the call's, and the workers for its LLVM."""
    config, compiler = settings.config, compiler or identify(*call.command)
    options = Options(
        effort=config.effort,
        budget=config.budget,
        policy=config.policy or None,
        jobs=config.jobs or 1,
        frame_growth=Options.frame_growth if config.frame_growth is None else min(config.frame_growth, 2**32),
        exclude=config.exclude.functions,
        no_secrets=config.no_secrets,
        keep_speed=config.keep_speed,
        unchecked_passes=config.unchecked,
        objective="speed" if call.tuned else "size",
    )
    server = SharedServer(config.server, settings.ask_server, warn) if config.server and settings.ask_server else None
    try:
        library = toolchain_for(compiler, library=config.libllvm or None).library
    except ToolchainError as error:
        if call.tuned:  # the user has timed this plan, and expects its speed
            warn(f"{call.source or call.output} is left as it is: {error}")
        raise
    with (
        tempfile.TemporaryDirectory(prefix="passopt-") as scratch,
        Driver(options, config.cache.open(), server) as driver,
        _environment(OPENBLAS_NUM_THREADS="1", ZIG_LOCAL_CACHE_DIR=scratch),  # zig cc would keep every candidate
    ):
        pool = driver.pool(library)
        if config.libllvm and int(pool.info.llvm_version.partition(".")[0]) != compiler.major:
            raise ToolchainError(f"{library} is LLVM {pool.info.llvm_version}, but {compiler.name} is {compiler.major}")
        yield driver, compiler, pool


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def optimise(
    driver: Driver,
    unit: Unit,
    pool: EnginePool,
    order: Order,
    excluded: Callable[[str], bool] | None = None,
    progress: Callable[[int, int], None] | None = None,
    side_files: SideFiles | None = None,
) -> CallResult:
    """Carry out `order` for a ready unit. `excluded` takes the place of the settings' own exclusions."""
    options = replace(driver.request.options, excluded=excluded or driver.request.options.excluded, progress=progress)
    try:
        plan = load_plan(order.plan) if order.plan else None
        if order.relatives:
            fingerprint = SizeObjective(unit, pool, options).fingerprint
            if not (path := order.choose(fingerprint, _code_digest(unit.baseline), unit.baseline.size)):
                return order.refused()
            plan = load_plan(path)
        request = Request(driver.request.objective, options, plan, order.forced)
        outcome, _ = driver.optimise(unit, pool, request)
    except InputError as error:
        return CallResult(fallback=str(error), unable=True, mendable=True)
    if outcome.fallback or not side_files:
        return _result_of(outcome, pool)
    content, files = driver.described(unit, pool, request, outcome, side_files)
    return structs.replace(_result_of(outcome, pool), content=content, side_files=_by_path(files))


def _by_path(files: dict[str, bytes]) -> dict[bytes, bytes]:
    return {os.fsencode(path): content for path, content in files.items()}


def _code_digest(built: ObjectFile) -> str:
    code = (built.contents.data(each) for each in built.contents.sections if each.is_code and each.loaded)
    return hashlib.sha256(built.architecture.encode() + b"".join(sorted(code))).hexdigest()[:32]


def _result_of(outcome: Outcome, pool: EnginePool) -> CallResult:
    fallback, _, detail = (outcome.fallback or "").partition(": ")
    # A result from llvmlite holds until a shared library is installed, which might be a libLLVM.
    library = "/etc/ld.so.cache" if pool.library == EMBEDDED_LIBRARY else pool.library
    is_measured = bool(outcome.baseline.content)  # a quick replay has no baseline
    return CallResult(
        content=outcome.result.content,
        baseline_bytes=outcome.baseline.size,
        size=outcome.result.size,
        fallback=fallback or None,
        detail=detail,
        unable=outcome.unable,
        plan=outcome.plan.to_json(),
        functions=tuple(outcome.result.functions | outcome.baseline.functions),
        weak_symbols=tuple(name for name, symbol in outcome.baseline.defined.items() if symbol.binding == "weak"),
        stale=outcome.stale,
        code=_code_digest(outcome.baseline) if is_measured else "",
        report=json.dumps(Result.of(outcome, 0).to_dict()).encode() if is_measured else b"",
        repeatable=not (outcome.timeouts or pool.disturbed),
        library=library,
        library_stamp=stamp(library),
    )


def _checked_for_cache(result: CallResult, unit: Unit) -> CallResult:
    """Return `result`, marked as not to be stored if inline assembly may read a file, which no list shows."""
    # In the IR, literals are joined, and macros, escapes and constant expressions are worked out.
    flags = (*unit.quiet_flags, "-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes")
    with suppress(CompileFailure):
        if result.repeatable and not _MAY_READ.search(run_compiler(unit.compiler, flags, unit.bitcode, "ir")[0]):
            return result
    return structs.replace(result, repeatable=False)


def _beside(own: Baseline, result: CallResult, unit: Unit) -> CallResult:
    """Return `result` measured against the user's own object, and with those of its side files that still hold."""
    before, files = read_object(own.content).size, _by_path(own.side_files)
    if not result.fallback and unit.baseline.size > result.size >= before:  # -save-temps goes through the assembler
        result = structs.replace(result, fallback="no candidate was smaller")
    if result.fallback:
        return structs.replace(result, content=own.content, baseline_bytes=before, size=before, side_files=files)
    return structs.replace(result, baseline_bytes=before, side_files=files | result.side_files)


def optimise_object(call: Call, settings: Settings, order: Order, own: Baseline, side_files: SideFiles) -> CallResult:
    """Carry out `order` for the source of `call`, whose own command gave `own`."""
    settings.warn_of_idle_patterns(call.source)
    flags, source = without_side_files(call.flags), Path(call.source)
    with open_driver(call, settings) as (driver, compiler, pool):
        expansion = expand(compiler, flags, source, call.language)
        content, frames = own.content, own.frames
        if frames is None:
            quiet = (*without_side_effects(flags), *expansion.muting_flags)
            plain, frames = run_compiler(compiler, quiet, source, call.language)
            content = plain if side_files else content  # the search is that of the command without them
        marked = (*flags, *side_files.front_end_flags)
        bitcode = front_end_bitcode(compiler, marked, source, call.language, expansion=expansion)
        unit = Unit(call.source, compiler, flags, bitcode, read_object(content, frames), source_expansion=expansion)
        result = optimise(driver, unit, pool, order, side_files=side_files)
        return _checked_for_cache(_beside(own, result, unit) if side_files else result, unit)


def _silent_front_end(call: Call) -> tuple[bytes, str] | None:
    """Return the IR and the dependency file's name, or None if the user's own command has more to say or write."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        if not (command := redirect(call, output := Path(scratch, "out.bc"))):
            return None
        done, written = command.run(*_FRONT_END_ONLY)
        if done.returncode or done.stdout or done.stderr or written:
            return None
        return output.read_bytes(), command.dependency_file


def _recorded_baseline(recorded: ReplayDigest, triple: str) -> ObjectFile:
    """Return what building a plan reads of the baseline. Only a frame pointer depends on the processor."""
    weak = dict.fromkeys(recorded.weak_symbols, Symbol("", binding="weak"))
    architecture = Processor.X86_64 if triple.startswith("x86_64") else ""
    return ObjectFile(b"", architecture, recorded.baseline_bytes, 0, weak, frozenset(), {})


def quick_replay(call: Call, settings: Settings, plan_path: Path) -> CallResult | None:
    """Build a plan with no baseline. Return the result if it has the recorded digest, or None for a full replay."""
    if any(flag.startswith(_BACK_END_DIAGNOSTICS) for flag in call.flags):
        return None
    recorded = read_versioned(replay_digest_path(plan_path), ReplayDigest, "receipt", REPLAY_DIGEST_VERSION)
    SizeObjective.check(plan := load_plan(plan_path), settings.config.unchecked)
    if recorded.version < REPLAY_DIGEST_VERSION or not recorded.digest or plan != SizeObjective.without_withdrawn(plan):
        return None
    with open_driver(call, settings) as (driver, compiler, pool):
        expansion = expand(compiler, call.flags, Path(call.source), call.language)
        if not (front_end := _silent_front_end(call)):
            return None
        bitcode, dependency_file = front_end
        baseline = _recorded_baseline(recorded, "".join(expansion.values("-triple")[-1:]))
        unit = Unit(call.source, compiler, tuple(call.flags), bitcode, baseline, None, expansion)
        if not is_plainly_understood(unit) or SizeObjective(unit, pool).fingerprint != plan.fingerprint:
            return None
        outcome, _ = driver.optimise(unit, pool, replace(driver.request, plan=plan, forced=True))
        if digest_of(outcome.result.content, plan.to_json(), settings.config) != recorded.digest:
            return None
        return _checked_for_cache(structs.replace(_result_of(outcome, pool), dependency_file=dependency_file), unit)


def _tuned_object(link: Call, source: str, language: str, settings: Settings) -> bytes:
    """Return the object that the speed plan of one of the link's sources gives, or nothing to keep the compiler's."""
    call = copy(link)
    call.source, call.language = source, language
    order = Order(refusal=EXCLUDED) if settings.source_excluded else order_for(call, settings)
    result = CallResult(fallback=order.refusal)
    if not order.refusal:
        try:
            with open_driver(call, settings) as (driver, compiler, pool):
                unit = load_unit(Path(source), without_side_effects(call.flags), compiler, pool, language)
                result = optimise(driver, unit, pool, order)
        except PassoptError as error:
            result = kept_after(error)
    conclude(call, settings, result, cached=False)
    return b"" if result.fallback else result.content


def _linked_again(call: Call, objects: dict[str, bytes]) -> bytes | None:
    """Return the call's program with `objects` in place of their sources, or None if that does not link."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        paths = {source: Path(scratch, f"{index}.o") for index, source in enumerate(objects)}
        for source, path in paths.items():
            path.write_bytes(objects[source])
        output = Path(scratch, os.path.basename(call.output))
        words = [str(paths.get(word, word)) for word in without_side_effects(call.words)]
        # If the driver is killed, its temporary objects go with our folder.
        done = run_program(["env", f"TMPDIR={scratch}", *words, "-o", str(output)])
        return None if done.returncode else output.read_bytes()


def link_tuned(call: Call, settings: dict[str, Settings]) -> None:
    """Write the program of a call that compiles tuned sources and links them. Raises CompilerFailed."""
    stamps = [stamp(source) for source, _ in call.tuned]
    baseline, content = build_baseline(call), None
    if not baseline.is_whole:  # a second link would write over its map, say
        count(("kept", "the link writes other files", 0, 0))
    else:
        tuned = {source: _tuned_object(call, source, language, settings[source]) for source, language in call.tuned}
        objects = {source: code for source, code in tuned.items() if code}
        if objects and stamps == [stamp(source) for source, _ in call.tuned]:
            content = _linked_again(call, objects)
    baseline.deliver(call, content)
