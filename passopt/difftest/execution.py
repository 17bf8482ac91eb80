"""Linking a program's objects and running it, under qemu-user if it is for another machine."""

import math
import platform
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Compiler, zig_folder
from passopt.corpus.targets import TARGETS, target_flags
from passopt.difftest.programs import SOURCES, SourceProgram
from passopt.errors import ToolchainError

TIMED_OUT = "timed out"
NOT_LINKED = "did not link"
PATIENT_MILLISECONDS = 10_000

_MACHINES = {"x86-64": "x86_64", "aarch64": "aarch64", "thumb2": "arm", "riscv32": "riscv32"}
_BRIEF_MILLISECONDS = 2000
_WALL_SECONDS = 120  # for a program that is stuck without using the CPU


@dataclass(frozen=True)
class Execution:
    """How a program ended, and what it printed. Two are equal if they differ only on standard error."""

    ending: str  # "exit 0", a signal's name, TIMED_OUT or NOT_LINKED
    output: bytes = b""
    errors: bytes = field(default=b"", compare=False)

    @property
    def succeeded(self) -> bool:
        return self.ending == "exit 0"

    def __str__(self) -> str:
        return f"{self.ending}\n{self.output.decode(errors='replace')}"


def can_run(program_is_hosted: bool, target: str) -> bool:
    return not program_is_hosted or (not TARGETS[target].bare_metal and _MACHINES[target] == platform.machine())


@cache
def runtime_object(compiler: Compiler, target: str, name: str = "runtime.c") -> bytes:
    flags = (*target_flags(target, cxx=False), "-O1", "-ffreestanding", "-fno-pic", "-fno-stack-protector")
    return run_compiler(compiler, (*flags, "-ffunction-sections", "-fdata-sections"), SOURCES / name, "c")[0]


def call(
    command: Sequence[str | Path], folder: Path, environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[bytes]:
    """Run `command`. One that is stuck ends as if it had run out of CPU time."""
    try:
        return subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_WALL_SECONDS
        )
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, -signal.SIGXCPU, b"", TIMED_OUT.encode())
    except OSError as error:
        advice = " (apt install qemu-user)" if str(command[0]).startswith("qemu") else ""
        raise ToolchainError(f"cannot run {command[0]}{advice}: {error.strerror}") from error


def time_limit(milliseconds: int = _BRIEF_MILLISECONDS) -> str:
    """Return the option of lld that gives a program with our runtime this much CPU time."""
    return f"--defsym=limit_milliseconds={milliseconds}"


def _link(linker: Sequence[str], image: Path, objects: Sequence[bytes], last: Sequence[str]) -> str:
    names = [f"{image.name}{index}.o" for index in range(len(objects))]
    for name, content in zip(names, objects, strict=True):
        image.with_name(name).write_bytes(content)
    linked = call([*linker, *names, *last, "-o", image.name], image.parent)
    return (linked.stderr.decode(errors="replace") or NOT_LINKED) if linked.returncode else ""


def link_image(
    image: Path, objects: Sequence[bytes], flags: Sequence[str] = (), milliseconds: int = _BRIEF_MILLISECONDS
) -> str:
    """Link `objects`, of which one is our runtime, into `image`. Return lld's errors, or "" if it succeeded."""
    return _link(
        (str(zig_folder() / "zig"), "ld.lld", "--threads=1"), image, objects, (*flags, time_limit(milliseconds))
    )


def _behaviour(ran: subprocess.CompletedProcess[bytes]) -> Execution:
    if -ran.returncode in (signal.SIGPROF, signal.SIGXCPU):
        return Execution(TIMED_OUT)
    ending = f"exit {ran.returncode}" if ran.returncode >= 0 else signal.Signals(-ran.returncode).name
    return Execution(ending, ran.stdout, ran.stderr)


def run_image(image: Path, target: str) -> Execution:
    runner = [] if _MACHINES[target] == platform.machine() else [f"qemu-{_MACHINES[target]}"]
    return _behaviour(call([*runner, image], image.parent))


def trace_image(image: Path, target: str) -> str:
    """Run `image` with one argument. Return qemu's line for each block of code that ran, in their order."""
    traced = call([f"qemu-{_MACHINES[target]}", "-d", "exec,nochain", image, "secrets"], image.parent)
    return traced.stderr.decode(errors="replace")


def execute(
    program: SourceProgram, objects: Sequence[bytes], compiler: Compiler, milliseconds: int = PATIENT_MILLISECONDS
) -> Execution:
    """Link `program` from `objects`, and run it with this much CPU time."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        image = Path(scratch, "program")
        if program.hosted:
            errors = _link(compiler.command, image, objects, ("-lstdc++", "-lm"))
        else:
            errors = link_image(image, [*objects, runtime_object(compiler, program.target)], (), milliseconds)
        if errors:
            return Execution(NOT_LINKED, errors.encode())
        if not program.hosted:
            return run_image(image, program.target)
        limited = ["prlimit", f"--cpu={math.ceil(milliseconds / 1000)}:", str(image), *program.arguments]
        return _behaviour(call(limited, image.parent))
