"""`passopt cargo`: it becomes the user's cargo command, with passopt in front of rustc."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from glob import escape
from itertools import pairwise
from pathlib import Path
from typing import Any

from msgspec import Struct, json

from passopt.cache import cache_key
from passopt.driver.settings import Exclusions, Settings, load_settings
from passopt.errors import InputError, ToolchainError
from passopt.launcher.cargo import freshness
from passopt.launcher.cargo.wrapper import FOLDER_VARIABLE, LIBRARIES_VARIABLE, USERS_WRAPPER_VARIABLE
from passopt.launcher.launch import become, is_disabled, restore_environment
from passopt.launcher.plans import BISECT_VARIABLE
from passopt.launcher.results import result_key

_GLOBAL_WITH_VALUE = ("--config", "--color", "--explain", "-Z", "-C")
_USUAL_PROFILES = dict.fromkeys(("build", "b", "run", "r", "test", "t", "rustc"), "dev") | dict.fromkeys(
    ("bench", "install"), "release"
)
_PROFILE_FOLDERS = {"dev": "debug", "test": "debug", "bench": "release"}
_MORE_TARGETS = re.compile(r"--(test|bench|example|all-targets)")
_MOST_ALIASES = 20


class _Target(Struct):
    name: str
    kind: list[str]
    src_path: str


class _Package(Struct):
    targets: list[_Target]


class _Workspace(Struct):
    """The part of what `cargo metadata` prints that passopt reads."""

    packages: list[_Package] = []
    target_directory: str = ""
    build_directory: str = ""


@dataclass(frozen=True)
class CargoLine:
    """cargo's arguments, less those for the program that it runs."""

    words: tuple[str, ...]

    @classmethod
    def of(cls, words: Sequence[str]) -> "CargoLine":
        return cls(tuple(words[: words.index("--")] if "--" in words else words))

    def values(self, option: str) -> list[str]:
        joined = (word.removeprefix(f"{option}=") for word in self.words if word.startswith(f"{option}="))
        return [*joined, *(value for word, value in pairwise(self.words) if word == option)]

    @property
    def subcommand(self) -> str:
        words = (word for before, word in pairwise(("", *self.words)) if before not in _GLOBAL_WITH_VALUE)
        return next((word for word in words if not word.startswith(("-", "+"))), "")

    @property
    def is_plugin(self) -> bool:
        """Whether the subcommand is another program, which may have cargo build anything."""
        return self.subcommand not in ("fmt", "clippy") and bool(shutil.which(f"cargo-{self.subcommand}"))

    @property
    def profiles(self) -> set[str]:
        """The profiles that it may build. A word that looks like an option may be meant for the program."""
        named = self.values("--profile")
        named += ["release"] * any(re.fullmatch(r"--release|-[qv]*r.*", word) for word in self.words)
        named += ["dev"] * ("--debug" in self.words)
        if self.subcommand in _USUAL_PROFILES and (not named or self.subcommand in ("run", "r")):
            named.append(_USUAL_PROFILES[self.subcommand])
        return set(named or ("dev", "release") * self.is_plugin)

    @property
    def programs(self) -> list[str]:
        """The programs that it may build, as patterns for the names of cargo's records."""
        others = self.subcommand in ("test", "t", "bench") or any(map(_MORE_TARGETS.match, self.words))
        return ["bin-*", *("example-*", "test-*") * (others or self.is_plugin)]

    def ask(self, *words: str, **variables: str) -> subprocess.CompletedProcess[bytes]:
        """Run another command of the same cargo, under the same configuration."""
        toolchain = [word for word in self.words[:1] if word.startswith("+")]
        options = [each for option in ("--config", "-Z") for value in self.values(option) for each in (option, value)]
        options += [word for word in self.words if word.startswith("-Z") and word != "-Z"]
        command = ["cargo", *toolchain, *options, *words]
        return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=os.environ | variables)


def _configured(line: CargoLine, key: str) -> tuple[Any, str]:
    """Return a value of cargo's configuration, or None, and the file that has it. Only cargo knows all the places."""
    plainly = {"CARGO_TERM_COLOR": "never", "RUST_LIB_BACKTRACE": "0"}  # its error becomes a line of ours
    done = line.ask("-Zunstable-options", "config", "get", "--show-origin", key, RUSTC_BOOTSTRAP="1", **plainly)
    if done.returncode:
        if b"is not set" in done.stderr:
            return None, ""
        said = " ".join(os.fsdecode(done.stderr).split())
        raise InputError(f"cargo cannot read its configuration: {said.removeprefix('error: ')}")
    value: Any = tomllib.loads(text := done.stdout.decode())
    for part in key.split("."):
        value = value[part]
    return value, "".join(re.findall(r"""["'] # (/.*)""", text)[:1])


