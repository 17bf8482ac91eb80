"""One source to one object: from the cache, or by the user's own command and then a search."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from passopt.launcher.calls import Call, Declined
from passopt.launcher.outputs import rewrite, show, terminal
from passopt.launcher.plans import Order, conclude, order_for
from passopt.launcher.preprocessed import Inputs, preprocess
from passopt.launcher.results import CompilerFailed, Result, kept_after, recall, remember, result_key, stamp
from passopt.launcher.settings import Settings
from passopt.storage import write_atomically


def _with_dependencies(result: Result, path: str) -> Result:
    return replace(result, dependency_file=path, dependencies=Path(path).read_bytes()) if path else result


def _short_cut(call: Call, settings: Settings, order: Order, inputs: Inputs, key: bytes) -> tuple[Result, bool] | None:
    """Return a result that needs no baseline, and whether it came from the cache."""
    if (hit := recall(settings.config, key)) and (not hit.stderr or hit.terminal == terminal()):
        if hit.dependency_file:
            rewrite(hit.dependency_file, hit.dependencies)
        return hit, True
    if order.plan and not order.forced:
        from passopt.launcher.quick_replay import quick_replay

        if (replayed := quick_replay(call, settings, order.plan)) and inputs.unchanged():
            remember(settings.config, key, _with_dependencies(replayed, replayed.dependency_file))
            return replayed, False
    return None


def _check_is_clang(call: Call) -> None:
    from passopt.compiler.toolchain import identify
    from passopt.errors import ToolchainError

    try:
        identify(*call.command)
    except ToolchainError as error:
        raise Declined("the compiler is not clang") from error


def _compile_and_optimise(call: Call, settings: Settings, order: Order, inputs: Inputs | None, key: bytes) -> Result:
    from passopt.launcher.baseline import build_baseline, run_as_typed

    if order.refusal:
        if status := run_as_typed(call.words):
            raise CompilerFailed(status)
        return Result(fallback=order.refusal)
    _check_is_clang(call)
    watched = inputs or Inputs(b"", {call.source: stamp(call.source)})
    baseline = build_baseline(call)
    try:
        from passopt.launcher.optimiser import optimise_object

        result = optimise_object(call, settings, order, baseline)
        result = _with_dependencies(result, baseline.dependency_file)
    except Exception as error:
        result = kept_after(error)
    if not watched.unchanged():
        result = Result(fallback="the source changed during the search")
    result = replace(result, stdout=baseline.stdout, stderr=baseline.stderr, terminal=terminal())
    if key and baseline.is_whole:
        remember(settings.config, key, result)
    baseline.deliver(call, None if result.fallback else result.content)
    return result


def compile_source(call: Call, settings: Settings) -> None:
    """Write the call's object. Raises CompilerFailed, or Declined before the compiler has done anything."""
    if settings.source_excluded:
        raise Declined("the file is excluded")
    config, order = settings.config, order_for(call, settings)
    inputs, key, found = None, b"", None
    with suppress(Exception):  # a short cut that fails is not taken
        if not order.refusal and (config.cache.megabytes or order.plan) and (inputs := preprocess(call)):
            key = result_key(config, inputs.digest, order.identity)
            found = _short_cut(call, settings, order, inputs, key)
    if found:
        show(found[0].stdout, found[0].stderr)
        write_atomically(Path(call.output), found[0].content)
    conclude(call, settings, *(found or (_compile_and_optimise(call, settings, order, inputs, key), False)))
