"""passopt.toml and the environment variables, which win over it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from passopt.cache import Cache
from passopt.cache_place import home_folder, make_cache_folder
from passopt.driver.policies import POLICY_WORDS
from passopt.errors import InputError, PassoptError, warn
from passopt.storage import read_toml

if TYPE_CHECKING:
    from passopt.driver.shared_server import AskServer

FILE_NAME = "passopt.toml"
TRUST_VARIABLE = "PASSOPT_SAFE_DIRECTORIES"

_VARIABLES = {
    "PASSOPT_EFFORT": ("effort",),
    "PASSOPT_BUDGET": ("budget",),
    "PASSOPT_POLICY": ("policy",),
    "PASSOPT_SERVER": ("server",),
    "PASSOPT_LIBLLVM": ("libllvm",),
    "PASSOPT_KEEP_SPEED": ("keep_speed",),
    "PASSOPT_STRICT": ("strict",),
    "PASSOPT_CACHE_DIR": ("cache", "folder"),
    "PASSOPT_PLANS": ("plans", "mode"),
    "PASSOPT_PLANS_DIR": ("plans", "folder"),
}
_CHOICES = {"effort": "fast, default or max", "plans.mode": "off, record or replay"}


class _Table(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class CacheSettings(_Table, frozen=True):
    folder: str = ""
    megabytes: Annotated[int, Meta(ge=0)] = 2048  # 0 turns the cache off

    def open(self) -> Cache | None:
        """Return the one store of tries and whole results, or None if it is off or cannot be used."""
        with suppress(PassoptError, OSError):
            if self.megabytes:
                make_cache_folder(self.folder)
                return Cache(Path(self.folder, "results"), self.megabytes << 20)
        return None


class PlanSettings(_Table, frozen=True):
    folder: str = "passopt-plans"
    mode: Literal["off", "record", "replay"] = "off"


class Exclusions(_Table, frozen=True):
    files: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()


class BuildConfig(_Table, frozen=True):
    """The keys that passopt.toml may hold."""

    version: Literal[1] = 1
    effort: Literal["fast", "default", "max"] = "default"
    budget: Annotated[int, Meta(ge=1, le=100_000)] | None = None  # tries for each function, in place of effort
    policy: str = ""
    server: str = ""  # the address of a `passopt serve` that searches in our place
    libllvm: str = ""
    frame_growth: Annotated[int, Meta(ge=0)] | None = None
    unchecked: bool = False  # allow passes from outside the catalogue
    no_secrets: bool = False  # the code holds none, so it may gain branches and lose wipes
    keep_speed: bool | None = None  # take only the savings that should cost no time. Unless it is set, -Os does
    strict: bool = False  # fail a call for size that passopt cannot work on, and a stale or missing plan
    jobs: Annotated[int, Meta(ge=1, le=1024)] | None = None  # workers: one for a compile, the free cores for a link
    cache: CacheSettings = CacheSettings()
    plans: PlanSettings = PlanSettings()
    exclude: Exclusions = Exclusions()


class Settings(Struct, frozen=True):
    """All the settings that hold for one source, or for a link."""

    config: BuildConfig  # its paths are absolute
    root: Path  # plans are named relative to it
    source_excluded: bool
    ask_server: "AskServer | None" = None
    exclusions: tuple[tuple[Path, Exclusions], ...] = ()  # of each passopt.toml that holds

    def warn_of_idle_patterns(self, source: str) -> None:
        """Warn of each pattern that excludes nothing. This may read many folders, so a cache hit skips it."""
        from passopt.plans.exclusions import can_name_a_function, idle_file_patterns

        for file, exclusions in self.exclusions:
            idle = [pattern for pattern in exclusions.functions if not can_name_a_function(pattern)]
            # A bare name may be meant for sources that lie elsewhere.
            if exclusions.files and Path(os.path.realpath(source)).is_relative_to(file.parent):
                idle += idle_file_patterns(exclusions.files, file.parent)
            for pattern in idle:
                warn(f"{file}: the exclusion {pattern[:200]!r} matches nothing")


def _checked(document: dict[str, Any], origin: str, strict: bool) -> BuildConfig:
    for table, key in ((document, "effort"), (document.get("plans"), "mode")):
        if isinstance(table, dict) and isinstance(table.get(key), str):
            table[key] = table[key].lower()
    try:
        return msgspec.convert(document, BuildConfig, strict=strict)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        key = place.rstrip("`")
        if "unknown field" in problem:
            raise InputError(f"{origin}: unknown key {key}{'.' * bool(key)}{problem.split('`')[1]}") from error
        choices = "true or false" if problem.startswith("Expected `bool") else _CHOICES.get(key)
        expected = f"choose {choices}" if choices else problem[0].lower() + problem[1:]
        raise InputError(f"{origin}: bad value for {key}: {expected.replace('`', '')}") from error


def _anchored(config: BuildConfig, folder: Path) -> BuildConfig:
    def absolute(path: str) -> str:
        return path and str(folder / os.path.expanduser(path))

    return replace(
        config,
        policy=config.policy if config.policy in POLICY_WORDS else absolute(config.policy),
        libllvm=absolute(config.libllvm),
        cache=replace(config.cache, folder=absolute(config.cache.folder) or home_folder()),
        plans=replace(config.plans, folder=absolute(config.plans.folder or ".")),
    )


def _with_environment(config: BuildConfig) -> BuildConfig:
    for variable, (*tables, key) in _VARIABLES.items():
        if value := os.environ.get(variable, "").strip():
            document = msgspec.to_builtins(config)
            is_word = key in ("effort", "budget", "mode", "server", "keep_speed", "strict")
            value = value if is_word or (key == "policy" and value in POLICY_WORDS) else os.path.abspath(value)
            (document[tables[0]] if tables else document)[key] = value
            config = _checked(document | ({"budget": None} if key == "effort" else {}), variable, strict=False)
    return config


def _is_trusted(file: Path) -> bool:
    """Return whether the file is the user's or root's, or lies in a folder that the user has named as safe."""
    safe = os.environ.get(TRUST_VARIABLE, "").split(os.pathsep)
    if "*" in safe or os.path.realpath(file.parent) in map(os.path.realpath, filter(os.path.isabs, safe)):
        return True
    user = str(os.geteuid() or os.environ.get("SUDO_UID"))
    return {str(file.stat().st_uid), str(file.lstat().st_uid)} <= {"0", user}


def _files_above(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each file and whether it is trusted, up to the first that is: another user's cannot hide that one."""
    for file in filter(os.path.isfile, (above / FILE_NAME for above in (folder, *folder.parents))):
        yield file, (trusted := _is_trusted(file))
        if trusted:
            return


