"""What a try costs, where a worker's time goes, and what `passopt infer` costs beside clang."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from passopt.bench.methods import proposer_for
from passopt.bench.selection import Selection
from passopt.bench.tables import markdown_table
from passopt.bench.timings import Stopwatch, Timing, timing_table
from passopt.bench.usage import cpu_seconds
from passopt.catalogue import Passes
from passopt.compiler.unit import load_unit
from passopt.corpus.projects import PROJECTS, SourceFile, source_files
from passopt.engines.interface import Slice
from passopt.engines.pool import EnginePool
from passopt.errors import ToolchainError
from passopt.plans.staging import Staging
from passopt.search.options import SearchOptions
from passopt.search.size_search import search

SLOW_SECONDS = 1.0  # of clang; on a faster file, starting Python is most of the cost
_SAMPLED_SLICES = 40
_ROUNDS = 3  # of tries, since a worker's CPU time is read in steps of 10 ms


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
    project = next(project for project in PROJECTS if project.name == "stb")
    return next(source for source in source_files(project, target) if source.name == "stb_image.c")


def label_of(source: SourceFile) -> str:
    return f"{source.project}/{source.name} ({source.target})"


def _seconds_as_processes(slices: Sequence[Slice], pipeline: str, tools: Path) -> float:
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        commands = (
            [str(tools / "opt"), f"-passes=function({pipeline})", "in.bc", "-o", "out.bc"],
            [str(tools / "llc"), "-filetype=obj", "-relocation-model=pic", "out.bc", "-o", "out.o"],
        )
        before = cpu_seconds()
        for piece in slices:
            Path(scratch, "in.bc").write_bytes(piece.bitcode)
            for command in commands:
                try:
                    subprocess.run(command, cwd=scratch, capture_output=True, check=True)
                except (OSError, subprocess.CalledProcessError) as error:
                    raise ToolchainError(f"LLVM's opt and llc are needed beside clang: {error}") from error
        return (cpu_seconds() - before) / len(slices)


def _seconds_as_tries(slices: Sequence[Slice], passes: Passes, pool: EnginePool) -> tuple[float, float]:
    """Also the share inside LLVM. No result is known beforehand, so every try generates code."""
    before, (worker_before, llvm_before) = cpu_seconds(pool.worker_pids), pool.cpu_seconds
    for piece in [*slices] * _ROUNDS:
        pool.attempt(piece, passes)
    seconds, (worker, llvm) = cpu_seconds(pool.worker_pids) - before, pool.cpu_seconds
    return seconds / len(slices) / _ROUNDS, (llvm - llvm_before) / (worker - worker_before)


def measure_try_cost(source: SourceFile, selection: Selection, budget: int, setting: str) -> TryCost:
    toolchain, actions = selection.toolchain, selection.policy.actions
    installed = re.findall(r"^InstalledDir: (.+)$", toolchain.compiler.identity, re.MULTILINE)
    with EnginePool(toolchain.library, jobs=1) as pool:
        unit = load_unit(source.path, source.flags, toolchain.compiler, pool)
        search(unit, pool, proposer_for("policy", selection.policy), SearchOptions(budget))
        worker_seconds, llvm_seconds = pool.cpu_seconds
        staging = Staging(unit, pool)
        tasks = sorted(staging.tasks(staging.stage(staging.first_stage)), key=lambda task: task.instructions)
        count = min(_SAMPLED_SLICES, len(tasks))
        slices = [tasks[(2 * at + 1) * len(tasks) // (2 * count)].slice for at in range(count)]  # of all sizes alike
        seconds, share = _seconds_as_tries(slices, actions.general, pool)
        as_processes = _seconds_as_processes(slices, pool.spell(",".join(actions.general)), Path(*installed[:1]))
    return TryCost(
        setting, label_of(source), budget, count, seconds, as_processes, share, llvm_seconds / worker_seconds
    )


def time_slow_files(sources: Sequence[SourceFile], budgets: Sequence[int], stopwatch: Stopwatch) -> None:
    """If none is slow, the slowest."""

    def timing(source: SourceFile, budget: int = 0) -> Timing:
        return stopwatch.timing(label_of(source), source.path, source.flags, budget)

    least = min(SLOW_SECONDS, max(timing(source).clang_seconds for source in sources))
    for budget in budgets:
        for source in sources:
            if timing(source).clang_seconds >= least:
                timing(source, budget)


def speed_tables(costs: Sequence[TryCost], timings: Sequence[Timing]) -> str:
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
