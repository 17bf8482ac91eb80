"""passopt.toml and the environment variables, which win over it."""

import os
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from passopt.cache_place import home_folder
from passopt.errors import InputError
from passopt.storage import read_toml

if TYPE_CHECKING:
    from passopt.shared_server import AskServer

FILE_NAME = "passopt.toml"

_VARIABLES = {
    "PASSOPT_EFFORT": ("effort",),
    "PASSOPT_BUDGET": ("budget",),
    "PASSOPT_POLICY": ("policy",),
    "PASSOPT_SERVER": ("server",),
    "PASSOPT_LIBLLVM": ("libllvm",),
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


class PlanSettings(_Table, frozen=True):
    folder: str = "passopt-plans"
    mode: Literal["off", "record", "replay"] = "off"


class Exclusions(_Table, frozen=True):
    files: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()


class Config(_Table, frozen=True):
    """What passopt.toml may hold."""

    version: Literal[1] = 1
    effort: Literal["fast", "default", "max"] = "default"
    budget: Annotated[int, Meta(ge=1, le=100_000)] | None = None  # tries for each function, in place of effort
    policy: str = ""
    server: str = ""  # the address of a `passopt serve` that searches in our place
    libllvm: str = ""
    frame_growth: Annotated[int, Meta(ge=0)] | None = None
    unchecked: bool = False  # allow passes from outside the catalogue
    jobs: Annotated[int, Meta(ge=1, le=1024)] = 1  # workers for each call: the build system fills the other cores
    cache: CacheSettings = CacheSettings()
    plans: PlanSettings = PlanSettings()
    exclude: Exclusions = Exclusions()


class Settings(Struct, frozen=True):
    config: Config  # its paths are absolute
    root: Path  # plans are named relative to it
    source_excluded: bool
    ask_server: "AskServer | None" = None

    def function_filter(self) -> Callable[[str], bool] | None:
        """Whether a symbol is excluded, by its own name or by its C++ name with or without the signature."""
        if not (patterns := self.config.exclude.functions):
            return None
        from passopt.demangle import demangle

        def excluded(symbol: str) -> bool:
            readable = demangle(symbol).replace("(anonymous namespace)::", "")
            forms = ("{}", "{}(*", "{}<*", "* {}<*", "{}[[]abi:*")  # only templates show their return type
            return any(
                pattern in (symbol, readable)
                or fnmatchcase(symbol, pattern)
                or any(fnmatchcase(readable, form.format(pattern)) for form in forms)
                for pattern in patterns
            )

        return excluded


def _checked(document: dict[str, Any], origin: str, strict: bool) -> Config:
    for table, key in ((document, "effort"), (document.get("plans"), "mode")):
        if isinstance(table, dict) and isinstance(table.get(key), str):
            table[key] = table[key].lower()
    try:
        return msgspec.convert(document, Config, strict=strict)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        key = place.rstrip("`")
        if "unknown field" in problem:
            raise InputError(f"{origin}: unknown key {key}{'.' * bool(key)}{problem.split('`')[1]}") from error
        expected = f"choose {_CHOICES[key]}" if key in _CHOICES else problem[0].lower() + problem[1:]
        raise InputError(f"{origin}: bad value for {key}: {expected.replace('`', '')}") from error


def _anchored(config: Config, folder: Path) -> Config:
    def absolute(path: str) -> str:
        return path and str(folder / os.path.expanduser(path))

    return replace(
        config,
        policy=absolute(config.policy),
        libllvm=absolute(config.libllvm),
        cache=replace(config.cache, folder=absolute(config.cache.folder) or home_folder()),
        plans=replace(config.plans, folder=absolute(config.plans.folder or ".")),
    )


def _with_environment(config: Config) -> Config:
    for variable, (*tables, key) in _VARIABLES.items():
        if value := os.environ.get(variable, "").strip():
            document = msgspec.to_builtins(config)
            value = value if key in ("effort", "budget", "mode", "server") else os.path.abspath(value)
            (document[tables[0]] if tables else document)[key] = value
            config = _checked(document | ({"budget": None} if key == "effort" else {}), variable, strict=False)
    return config


def _files_above(*folders: Path) -> Iterator[Path]:
    for folder in folders:
        candidates = (above / FILE_NAME for above in (folder, *folder.parents))
        if found := next(filter(os.path.isfile, candidates), None):
            yield found


def _matches(source: Path, folder: Path, pattern: str) -> bool:
    """A pattern names a file or a folder, from `folder` down or, without a slash, at any depth."""
    pattern = pattern.replace("\\", "/").removeprefix("./").rstrip("/")
    relative = Path(os.path.relpath(source, folder))
    return any(fnmatchcase(str(name), pattern) for name in (relative, *relative.parents[:-1], *relative.parts, source))


def load_settings(source: str = "", ask_server: "AskServer | None" = None) -> Settings:
    """From the nearest file above the working directory, else above the source. The exclusions of both hold."""
    here, path = Path.cwd(), Path(os.path.realpath(source))
    files = dict.fromkeys(_files_above(here, *([path.parent] if source else [])))
    found = [(file.parent, _checked(read_toml(file), str(file), strict=True)) for file in files]
    root, config = found[0] if found else (here, Config())
    functions = tuple(pattern for _, each in found for pattern in each.exclude.functions)
    config = _with_environment(_anchored(replace(config, exclude=replace(config.exclude, functions=functions)), root))
    return Settings(
        config,
        root if found else Path(config.plans.folder).parent,
        any(_matches(path, folder, pattern) for folder, each in found for pattern in each.exclude.files),
        ask_server,
    )
