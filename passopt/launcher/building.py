"""The calls that passopt works on. Whatever happens to them, the command ends as the compiler's would."""

import gc
import os
import threading
from signal import SIG_DFL, SIGCHLD, SIGHUP, SIGINT, SIGTERM, signal
from typing import TYPE_CHECKING

from passopt.launcher.calls import Call, Declined
from passopt.launcher.counts import count
from passopt.launcher.outputs import check_writable
from passopt.launcher.results import CompilerFailed, kept_after
from passopt.launcher.settings import Settings, load_settings
from passopt.termination import clean_up_on, die_of

if TYPE_CHECKING:
    from passopt.driver.shared_server import AskServer

_LOG_VARIABLES = ("CC_PRINT_", "CC_LOG_")  # with these, clang logs each of its runs, and would log ours


def _fill_standard_streams() -> None:
    """As clang does, or the next file to be opened would take the place of a closed stream."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _improve(call: Call, settings: dict[str, Settings]) -> None:
    check_writable(call)
    if call.for_speed:
        from passopt.launcher.speed_plans import build_for_speed

        build_for_speed(call, settings)
    elif call.source:
        from passopt.launcher.compilation import compile_source

        compile_source(call, settings[call.source])
    else:
        from passopt.launcher.lto import link

        link(call, settings[""])


def _status_of(call: Call, settings: dict[str, Settings]) -> int:
    """Return the call's exit status. Raises Declined if the compiler must do it alone after all."""
    try:
        _improve(call, settings)
    except CompilerFailed as failure:
        count(("passed", "the compiler failed", 0, 0))
        return failure.status
    except Declined:
        raise
    except Exception as error:
        raise Declined(kept_after(error).fallback) from error
    return 0


def _status_of_several(calls: list[Call], words: list[str], settings: dict[str, Settings]) -> int:
    from passopt.launcher.baseline import check_separable, run_as_typed

    check_separable(calls, words)
    first_failure = 0
    for call in calls:
        try:
            status = _status_of(call, settings)
        except Declined as reason:
            count(("passed", str(reason), 0, 0))
            status = run_as_typed(call.words)
        if status < 0:
            return status
        first_failure = first_failure or status
    return first_failure


def build(calls: list[Call], words: list[str], ask_server: "AskServer | None") -> int:
    """Do the calls of the command `words`, and return its exit code. A bad setting is the only error of ours."""
    if any(name.startswith(_LOG_VARIABLES) for name in os.environ):
        raise Declined("the compiler logs its runs")
    _fill_standard_streams()
    signal(SIGCHLD, SIG_DFL)  # were it ignored, every command would seem to succeed
    clean_up_on(SIGINT, SIGTERM, SIGHUP)
    sources = [source for call in calls for source in ([path for path, _ in call.tuned] or [call.source])]
    settings = {source: load_settings(source, ask_server) for source in sources}
    status = _status_of(calls[0], settings) if len(calls) == 1 else _status_of_several(calls, words, settings)
    if status < 0:
        die_of(-status)
    if threading.active_count() == 1:  # nothing is left to clean up, and Python's own farewell would slow a cache hit
        os._exit(status)
    gc.freeze()  # the process is about to end, and need not look through its objects then
    return status
