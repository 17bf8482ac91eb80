"""What `tune` gains over -O3 in wall-clock time."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from msgspec import Struct

from passopt.bench.results import Report, markdown_table
from passopt.bench.speed_subjects import SpeedBenchmark, _timings
from passopt.errors import ToolchainError
from passopt.policy.proposers import Proposer, RandomProposer
from passopt.tuning.confirmation import PairedTiming
from passopt.tuning.evaluator import (
    GENERATE,
    CandidateBudget,
    ProgramEvaluator,
    counted_run,
    total,
)
from passopt.tuning.profilers import COUNTED_PROFILER, open_profiler
from passopt.tuning.program import LinkedProgram, plain_program
from passopt.tuning.running import Runner
from passopt.tuning.tuning import finalists, select, whole_file_choices

TUNE, RANDOM, FILES, PGO, NO_COUNTS = "tune", "random", "whole-file choices", "-O3 with PGO", "no branch counts"
WHOLE_RUNS = "tune, by whole runs"
_TUNING_ROUNDS = 20


class TuningRecord(Struct, frozen=True):
    workload: str
    split: str
    policy: str
    budget: int
    baseline_seconds: float
    timings: dict[str, PairedTiming]  # by method, of its best candidate
    counted: dict[str, float]  # the same speed-ups, by the counting profiler
    candidates: int  # that tune built
    seconds: float  # of its search
    failures: dict[str, int]


def _with_pgo(evaluator: ProgramEvaluator, stack: ExitStack) -> LinkedProgram:
    """Build the program with the compiler's own PGO, trained on the very run that is timed."""
    profile = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="passopt-")), "profile")
    with plain_program(evaluator.workload, evaluator.compiler, GENERATE) as counting:
        profile.write_bytes(counted_run(counting, evaluator.runner))
    return stack.enter_context(plain_program(evaluator.workload, evaluator.compiler, [f"-fprofile-use={profile}"]))


def _counted(evaluator: ProgramEvaluator, method: str, program: LinkedProgram) -> dict[str, float]:
    with suppress(ToolchainError):
        profiler = open_profiler(COUNTED_PROFILER, evaluator.compiler)
        runner = Runner(evaluator.workload, evaluator.baseline.executable, short=True)
        return {method: total(profiler.profile(evaluator.baseline, runner)) / total(profiler.profile(program, runner))}
    return {}


def _measure_tuning(
    evaluator: ProgramEvaluator, proposers: Mapping[str, Proposer], policy: str, candidates: int
) -> TuningRecord:
    """Tune with each proposer, from whole-file choices that they share. The first one's costs are recorded."""
    started, shared, count_branches = time.monotonic(), CandidateBudget(candidates), NO_COUNTS not in proposers
    start = whole_file_choices(evaluator, shared, count_branches)
    programs, costs = {}, []
    for name, proposer in proposers.items():
        budget = replace(shared)
        best = select(evaluator, finalists(evaluator, start, proposer, budget, seed=0)) if start.plans else None
        programs[name] = (best or start).program
        costs.append((budget.spent, time.monotonic() - started))
    with ExitStack() as stack:
        if count_branches:
            programs |= {FILES: start.program, PGO: _with_pgo(evaluator, stack)}
        timings = dict(zip(programs, _timings(evaluator, programs.values(), _TUNING_ROUNDS), strict=True))
    if TUNE in programs:
        (timings[WHOLE_RUNS],) = _timings(evaluator, [programs[TUNE]], _TUNING_ROUNDS, in_turns=False)
    first = next(iter(programs))
    return TuningRecord(
        workload=evaluator.workload.name,
        split=evaluator.workload.split,
        policy=policy,
        budget=candidates,
        baseline_seconds=evaluator.runner.baseline_seconds,
        timings=timings,
        counted=_counted(evaluator, first, programs[first]),
        candidates=costs[0][0],
        seconds=costs[0][1],
        failures=dict(evaluator.failures),
    )


def _delivered(method: str, timings: Mapping[str, PairedTiming]) -> float:
    """Return the speed-up that a user gets. tune keeps -O3 unless the gain is confirmed, and PGO has no such check."""
    deciding = timings[TUNE if method == WHOLE_RUNS else method]
    return timings[method].speedup if deciding.is_faster or method == PGO else 1.0


def _tuning_table(records: Sequence[TuningRecord]) -> str:
    timings: dict[str, dict[str, PairedTiming]] = {}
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
        f"{markdown_table(headers, rows)}\n\n"
        f"Speed-ups over -O3. 1.000 is a gain that was not confirmed, so -O3 was kept. "
        "Counted is the best candidate's, on the short run. "
        f"{slower} of tune's {len(tuned)} best candidates were confirmed slower."
    )


def tune_report(speed: SpeedBenchmark, method: str = TUNE) -> Report | None:
    """Set tune's gains beside those of random search and of the compiler's own PGO."""
    journal = speed._journal("tunings", TuningRecord)
    setting = {"split": speed.benchmark.selection.split, "policy": speed.policy, "budget": speed.candidates}
    done = [record.workload for record in journal.read(**setting) if method in record.timings]
    controls = {RANDOM: RandomProposer(speed._proposer.actions)} if method == TUNE else {}
    for evaluator in speed._evaluators(speed._missing(done)):
        proposers = {method: speed._proposer, **controls}
        journal.append(_measure_tuning(evaluator, proposers, speed.policy, speed.candidates))
    records = journal.read(**setting)
    return Report(_tuning_table(records), records) if any(TUNE in record.timings for record in records) else None
