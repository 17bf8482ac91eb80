"""The launcher's way in. A call that passopt leaves alone, or fails at, ends here and becomes the compiler."""

import _signal as signal  # the public module makes enums, which is a twentieth of a passed-through call
import gc
import os

from passopt.compiler.caches import refuse_behind_a_cache, without_caches
from passopt.errors import InputError, ToolchainError
from passopt.launcher.calls import RECORD_VARIABLE, Declined, Exempt, read_calls
from passopt.launcher.passing import Passed

TYPE_CHECKING = False  # importing typing would slow every call of a build
if TYPE_CHECKING:
    from passopt.driver.shared_server import AskServer

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000  # imports make many objects and no garbage


def restore_environment() -> None:
    """Undo the LC_CTYPE that Python sets in the C locale, which would change the quotes in gcc's diagnostics."""
    if os.environ.get("LC_CTYPE") == "C.UTF-8":
        try:
            with open("/proc/self/environ", "rb") as file:
                _, was_set, rest = (b"\0" + file.read()).partition(b"\0LC_CTYPE=")
        except OSError:
            return
        del os.environ["LC_CTYPE"]
        if was_set:
            os.environb[b"LC_CTYPE"] = rest.partition(b"\0")[0]


def is_disabled() -> bool:
    return os.environ.get("PASSOPT_DISABLE", "0") not in ("", "0")


def become(words: list[str]) -> int:
    """Replace this process by the command `words`."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the compiler would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(words[0], words)
    except OSError as error:
        raise ToolchainError(f"cannot run the compiler {words[0]}: {error.strerror}") from error


def launch(words: list[str], ask_server: "AskServer | None" = None) -> int:
    """Do what the compiler command `words` does, with better output where that is safe. Returns its exit code."""
    restore_environment()
    if "-c" in words or any(word.startswith("@") for word in words):  # a cache keeps nothing but objects
        refuse_behind_a_cache()
    own = without_caches(words)
    if records := os.environ.get(RECORD_VARIABLE):
        from passopt.launcher.recording import record_call

        record_call(records, own)
    try:
        if is_disabled():
            raise Exempt("PASSOPT_DISABLE is set")
        calls = read_calls(own)
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        from passopt.launcher.building import build

        return build(calls, own, ask_server)
    except InputError:  # a bad setting, which the user must hear of
        raise
    except Declined as reason:
        passed = Passed(own, reason)
    except Exception as error:
        passed = Passed(own, Declined(f"an error in passopt ({type(error).__name__}: {error})"))
    if not passed.may_fail:
        return become(words)
    from passopt.launcher.building import run_strictly

    return run_strictly(passed, words)
