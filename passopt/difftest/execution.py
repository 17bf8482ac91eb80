"""Linking and running a program, under qemu-user or Node if need be, and comparing what it does and needs."""

import math
import platform
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Compiler, zig_folder
from passopt.corpus.targets import TARGETS, WASM, target_flags
from passopt.difftest.branch_trace import with_branches_reported
from passopt.difftest.programs import SOURCES, SourceProgram
from passopt.errors import ToolchainError
from passopt.objects.object_file import read_contents
from passopt.storage import attempting

TIMED_OUT = "timed out"
NOT_LINKED = "did not link"
PATIENT_MILLISECONDS = 10_000

_MACHINES = {"x86-64": "x86_64", "aarch64": "aarch64", "thumb2": "arm", "riscv32": "riscv32"}
_BRIEF_MILLISECONDS = 2000
_WALL_SECONDS = 120  # for a program that is stuck without using the CPU
_OUTPUT = re.compile(r"^(.+)\t([0-9a-f]{16})$", re.MULTILINE)
_MEASURES = re.compile(r"^([0-9a-f]{8}) ([0-9a-f]{8})$", re.MULTILINE)
_ONE_SECRET = re.compile(r" secret_begins\n(.*?) secret_ends\n", re.DOTALL)
_BLOCK = re.compile(r"^Trace [^/]*/([0-9a-f]+)/", re.MULTILINE)
_PATHS, _STATIC_MEMORY = (re.compile(rb"^%b: (\d+)$" % name, re.MULTILINE) for name in (b"paths", b"static memory"))
_WASM_LINK = ("--no-entry", "-zstack-size=1048576", "--export=__data_end", "--export=__global_base")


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
    advice = " (apt install qemu-user)" if str(command[0]).startswith("qemu") else ""
    with attempting(f"run {command[0]}{advice}", ToolchainError), suppress(subprocess.TimeoutExpired):
        return subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_WALL_SECONDS
        )
    return subprocess.CompletedProcess(command, -signal.SIGXCPU, b"", TIMED_OUT.encode())


def runtime_options(target: str, milliseconds: int = _BRIEF_MILLISECONDS) -> tuple[str, ...]:
    """Return the options of lld that our runtime needs. They give a native program this much CPU time."""
    return _WASM_LINK if target == WASM else (f"--defsym=limit_milliseconds={milliseconds}",)


def _link(linker: Sequence[str], image: Path, objects: Sequence[bytes], last: Sequence[str]) -> str:
    names = [f"{image.name}{index}.o" for index in range(len(objects))]
    for name, content in zip(names, objects, strict=True):
        image.with_name(name).write_bytes(content)
    linked = call([*linker, *names, *last, "-o", image.name], image.parent)
    return (linked.stderr.decode(errors="replace") or NOT_LINKED) if linked.returncode else ""


def link_image(
    image: Path,
    target: str,
    objects: Sequence[bytes],
    flags: Sequence[str] = (),
    milliseconds: int = _BRIEF_MILLISECONDS,
) -> str:
    """Link `objects`, of which one is our runtime, into `image`. Return lld's errors, or "" if it succeeded."""
    lld = (str(zig_folder() / "zig"), "wasm-ld" if target == WASM else "ld.lld", "--threads=1")
    return _link(lld, image, objects, (*flags, *runtime_options(target, milliseconds)))


def _behaviour(ran: subprocess.CompletedProcess[bytes]) -> Execution:
    if -ran.returncode in (signal.SIGPROF, signal.SIGXCPU):
        return Execution(TIMED_OUT)
    ending = f"exit {ran.returncode}" if ran.returncode >= 0 else signal.Signals(-ran.returncode).name
    return Execution(ending, ran.stdout, ran.stderr)


def _limited(milliseconds: int) -> tuple[str, ...]:
    """Return the words that give the command after them this much CPU time."""
    return "prlimit", f"--cpu={math.ceil(milliseconds / 1000)}:"


def _under_node(image: Path, milliseconds: int, *arguments: str) -> Execution:
    if not shutil.which("node"):
        raise ToolchainError("cannot run WebAssembly without node (apt install nodejs)")
    return _behaviour(call([*_limited(milliseconds), "node", SOURCES / "run.mjs", image, *arguments], image.parent))


def run_image(image: Path, target: str, milliseconds: int = _BRIEF_MILLISECONDS) -> Execution:
    if target == WASM:
        return _under_node(image, milliseconds)
    runner = [] if _MACHINES[target] == platform.machine() else [f"qemu-{_MACHINES[target]}"]
    return _behaviour(call([*runner, image], image.parent))


