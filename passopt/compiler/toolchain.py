"""Finding the user's clang, or the embedded one, and the LLVM library that goes with it."""

import importlib.util
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from passopt.compiler.caches import without_caches
from passopt.errors import ToolchainError
from passopt.supervision import run_supervised

ENGINES = ("auto", "libllvm", "llvmlite")
EMBEDDED_LIBRARY = "llvmlite"
EMBEDDED_MAJOR = 22  # of both llvmlite and ziglang, as pyproject.toml pins them
OLDEST_MAJOR = 19
_NEWEST_MAJOR_SOUGHT = 30
_PROBE_SECONDS = 60
_SYSTEM_LIBRARY_FOLDERS = (f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib")


@dataclass(frozen=True)
class Compiler:
    """A clang, and how to run it."""

    command: tuple[str, ...]  # the program, and any words that always follow it
    version: str
    identity: str  # all that --version prints
    last_flags: tuple[str, ...] = ()  # they go after the user's own

    @property
    def major(self) -> int:
        return int(self.version.partition(".")[0])

    @property
    def name(self) -> str:
        return " ".join((Path(self.command[0]).name, *(word for word in self.command[1:2] if word[0] != "-")))


@dataclass(frozen=True)
class Toolchain:
    """A compiler, and the LLVM library of its version that the workers load."""

    compiler: Compiler
    library: str  # the path of a libLLVM, or EMBEDDED_LIBRARY

    @property
    def engine(self) -> str:
        return "llvmlite" if self.library == EMBEDDED_LIBRARY else "libllvm"


@cache
def identify(*command: str) -> Compiler:
    """Return the clang that `command` runs. Raises ToolchainError if it runs none."""
    command = tuple(without_caches(list(command)))
    try:
        answer = run_supervised([*command, "--version"], None, _PROBE_SECONDS).stdout.decode(errors="replace")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"cannot run the compiler {command[0]}: {getattr(error, 'strerror', error)}") from error
    if not (found := re.search(r"clang version (\d+\.\d+\.\d+)", answer)):
        raise ToolchainError(f"{command[0]} is not clang, and passopt needs LLVM's IR")
    return Compiler(command, found[1], answer)


def mllvm_flags(options: Iterable[str]) -> tuple[str, ...]:
    """Return the compiler flags that hand each of `options` to LLVM."""
    return tuple(word for option in options for word in ("-mllvm", option))


@cache
def taken_by(compiler: Compiler, options: tuple[str, ...]) -> tuple[str, ...]:
    """Return those of `options` that `compiler` knows. It would fail on any other, which libLLVM ignores."""
    command = [*compiler.command, *mllvm_flags(options), "-E", "-xc", os.devnull]
    if not options or run_supervised(command, None, _PROBE_SECONDS).returncode == 0:
        return options
    return tuple(option for option in options if len(options) > 1 and taken_by(compiler, (option,)))


def zig_folder() -> Path:
    """Return the folder of the ziglang package, which holds the embedded compiler and its headers."""
    spec = importlib.util.find_spec("ziglang")
    if not (spec and spec.origin):
        raise ToolchainError("the embedded compiler is missing: pip install ziglang")
    return Path(spec.origin).parent


def embedded_compiler() -> Compiler:
    """Return `zig clang`, which is plain clang. `zig cc` would turn -Oz into -Os, among other things."""
    zig, machine = zig_folder(), platform.machine()
    plain = identify(str(zig / "zig"), "clang")
    headers = ["-isystem", str(zig / "lib/include")]
    if not Path("/usr/include/stdio.h").exists():  # the system has no C headers, so take the wheel's
        family = "x86" if machine == "x86_64" else machine
        for folder in (f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any"):
            headers += ["-idirafter", str(zig / "lib/libc/include" / folder)]
        headers.append("-D__GLIBC_MINOR__=31")
    return Compiler((*plain.command, f"--target={machine}-linux-gnu"), plain.version, plain.identity, tuple(headers))


def system_compilers() -> list[Compiler]:
    """Return the usable clangs on the PATH: plain `clang` first, then the newest."""
    names = ("clang", *(f"clang-{major}" for major in range(_NEWEST_MAJOR_SOUGHT, OLDEST_MAJOR - 1, -1)))
    found = (identify(path) for path in map(shutil.which, names) if path)
    return [compiler for compiler in found if compiler.major >= OLDEST_MAJOR]


def find_library(compiler: Compiler) -> str | None:
    """Return the path of the compiler's own libLLVM, or else of any of the same major version."""
    if chosen := os.environ.get("PASSOPT_LIBLLVM"):
        return chosen
    installed = re.findall(r"^InstalledDir: (.+)$", compiler.identity, re.MULTILINE)
    for folder in (*(Path(folder).parent / "lib" for folder in installed), *map(Path, _SYSTEM_LIBRARY_FOLDERS)):
        for pattern in (f"libLLVM.so.{compiler.major}.*", f"libLLVM-{compiler.major}.so*"):
            for path in sorted(folder.glob(pattern)):
                return str(path)
    return None


def toolchain_for(compiler: Compiler, engine: str = "auto", library: str | None = None) -> Toolchain:
    """Return `compiler` with a library of its version for `engine`. Raises ToolchainError if there is none."""
    major = compiler.major
    if major < OLDEST_MAJOR:
        raise ToolchainError(f"{compiler.name} is version {major}, and passopt needs clang {OLDEST_MAJOR} or newer")
    if engine != "llvmlite" and (library := library or find_library(compiler)):
        return Toolchain(compiler, library)
    if engine != "libllvm" and major == EMBEDDED_MAJOR:
        return Toolchain(compiler, EMBEDDED_LIBRARY)
    if engine == "llvmlite":
        raise ToolchainError(f"llvmlite is LLVM {EMBEDDED_MAJOR}, but {compiler.name} is LLVM {major}")
    raise ToolchainError(f"no libLLVM {major} for {compiler.name}: install libllvm{major}, or set PASSOPT_LIBLLVM")


def find_toolchain(cc: str | None = None, engine: str = "auto") -> Toolchain:
    """Return the toolchain of `cc`, or else of the first clang that has a libLLVM, or else the embedded one."""
    if engine not in ENGINES:
        raise ToolchainError(f"unknown engine {engine!r}: choose from {', '.join(ENGINES)}")
    if cc:
        return toolchain_for(identify(cc), engine)
    if engine != "llvmlite":
        for compiler in system_compilers():
            if library := find_library(compiler):
                return Toolchain(compiler, library)
    if engine == "libllvm":
        raise ToolchainError(f"no clang {OLDEST_MAJOR} or newer with a shared libLLVM is on the PATH: install clang-22")
    return Toolchain(embedded_compiler(), EMBEDDED_LIBRARY)
