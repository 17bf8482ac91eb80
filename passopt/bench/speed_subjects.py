"""What predicted plans gain over -O3 in wall-clock time, and how far `tune`'s measurements hold."""

import hashlib
import math
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean

from msgspec import Struct
from scipy import stats
from tqdm import tqdm

from passopt.bench.results import Item, Journal, Report, markdown_table
from passopt.bench.subjects import Benchmark
from passopt.driver.policies import load_proposer
from passopt.engines.pool import EnginePool
from passopt.errors import ToolchainError
from passopt.policy.actions import default_actions
from passopt.policy.network import SPEC_FILE, Policy, find_policy
from passopt.policy.proposers import PolicyProposer
from passopt.tuning.callgrind import CallgrindProfiler
from passopt.tuning.confirmation import PairedTiming, confirm
from passopt.tuning.evaluator import (
    Failure,
    ProgramEvaluator,
    TunedBuild,
    total,
)
from passopt.tuning.hot_functions import HotFunctions
from passopt.tuning.profilers import open_profiler
from passopt.tuning.program import LinkedProgram, linked
from passopt.tuning.running import Runner
from passopt.tuning.suite import builtin_names, builtin_workloads, for_training
from passopt.tuning.tuning import confirm_best, speedup_over
from passopt.tuning.workload import Workload

_PREDICTION_ROUNDS = 12
_THRESHOLDS = (0.0, 0.005, 0.01, 0.02, 0.04)
_AGREEMENT_ROUNDS = 10
_EDITS = 3  # on each hot function
_CLEAR = math.log(1.02)  # a smaller change has no sign worth predicting
_VARIANTS, _DRAWS_FOR_EACH, _NULL_TRIALS = 35, 3, 100
_FINALISTS = 3  # the most that a search leaves


def _timings(
    evaluator: ProgramEvaluator, programs: Iterable[LinkedProgram], rounds: int, in_turns: bool = True
) -> list[PairedTiming]:
    executables = [program.executable for program in programs]
    return confirm(evaluator.runner, evaluator.baseline.executable, executables, in_turns, rounds)


class PredictionRecord(Struct, frozen=True):
    workload: str
    split: str
    policy: str
    threshold: float | None  # the policy's `gain_threshold`
    timing: PairedTiming | None  # None if the plans give the compiler's own objects


def _measure_predictions(
    evaluator: ProgramEvaluator, policy: Policy, thresholds: Sequence[float | None]
) -> Iterator[PairedTiming | None]:
    """Time the program with predicted plans for its hot files, at each threshold. The other files cannot matter."""
    parts = list(evaluator.baseline.parts)
    timings: dict[tuple[bytes, ...], PairedTiming | None] = {tuple(part.object.content for part in parts): None}
    for threshold in thresholds:
        for index, file in evaluator.files.items():
            predicted = file.search(PolicyProposer(replace(policy, gain_threshold=threshold)))
            parts[index] = replace(parts[index], object=predicted.result)
        if (objects := tuple(part.object.content for part in parts)) not in timings:
            with linked(evaluator.workload, evaluator.compiler, parts) as program:
                (timings[objects],) = _timings(evaluator, [program], _PREDICTION_ROUNDS)
        yield timings[objects]


def _prediction_table(records: Sequence[PredictionRecord]) -> str:
    rows = []
    for threshold in dict.fromkeys(record.threshold for record in records):
        timings = [record.timing for record in records if record.threshold == threshold]
        speedups, timed = [each.speedup if each else 1.0 for each in timings], list(filter(None, timings))
        figures = (f"{each(speedups):.3f}" for each in (geometric_mean, min, max))
        confirmed = (str(sum(each.is_faster for each in timed)), str(sum(each.is_slower for each in timed)))
        shown = "none" if threshold is None else f"{threshold:.1%}"
        rows.append((shown, f"{len(timed)} of {len(timings)}", *figures, *confirmed))
    headers = ("threshold", "programs changed", "speed-up over -O3", "least", "most", "faster", "slower")
    return markdown_table(headers, rows)


