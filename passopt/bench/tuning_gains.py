"""What `tune` gains over -O3 in confirmed wall-clock time, beside random search and the compiler's own PGO."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from msgspec import Struct
from tabulate import tabulate

from passopt.compiler.toolchain import Compiler
from passopt.engines.pool import EnginePool
from passopt.errors import ToolchainError
from passopt.policy.proposers import Proposer
from passopt.tuning.allowance import Allowance
from passopt.tuning.arena import Arena, total
from passopt.tuning.branch_counts import GENERATE, counted_run
from passopt.tuning.confirmation import Timing, confirm
from passopt.tuning.profilers import COUNTED_PROFILER, open_profiler
from passopt.tuning.program import Program, plain_program
from passopt.tuning.running import Runner
from passopt.tuning.tuning import finalists, select, whole_file_choices
from passopt.tuning.workload import Workload

TUNE, RANDOM, FILES, PGO, NO_COUNTS = "tune", "random", "whole-file choices", "-O3 with PGO", "no branch counts"
WHOLE_RUNS = "tune, by whole runs"
_ROUNDS = 20


class TuningRecord(Struct, frozen=True):
    workload: str
    split: str
    policy: str
    budget: int
    baseline_seconds: float
    timings: dict[str, Timing]  # by method, of its best candidate
    counted: dict[str, float]  # the same speed-ups, by the counting profiler
    candidates: int  # that tune built
    seconds: float  # of its search
    failures: dict[str, int]


def _with_pgo(arena: Arena, stack: ExitStack) -> Program:
    """Every source is instrumented, and trained on the very run that is timed."""
    profile = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="passopt-")), "profile")
    with plain_program(arena.workload, arena.compiler, GENERATE) as counting:
        profile.write_bytes(counted_run(counting, arena.runner))
    return stack.enter_context(plain_program(arena.workload, arena.compiler, [f"-fprofile-use={profile}"]))


def _counted(arena: Arena, programs: Mapping[str, Program]) -> dict[str, float]:
    with suppress(ToolchainError):
        profiler = open_profiler(COUNTED_PROFILER, arena.compiler)
        runner = Runner(arena.workload, arena.baseline.executable, short=True)
        baseline = total(profiler.profile(arena.baseline, runner))
        return {name: baseline / total(profiler.profile(program, runner)) for name, program in programs.items()}
    return {}


def measure_tuning(
    workload: Workload,
    compiler: Compiler,
    pool: EnginePool,
    proposers: Mapping[str, Proposer],
    policy: str,
    budget: int,
    count_branches: bool = True,
) -> TuningRecord:
    """The searches share their whole-file choices, in which no proposer has a say. The first proposer is tune's."""
    with Arena(workload, compiler, pool, open_profiler("wall", compiler)) as arena, ExitStack() as stack:
        started, shared = time.monotonic(), Allowance(budget)
        start = whole_file_choices(arena, shared, count_branches)
        programs, costs = {}, []
        for name, proposer in proposers.items():
            allowance = replace(shared)
            best = select(arena, finalists(arena, start, proposer, allowance, seed=0)) if start.plans else None
            programs[name] = (best or start).program
            costs.append((allowance.spent, time.monotonic() - started))
        if count_branches:
            programs |= {FILES: start.program, PGO: _with_pgo(arena, stack)}
        baseline, executables = arena.baseline.executable, [program.executable for program in programs.values()]
        timings = dict(zip(programs, confirm(arena.runner, baseline, executables, True, _ROUNDS), strict=True))
        if TUNE in programs:
            (timings[WHOLE_RUNS],) = confirm(arena.runner, baseline, [programs[TUNE].executable], False, _ROUNDS)
        return TuningRecord(
            workload=workload.name,
            split=workload.split,
            policy=policy,
            budget=budget,
            baseline_seconds=arena.runner.baseline_seconds,
            timings=timings,
            counted=_counted(arena, dict([next(iter(programs.items()))])),
            candidates=costs[0][0],
            seconds=costs[0][1],
            failures=dict(arena.failures),
        )


def _delivered(method: str, timings: Mapping[str, Timing]) -> float:
    """tune keeps -O3 unless the gain is proved. PGO's user has no such check."""
    proof = timings[TUNE if method == WHOLE_RUNS else method]
    return timings[method].speedup if proof.is_faster or method == PGO else 1.0


def tuning_table(records: Sequence[TuningRecord]) -> str:
    timings: dict[str, dict[str, Timing]] = {}
    for record in records:
        timings.setdefault(record.workload, {}).update(record.timings)
    tuned = [record for record in records if TUNE in record.timings]
    others = [
        m for m in (WHOLE_RUNS, RANDOM, FILES, PGO, NO_COUNTS) if all(m in timings[record.workload] for record in tuned)
    ]
    rows = []
    for record in tuned:
        own, counted = record.timings[TUNE], record.counted.get(TUNE)
        rows.append(
            (
                *(record.workload, f"{record.baseline_seconds:.2f}", f"{_delivered(TUNE, record.timings):.3f}"),
                *(f"{own.interval[0]:.3f} to {own.interval[1]:.3f}", f"{counted:.3f}" if counted else ""),
                *(f"{_delivered(method, timings[record.workload]):.3f}" for method in others),
                *(str(record.candidates), f"{record.seconds:.0f}"),
            )
        )
    mean = {m: f"{geometric_mean(_delivered(m, timings[r.workload]) for r in tuned):.3f}" for m in (TUNE, *others)}
    counted_mean = f"{geometric_mean(r.counted[TUNE] for r in tuned):.3f}" if all(r.counted for r in tuned) else ""
    rows.append(("geometric mean", "", mean[TUNE], "", counted_mean, *(mean[method] for method in others), "", ""))
    headers = ("workload", "-O3, s", TUNE, "95% interval", "counted", *others, "candidates", "search, s")
    slower = sum(record.timings[TUNE].interval[1] < 1 for record in tuned)
    return (
        f"{tabulate(rows, headers, 'github', disable_numparse=True)}\n\n"
        f"Speed-ups over -O3. 1.000 is a gain that was not proved, so -O3 was kept. "
        "Counted is the best candidate's, on the short run. "
        f"{slower} of tune's {len(tuned)} best candidates were confirmed slower."
    )
