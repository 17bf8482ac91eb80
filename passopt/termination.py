"""Ending on a signal as other tools do: clean up first, and then die of it."""

import _thread
import atexit
import os
import signal
import sys
from types import FrameType

_received: list[int] = []


def is_terminating() -> bool:
    """Return whether a signal has told this process to end."""
    return bool(_received)


def die_of(number: int) -> None:
    """End this process by the signal `number`, so that its parent sees that as the cause."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core of ours would replace the compiler's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def _unwind(number: int, frame: FrameType | None) -> None:
    modules = set()
    while frame:
        modules.add(frame.f_globals.get("__name__"))
        frame = frame.f_back
    if "tempfile" in modules:  # a scratch folder that is half made or half removed would stay, so come back in a moment
        _thread.start_new_thread(signal.pthread_kill, (_thread.get_ident(), number))
    elif not _received:  # a second signal must not cut the cleaning short
        _received.append(number)
        if "__main__" in modules:  # else Python is shutting down, and would print the exception
            sys.exit(128 + number)


def clean_up_on(*numbers: int) -> None:
    """Make these signals unwind the stack, and end the process once its threads are done. Ignored ones stay so."""
    atexit.register(lambda: die_of(_received[0]) if _received else None)
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _unwind)