class Agreement(Struct, frozen=True):
    workload: str
    split: str
    confirmed: list[float]  # each build's speed-up over the first
    predicted: dict[str, list[float]]  # the same, by each profiler


def _variants(evaluator: ProgramEvaluator, stack: ExitStack) -> list[LinkedProgram]:
    """Return a first build, and then others that all differ. Each has random edits to the hot functions of one file.

    They last as long as `stack`, and are not checked: a repair would undo most of the edits.
    """
    plans = {index: file.first_plan("light") for index, file in evaluator.files.items()}
    first = stack.enter_context(evaluator.program(plans, checked=False))
    actions, rng = default_actions("speed"), random.Random(evaluator.workload.name)
    hot, builds = HotFunctions(evaluator, TunedBuild(plans, first), actions), {first.executable.read_bytes(): first}
    for _ in range(_DRAWS_FOR_EACH * _VARIANTS):
        (source,) = rng.choices([function.source for function in hot.first_costs], list(hot.first_costs.values()))
        lists = {function: episode.passes for function, episode in hot.episodes.items() if function.source == source}
        for function in [*lists] * _EDITS:
            lists[function] = rng.choice(actions.actions[1:]).apply(lists[function])
        with suppress(*Failure):
            program = stack.enter_context(evaluator.program(hot.plans(lists), checked=False))
            builds.setdefault(program.executable.read_bytes(), program)
        if len(builds) > _VARIANTS:
            break
    return list(builds.values())


def _counted_costs(evaluator: ProgramEvaluator, program: LinkedProgram, runner: Runner) -> dict[str, float]:
    """Return the program's cost by each profiler that works here and needs no reference run."""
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


def _measure_agreement(evaluator: ProgramEvaluator, stack: ExitStack) -> Agreement:
    """Set each profiler's speed-ups beside confirmed ones, over builds with random edits on each hot function."""
    first, *others = programs = _variants(evaluator, stack)
    short = Runner(evaluator.workload, first.executable, short=True)
    before, *after = (_counted_costs(evaluator, program, short) for program in programs)
    predicted = {name: [cost / each[name] for each in after] for name, cost in before.items()}
    predicted["wall"] = [speedup_over(evaluator, program, first, 1) for program in others]
    timings = confirm(evaluator.runner, first.executable, [p.executable for p in others], True, _AGREEMENT_ROUNDS)
    return Agreement(evaluator.workload.name, evaluator.workload.split, [t.speedup for t in timings], predicted)


def _agreement_table(records: Sequence[Agreement]) -> str:
    confirmed, rows = [math.log(speedup) for record in records for speedup in record.confirmed], []
    for name in sorted(set.intersection(*(set(record.predicted) for record in records))):
        predicted = [math.log(speedup) for record in records for speedup in record.predicted[name]]
        pairs = list(zip(predicted, confirmed, strict=True))
        clear = [ours * real > 0 for ours, real in pairs if abs(real) > _CLEAR]
        correlations = (f"{kind(predicted, confirmed).statistic:.2f}" for kind in (stats.pearsonr, stats.spearmanr))
        rows.append((name, *correlations, f"{sum(clear)} of {len(clear)}"))
    headers = ("profiler", "Pearson", "Spearman", "right sign, of changes past 2%")
    table = markdown_table(headers, rows)
    return f"Log speed-ups of {len(confirmed)} builds of {len(records)} workloads, against confirmed ones.\n\n{table}"


class NullTrial(Struct, frozen=True):
    workload: str
    seconds: float
    timing: PairedTiming


def _false_win_summary(trials: Sequence[NullTrial]) -> str:
    wins, names = sum(trial.timing.is_faster for trial in trials), {trial.workload for trial in trials}
    return (
        f"Given the baseline as every candidate, tune claimed a win in {wins} of {len(trials)} trials, "
        f"on the short runs of {len(names)} workloads."
    )


