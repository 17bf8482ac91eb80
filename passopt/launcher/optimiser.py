"""Searching or replaying for one call. This is where the launcher first loads the compiler side."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from passopt.compiler.flags import without_side_effects
from passopt.compiler.invocation import expand, run_compiler
from passopt.compiler.toolchain import EMBEDDED_LIBRARY, Compiler, identify, toolchain_for
from passopt.compiler.unit import Unit, front_end_bitcode
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, ToolchainError, warn
from passopt.launcher.assembly import checked_for_cache
from passopt.launcher.baseline import Baseline
from passopt.launcher.calls import Call
from passopt.launcher.plans import Order
from passopt.launcher.results import Result, open_cache, stamp
from passopt.launcher.settings import Config, Settings
from passopt.objects.object_file import read_object
from passopt.plans.plan import load_plan
from passopt.plans.staging import Staging
from passopt.search.budget import EFFORTS
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.search.replay import replay


@contextmanager
def engine_for(call: Call, config: Config) -> Iterator[tuple[Compiler, EnginePool]]:
    compiler = identify(*call.command)
    library = toolchain_for(compiler, library=config.libllvm or None).library
    with (
        tempfile.TemporaryDirectory(prefix="passopt-") as scratch,
        EnginePool(library, config.jobs, cache=open_cache(config)) as pool,
        _environment(OPENBLAS_NUM_THREADS="1", ZIG_LOCAL_CACHE_DIR=scratch),  # zig cc would keep every candidate
    ):
        if config.libllvm and int(pool.info.llvm_version.partition(".")[0]) != compiler.major:
            raise ToolchainError(f"{library} is LLVM {pool.info.llvm_version}, but {compiler.name} is {compiler.major}")
        yield compiler, pool


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _search(unit: Unit, pool: EnginePool, settings: Settings, options: SearchOptions) -> Outcome:
    config = settings.config
    if config.server and config.policy:
        warn(f"working locally: the server at {config.server} has its own policy")
    elif config.server and settings.ask_server:
        from passopt.driver.shared_server import SharedServer

        if outcome := SharedServer(config.server, settings.ask_server, warn).search(unit, pool, options):
            return outcome
    from passopt.portfolio.proposers import load_proposer  # a replay does without NumPy
    from passopt.search.size_search import search

    return search(unit, pool, load_proposer(Path(config.policy) if config.policy else None, config.unchecked), options)


def _outcome(unit: Unit, pool: EnginePool, settings: Settings, order: Order, options: SearchOptions) -> Outcome:
    if order.plan is None:
        return _search(unit, pool, settings, options)
    plan = load_plan(order.plan)
    if order.forced:
        return Outcome(unit.baseline, Staging(unit, pool, options.excluded).build(plan), plan, pool.info.name)
    return replay(unit, pool, plan, options, settings.config.unchecked)


def optimise(
    unit: Unit, pool: EnginePool, settings: Settings, order: Order, excluded: Callable[[str], bool] | None
) -> Result:
    config = settings.config
    options = SearchOptions(
        budget=config.budget or EFFORTS[config.effort], excluded=excluded, no_secrets=config.no_secrets
    )
    if config.frame_growth is not None:
        options = replace(options, frame_growth=config.frame_growth)
    try:
        outcome = _outcome(unit, pool, settings, order, options)
    except InputError as error:  # the user's own policy or plan, which they can mend
        warn(f"{unit.name} is left as it is: {error}")
        raise
    return result_of(outcome, pool)


def result_of(outcome: Outcome, pool: EnginePool) -> Result:
    fallback = outcome.fallback
    # A result from llvmlite holds until a shared library is installed, which might be a libLLVM.
    library = "/etc/ld.so.cache" if pool.library == EMBEDDED_LIBRARY else pool.library
    return Result(
        content=outcome.result.content,
        baseline_bytes=outcome.baseline.size,
        size=outcome.result.size,
        fallback=fallback and fallback.partition(":")[0],  # the rest names symbols, and reasons are counted
        plan=outcome.plan.to_json(),
        functions=tuple(outcome.result.functions | outcome.baseline.functions),
        weak_symbols=tuple(name for name, symbol in outcome.baseline.defined.items() if symbol.binding == "weak"),
        stale=outcome.stale,
        repeatable=not (outcome.timeouts or pool.disturbed),
        library=library,
        library_stamp=stamp(library),
    )


def optimise_object(call: Call, settings: Settings, order: Order, own: Baseline) -> Result:
    """Search or replay for `call`, whose own command gave `own`."""
    settings.warn_of_idle_patterns(call.source)
    with engine_for(call, settings.config) as (compiler, pool):
        expansion = expand(compiler, call.flags, Path(call.source), call.language)
        if (frames := own.frames) is None:
            quiet = (*without_side_effects(call.flags), *expansion.muting_flags)
            frames = run_compiler(compiler, quiet, Path(call.source), call.language)[1]
        baseline = read_object(own.content, frames)
        bitcode = front_end_bitcode(compiler, call.flags, Path(call.source), call.language, expansion=expansion)
        unit = Unit(call.source, compiler, tuple(call.flags), bitcode, baseline, source_expansion=expansion)
        return checked_for_cache(optimise(unit, pool, settings, order, settings.function_filter()), unit)