def execute(
    program: SourceProgram, objects: Sequence[bytes], compiler: Compiler, milliseconds: int = PATIENT_MILLISECONDS
) -> Execution:
    """Link `program` from `objects`, and run it with this much CPU time."""
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        image = Path(scratch, "program")
        if program.hosted:
            errors = _link(compiler.command, image, objects, ("-lstdc++", "-lm"))
        else:
            runtime = runtime_object(compiler, program.target)
            errors = link_image(image, program.target, [*objects, runtime], (), milliseconds)
        if errors:
            return Execution(NOT_LINKED, errors.encode())
        if not program.hosted:
            return run_image(image, program.target, milliseconds)
        return _behaviour(call([*_limited(milliseconds), image, *program.arguments], image.parent))


@dataclass(frozen=True)
class CheckResult:
    """What the driver's calls of one function gave and needed."""

    label: str
    checksum: str
    stack_bytes: int  # at the deepest
    key_words: int  # left on the stack afterwards


@dataclass(frozen=True)
class Footprint:
    """What one run of a linked image did, and the memory that the image needs."""

    image: Path
    target: str
    behaviour: Execution
    checks: tuple[CheckResult, ...]  # that ended
    image_bytes: int  # text + data
    ram_bytes: int  # data + bss


@dataclass(frozen=True)
class Difference:
    """One way in which a result is worse than its baseline."""

    problem: str  # one of a few, so that they can be counted
    detail: str


def measure(image: Path, target: str) -> Footprint:
    """Run `image` once, and return what it did and the memory that it needs."""
    behaviour = run_image(image, target)
    lines = zip(
        _OUTPUT.findall(behaviour.output.decode(errors="replace")),
        _MEASURES.findall(behaviour.errors.decode(errors="replace")),
        strict=False,
    )
    sections = read_contents(image.read_bytes()).sections
    static = map(int, _STATIC_MEMORY.findall(behaviour.errors))  # no section of a module shows it
    return Footprint(
        image=image,
        target=target,
        behaviour=behaviour,
        checks=tuple(
            CheckResult(label, total, int(stack, 16), int(keys, 16)) for (label, total), (stack, keys) in lines
        ),
        image_bytes=sum(section.size for section in sections if section.loaded),
        ram_bytes=sum(section.size for section in sections if section.in_ram) + sum(static),
    )


def _paths(footprint: Footprint) -> list[int]:
    """Return how many ways each function with a secret takes through its blocks, over all the secrets tried."""
    if footprint.target == WASM:
        (traced := footprint.image.with_name("traced")).write_bytes(
            with_branches_reported(footprint.image.read_bytes())
        )
        return list(map(int, _PATHS.findall(_under_node(traced, PATIENT_MILLISECONDS, "secrets").errors)))
    # With an argument the driver tries the secrets, and qemu prints a line for each block of code that runs.
    command = [f"qemu-{_MACHINES[footprint.target]}", "-d", "exec,nochain", str(footprint.image), "secrets"]
    *functions, _ = call(command, footprint.image.parent).stderr.decode(errors="replace").split(" all_secrets_tried\n")
    return [len({tuple(_BLOCK.findall(run)) for run in _ONE_SECRET.findall(trace)}) for trace in functions]


def secret_differences(baseline: Footprint, result: Footprint) -> Iterator[Difference]:
    """Yield one for each function that takes one path whatever its secret in `baseline`, and several in `result`."""
    if max(after := _paths(result)) > 1:
        for at, (old, new) in enumerate(zip(_paths(baseline), after, strict=True)):
            if old == 1 < new:
                yield Difference("branch on a secret", f"function {at + 1} with a secret takes {new} paths, not 1")


def differences(baseline: Footprint, result: Footprint, frame_growth: int, for_size: bool) -> Iterator[Difference]:
    """Yield each way in which `result` is wrong, or needs more than `baseline`."""
    if not result.behaviour.succeeded or len(result.checks) != len(baseline.checks):
        unfinished = "".join(f" in {check.label}" for check in baseline.checks[len(result.checks) :][:1])
        yield Difference("output", f"{result.behaviour.ending}{unfinished}")
    for old, new in zip(baseline.checks, result.checks, strict=False):
        if (new.label, new.checksum) != (old.label, old.checksum):
            yield Difference("output", f"{old.label} prints something else")
        elif new.stack_bytes > old.stack_bytes + frame_growth:
            yield Difference("stack", f"{old.label} needs {new.stack_bytes} bytes, not {old.stack_bytes}")
        if new.key_words and not old.key_words:
            yield Difference("wipe", f"{old.label} leaves {new.key_words} words of its keys")
    if result.ram_bytes > baseline.ram_bytes:
        yield Difference("RAM", f"{result.ram_bytes} bytes, not {baseline.ram_bytes}")
    if for_size and result.image_bytes > baseline.image_bytes:
        yield Difference("linked size", f"{result.image_bytes} bytes, not {baseline.image_bytes}")