@dataclass(frozen=True)
class SpeedBenchmark:
    """The subjects of `passopt bench` that time programs. Each needs the machine to itself."""

    benchmark: Benchmark
    names: Sequence[str]  # of workloads; none for all of the split
    candidates: int
    policy_folder: Path

    @cached_property
    def _policy(self) -> Policy:
        return load_proposer(self.policy_folder, False, "speed").policy

    @cached_property
    def policy(self) -> str:
        """A hash that identifies the speed policy."""
        return hashlib.sha256((find_policy(self.policy_folder) / SPEC_FILE).read_bytes()).hexdigest()[:12]

    def _journal(self, name: str, shape: type[Item]) -> Journal[Item]:
        version = self.benchmark.selection.toolchain.compiler.version
        return Journal(self.benchmark.folder / f"{name}-clang-{version}.jsonl", shape)

    def _missing(self, done: Collection[str] = (), split: str | None = None) -> list[Workload]:
        split = split or self.benchmark.selection.split
        names = [name for name in self.names or builtin_names(split) if name.lower() not in done]
        return builtin_workloads(split, names) if self.benchmark.measuring else []

    def _evaluators(self, workloads: Sequence[Workload]) -> Iterator[ProgramEvaluator]:
        compiler, library = self.benchmark.selection.toolchain.compiler, self.benchmark.selection.toolchain.library
        with EnginePool(library, self.benchmark.jobs) as pool:
            for workload in tqdm(workloads, unit=" workloads", disable=None, leave=False):
                with ProgramEvaluator(workload, compiler, pool, open_profiler("wall", compiler)) as evaluator:
                    yield evaluator

    def predictions(self) -> Report | None:
        """Time the plans that a user gets with no workload: at the policy's threshold, or on development at several."""
        journal, policy = self._journal("predictions", PredictionRecord), self._policy
        setting = {"split": (split := self.benchmark.selection.split), "policy": self.policy}
        thresholds = _THRESHOLDS if split == "development" else (policy.gain_threshold,)
        for evaluator in self._evaluators(self._missing([record.workload for record in journal.read(**setting)])):
            timings = list(_measure_predictions(evaluator, policy, thresholds))
            for threshold, timing in zip(thresholds, timings, strict=True):
                journal.append(PredictionRecord(evaluator.workload.name, split, self.policy, threshold, timing))
        return Report(_prediction_table(records), records) if (records := journal.read(**setting)) else None

    def profilers(self) -> Report | None:
        """Measure how well each profiler predicts timings. A choice rests on that, so the split is development."""
        journal = self._journal("profilers", Agreement)
        missing = self._missing([each.workload for each in journal.read()], "development")
        for evaluator in self._evaluators(list(map(for_training, missing))):
            with ExitStack() as stack:
                journal.append(_measure_agreement(evaluator, stack))
        return Report(_agreement_table(records), records) if (records := journal.read()) else None

    def false_wins(self) -> Report | None:
        """Count how often tune confirms a gain when each finalist is the baseline, on the short and noisier run."""
        journal = self._journal(f"false-wins-{self.benchmark.selection.split}", NullTrial)
        workloads = [replace(each, run=each.short_run or each.run) for each in self._missing()]
        for index, workload in enumerate(workloads):
            wanted = _NULL_TRIALS * (index + 1) // len(workloads) - len(journal.read())
            for evaluator in self._evaluators([workload] if wanted > 0 else []):
                for _ in range(wanted):  # nothing looks at the bytes, so equal ones get no short cut
                    if best := confirm_best(evaluator, [evaluator.keep({}) for _ in range(_FINALISTS)]):
                        journal.append(NullTrial(workload.name, evaluator.runner.baseline_seconds, best[1].overall))
        return Report(_false_win_summary(records), records) if (records := journal.read()) else None
