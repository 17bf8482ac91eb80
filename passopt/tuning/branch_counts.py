"""How often each branch goes each way, from one run of a program that counts them with LLVM's profile runtime."""

import subprocess
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path

from passopt.compiler.toolchain import Compiler
from passopt.errors import CompileFailure, ToolchainError
from passopt.tuning.arena import Arena
from passopt.tuning.program import Program, linked
from passopt.tuning.running import Runner
from passopt.tuning.scratch import plainly_named

GENERATE = ("-fprofile-generate",)
_SLOWDOWN = 10


def _profdata(compiler: Compiler) -> str:
    asked = subprocess.run([*compiler.command, "-print-prog-name=llvm-profdata"], capture_output=True, text=True)
    return asked.stdout.strip() or "llvm-profdata"


def counted_run(program: Program, runner: Runner) -> bytes:
    """An indexed profile. It leaves out functions that never ran, so that no pass takes them for cold."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        with plainly_named(Path(scratch, "%m.raw")) as pattern:
            runner.run(program.executable, environment={"LLVM_PROFILE_FILE": str(pattern)}, slowdown=_SLOWDOWN)
        merged, raw = Path(scratch, "merged"), map(str, Path(scratch).glob("*.raw"))
        try:
            command = [_profdata(program.compiler), "merge", "--sparse", "-o", str(merged), *raw]
            subprocess.run(command, capture_output=True, check=True)
        except FileNotFoundError as error:
            raise ToolchainError(f"llvm-profdata is missing: install llvm-{program.compiler.major}") from error
        except subprocess.CalledProcessError as error:
            raise ToolchainError("the run left no counts that llvm-profdata can read") from error
        return merged.read_bytes()


def branch_counts(arena: Arena) -> bytes:
    """Of the hot files, as a plan holds them."""
    parts = list(arena.baseline.parts)
    for index, file in arena.files.items():
        if file.stageable:
            parts[index] = replace(parts[index], object=file.counting_object())
    try:
        with linked(arena.workload, arena.compiler, parts, GENERATE) as program:
            return zlib.compress(counted_run(program, arena.runner))
    except CompileFailure as failure:
        major = arena.compiler.major
        raise ToolchainError(f"LLVM's profile runtime does not link: install libclang-rt-{major}-dev") from failure
