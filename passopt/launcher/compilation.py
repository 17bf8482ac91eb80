"""One source to one object: from the cache, or by the user's own command and then a search."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from passopt.flags import frame_report_flags
from passopt.launcher.calls import Call
from passopt.launcher.counts import count
from passopt.launcher.outputs import run_own_command, swap_in
from passopt.launcher.plans import Order, conclude, order_for
from passopt.launcher.preprocessed import preprocess
from passopt.launcher.results import Result, kept_after, recall, remember, result_key
from passopt.launcher.settings import Settings
from passopt.storage import write_atomically


def _colour_flags(call: Call) -> tuple[str, ...]:
    """Diagnostics are captured for the cache, so the compiler cannot see the terminal itself."""
    terminal = os.isatty(2) and os.environ.get("TERM", "dumb") != "dumb" and not os.environ.get("NO_COLOR")
    chosen = any("color-diagnostics" in flag or "diagnostics-color" in flag for flag in call.flags)
    return ("-fcolor-diagnostics",) if terminal and not chosen else ()


def _show(stdout: bytes, stderr: bytes) -> None:
    for stream, text in ((sys.stdout, stdout), (sys.stderr, stderr)):
        if text:
            stream.buffer.write(text)
            stream.flush()


def _compile_and_optimise(call: Call, settings: Settings, order: Order) -> Result | int:
    """The exit code, if the compiler failed."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        frames = Path(scratch, "frames")
        done = run_own_command([*call.words, *_colour_flags(call), *frame_report_flags(frames)], capture=True)
        _show(done.stdout, done.stderr)
        if done.returncode:
            return done.returncode
        try:
            from passopt.launcher.optimiser import optimise_object

            result = optimise_object(call, settings, order, frames)
        except Exception as error:
            result = kept_after(error)
    return replace(result, stdout=done.stdout, stderr=done.stderr)


def _is_clang(call: Call) -> bool:
    """Another compiler would refuse the flags that ask for stack frames."""
    from passopt.errors import ToolchainError
    from passopt.toolchain import identify

    with suppress(ToolchainError):
        return bool(identify(*call.command))
    return False


def _leave_alone(call: Call, reason: str) -> int:
    count(("passed", reason, 0, 0))
    return run_own_command(call.words).returncode


def compile_source(call: Call, settings: Settings) -> int:
    if settings.source_excluded:
        return _leave_alone(call, "the file is excluded")
    config, order = settings.config, order_for(call, settings)
    if order.refusal:
        conclude(call, settings, Result(fallback=order.refusal), cached=False)
        return run_own_command(call.words).returncode
    source_before, inputs, key = os.stat(call.source).st_mtime_ns, None, None
    with suppress(Exception):  # a short cut that fails is not taken
        if (config.cache.megabytes or order.plan) and (inputs := preprocess(call)):
            key = result_key(config, inputs.digest, order.identity, _colour_flags(call))
            if hit := recall(config, key):
                write_atomically(Path(call.output), hit.content)
                _show(hit.stdout, hit.stderr)
                conclude(call, settings, hit, cached=True)
                return 0
            if order.plan and not order.forced:  # the preprocessor has written the dependency file
                from passopt.launcher.quick_replay import quick_replay

                if (replayed := quick_replay(call, settings, order.plan)) and inputs.unchanged():
                    write_atomically(Path(call.output), replayed.content)
                    remember(config, key, replayed)
                    conclude(call, settings, replayed, cached=False)
                    return 0
    if not _is_clang(call):
        return _leave_alone(call, "the compiler is not clang")
    result = _compile_and_optimise(call, settings, order)
    if isinstance(result, int):
        count(("passed", "the compiler failed", 0, 0))
        return result
    try:
        if os.stat(call.source).st_mtime_ns != source_before or (inputs and not inputs.unchanged()):
            result = Result(fallback="the source changed during the search")
        if not result.fallback:
            swap_in(call.output, result.content)
        if key:
            remember(config, key, result)
    except OSError as error:
        result = kept_after(error)
    conclude(call, settings, result, cached=False)
    return 0