def _without_aliases(line: CargoLine) -> CargoLine:
    for _ in range(_MOST_ALIASES):
        name = line.subcommand
        if (name in _USUAL_PROFILES and name[1:]) or not re.fullmatch(r"[\w-]+", name):
            break
        if not (meaning := _configured(line, f"alias.{name}")[0]):
            break
        at, words = line.words.index(name), meaning.split() if isinstance(meaning, str) else meaning
        line = CargoLine.of((*line.words[:at], *words, *line.words[at + 1 :]))
    return line


def _users_wrapper(line: CargoLine) -> str:
    """Return the program that the user has put in front of rustc, or nothing."""
    if freshness.SETTINGS in os.environ and os.path.basename(os.environ.get("RUSTC_WRAPPER", "")) == "passopt":
        return os.environ.get(USERS_WRAPPER_VARIABLE, "")  # this command runs inside another
    program, file = os.environ.get("RUSTC_WRAPPER"), ""
    if program is None:
        program, file = _configured(line, "build.rustc-wrapper")
    if "/" not in (program := program or ""):
        return program
    return str((Path(file).parent.parent if file else Path.cwd()) / program)


def _workspace(line: CargoLine) -> _Workspace:
    """Return the command's workspace. It has none when it installs from a registry, or is about to fail."""
    manifests = [*line.values("--manifest-path"), *(f"{folder}/Cargo.toml" for folder in line.values("--path"))]
    named = [f"--manifest-path={path}" for path in manifests[:1]]
    done = line.ask("metadata", "--no-deps", "--offline", "--format-version=1", *named)
    return _Workspace() if done.returncode else json.decode(done.stdout, type=_Workspace)


def _identity(settings: Settings) -> object:
    """Return all of `settings` that decides a program, or what a build says and records."""
    config = settings.config
    replayed = sorted(Path(config.plans.folder).glob("*.link.*")) if config.plans.mode == "replay" else []
    return result_key(config), config.strict, config.plans, [(path.name, path.read_bytes()) for path in replayed]


def _own_program() -> str:
    places = (sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user"), os.environ.get("PATH", ""))
    started = sys.argv[0] if os.path.basename(sys.argv[0]) == "passopt" else None
    if not (found := started or shutil.which("passopt", path=os.pathsep.join(places))):
        raise ToolchainError("cargo needs the passopt command, which is not on the PATH")
    return os.path.abspath(found)


def _prepare(line: CargoLine) -> None:
    """Set the variables for cargo and the wrapper, and see to it that cargo calls the wrapper for every program."""
    workspace = _workspace(line)
    targets = [target for package in workspace.packages for target in package.targets]
    sources = {os.path.dirname(target.src_path): target.src_path for target in targets}
    settings = [load_settings(source) for source in sources.values() or [""]]
    identities = [_identity(each) for each in {each.config: each for each in settings}.values()]
    bisecting = os.urandom(8) if BISECT_VARIABLE in os.environ else b""  # each of its builds has other plans
    if cache := os.environ.get("PASSOPT_CACHE_DIR"):  # cargo runs the wrapper in other folders
        os.environ["PASSOPT_CACHE_DIR"] = os.path.abspath(cache)
    os.environ.pop(freshness.LINE_TABLES, None)
    os.environ[USERS_WRAPPER_VARIABLE] = _users_wrapper(line)
    os.environ.update({"RUSTC_WRAPPER": _own_program(), FOLDER_VARIABLE: os.getcwd()})
    os.environ[freshness.SETTINGS] = cache_key(ascii(identities), bisecting).hex()
    libraries = {each.name for each in targets if any(kind.endswith("lib") for kind in each.kind)}
    os.environ[LIBRARIES_VARIABLE] = " ".join(libraries)
    crates = [*line.programs, *(f"lib-{name}" for name in libraries)]
    if any(each.config.exclude != Exclusions() for each in settings):
        os.environ[freshness.LINE_TABLES] = "1"
        crates.append("lib-*")
    given = line.values("--target-dir")
    elsewhere = [workspace.build_directory] * (workspace.build_directory != workspace.target_directory)
    usual = [workspace.target_directory or os.environ.get("CARGO_TARGET_DIR", "")]
    folders = [Path(folder) for folder in (*(given or usual), *elsewhere) if folder]
    for profile in line.profiles:
        freshness.forget_plain_builds(folders, escape(_PROFILE_FOLDERS.get(profile, profile)), crates)


def run_cargo(words: list[str]) -> int:
    """Become `cargo` with these arguments. A bad setting is the only error of ours."""
    restore_environment()
    if not shutil.which("cargo"):
        raise ToolchainError("cargo is not on the PATH")
    if not is_disabled():
        _prepare(_without_aliases(CargoLine.of(words)))
    return become(["cargo", *words])
