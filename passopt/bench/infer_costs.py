"""What `passopt infer` costs beside clang: for one try, for real files, and as a generated file grows."""

import json
import os
import random
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from passopt.bench.controls import proposer_for
from passopt.bench.results import Journal, markdown_table
from passopt.bench.searches import Selection
from passopt.bench.usage import cpu_seconds, usage_of
from passopt.catalogue import Passes
from passopt.compiler.unit import load_unit
from passopt.corpus.projects import PROJECTS_BY_NAME, SourceFile, source_files
from passopt.engines.interface import Slice
from passopt.engines.pool import EnginePool
from passopt.errors import ToolchainError
from passopt.objectives.size import SizeObjective
from passopt.search.options import SearchOptions

SLOW_SECONDS = 1.0  # of clang; on a faster file, starting Python is most of the cost
_SAMPLED_SLICES = 40
_ROUNDS = 3  # of tries, since a worker's CPU time is read in steps of 10 ms
GROWTH = 10

_STATEMENTS = (
    "for (unsigned at = 0; at < count; at++) sum = sum * {0} + data[at];",
    "if (data[{0}] > sum) data[{1}] = sum ^ count; else sum -= data[{1}] >> 3;",
    "switch (sum & 3) {{ case 0: sum += {0}; break; case 1: data[{1}]++; break; case 2: count /= 2; }}",
    "while (count > {0} && data[count] != sum) data[count--] += {1};",
    "sum += report(data + {0}, sum % {1});",
)


class InferTiming(Struct, frozen=True):
    """The time and memory of one `passopt infer`, beside clang's time."""

    setting: str  # the engine, the policy and the number of workers
    file: str
    budget: int  # 0: clang alone
    clang_seconds: float  # of CPU; measured again just before each run of passopt
    seconds: float = 0.0
    resident_bytes: int = 0
    proportional_bytes: int = 0
    gain: float = 0.0
    tries: int = 0


class InferTimer:
    """Measures each file and budget once, and from then on answers from its journal."""

    def __init__(self, selection: Selection, jobs: int, journal: Journal[InferTiming]) -> None:
        self._selection, self._jobs, self._journal = selection, jobs, journal
        self.setting = f"{selection.engine} {selection.identities['policy']} {jobs}"
        self.known = {(old.file, old.budget): old for old in journal.read(setting=self.setting)}

    def timing(self, name: str, source: Path, flags: Sequence[str], budget: int) -> InferTiming:
        if (name, budget) not in self.known:
            self.known[name, budget] = self._measure(name, source, flags, budget)
            self._journal.append(self.known[name, budget])
        return self.known[name, budget]

    def _measure(self, name: str, source: Path, flags: Sequence[str], budget: int) -> InferTiming:
        compiler = self._selection.toolchain.compiler
        clang = usage_of([*compiler.command, *flags, "-Oz", *compiler.last_flags, "-c", source, "-o", os.devnull])
        if not budget:
            return InferTiming(self.setting, name, budget, clang.cpu_seconds)
        used = self._selection.run("infer", self._jobs, source, "--budget", budget, "--", *flags)
        result = json.loads(used.output)
        return InferTiming(
            setting=self.setting,
            file=name,
            budget=budget,
            clang_seconds=clang.cpu_seconds,
            seconds=used.cpu_seconds,
            resident_bytes=used.resident_bytes,
            proportional_bytes=used.proportional_bytes,
            gain=1 - result["bytes"] / result["baseline_bytes"],
            tries=result["tries"],
        )


def timing_table(timings: Sequence[InferTiming]) -> str:
    rows = [
        [
            *(each.file, each.budget, each.tries, f"{each.gain:.2%}", f"{each.clang_seconds:.2f}"),
            *(f"{each.seconds:.1f}", f"{each.seconds / each.clang_seconds:.1f}"),
            *(f"{each.resident_bytes / 1e6:.0f}", f"{each.proportional_bytes / 1e6:.0f}"),
        ]
        for each in timings
    ]
    headers = ("file", "budget", "tries", "gain", "clang s", "passopt s", "times clang", "RSS MB", "PSS MB")
    return (
        "Seconds are CPU time, over all processes. Memory is the peak of the sum over processes, sampled every 50 ms: "
        f"RSS counts a shared library in each of them, and PSS divides it.\n\n{markdown_table(headers, rows)}"
    )


class TryCost(Struct, frozen=True):
    setting: str
    file: str
    budget: int  # of the search
    slices: int
    try_seconds: float  # of CPU for one, in the worker and its caller
    process_seconds: float  # the same by opt and llc
    llvm_share_of_tries: float  # of the worker's CPU time
    llvm_share_of_search: float  # the same for a whole search, with the worker's start


def stb_image(target: str) -> SourceFile:
    return next(source for source in source_files(PROJECTS_BY_NAME["stb"], target) if source.name == "stb_image.c")


def label_of(source: SourceFile) -> str:
    return f"{source.project}/{source.name} ({source.target})"


def _seconds_as_processes(slices: Sequence[Slice], pipeline: str, tools: Path) -> float:
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        commands = (
            [str(tools / "opt"), f"-passes=function({pipeline})", "in.bc", "-o", "out.bc"],
            [str(tools / "llc"), "-filetype=obj", "-relocation-model=pic", "out.bc", "-o", "out.o"],
        )
        before = cpu_seconds()
        for each in slices:
            Path(scratch, "in.bc").write_bytes(each.bitcode)
            for command in commands:
                try:
                    subprocess.run(command, cwd=scratch, capture_output=True, check=True)
                except (OSError, subprocess.CalledProcessError) as error:
                    raise ToolchainError(f"LLVM's opt and llc are needed beside clang: {error}") from error
        return (cpu_seconds() - before) / len(slices)


