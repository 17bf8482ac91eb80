"""Estimated cycles by function: how often each machine block ran, times what a cost model says that it takes."""

import platform
import tempfile
import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from passopt.compiler.invocation import run_compiler
from passopt.compiler.toolchain import Compiler
from passopt.errors import InputError, ToolchainError
from passopt.tuning.block_assembly import Block, add_counters
from passopt.tuning.block_costs import block_cycles
from passopt.tuning.profilers import Profile
from passopt.tuning.program import FunctionId, Part, Program, link
from passopt.tuning.running import Runner

_PARTS_REMEMBERED = 128
_SLOWDOWN = 5
_REFUSAL = "the blocks profiler counts x86-64 code only, not {}: use the callgrind or wall profiler"


@dataclass(frozen=True)
class _CountedPart:
    object: bytes
    blocks: list[Block]
    counters: int


class BlockCountProfiler:
    name, noisy, short = "blocks", False, True

    def __init__(self, compiler: Compiler) -> None:
        if platform.machine() != "x86_64":
            raise ToolchainError(_REFUSAL.format(platform.machine()))
        self._compiler = compiler
        self._writer = run_compiler(compiler, ("-O2", "-fPIC"), Path(__file__).with_suffix(".c"), "c")[0]
        self._recent: dict[bytes, _CountedPart] = {}  # most of a program is the same from one candidate to the next
        self._lock = threading.Lock()

    def profile(self, program: Program, runner: Runner) -> Profile:
        """In cycles. Library code is not counted: each call to it costs its caller an estimate."""
        parts = [self._counted(part) for part in program.parts]
        counts = self._run(program, parts, runner)
        own_functions = {name for part in program.parts for name in part.object.defined}
        costs: dict[FunctionId, float] = defaultdict(float)
        for source, part in enumerate(parts):
            own, counts = counts[: part.counters], counts[part.counters :]
            for function, cycles in block_cycles(part.blocks, own, own_functions):
                costs[FunctionId(source, function)] += cycles
        return dict(costs)

    def _counted(self, part: Part) -> _CountedPart:
        if part.object.architecture != "EM_X86_64":
            raise ToolchainError(_REFUSAL.format(part.object.architecture))
        with self._lock:
            counted = self._recent.pop(part.object.content, None)
        if counted is None:
            plain = part.assembly().decode(errors="surrogateescape")
            if plain.lstrip().startswith(".intel_syntax"):
                raise InputError("the blocks profiler reads AT&T syntax only: leave out -masm=intel")
            assembly = add_counters(plain)
            code = run_compiler(self._compiler, (), assembly.text.encode(errors="surrogateescape"), "assembler")[0]
            counted = _CountedPart(code, assembly.blocks, assembly.counters)
        with self._lock:
            self._recent[part.object.content] = counted
            if len(self._recent) > _PARTS_REMEMBERED:
                del self._recent[next(iter(self._recent))]
        return counted

    def _run(self, program: Program, parts: list[_CountedPart], runner: Runner) -> list[int]:
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            objects = {Path(scratch, f"{index}.o"): part.object for index, part in enumerate(parts)}
            objects[Path(scratch, "writer.o")] = self._writer
            for path, content in objects.items():
                path.write_bytes(content)
            executable, written = Path(scratch, "program"), Path(scratch, "counts")
            link(program.workload, program.compiler, list(objects), executable)
            written.touch()
            runner.run(executable, environment={"PASSOPT_COUNTS": str(written)}, slowdown=_SLOWDOWN)
            counts = np.fromfile(written, np.uint64)
        total = sum(part.counters for part in parts)
        if not counts.size or counts.size % total:
            raise InputError(f"{program.workload.name} left no block counts: it must return from main or call exit")
        return list(counts.reshape(-1, total).sum(axis=0).tolist())  # a command may run the program many times
