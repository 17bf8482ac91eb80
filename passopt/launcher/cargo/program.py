"""One Rust program from start to end. Whatever happens, cargo's own command runs, and says what rustc has to say."""

import os
import re
import tempfile
from contextlib import chdir
from dataclasses import replace as with_fields
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from passopt.cache import cache_key
from passopt.driver.settings import Settings, load_settings, users_exclusions
from passopt.engines.origins import Origin
from passopt.engines.pool import EnginePool
from passopt.errors import PassoptError, tidy_python_warnings, warn
from passopt.launcher.baseline import run_as_typed
from passopt.launcher.calls import COMPILER_FAILED, Call
from passopt.launcher.cargo import freshness
from passopt.launcher.cargo.exclusions import excluded_origins, matches
from passopt.launcher.cargo.linking import Rehearsal, RustJudge, SymbolImage, loaded_bytes, names_in
from passopt.launcher.cargo.rustc_call import RustcCall
from passopt.launcher.cargo.toolchain import RustToolchain, ask_rustc, find_rust_toolchain
from passopt.launcher.cargo.unit import Program, choose_modules, make_unit, with_library_for_size
from passopt.launcher.counts import count
from passopt.launcher.links.cores import free_cores
from passopt.launcher.passing import fail_strictly
from passopt.launcher.plans import Order, conclude, order_for
from passopt.launcher.results import CallResult, CompilerFailed, StrictFailure, kept_after, recall, remember, result_key
from passopt.launcher.units import open_driver, optimise
from passopt.objects.object_file import read_object
from passopt.plans.exclusions import FilePatterns
from passopt.storage import write_atomically

if TYPE_CHECKING:
    from passopt.driver.shared_server import AskServer

_VARIANT_OPTIONS = ("lto", "panic", "codegen-units", "target-cpu", "debug-assertions")


def _call_for(rustc: RustcCall) -> Call:
    """Return the link that plans and statistics know the program as. Its flags tell one build of it from another."""
    options = (f"{name}={rustc.options[name]}" for name in _VARIANT_OPTIONS if name in rustc.options)
    macros = (re.sub(r'["/]', "", each) for each in (*sorted(rustc.types), *options, *sorted(rustc.values("--cfg"))))
    flags = [str(rustc.level), f"--target={Path(rustc.value('--target')).name}", *(f"-D{each}" for each in macros)]
    call = Call(rustc.program, flags, rustc.words, "", rustc.name)
    call.image = str(rustc.output)
    return call


def _excluded(
    rustc: RustcCall, rehearsal: Rehearsal, settings: Settings, folder: str, pool: EnginePool
) -> list[Origin]:
    """Return the excluded code, by every passopt.toml that holds for one of the program's sources."""
    if freshness.LINE_TABLES not in os.environ:
        # `passopt cargo` saw no exclusion, so the crates lack the line tables that would show where one is inlined.
        listed = freshness.sources_listed_in([rehearsal.folder, *rustc.dependency_folders])
        with chdir(folder):
            if any(users_exclusions(listed)):
                raise PassoptError(
                    "a dependency or a subfolder has exclusions: put them in the workspace's passopt.toml"
                )
        return []
    origins = [each for module in rehearsal.units for each in pool.origins(module.bitcode)]
    # A function of an alias has only the line tables of the one that it was found equal to.
    for names in (pool.names(module.bitcode) for module in rehearsal.units):
        own = [*((name, name) for name in names.functions), *names.aliases.items()]
        origins += [Origin(symbol, "", holder, frozenset([holder])) for symbol, holder in own]
    origins = [replace(each, file=each.file and os.path.abspath(each.file)) for each in origins]
    sources = {rustc.source, *(each.file for each in origins if each.file)}
    with chdir(folder):
        patterns, files = users_exclusions(map(Path, sorted(sources)))
    for pattern in dict.fromkeys(patterns):
        if not any(matches(pattern, symbol) for symbol in {each.symbol for each in origins}):
            warn(f"the exclusion {pattern[:200]!r} matches no function of {rustc.name}")
    for file, exclusions in settings.exclusions:
        for pattern in exclusions.files:
            if not (pattern.startswith("!") or any(map(FilePatterns([pattern], file.parent), files))):
                warn(f"the exclusion {pattern[:200]!r} matches no source of {rustc.name}")
    return excluded_origins(origins, patterns, files)


