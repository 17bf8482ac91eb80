"""ccache and sccache beside passopt. A launcher loads this for every call, so it imports next to nothing.

Neither knows what else decides passopt's object, nor the reports that it asks of clang. So passopt runs the compiler
itself for the calls that it works on, and refuses to run behind one of them.
"""

import os

from passopt.errors import InputError

_CACHES = ("ccache", "sccache")


def _cache_at(path: str) -> str | None:
    """Return the name of the cache that `path` is, or links to."""
    name = os.path.basename(os.path.realpath(path)).removesuffix(" (deleted)")
    return name if name in _CACHES else None


def _programs_named(name: str) -> list[str]:
    paths = (os.path.join(folder, name) for folder in os.environ.get("PATH", "").split(os.pathsep))
    return [path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)]


def without_caches(words: list[str]) -> list[str]:
    """Return a command with the compiler itself in the place of a cache, be that a word before it or a link."""
    while os.path.basename(words[0]) in _CACHES and words[1:] and not words[1].startswith("-"):
        words = words[1:]
    found = _programs_named(name := os.path.basename(words[0]))
    if name not in _CACHES and any(map(_cache_at, found[:1] if name == words[0] else words[:1])):
        return [next((path for path in found if not _cache_at(path)), words[0]), *words[1:]]
    return words


def refuse_behind_a_cache() -> None:
    """Raise InputError if ccache or sccache has started this process, directly or through a script."""
    process = os.getppid()
    while process:
        try:
            cache = _cache_at(os.readlink(f"/proc/{process}/exe"))
            with open(f"/proc/{process}/stat", "rb") as status:
                process = int(status.read().rpartition(b")")[2].split()[1])
        except OSError:  # it is another user's, so no cache of this build's
            return
        if cache:
            raise InputError(
                f"{cache} in front of passopt would serve stale objects: put passopt first, "
                f'as in CC="passopt cc {cache} clang" or the CMake launcher "passopt;cc;{cache}"'
            )
