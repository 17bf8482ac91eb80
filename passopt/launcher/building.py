"""Building the calls that passopt works on. Whatever happens to them, the command ends as the compiler's would.

An object comes from the cache, or else from the user's own command and then the driver.
"""

import gc
import os
import threading
from contextlib import suppress
from pathlib import Path
from signal import SIG_DFL, SIGCHLD, SIGHUP, SIGINT, SIGTERM, signal
from typing import TYPE_CHECKING

from msgspec.structs import replace

from passopt.compiler.flags import level_of, without_side_files
from passopt.driver.settings import Settings, load_settings
from passopt.errors import tidy_python_warnings
from passopt.launcher.calls import COMPILER_FAILED, EXCLUDED, Call, Declined, Exempt, read_calls
from passopt.launcher.counts import count
from passopt.launcher.passing import Passed, fail_strictly
from passopt.launcher.plans import Order, conclude, order_for, replay_digest_path
from passopt.launcher.preprocessed import Inputs, preprocess
from passopt.launcher.results import (
    CallResult,
    CompilerFailed,
    StrictFailure,
    check_writable,
    kept_after,
    recall,
    remember,
    result_key,
    rewrite,
    show,
    terminal,
    write_side_files,
)
from passopt.storage import stamp, write_atomically
from passopt.termination import clean_up_on, die_of

if TYPE_CHECKING:
    from passopt.compiler.side_files import SideFiles
    from passopt.driver.shared_server import AskServer

_LOG_VARIABLES = ("CC_PRINT_", "CC_LOG_")  # with these, clang logs each of its runs, and would log ours


def _fill_standard_streams() -> None:
    """Open /dev/null in place of any closed stream, as clang does, or the next file to be opened would become it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _with_dependencies(result: CallResult, path: str) -> CallResult:
    return replace(result, dependency_file=path, dependencies=Path(path).read_bytes()) if path else result


def _short_cut(
    call: Call, settings: Settings, order: Order, inputs: Inputs, key: bytes
) -> tuple[CallResult, bool] | None:
    """Return a result that needs no baseline, and whether it came from the cache."""
    if (hit := recall(settings.config, key)) and (not hit.stderr or hit.terminal == terminal()):
        if hit.dependency_file:
            rewrite(hit.dependency_file, hit.dependencies)
        return hit, True
    plan = order.plan or (order.relatives[0] if len(order.relatives) == 1 else None)
    if plan and replay_digest_path(plan).exists() and without_side_files(call.flags) == tuple(call.flags):
        from passopt.launcher.units import quick_replay

        if (replayed := quick_replay(call, settings, plan)) and inputs.unchanged():
            remember(settings.config, key, _with_dependencies(replayed, replayed.dependency_file))
            return replayed, False
    return None


def _side_files(call: Call) -> "SideFiles":
    """Return the files that are to describe the call's object. Raises Declined if the compiler is not clang."""
    from passopt.compiler.side_files import SideFiles
    from passopt.compiler.toolchain import identify
    from passopt.errors import ToolchainError

    try:
        compiler = identify(*call.command)
    except ToolchainError as error:
        raise Declined("the compiler is not clang") from error
    return SideFiles.of(compiler, call.flags, call.source, call.language, call.output)


def _compile_and_optimise(
    call: Call, settings: Settings, order: Order, inputs: Inputs | None, key: bytes
) -> CallResult:
    from passopt.launcher.baseline import build_baseline, run_as_typed

    if order.refusal:
        if status := run_as_typed(call.words):
            raise CompilerFailed(status)
        return order.refused()
    side_files = _side_files(call)
    watched = inputs or Inputs(b"", {call.source: stamp(call.source)})
    baseline = build_baseline(call, side_files)
    try:
        from passopt.launcher.units import optimise_object

        result = optimise_object(call, settings, order, baseline, side_files)
        result = _with_dependencies(result, baseline.dependency_file)
    except Exception as error:
        result = kept_after(error)
    if not watched.unchanged():
        result = CallResult(fallback="the source changed during the search", unable=True)
    result = replace(result, stdout=baseline.stdout, stderr=baseline.stderr, terminal=terminal())
    if key and baseline.is_whole:
        remember(settings.config, key, result)
    write_side_files(result)
    baseline.deliver(call, None if result.fallback else result.content)
    return result