def _study(
    rustc: RustcCall, toolchain: RustToolchain, settings: Settings, folder: str, pool: EnginePool, scratch: Path
) -> Program:
    """Build the program as rustc does, and read it. Raises PassoptError."""
    rehearsal = Rehearsal(rustc, scratch / "rustc")
    image = SymbolImage(rehearsal.link(with_symbols=True), [each.object for each in rehearsal.units])
    if loaded_bytes(image.file) != loaded_bytes(rehearsal.image):
        raise PassoptError("rustc's own objects do not link alike a second time")
    target = [f"{option}={value}" for option in ("--target", "--sysroot") if (value := rustc.value(option))]
    library = sorted(Path(ask_rustc([*rustc.program, *target, "--print=target-libdir"])).glob("*.rlib"))
    excluded = _excluded(rustc, rehearsal, settings, folder, pool)
    holders = frozenset(each.holder for each in excluded)
    callees = frozenset(name for each in excluded for name in each.callees)
    modules = [(each.bitcode, each.object.content) for each in rehearsal.units]
    options = (rustc.level, rustc.options.get("strip"), rustc.llvm_options, sorted(holders), sorted(callees))
    identity = cache_key(options, modules, loaded_bytes(image.file))
    return Program(rustc, toolchain, rehearsal, image, names_in(library), holders, callees, identity)


def _search(
    rustc: RustcCall, call: Call, settings: Settings, order: Order, folder: str, scratch: Path
) -> tuple[RustJudge, CallResult, bool]:
    """Return the program's judge, the object to link, and whether that came from the cache."""
    toolchain, config = find_rust_toolchain(rustc.program), settings.config
    with free_cores("CARGO_MAKEFLAGS") as cores:
        settings = replace(settings, config=replace(config, jobs=config.jobs or cores, libllvm=toolchain.library))
        with open_driver(call, settings, toolchain.compiler) as (driver, _, pool):
            program = _study(rustc, toolchain, settings, folder, pool, scratch)
            choice, key = choose_modules(program, pool), result_key(config, program.identity, order.identity)
            if hit := recall(config, key):
                return choice.judge, hit, True
            excluded = frozenset[str]().__contains__  # the unit has them all as `fixed`
            options = with_fields(driver.request.options, excluded=excluded)
            unit = with_library_for_size(make_unit(program, choice, pool, scratch), pool, options)
            result = optimise(driver, unit, pool, order, excluded)
    remember(config, key, result)
    return choice.judge, result, False


def _judged(result: CallResult, judge: RustJudge, may_grow: bool) -> CallResult:
    """Return `result` with the sizes of images, and with a fallback unless its image is to be written."""
    before = judge.baseline.size
    size = before if result.fallback else judge.verdict(result.content)
    if isinstance(size, str) or (size > before and not may_grow):
        return replace(result, baseline_bytes=before, size=before, fallback="the image was no better")
    return replace(result, baseline_bytes=before, size=size)


def _deliver(output: Path, judge: RustJudge, result: CallResult) -> CallResult:
    """Put the image of a judged result in the place of rustc's `output`. Raises PassoptError."""
    if loaded_bytes(read_object(output.read_bytes())) != loaded_bytes(judge.rehearsal.image):
        raise PassoptError("two runs of rustc give two programs")
    # A new file, since cargo has hard links to the old one. rustc's time stays, as if it had written this one.
    write_atomically(output, judge.link(result.content), like=output.stat())
    return result


def _build(rustc: RustcCall, call: Call, settings: Settings, folder: str) -> tuple[CallResult, bool]:
    """Write the program, and return what became of it and whether the cache had that. Raises CompilerFailed."""
    order = order_for(call, settings)
    result, cached = order.refused(), False
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        try:
            if reason := rustc.reason_to_decline:
                raise PassoptError(reason)
            if not order.refusal:
                judge, result, cached = _search(rustc, call, settings, order, folder, Path(scratch))
                result = _judged(result, judge, order.forced)
        except CompilerFailed:
            raise
        except Exception as error:
            result = kept_after(error)
        # Only the link of the image that is kept may follow this one, since each writes the user's map file.
        if status := run_as_typed(rustc.words):
            raise CompilerFailed(status)
        try:
            return result if result.fallback else _deliver(rustc.output, judge, result), cached
        except Exception as error:
            return kept_after(error), False


def build_program(rustc: RustcCall, folder: str, ask_server: "AskServer | None") -> int:
    """Do a call that links a program for size, under the settings of `folder`, and return its exit status."""
    tidy_python_warnings()
    source, call = rustc.source, _call_for(rustc)
    with chdir(folder):
        settings = load_settings(source, ask_server)
    try:
        conclude(call, settings, *_build(rustc, call, settings, folder))
    except CompilerFailed as failure:
        count(("passed", COMPILER_FAILED, 0, 0))
        return failure.status
    except StrictFailure as failure:
        return fail_strictly(call.image, str(failure))
    return 0
