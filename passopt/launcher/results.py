"""What became of one call, how it is handed to the user, and how it is found in the cache with no baseline."""

import os
from pathlib import Path

from msgspec import Struct, msgpack
from msgspec.structs import replace

from passopt.cache import cache_key, code_identity
from passopt.driver.policies import policy_files
from passopt.driver.settings import BuildConfig, CacheSettings, PlanSettings
from passopt.errors import CompileFailure, PassoptError
from passopt.launcher.calls import Call, Declined
from passopt.storage import Stamp, stamp, write_atomically


class CallResult(Struct, frozen=True):
    """All that a call wrote and printed, and the figures that `passopt stats` counts."""

    content: bytes = b""  # the object
    baseline_bytes: int = 0
    size: int = 0
    fallback: str | None = None  # why the compiler's output stands
    detail: str = ""  # the rest of that reason, which names symbols and so is not counted
    unable: bool = False  # passopt could not work on the call, which is not the same as finding nothing smaller
    mendable: bool = False  # the cause is the user's own policy or plan
    plan: str = ""  # as JSON
    functions: tuple[str, ...] = ()
    weak_symbols: tuple[str, ...] = ()  # of the baseline
    stale: bool = False
    missing: bool = False  # there is no plan to replay
    code: str = ""  # a digest of the baseline's machine code
    report: bytes = b""  # the figures of each function, for `passopt stats --report`
    repeatable: bool = False  # false where a kill, a failure or a time limit had a say
    library: str = ""
    library_stamp: Stamp = None
    stdout: bytes = b""
    stderr: bytes = b""
    terminal: str = ""  # that the diagnostics were laid out for
    dependency_file: str = ""
    dependencies: bytes = b""
    side_files: dict[bytes, bytes] = {}  # those that describe `content`, by path

    @property
    def reason(self) -> str | None:
        """The exact reason why the compiler's output stands."""
        return f"{self.fallback}: {self.detail}" if self.detail else self.fallback


class StrictFailure(Exception):
    """Strict mode does not allow the call's result. The message says why."""


class LinkFails(PassoptError):
    """The link fails for a cause that is not its size, which the linker itself will name."""


class NotForSize(PassoptError):
    """A link turns out to hold no code that was compiled for size."""


class NotForSpeed(PassoptError):
    """A link that has a speed plan turns out to hold only code that was compiled for size."""


class CompilerFailed(Exception):
    """The user's own command gave no output. `status` is its exit code, or minus the signal that killed it."""

    def __init__(self, status: int, fallback: str | None = None) -> None:
        self.status, self.fallback = status, fallback  # why a link got no code of ours, which might have fitted


def kept_after(error: Exception) -> CallResult:
    """Return the result that keeps the compiler's output after `error`, since no failure of ours fails a build."""
    if isinstance(error, CompileFailure):
        return CallResult(fallback=f"LLVM gave no result ({error.reason})", detail=str(error), unable=True)
    if isinstance(error, PassoptError):
        return CallResult(fallback=str(error), unable=not isinstance(error, NotForSize))
    return CallResult(fallback=f"an error in passopt ({type(error).__name__}: {error})", unable=True)


def result_key(config: BuildConfig, *inputs: object) -> bytes:
    """Return the key of `inputs`, passopt itself, the policy, and every setting that might steer a search."""
    steering = replace(config, policy="", jobs=1, strict=False, cache=CacheSettings(), plans=PlanSettings())
    return cache_key("result", code_identity(), policy_files(config.policy), repr(steering), inputs)


def recall(config: BuildConfig, key: bytes) -> CallResult | None:
    """Return the result stored under `key`, unless the LLVM library that made it has changed."""
    if not ((cache := config.cache.open()) and (stored := cache.get(key))):
        return None
    result = msgpack.decode(stored, type=CallResult)
    return result if stamp(result.library) == result.library_stamp else None


def remember(config: BuildConfig, key: bytes, result: CallResult) -> None:
    if result.repeatable and (cache := config.cache.open()):
        cache.put(key, msgpack.encode(result))


def terminal() -> str:
    """Return all that decides how the compiler lays out and colours its diagnostics."""
    return repr([os.environ.get(name) for name in ("TERM", "NO_COLOR", "COLUMNS")]) if os.isatty(2) else ""


def check_writable(call: Call) -> None:
    """Raise Declined unless the output can simply be replaced. What else happens is for the compiler to say."""
    locked = os.path.exists(call.output) and not os.access(call.output, os.W_OK)
    if locked or not os.access(os.path.dirname(call.output) or ".", os.W_OK | os.X_OK):
        raise Declined("the output cannot be replaced")


def show(stdout: bytes, stderr: bytes) -> None:
    """Print what the compiler printed. Nothing stays in a buffer, where it could change the exit code later."""
    for descriptor, text in ((1, stdout), (2, stderr)):
        while text:
            text = text[os.write(descriptor, text) :]


def write_side_files(result: CallResult) -> None:
    for path, content in result.side_files.items():
        rewrite(os.fsdecode(path), content)


def rewrite(path: str, content: bytes) -> None:
    """Replace a side file. The compiler writes those through a symbolic link."""
    write_atomically(Path(os.path.realpath(path)), content)
