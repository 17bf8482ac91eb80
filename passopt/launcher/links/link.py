"""One link from start to end. Whatever happens, the user's own command writes the image and its reports."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from passopt.cache import cache_key
from passopt.compiler.toolchain import Compiler
from passopt.driver.settings import Settings
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, PassoptError, warn
from passopt.launcher.baseline import run_as_typed, run_captured
from passopt.launcher.calls import Call
from passopt.launcher.links.code_generator import CodeGenerator
from passopt.launcher.links.cores import free_cores
from passopt.launcher.links.flavours import flavour_of
from passopt.launcher.links.inputs import first_module, read_inputs
from passopt.launcher.links.judge import Judge
from passopt.launcher.links.lld import Lld, lld_for
from passopt.launcher.links.marks import marks_of
from passopt.launcher.links.modules import LinkInputs
from passopt.launcher.links.relinker import RelinkSetup
from passopt.launcher.links.unit import Link, make_unit
from passopt.launcher.plans import Order, conclude, order_for
from passopt.launcher.results import (
    CallResult,
    CompilerFailed,
    LinkFails,
    NotForSpeed,
    kept_after,
    recall,
    remember,
    result_key,
    rewrite,
    show,
    write_side_files,
)
from passopt.launcher.units import open_driver, optimise
from passopt.objects.object_file import read_object

_INPUT_CHANGED = "an input changed during the link"


@contextmanager
def _progress(name: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield what shows a search's tries on a terminal, and wipes them at the end. Elsewhere nothing is shown."""
    if not (os.isatty(2) and sys.stderr):
        yield None
        return
    from tqdm import tqdm

    with tqdm(desc=f"passopt: {name}", unit="try", leave=False, nrows=2) as bar:

        def advance(spent: int, allowed: int) -> None:
            bar.total = max(spent, allowed)
            bar.update(spent - bar.n)

        yield advance


def study(lld: Lld, inputs: LinkInputs, compiler: Compiler, pool: EnginePool, scratch: Path) -> Link:
    """Run lld's own LTO, and set up the links that judge other objects. Raises PassoptError."""
    if not pool.info.runs_modules:
        raise PassoptError(f"a link needs libLLVM: install libllvm{compiler.major}")
    contents = read_inputs(list(inputs.resolutions))
    named = pool.threads.map(pool.names, map(first_module, contents.values()))
    mark = marks_of(contents, dict(zip(contents, named, strict=True)))
    baseline, modules, lenient = flavour_of(lld).run_lto(lld, inputs, scratch)
    names = list(pool.threads.map(pool.names, [module.start for module in modules]))
    if inputs.thin and not (names[0].local or names[0].shared or names[0].has_module_assembly):
        del modules[0], names[0]  # no input is for full LTO
    largest = max((module.start for module in modules), key=len)
    generator = CodeGenerator.like(lld, compiler, pool.read(largest), baseline.file.contents.is_position_independent)
    merged, objects = modules[0].merged_path, [module.object for module in modules]
    setup = RelinkSetup(
        lld, scratch, generator.front_end, [*contents], len(modules), merged, names[0].has_module_assembly
    )
    judge = Judge(lld, flavour_of(lld).relinker(setup), baseline, objects, lenient)
    settings = repr((generator, mark, baseline.fingerprint, baseline.size, judge.overflows, sorted(inputs.visible)))
    identity = cache_key(settings, [module.start for module in modules], objects)
    return Link(lld, inputs, modules, names, generator, judge, mark, identity)


