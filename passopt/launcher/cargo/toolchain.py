"""A Rust toolchain's LLVM, and that library as rustc's code generator."""

import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from msgspec import json

from passopt.compiler.expansion import Expansion
from passopt.compiler.invocation import run_program
from passopt.compiler.toolchain import Compiler, find_library, mllvm_flags
from passopt.engines import llc
from passopt.engines.survey import FunctionSummary, ModuleHeader
from passopt.errors import CompileFailure, ToolchainError
from passopt.objects.object_file import ObjectFile, read_object

OLDEST_LLVM = 22  # an older one cannot save the order of each value's uses, so its code cannot be made again

_ALWAYS = (
    *("-function-sections", "-data-sections", "-trap-unreachable", "-no-trap-after-noreturn"),
    *("-debugger-tune=gdb", "-generate-arange-section"),
)


@dataclass(frozen=True)
class RustToolchain:
    """A rustc, and the libLLVM that it runs on."""

    version: str
    llvm_version: str
    library: str

    @property
    def compiler(self) -> Compiler:
        """The program that writes objects with the library."""
        return Compiler((sys.executable, "-P", "-m", llc.__name__, self.library), self.llvm_version, self.version)


def ask_rustc(command: Sequence[str]) -> str:
    """Return what a command of rustc's prints. Raises PassoptError if it fails."""
    if (done := run_program(command)).returncode:
        raise ToolchainError(f"rustc failed: {os.fsdecode(done.stderr).strip().partition(chr(10))[0][:200]}")
    return os.fsdecode(done.stdout).rstrip("\n")


def find_rust_toolchain(program: Sequence[str]) -> RustToolchain:
    """Return the toolchain of the rustc that `program` runs. Raises PassoptError if passopt cannot use it."""
    facts = dict(re.findall(r"^([\w -]+): (.*)$", ask_rustc([*program, "-vV"]), re.MULTILINE))
    version, llvm = facts.get("release", "?"), facts.get("LLVM version", "0")
    if (major := int(llvm.partition(".")[0])) < OLDEST_LLVM:
        raise ToolchainError(f"Rust {version} has LLVM {major}, and passopt needs LLVM {OLDEST_LLVM}, from Rust 1.95")
    own = sorted(Path(ask_rustc([*program, "--print=sysroot"]), "lib").glob(f"libLLVM.so.{major}.*"))
    # A distribution's rustc runs on the system's library.
    if not (library := str(own[0]) if own else find_library(Compiler(tuple(program), llvm, ""))):
        raise ToolchainError(f"Rust {version} has no shared libLLVM: install libllvm{major}, or set PASSOPT_LIBLLVM")
    return RustToolchain(version, llvm, library)


def _usual(attribute: str, functions: Sequence[FunctionSummary]) -> str:
    """Return the commonest value of an attribute. The standard library's functions may be for another processor."""
    own = [each for each in functions if "optsize" in each.attributes] or functions
    values = Counter("".join(re.findall(f'"{attribute}"="([^"]*)"', each.settings)) for each in own)
    return max(values, key=values.__getitem__, default="")


@dataclass(frozen=True)
class RustCodeGenerator:
    """Writes objects from IR as rustc does. That it does is checked, by the null plan."""

    compiler: Compiler
    header: ModuleHeader
    relocation_model: str
    settings: tuple[str, ...]
    users_options: tuple[str, ...]

    @classmethod
    def candidates(
        cls,
        compiler: Compiler,
        header: ModuleHeader,
        functions: Sequence[FunctionSummary],
        models: Sequence[str],
        users_options: Sequence[str],
    ) -> Iterator["RustCodeGenerator"]:
        """Yield the generators that rustc may have used, the likeliest first. Stable rustc does not show a target."""
        values = {
            "-mcpu": _usual("target-cpu", functions),
            "-mattr": _usual("target-features", functions),
            "-target-abi": header.abi,
            "-code-model": header.code_model,
            "-float-abi": {"eabi": "soft", "eabihf": "hard"}.get("".join(re.findall("eabi.*", header.triple)), ""),
        }
        known = (*_ALWAYS, *(f"{name}={value}" for name, value in values.items() if value))
        for relaxed, model in product(("false", "true"), models):
            settings = (*known, f"-relocation-model={model}", f"-x86-relax-relocations={relaxed}")
            yield cls(compiler, header, model, settings, tuple(users_options))

    def expansion(self, level: str) -> Expansion:
        """Return the nearest command of clang's front end, by which the compile is judged."""
        model = [f"-mcmodel={self.header.code_model}"] * bool(self.header.code_model)
        words = (level, "-triple", self.header.triple, "-mrelocation-model", self.relocation_model, *model)
        more = ("-ffunction-sections", *mllvm_flags(self.users_options), "input")
        return Expansion(((self.compiler.command[-1], "-cc1", *words, *more),), wrapped=False)

    def generate(
        self, bitcode: bytes, backend: Sequence[str] = (), more: Sequence[str] = ()
    ) -> tuple[ObjectFile, bytes]:
        """Return the object for `bitcode`, with no IR pass, and the log. Raises CompileFailure."""
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            source, output = Path(scratch, "in.bc"), Path(scratch, "out.o")
            source.write_bytes(bitcode)
            options = mllvm_flags((*backend, *more, *self.settings, *self.users_options))  # the user's win
            search_path = f"PYTHONPATH={Path(llc.__file__).parents[2]}"  # not the user's, which may shadow ours
            done = run_program(["env", search_path, *self.compiler.command, *options, "-c", str(source), str(output)])
            if done.returncode:
                last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise CompileFailure("error" if done.returncode == 1 else "crash", last[:500] or "LLVM failed")
            return read_object(output.read_bytes(), json.decode(done.stdout, type=dict[str, int])), done.stderr
