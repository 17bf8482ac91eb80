"""What `tune` and predicted plans gain over -O3 in wall-clock time, and how far its measurements hold."""

import math
import random
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from msgspec import Struct
from scipy import stats
from tabulate import tabulate

from passopt.compiler.toolchain import Compiler
from passopt.engines.pool import EnginePool
from passopt.errors import ToolchainError
from passopt.objectives.prediction import predict
from passopt.policy.actions import default_actions
from passopt.policy.proposers import Proposer
from passopt.search.options import SearchOptions
from passopt.tuning.callgrind import CallgrindProfiler
from passopt.tuning.confirmation import PairedTiming, confirm
from passopt.tuning.evaluator import (
    GENERATE,
    CandidateBudget,
    Failure,
    ProgramEvaluator,
    TunedBuild,
    counted_run,
    total,
)
from passopt.tuning.hot_functions import HotFunctions
from passopt.tuning.profilers import COUNTED_PROFILER, open_profiler
from passopt.tuning.program import LinkedProgram, linked, plain_program
from passopt.tuning.program_tuning import speedup_over
from passopt.tuning.running import Runner
from passopt.tuning.tuning import confirm_best, finalists, select, whole_file_choices
from passopt.tuning.workload import Workload

TUNE, RANDOM, FILES, PGO, NO_COUNTS = "tune", "random", "whole-file choices", "-O3 with PGO", "no branch counts"
WHOLE_RUNS = "tune, by whole runs"
_TUNING_ROUNDS = 20
_PREDICTION_ROUNDS = 12
_AGREEMENT_ROUNDS = 10
_EDITS = 3  # on each hot function
_CLEAR = math.log(1.02)  # a smaller change has no sign worth predicting
_FINALISTS = 3  # the most that a search leaves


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
    """Every source is instrumented, and trained on the very run that is timed."""
    profile = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="passopt-")), "profile")
    with plain_program(evaluator.workload, evaluator.compiler, GENERATE) as counting:
        profile.write_bytes(counted_run(counting, evaluator.runner))
    return stack.enter_context(plain_program(evaluator.workload, evaluator.compiler, [f"-fprofile-use={profile}"]))


def _counted(evaluator: ProgramEvaluator, programs: Mapping[str, LinkedProgram]) -> dict[str, float]:
    with suppress(ToolchainError):
        profiler = open_profiler(COUNTED_PROFILER, evaluator.compiler)
        runner = Runner(evaluator.workload, evaluator.baseline.executable, short=True)
        baseline = total(profiler.profile(evaluator.baseline, runner))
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
    with ProgramEvaluator(workload, compiler, pool, open_profiler("wall", compiler)) as evaluator, ExitStack() as stack:
        started, shared = time.monotonic(), CandidateBudget(budget)
        start = whole_file_choices(evaluator, shared, count_branches)
        programs, costs = {}, []
        for name, proposer in proposers.items():
            own_budget = replace(shared)
            best = select(evaluator, finalists(evaluator, start, proposer, own_budget, seed=0)) if start.plans else None
            programs[name] = (best or start).program
            costs.append((own_budget.spent, time.monotonic() - started))
        if count_branches:
            programs |= {FILES: start.program, PGO: _with_pgo(evaluator, stack)}
        baseline, executables = evaluator.baseline.executable, [program.executable for program in programs.values()]
        timings = dict(
            zip(programs, confirm(evaluator.runner, baseline, executables, True, _TUNING_ROUNDS), strict=True)
        )
        if TUNE in programs:
            (timings[WHOLE_RUNS],) = confirm(
                evaluator.runner, baseline, [programs[TUNE].executable], False, _TUNING_ROUNDS
            )
        return TuningRecord(
            workload=workload.name,
            split=workload.split,
            policy=policy,
            budget=budget,
            baseline_seconds=evaluator.runner.baseline_seconds,
            timings=timings,
            counted=_counted(evaluator, dict([next(iter(programs.items()))])),
            candidates=costs[0][0],
            seconds=costs[0][1],
            failures=dict(evaluator.failures),
        )


def _delivered(method: str, timings: Mapping[str, PairedTiming]) -> float:
    """tune keeps -O3 unless the gain is proved. PGO's user has no such check."""
    proof = timings[TUNE if method == WHOLE_RUNS else method]
    return timings[method].speedup if proof.is_faster or method == PGO else 1.0


def tuning_table(records: Sequence[TuningRecord]) -> str:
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
        f"{tabulate(rows, headers, 'github', disable_numparse=True)}\n\n"
        f"Speed-ups over -O3. 1.000 is a gain that was not proved, so -O3 was kept. "
        "Counted is the best candidate's, on the short run. "
        f"{slower} of tune's {len(tuned)} best candidates were confirmed slower."
    )


class PredictionRecord(Struct, frozen=True):
    workload: str
    split: str
    policy: str
    timing: PairedTiming


def measure_prediction(
    workload: Workload, compiler: Compiler, pool: EnginePool, proposer: Proposer, policy: str
) -> PredictionRecord:
    """The files where the run spends no time are left as they are, as they cannot matter."""
    with ProgramEvaluator(workload, compiler, pool, open_profiler("wall", compiler)) as evaluator:
        parts = list(evaluator.baseline.parts)
        for index, file in evaluator.files.items():
            parts[index] = replace(parts[index], object=predict(file.unit, pool, proposer, SearchOptions()).result)
        with linked(workload, compiler, parts) as program:
            (timing,) = confirm(
                evaluator.runner, evaluator.baseline.executable, [program.executable], True, _PREDICTION_ROUNDS
            )
    return PredictionRecord(workload.name, workload.split, policy, timing)