def _compile_source(call: Call, settings: Settings) -> None:
    """Write the call's object. Raises CompilerFailed, or Declined before the compiler has done anything."""
    if settings.source_excluded:
        raise Exempt(EXCLUDED)
    if call.for_speed and not call.tuned:  # another source of the same command has one
        raise Declined(f"{level_of(call.flags)} has no speed plan")
    config, order = settings.config, order_for(call, settings)
    inputs, key, found = None, b"", None
    with suppress(Exception):  # a short cut that fails is not taken
        if not order.refusal and (config.cache.megabytes or order.replays) and (inputs := preprocess(call)):
            key = result_key(config, inputs.digest, order.identity)
            found = _short_cut(call, settings, order, inputs, key)
    if found:
        show(found[0].stdout, found[0].stderr)
        write_side_files(found[0])
        write_atomically(Path(call.output), found[0].content)
    conclude(call, settings, *(found or (_compile_and_optimise(call, settings, order, inputs, key), False)))


def _status_of_step(words: list[str], image: str, ask_server: "AskServer | None") -> int:
    """Do one command of a call that was taken apart, and return its exit status."""
    try:
        (call,) = read_calls(words)
        call.image = image
        return _status_of(call, {call.source: load_settings(call.source, ask_server)})
    except Declined as reason:
        return Passed(words, reason, image).run(words)


def _status_of_steps(call: Call, ask_server: "AskServer | None") -> int:
    """Compile every source of a link, as clang does even after an error, and then link. Return the exit status."""
    import tempfile

    from passopt.launcher.links.sources import steps_of

    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        compiles, linking = steps_of(call, Path(scratch))
        failure = 0
        for words in compiles:
            if (status := _status_of_step(words, call.output, ask_server)) < 0:
                return status
            failure = failure or status
        return failure or _status_of_step(linking, call.output, ask_server)


def _improve(call: Call, settings: dict[str, Settings]) -> None:
    check_writable(call)
    if call.lto:
        from passopt.launcher.links.marks import compile_marked

        compile_marked(call, settings[call.source])
    elif call.source:
        _compile_source(call, settings[call.source])
    elif call.tuned and not call.link_plan:
        from passopt.launcher.units import link_tuned

        link_tuned(call, settings)
    else:
        from passopt.launcher.links.link import link

        link(call, settings[""])


def _status_of(call: Call, settings: dict[str, Settings]) -> int:
    """Return the call's exit status. Raises Declined if the compiler must do it alone after all."""
    try:
        _improve(call, settings)
    except CompilerFailed as failure:
        count(("passed", failure.fallback or COMPILER_FAILED, 0, 0))
        return failure.status
    except StrictFailure as failure:
        return fail_strictly(call.image or call.output, str(failure))
    except Declined:
        raise
    except Exception as error:
        raise Declined(kept_after(error).fallback) from error
    return 0


def _status_of_several(calls: list[Call], words: list[str], settings: dict[str, Settings]) -> int:
    from passopt.launcher.baseline import check_separable

    check_separable(calls, words)
    first_failure = 0
    for call in calls:
        try:
            status = _status_of(call, settings)
        except Declined as reason:
            status = Passed(call.words, reason).run(call.words)
        if status < 0:
            return status
        first_failure = first_failure or status
    return first_failure


def prepare_to_run_commands() -> None:
    _fill_standard_streams()
    signal(SIGCHLD, SIG_DFL)  # were it ignored, every command would seem to succeed
    clean_up_on(SIGINT, SIGTERM, SIGHUP)


def run_strictly(passed: Passed, words: list[str]) -> int:
    """Run a command that passopt has declined and that strict mode may fail. Return its exit code."""
    prepare_to_run_commands()
    if (status := passed.run(words)) < 0:
        die_of(-status)
    return status


def build(calls: list[Call], words: list[str], ask_server: "AskServer | None") -> int:
    """Do the calls of the command `words`, and return its exit code. A bad setting is the only error of ours."""
    if any(name.startswith(_LOG_VARIABLES) for name in os.environ):
        raise Declined("the compiler logs its runs")
    prepare_to_run_commands()
    tidy_python_warnings()
    sources = [source for call in calls for source in ([path for path, _ in call.tuned] or [call.source])]
    settings = {source: load_settings(source, ask_server) for source in sources}
    if calls[0].compiles:
        status = _status_of_steps(calls[0], ask_server)
    else:
        status = _status_of(calls[0], settings) if len(calls) == 1 else _status_of_several(calls, words, settings)
    if status < 0:
        die_of(-status)
    if threading.active_count() == 1:  # nothing is left to clean up, and Python's own farewell would slow a cache hit
        os._exit(status)
    gc.freeze()  # the process is about to end, and need not look through its objects then
    return status
