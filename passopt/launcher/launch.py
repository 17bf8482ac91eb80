"""The launcher's way in. A call that passopt leaves alone ends here, and becomes the compiler."""

import gc
import os
import signal
import sys

from passopt.errors import ToolchainError
from passopt.launcher.calls import Call, Declined, read_calls
from passopt.launcher.counts import count

TYPE_CHECKING = False  # importing typing would slow every call of a build
if TYPE_CHECKING:
    from passopt.shared_server import AskServer

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000  # imports make many objects and no garbage


def _become(words: list[str]) -> int:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the compiler would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(words[0], words)
    except OSError as error:
        raise ToolchainError(f"cannot run the compiler {words[0]}: {error.strerror}") from error


def _build(calls: list[Call], ask_server: "AskServer | None") -> int:
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    from passopt.launcher.settings import load_settings

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that scratch folders are removed
    if calls[0].for_speed:
        from passopt.launcher.speed_plans import build_for_speed

        return max(list(map(build_for_speed, calls)))
    if not calls[0].source:
        from passopt.launcher.lto import link

        return link(calls[0], load_settings("", ask_server))
    from passopt.launcher.compilation import compile_source

    settings = [load_settings(call.source, ask_server) for call in calls]
    return max(list(map(compile_source, calls, settings)))


def launch(words: list[str], ask_server: "AskServer | None" = None) -> int:
    """Do what the compiler command `words` does, with better output where that is safe. Returns its exit code."""
    try:
        if os.environ.get("PASSOPT_DISABLE", "0") not in ("", "0"):
            raise Declined("PASSOPT_DISABLE is set")
        status = _build(read_calls(words), ask_server)
        gc.freeze()  # the process is about to end, and need not look through them then either
        return status
    except Declined as reason:
        count(("passed", str(reason), 0, 0))
    return _become(words)