def _files_for(paths: list[Path]) -> dict[Path, bool]:
    """Return whether each file above the working directory, and then above `paths`, is trusted."""
    folders = dict.fromkeys((Path.cwd(), *(path.parent for path in paths)))
    return dict(found for folder in folders for found in _files_above(folder))


def _exclusions_in(file: Path) -> Exclusions:
    return _checked({"exclude": read_toml(file).get("exclude", {})}, str(file), strict=True).exclude


def _strangers_exclusions(file: Path) -> Exclusions:
    """Return all that another user's file may say. It cannot fail the build, so if it is broken it excludes all."""
    advice = f"To trust it, set {TRUST_VARIABLE}={file.parent}"
    with suppress(InputError):
        exclusions = _exclusions_in(file)
        warn(f"{file} belongs to another user, so only its exclusions hold. {advice}")
        return exclusions
    warn(f"{file} belongs to another user and cannot be read, so every file is excluded. {advice}")
    return Exclusions(files=("*",))


def _spellings_of_path(source: str) -> list[Path]:
    """Return the absolute path of `source` with its links resolved, and then as it is written."""
    paths = [os.path.realpath(source), os.path.abspath(source)] if source else []
    with suppress(KeyError, OSError):  # the shell remembers the links by which the working directory was reached
        if os.path.samefile(through_shell := os.path.abspath(os.path.join(os.environ["PWD"], source)), source):
            paths.append(through_shell)
    return list(map(Path, dict.fromkeys(paths)))


def _excludes(exclusions: Exclusions, folder: Path, paths: list[Path]) -> bool:
    if not exclusions.files:
        return False
    from passopt.plans.exclusions import FilePatterns  # a cached rebuild with no exclusions does without

    return any(map(FilePatterns(exclusions.files, folder), paths))


def load_settings(source: str = "", ask_server: "AskServer | None" = None) -> Settings:
    """Read the nearest trusted file above the working directory, or else above `source`.

    The exclusions of every file that is found hold, whoever owns it.
    """
    files = _files_for(paths := _spellings_of_path(source))
    own = {file: _checked(read_toml(file), str(file), strict=True) for file, trusted in files.items() if trusted}
    exclusions = {file: own[file].exclude if file in own else _strangers_exclusions(file) for file in files}
    root, config = next(((file.parent, config) for file, config in own.items()), (Path.cwd(), BuildConfig()))
    exclude = Exclusions(
        files=tuple(pattern for each in exclusions.values() for pattern in each.files),
        functions=tuple(pattern for each in exclusions.values() for pattern in each.functions),
    )
    config = _with_environment(_anchored(replace(config, exclude=exclude), root))
    return Settings(
        config,
        root if own else Path(config.plans.folder).parent,
        any(_excludes(each, file.parent, paths) for file, each in exclusions.items()),
        ask_server,
        tuple(exclusions.items()),
    )


def users_exclusions(sources: Iterable[Path]) -> tuple[tuple[str, ...], frozenset[Path]]:
    """Return the function patterns of every passopt.toml that holds for `sources`, and the sources that are excluded.

    It reads no other setting. Raises InputError if a file's exclusions cannot be read.
    """
    read: dict[Path, Exclusions] = {}
    excluded = set()
    for source in sources:
        for file, trusted in _files_for(paths := _spellings_of_path(str(source))).items():
            if file not in read:
                read[file] = _exclusions_in(file) if trusted else _strangers_exclusions(file)
            if _excludes(read[file], file.parent, paths):
                excluded.add(source)
    return tuple(pattern for each in read.values() for pattern in each.functions), frozenset(excluded)


def users_cache(source: str = "") -> Cache | None:
    """Return the cache that `passopt cc` would use for `source`. It reads no other setting, and never fails."""
    try:
        file = next((file for file, trusted in _files_for(_spellings_of_path(source)).items() if trusted), None)
        config = (
            _checked({"cache": read_toml(file).get("cache", {})}, str(file), strict=True) if file else BuildConfig()
        )
        cache = _anchored(config, file.parent if file else Path()).cache
    except (InputError, OSError) as error:
        warn(f"working without the cache: {error}")
        return None
    return replace(
        cache, folder=os.path.abspath(os.environ.get("PASSOPT_CACHE_DIR", "").strip() or cache.folder)
    ).open()
