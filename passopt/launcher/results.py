"""What became of one call, and the cache of whole results."""

import os
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from msgspec import Struct, msgpack

import passopt
from passopt.cache import Cache, cache_key
from passopt.errors import CompileFailure, PassoptError
from passopt.launcher.settings import Config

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
    repeatable: bool = False  # false where a crash or a time limit had a say
    library: str = ""
    library_stamp: Stamp = None
    stdout: bytes = b""
    stderr: bytes = b""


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
    with suppress(PassoptError):
        if config.cache.megabytes:
            return Cache(Path(config.cache.folder, "cache.sqlite"), config.cache.megabytes << 20)
    return None


def result_key(config: Config, *inputs: object) -> bytes:
    """Of `inputs`, the settings that steer the search, the policy, and passopt itself."""
    package = Path(passopt.__file__).parent
    policy = Path(config.policy) if config.policy else package / "policies/size"
    folders: tuple[Path, ...] = (
        package,
        package / "engines",
        package / "launcher",
        policy,
        policy / "best",
        policy / "policy",
    )
    folders += (*sorted(policy.glob("members/*")),)  # of a portfolio
    files = [file for folder in folders if folder.is_dir() for file in sorted(folder.iterdir())]
    contents = [file.read_bytes() for file in files if file.suffix in (".py", ".json", ".npz")]
    steering = (config.budget or config.effort, config.frame_growth, config.unchecked, config.exclude.functions)
    return cache_key("result", contents, steering, config.libllvm, config.server, inputs)


def recall(config: Config, key: bytes) -> Result | None:
    if not (cache := open_cache(config)):
        return None
    with closing(cache), suppress(msgspec.DecodeError):
        result = msgpack.decode(cache.get(key) or b"", type=Result)
        if stamp(result.library) == result.library_stamp:
            return result
    return None


def remember(config: Config, key: bytes, result: Result) -> None:
    if result.repeatable and (cache := open_cache(config)):
        with closing(cache):
            cache.put(key, msgpack.encode(result))
