"""Linking a program's objects and running it, under qemu-user if it is for another machine."""

import math
import platform
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from passopt.corpus.targets import TARGETS, target_flags
from passopt.difftest.programs import SOURCES, Program
from passopt.errors import ToolchainError
from passopt.toolchain import Compiler, zig_folder
from passopt.unit import run_compiler

TIMED_OUT = "timed out"
NOT_LINKED = "did not link"
PATIENT_MILLISECONDS = 10_000

_MACHINES = {"x86-64": "x86_64", "aarch64": "aarch64", "thumb2": "arm", "riscv32": "riscv32"}
_WALL_SECONDS = 120  # for a program that is stuck without using the CPU


@dataclass(frozen=True)
class Behaviour:
    ending: str  # "exit 0", a signal's name, TIMED_OUT or NOT_LINKED
    output: bytes = b""

    @property
    def succeeded(self) -> bool:
        return self.ending == "exit 0"

    def __str__(self) -> str:
        return f"{self.ending}\n{self.output.decode(errors='replace')}"


def can_run(program_is_hosted: bool, target: str) -> bool:
    return not program_is_hosted or (not TARGETS[target].bare_metal and _MACHINES[target] == platform.machine())


@cache
def _runtime(compiler: Compiler, target: str) -> bytes:
    flags = (*target_flags(target, cxx=False), "-O1", "-ffreestanding", "-fno-pic", "-fno-stack-protector")
    return run_compiler(compiler, flags, SOURCES / "runtime.c", "c")[0]


def _call(command: Sequence[str | Path], folder: Path) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_WALL_SECONDS)
    except OSError as error:
        advice = " (apt install qemu-user)" if str(command[0]).startswith("qemu") else ""
        raise ToolchainError(f"cannot run {command[0]}{advice}: {error.strerror}") from error


def execute(
    program: Program, objects: Sequence[bytes], compiler: Compiler, milliseconds: int = PATIENT_MILLISECONDS
) -> Behaviour:
    """What `program` does when it is linked from `objects` and given this much CPU time."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        folder, names = Path(scratch), []
        for index, content in enumerate([*objects, *([] if program.hosted else [_runtime(compiler, program.target)])]):
            names.append(f"{index}.o")
            (folder / names[-1]).write_bytes(content)
        if program.hosted:
            link = [*compiler.command, *names, "-lstdc++", "-lm"]
        else:
            link = [str(zig_folder() / "zig"), "ld.lld", "--threads=1", f"--defsym=limit_milliseconds={milliseconds}"]
            link += names
        machine = _MACHINES[program.target]
        runner = [] if machine == platform.machine() else [f"qemu-{machine}"]
        if program.hosted:  # runtime.c limits the others
            runner = ["prlimit", f"--cpu={math.ceil(milliseconds / 1000)}:"]
        try:
            if (linked := _call([*link, "-o", "program"], folder)).returncode:
                return Behaviour(NOT_LINKED, linked.stderr)
            ran = _call([*runner, folder / "program", *program.arguments], folder)
        except subprocess.TimeoutExpired:
            return Behaviour(TIMED_OUT)
    if -ran.returncode in (signal.SIGPROF, signal.SIGXCPU):
        return Behaviour(TIMED_OUT)
    return Behaviour(
        f"exit {ran.returncode}" if ran.returncode >= 0 else signal.Signals(-ran.returncode).name, ran.stdout
    )
