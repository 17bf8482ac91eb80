"""What became of one call, and the cache of whole results."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, msgpack
from msgspec.structs import replace

from passopt.cache import Cache, cache_key, code_identity
from passopt.cache_place import make_cache_folder
from passopt.errors import CompileFailure, PassoptError
from passopt.launcher.settings import CacheSettings, Config, PlanSettings

Stamp = tuple[int, int] | None


class Result(Struct, frozen=True):
    content: bytes = b""  # the object
    baseline_bytes: int = 0
    size: int = 0
    fallback: str | None = None  # why the compiler's output stands
    plan: str = ""  # as JSON
    functions: tuple[str, ...] = ()
    weak_symbols: tuple[str, ...] = ()  # of the baseline
    stale: bool = False
    repeatable: bool = False  # false where a kill, a failure or a time limit had a say
    library: str = ""
    library_stamp: Stamp = None
    stdout: bytes = b""
    stderr: bytes = b""
    terminal: str = ""  # that the diagnostics were laid out for
    dependency_file: str = ""
    dependencies: bytes = b""


class CompilerFailed(Exception):
    """The user's own command gave no output. `status` is its exit code, or minus the signal that killed it."""

    def __init__(self, status: int) -> None:
        self.status = status


def kept_after(error: Exception) -> Result:
    """No failure of ours fails a build."""
    if isinstance(error, CompileFailure):
        return Result(fallback=f"LLVM gave no result ({error.reason})")
    if isinstance(error, PassoptError):
        return Result(fallback=str(error))
    return Result(fallback=f"an error in passopt ({type(error).__name__}: {error})")


def stamp(path: str | bytes) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def open_cache(config: Config) -> Cache | None:
    """Tries and whole results share one store, and so one bound. A build goes on without it."""
    with suppress(PassoptError, OSError):
        if config.cache.megabytes:
            make_cache_folder(config.cache.folder)
            return Cache(Path(config.cache.folder, "results"), config.cache.megabytes << 20)
    return None


def _policy_files(policy: Path) -> list[bytes]:
    folders = (policy, policy / "best", policy / "policy", *sorted(policy.glob("members/*")))
    files = [file for folder in folders if folder.is_dir() for file in sorted(folder.iterdir())]
    return [file.read_bytes() for file in files if file.suffix in (".json", ".npz")]


def result_key(config: Config, *inputs: object) -> bytes:
    """Return the key of `inputs`, passopt itself, the policy, and every setting that might steer a search."""
    steering = replace(config, policy="", jobs=1, cache=CacheSettings(), plans=PlanSettings())
    policy = _policy_files(Path(config.policy)) if config.policy else None
    return cache_key("result", code_identity(), policy, repr(steering), inputs)


def recall(config: Config, key: bytes) -> Result | None:
    if not ((cache := open_cache(config)) and (stored := cache.get(key))):
        return None
    result = msgpack.decode(stored, type=Result)
    return result if stamp(result.library) == result.library_stamp else None


def remember(config: Config, key: bytes, result: Result) -> None:
    if result.repeatable and (cache := open_cache(config)):
        cache.put(key, msgpack.encode(result))