def prediction_table(records: Sequence[PredictionRecord]) -> str:
    speedups = [record.timing.speedup for record in records]
    return (
        f"Predicted plans ran at {geometric_mean(speedups):.3f} times the speed of -O3 on {len(records)} workloads, "
        f"from {min(speedups):.3f} to {max(speedups):.3f}: "
        f"{sum(record.timing.is_faster for record in records)} confirmed faster, "
        f"and {sum(record.timing.interval[1] < 1 for record in records)} slower."
    )


class Agreement(Struct, frozen=True):
    workload: str
    split: str
    confirmed: list[float]  # each build's speed-up over the first
    predicted: dict[str, list[float]]  # the same, by each profiler


def _variants(evaluator: ProgramEvaluator, count: int) -> list[TunedBuild]:
    start = evaluator.keep({index: file.plan("light") for index, file in evaluator.files.items()})
    actions, rng = default_actions("speed"), random.Random(evaluator.workload.name)
    hot, builds = HotFunctions(evaluator, start, actions), [start]
    for _ in range(count):
        lists = {function: episode.passes for function, episode in hot.episodes.items()}
        for function in [*lists] * _EDITS:
            lists[function] = rng.choice(actions.actions[1:]).apply(lists[function])
        with suppress(*Failure):
            builds.append(evaluator.keep(hot.plans(lists)))
    return builds


def _counted_costs(evaluator: ProgramEvaluator, program: LinkedProgram, runner: Runner) -> dict[str, float]:
    """By each profiler that works here and needs no reference."""
    costs = {}
    with suppress(ToolchainError):
        costs["blocks"] = total(open_profiler("blocks", evaluator.compiler).profile(program, runner))
    with suppress(ToolchainError):
        events = CallgrindProfiler(evaluator.compiler).events(program, runner).values()
        costs["callgrind"] = sum(each.cost for each in events)
        costs["callgrind's instructions alone"] = sum(each.instructions for each in events)
    with suppress(ToolchainError):
        costs["perf"] = total(open_profiler("perf", evaluator.compiler).profile(program, evaluator.runner))
    return costs


def measure_agreement(workload: Workload, compiler: Compiler, pool: EnginePool, variants: int) -> Agreement:
    with ProgramEvaluator(workload, compiler, pool, open_profiler("wall", compiler)) as evaluator:
        first, *others = programs = [build.program for build in _variants(evaluator, variants)]
        short = Runner(workload, first.executable, short=True)
        before, *after = (_counted_costs(evaluator, program, short) for program in programs)
        predicted = {name: [cost / each[name] for each in after] for name, cost in before.items()}
        predicted["wall"] = [speedup_over(evaluator, program, first, 1) for program in others]
        timings = confirm(
            evaluator.runner, first.executable, [program.executable for program in others], True, _AGREEMENT_ROUNDS
        )
    return Agreement(workload.name, workload.split, [timing.speedup for timing in timings], predicted)


def agreement_table(records: Sequence[Agreement]) -> str:
    confirmed, rows = [math.log(speedup) for record in records for speedup in record.confirmed], []
    for name in sorted(set.intersection(*(set(record.predicted) for record in records))):
        predicted = [math.log(speedup) for record in records for speedup in record.predicted[name]]
        pairs = list(zip(predicted, confirmed, strict=True))
        clear = [ours * real > 0 for ours, real in pairs if abs(real) > _CLEAR]
        rows.append(
            (
                name,
                f"{stats.pearsonr(predicted, confirmed).statistic:.2f}",
                f"{stats.spearmanr(predicted, confirmed).statistic:.2f}",
                f"{sum(clear)} of {len(clear)}",
            )
        )
    headers = ("profiler", "Pearson", "Spearman", "right sign, of changes past 2%")
    table = tabulate(rows, headers, "github", disable_numparse=True)
    return f"Log speed-ups of {len(confirmed)} builds of {len(records)} workloads, against confirmed ones.\n\n{table}"


class NullTrial(Struct, frozen=True):
    workload: str
    seconds: float
    timing: PairedTiming


def null_trials(workload: Workload, compiler: Compiler, pool: EnginePool, count: int) -> Iterator[NullTrial]:
    """On the short run, which is the noisier. Neither step looks at the bytes, so equal ones get no short cut."""
    workload = replace(workload, run=workload.short_run or workload.run)
    with ProgramEvaluator(workload, compiler, pool, open_profiler("wall", compiler)) as evaluator:
        for _ in range(count):
            if proof := confirm_best(evaluator, [evaluator.keep({}) for _ in range(_FINALISTS)]):
                yield NullTrial(workload.name, evaluator.runner.baseline_seconds, proof[1])


def false_win_summary(trials: Sequence[NullTrial]) -> str:
    wins, names = sum(trial.timing.is_faster for trial in trials), {trial.workload for trial in trials}
    return (
        f"Given the baseline as every candidate, tune claimed a win in {wins} of {len(trials)} trials, "
        f"on the short runs of {len(names)} workloads."
    )