def _seconds_as_tries(slices: Sequence[Slice], passes: Passes, pool: EnginePool) -> tuple[float, float]:
    """Return the CPU seconds of a try, and the share of the worker's inside LLVM. Every try generates code."""
    before, (worker_before, llvm_before) = cpu_seconds(pool.worker_pids), pool.cpu_seconds
    for each in [*slices] * _ROUNDS:
        pool.attempt(each, passes)
    seconds, (worker, llvm) = cpu_seconds(pool.worker_pids) - before, pool.cpu_seconds
    return seconds / len(slices) / _ROUNDS, (llvm - llvm_before) / (worker - worker_before)


def measure_try_cost(source: SourceFile, selection: Selection, budget: int, setting: str) -> TryCost:
    toolchain, actions = selection.toolchain, selection.policy.actions
    installed = re.findall(r"^InstalledDir: (.+)$", toolchain.compiler.identity, re.MULTILINE)
    with EnginePool(toolchain.library, jobs=1) as pool:
        unit = load_unit(source.path, source.flags, toolchain.compiler, pool)
        SizeObjective(unit, pool, SearchOptions(budget)).search(proposer_for("policy", selection.policy))
        worker, llvm = pool.cpu_seconds
        objective = SizeObjective(unit, pool)
        tasks = sorted(objective.tasks(objective.first_plan()), key=lambda task: task.instructions)
        count = min(_SAMPLED_SLICES, len(tasks))
        slices = [tasks[(2 * at + 1) * len(tasks) // (2 * count)].slice for at in range(count)]  # of all sizes alike
        seconds, share = _seconds_as_tries(slices, actions.general, pool)
        as_processes = _seconds_as_processes(slices, pool.spell(",".join(actions.general)), Path(*installed[:1]))
    return TryCost(setting, label_of(source), budget, count, seconds, as_processes, share, llvm / worker)


def time_slow_files(sources: Sequence[SourceFile], budgets: Sequence[int], timer: InferTimer) -> None:
    """Time `passopt infer` on each file that clang is slow on or, if there is none, on the slowest."""

    def timing(source: SourceFile, budget: int = 0) -> InferTiming:
        return timer.timing(label_of(source), source.path, source.flags, budget)

    least = min(SLOW_SECONDS, max(timing(source).clang_seconds for source in sources))
    for budget in budgets:
        for source in sources:
            if timing(source).clang_seconds >= least:
                timing(source, budget)


def speed_tables(costs: Sequence[TryCost], timings: Sequence[InferTiming]) -> str:
    rows = [
        [
            *(cost.file, cost.slices, f"{cost.try_seconds * 1e3:.1f}", f"{cost.process_seconds * 1e3:.1f}"),
            *(f"{cost.try_seconds / cost.process_seconds:.1%}", f"{cost.llvm_share_of_tries:.0%}"),
            f"{cost.llvm_share_of_search:.0%} at budget {cost.budget}",
        ]
        for cost in costs
    ]
    headers = ("file", "slices", "try ms", "opt and llc ms", "share", "in LLVM, tries", "in LLVM, search")
    return f"{markdown_table(headers, rows)}\n\n{timing_table(timings)}"


def generated_source(functions: int, seed: int = 0) -> str:
    """Return C in which each function differs from the rest, and calls earlier ones. A third are static."""
    rng, lines = random.Random(seed), ["unsigned report(unsigned *, unsigned);"]
    for index in range(functions):
        body = [
            rng.choice(_STATEMENTS).format(rng.randint(2, 99), rng.randint(2, 99)) for _ in range(rng.randint(2, 7))
        ]
        for callee in {index - 1, index - rng.randint(1, 20)}:
            if callee >= 0:
                body.insert(rng.randint(0, len(body)), f"if (sum & 16) sum += step{callee}(data, count - 1);")
        head = f"{'static ' if index % 3 == 1 else ''}unsigned step{index}(unsigned *data, unsigned count)"
        lines.append(f"{head} {{ unsigned sum = data[0]; {' '.join(body)} return sum; }}")
    return "\n".join(lines) + "\n"


def _generated_name(functions: int) -> str:
    return f"{functions} functions"


def time_generated_files(functions: int, budgets: Sequence[int], timer: InferTimer) -> None:
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        source = Path(scratch, "generated.c")
        for budget in budgets:
            for count in (functions, GROWTH * functions):
                source.write_text(generated_source(count))
                timer.timing(_generated_name(count), source, ("-w",), budget)


def scaling_tables(timings: Sequence[InferTiming]) -> str:
    rows = [
        [
            *(f"{small.file} to {large.file}", small.budget, f"{large.seconds / small.seconds:.1f}"),
            *(f"{large.clang_seconds / small.clang_seconds:.1f}", f"{large.resident_bytes / small.resident_bytes:.1f}"),
        ]
        for small in timings
        for large in timings
        if (large.file, large.budget) == (_generated_name(GROWTH * int(small.file.split()[0])), small.budget)
    ]
    headers = ("from", "budget", "times the CPU", "the same for clang", "times the RSS")
    return f"{timing_table(timings)}\n\n{markdown_table(headers, rows)}"