def _search(
    call: Call, settings: Settings, order: Order, lld: Lld, inputs: LinkInputs, scratch: Path
) -> tuple[Judge, CallResult, bool]:
    """Return the link's judge, the object to link, and whether that came from the cache."""
    config = settings.config
    with free_cores() as cores, _progress(call.output) as progress:
        settings = replace(settings, config=replace(config, jobs=config.jobs or cores))
        with open_driver(call, settings, lld.compiler(call)) as (driver, compiler, pool):
            link = study(lld, inputs, compiler, pool, scratch)
            key = result_key(config, link.identity, order.identity, os.fsencode(lld.side_files.dwo))
            if hit := recall(config, key):
                return link.judge, hit, True
            unit, excluded = make_unit(link, pool, scratch, bool(call.link_plan))
            is_excluded = excluded.__contains__ if excluded or unit.fixed else None
            result = optimise(driver, unit, pool, order, is_excluded, progress, lld.side_files)
    remember(config, key, result)
    return link.judge, result, False


def _judged(result: CallResult, judge: Judge, may_grow: bool) -> CallResult:
    """Return `result` with the sizes of images, and with a fallback unless its image is to be written."""
    before = judge.baseline.size
    kept = replace(result, baseline_bytes=before, size=before)
    if result.fallback:
        return kept
    if isinstance(verdict := judge.verdict(result.content), str):
        return replace(kept, fallback=f"the smaller module did not link alike: {verdict}")
    if verdict >= before and not may_grow:
        return replace(kept, fallback="the image was no smaller")
    if not judge.fits(result.content):
        return replace(kept, fallback=f"the image does not fit, even with {before - verdict} bytes fewer")
    return replace(kept, size=verdict)


def _write(call: Call, lld: Lld, inputs: LinkInputs, judge: Judge, result: CallResult) -> CallResult:
    """Run the user's command with the result's object for LTO's. Raises PassoptError, having shown nothing."""
    (relinker := judge.relinker).hold([result.content])
    if not inputs.unchanged:
        raise PassoptError(_INPUT_CHANGED)
    finished = False
    try:
        done = run_captured(relinker.command(call))
        if done.returncode:
            raise PassoptError("the link fails with the smaller module")
        if not (inputs.unchanged and relinker.is_intact):
            raise PassoptError(_INPUT_CHANGED)
        relinker.confirm(call.output)
        for path in filter(os.path.isfile, lld.reports):
            if (text := relinker.as_typed(old := Path(path).read_bytes())) != old:
                rewrite(path, text)
        for path in lld.side_files.paths:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        write_side_files(result)
        finished = True
    finally:
        if not finished:  # the build must not take the image for done
            Path(call.output).unlink(missing_ok=True)
    with suppress(OSError):
        show(relinker.as_typed(done.stdout), os.fsencode(judge.warnings) + relinker.as_typed(done.stderr))
    with suppress(InputError, OSError):  # it may be raw binary. A shared library may hold its own path, so sizes shift
        shift = read_object(Path(call.output).read_bytes()).size - result.size
        return replace(result, baseline_bytes=result.baseline_bytes + shift, size=result.size + shift)
    return result


def link(call: Call, settings: Settings) -> None:
    """Write the call's image. Raises CompilerFailed, or Declined before the linker has written anything."""
    lld = lld_for(call)
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        inputs, order = flavour_of(lld).find_inputs(lld, Path(scratch)), order_for(call, settings)
        result, cached, fails_anyway = order.refused(), False, False
        try:
            if not order.refusal:
                judge, result, cached = _search(call, settings, order, lld, inputs, Path(scratch))
                if not (result := _judged(result, judge, order.forced or bool(call.link_plan))).fallback:
                    result = _write(call, lld, inputs, judge, result)
        except Exception as error:
            if isinstance(error, NotForSpeed) and not call.for_speed:  # the plan is that of another build's program
                call.link_plan, call.tuned = "", []
                return link(call, settings)
            result, fails_anyway = kept_after(error), isinstance(error, LinkFails)
    if result.fallback and (status := run_as_typed(call.words)):
        if (result.unable or result.missing) and not fails_anyway:  # with passopt's code it might have fitted
            warn(f"{call.output} is left as it is: {result.reason}")
        raise CompilerFailed(status, result.fallback)
    conclude(call, settings, result, cached)
