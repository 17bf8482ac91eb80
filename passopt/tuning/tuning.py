"""Tuning one program: whole-file choices, then each hot function's passes, then a confirmation by paired runs at 95%.

The whole-file choices are the early module pipeline, branch counts, inlining and the code generator's options. They
move cost between functions, so only the whole run's cost judges them.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from msgspec.structs import replace

from passopt.driver.result import summarise_for_speed
from passopt.errors import ToolchainError
from passopt.levers import codegen_options
from passopt.objectives.speed import COMPILERS_OWN
from passopt.plans.plan import SpeedPlan
from passopt.policy.proposers import Proposer
from passopt.tuning.confirmation import PairedTiming, RunTimings, confirm_runs
from passopt.tuning.evaluator import CandidateBudget, Failure, Plans, ProgramEvaluator, TunedBuild, branch_counts, total
from passopt.tuning.hot_functions import HotFunctions, tune_functions
from passopt.tuning.program import ELSEWHERE, FunctionId, LinkedProgram, Profile
from passopt.tuning.running import RunFailure, Runner

_WORTH_A_SECOND_LOOK, _WORTH_KEEPING = 1.006, 1.004
_FRESH_RUNS = 2
_INLINE_THRESHOLDS = (1000, 3000, 60)
_MOST_FORCED_CALLEES = 3
_COUNTED_STAGES, _STAGES = ("light", "stock"), ("light", COMPILERS_OWN, "stock")  # with branch counts, then without
_ROOM_LEFT = {"light": 1.015, "stock": 1.0, COMPILERS_OWN: 0.99}  # for each function's own passes to gain more

Change = Callable[[int, SpeedPlan], SpeedPlan]
_PROGRAM_SHARE = 0.3  # of the candidates, at most
_FEWEST_FOR_THE_PROGRAM = 4
_SELECTION_RUNS = 4
_SMALLEST_SHARE_SHOWN = 0.01


def speedup_over(evaluator: ProgramEvaluator, candidate: LinkedProgram, reference: LinkedProgram, runs: int) -> float:
    pairs = [evaluator.compare(candidate, reference) for _ in range(runs if evaluator.profiler.noisy else 1)]
    return geometric_mean(total(theirs) / total(ours) for ours, theirs in pairs)


def _with_threshold(threshold: int, _: int, plan: SpeedPlan) -> SpeedPlan:
    return replace(plan, inline_threshold=threshold) if plan.stage and plan.stage.pipeline else plan


def _with_inlined(callee: FunctionId, source: int, plan: SpeedPlan) -> SpeedPlan:
    if source != callee.source or not (plan.stage and plan.stage.pipeline):
        return plan
    return replace(plan, stage=replace(plan.stage, inlining={**plan.stage.inlining, callee.name: "always"}))


def _toggled(option: str, rivals: tuple[str, ...], _: int, plan: SpeedPlan) -> SpeedPlan:
    if not plan.stage or plan.frozen:
        return plan
    options = codegen_options.toggled(set(plan.stage.backend).difference(set(rivals) - {option}), option)
    return replace(plan, stage=replace(plan.stage, backend=options))


class ProgramTuning:
    """Searches for the choices that hold for whole files, and keeps the fastest build in `best`."""

    def __init__(self, evaluator: ProgramEvaluator, budget: CandidateBudget, start: TunedBuild | None = None) -> None:
        self._evaluator, self._budget = evaluator, budget
        self.best = start or TunedBuild({}, evaluator.baseline)

    def choose_stage(self, counts: bytes) -> None:
        """Keep the best early module pipeline, even if the baseline is better still: later choices start from it."""
        evaluator, scores = self._evaluator, list[tuple[float, TunedBuild]]()
        for stage, profile in (*((name, counts) for name in _COUNTED_STAGES), *((name, b"") for name in _STAGES)):
            plans = {index: file.first_plan(stage, profile) for index, file in evaluator.files.items()}
            if self._budget.left and all(plans != earlier.plans for _, earlier in scores):
                self._budget.spend()
                with suppress(*Failure):
                    build = evaluator.keep(plans)
                    speedup = speedup_over(evaluator, build.program, evaluator.baseline, _FRESH_RUNS)
                    scores.append((speedup * _ROOM_LEFT[stage], build))
        if scores:
            self.best = max(scores, key=lambda score: score[0])[1]

    def improve(self) -> None:
        for change in self._changes():
            if not (self._budget.left and self.best.plans):
                return
            if (plans := {index: change(index, plan) for index, plan in self.best.plans.items()}) != self.best.plans:
                self._budget.spend()
                with suppress(*Failure):
                    self._try(plans)

    def _try(self, plans: Plans) -> None:
        evaluator, best = self._evaluator, self.best.program
        with evaluator.program(plans) as program:
            if all(a.object.content == b.object.content for a, b in zip(program.parts, best.parts, strict=True)):
                return
            if speedup_over(evaluator, program, best, 1) < _WORTH_A_SECOND_LOOK:
                return
            if speedup_over(evaluator, program, best, _FRESH_RUNS) < _WORTH_KEEPING:
                return
        self.best = evaluator.keep(plans)

    def _changes(self) -> Iterator[Change]:
        """Yield the changes to try. The likeliest gains come first, for the sake of a small budget."""
        architecture = self._evaluator.baseline.parts[0].object.architecture
        choices = codegen_options.speed_choices(architecture, not self._evaluator.options.no_secrets)
        yield partial(_with_threshold, _INLINE_THRESHOLDS[0])
        yield from (partial(_toggled, rivals[0], rivals) for rivals in choices[:4])
        yield from (partial(_with_threshold, threshold) for threshold in _INLINE_THRESHOLDS[1:])
        with suppress(*Failure):
            yield from (partial(_with_inlined, callee) for callee in self._hot_callees()[:_MOST_FORCED_CALLEES])
        yield from (partial(_toggled, rivals[0], rivals) for rivals in choices[4:])
        yield from (partial(_toggled, option, rivals) for rivals in choices for option in rivals[1:])

    def _hot_callees(self) -> list[FunctionId]:
        """Return the hot functions that are still called, and that may be inlined."""
        profile = self._evaluator.profile(self.best.program)
        return [
            function
            for function in sorted(profile, key=profile.__getitem__, reverse=True)
            if profile[function] > 0.05 * total(profile)
            and (file := self._evaluator.files.get(function.source))
            and file.may_restage
            and function.name in file.graph().callers
            and file.graph().allows(function.name, "always")
        ]


def whole_file_choices(evaluator: ProgramEvaluator, budget: CandidateBudget, count_branches: bool = True) -> TunedBuild:
    """Return the build with the best whole-file choices, or the baseline if no candidate was built and ran right."""
    counts = b""
    if count_branches and any(file.may_restage for file in evaluator.files.values()):
        try:
            counts = branch_counts(evaluator)
        except (ToolchainError, *Failure) as error:
            warnings.warn(f"tuning without branch counts, which gains less: {error}", stacklevel=1)
    tuning = ProgramTuning(evaluator, budget.part(max(_FEWEST_FOR_THE_PROGRAM, int(_PROGRAM_SHARE * budget.limit))))
    tuning.choose_stage(counts)
    tuning.improve()
    return tuning.best


def finalists(
    evaluator: ProgramEvaluator, start: TunedBuild, proposer: Proposer, budget: CandidateBudget, seed: int
) -> list[TunedBuild]:
    """Return `start`, then that with each hot function's best passes, then that with the last whole-file changes."""
    found = [start]
    with suppress(*Failure):
        hot = HotFunctions(evaluator, start, proposer.actions)
        first = hot.plans()
        tune_functions(hot, proposer, budget.part(budget.left - 1), seed)
        if hot.plans() != first:
            budget.spend()
            found.append(evaluator.keep(hot.plans()))
    tuning = ProgramTuning(evaluator, budget, found[-1])
    tuning.improve()
    return found if tuning.best is found[-1] else [*found, tuning.best]


def select(evaluator: ProgramEvaluator, candidates: Sequence[TunedBuild]) -> TunedBuild | None:
    """Return the fastest of the candidates whose runs are right, or None if there is none."""
    scores = []
    for candidate in candidates:
        with suppress(*Failure):
            scores.append((speedup_over(evaluator, candidate.program, evaluator.baseline, _SELECTION_RUNS), candidate))
    return max(scores, key=lambda score: score[0])[1] if scores else None


def confirm_best(evaluator: ProgramEvaluator, candidates: Sequence[TunedBuild]) -> tuple[TunedBuild, RunTimings] | None:
    """Return the best candidate, timed by runs that had no part in choosing it, or None if none ran right."""
    if winner := select(evaluator, candidates):
        baseline, (first, *more) = evaluator.baseline, evaluator.runners
        if evaluator.profiler.short and evaluator.workload.short_run:
            first = Runner(evaluator.workload, baseline.executable)
        try:
            return winner, confirm_runs([first, *more], baseline.executable, winner.program.executable, baseline.waits)
        except RunFailure as failure:
            evaluator.failures[failure.reason] += 1
    return None


@dataclass(frozen=True)
class HotFunction:
    source: str
    name: str
    share: float  # of the profile of the program that was written
    passes: str  # as `opt -passes=` takes them; empty in a file that has no plan
    options: tuple[str, ...]
    summary: str  # of both, for people to read


@dataclass(frozen=True)
class Tuned:
    """What `passopt tune` writes and reports: the tuned program if its gain is confirmed, and else the baseline."""

    executable: bytes  # empty where the user's own build makes it
    plans: Mapping[Path, SpeedPlan]  # by the path that each belongs at; none if the baseline is kept
    runs: RunTimings | None  # of the best candidate, kept or not
    holdouts: RunTimings | None  # likewise
    fallback: str | None  # why the baseline is kept
    functions: tuple[HotFunction, ...]

    def of_result(self, timings: RunTimings | None) -> PairedTiming:
        """Return what `runs` or `holdouts` mean for the program that is kept. The baseline's speed-up is 1."""
        timing = timings.overall if timings else PairedTiming(1.0, (1.0, 1.0), 0)
        low, high = timing.interval
        return PairedTiming(1.0, (min(low, 1.0), max(high, 1.0)), timing.pairs) if self.fallback else timing


def _functions(sources: Sequence[Path], profile: Profile, plans: Plans) -> tuple[HotFunction, ...]:
    found = []
    for function in sorted(profile, key=profile.__getitem__, reverse=True):
        if function != ELSEWHERE and (share := profile[function] / total(profile)) >= _SMALLEST_SHARE_SHOWN:
            plan = plans.get(function.source, SpeedPlan())
            source, name = str(sources[function.source]), function.name
            passes, options = plan.passes_of(name), plan.options.get(name, ())
            found.append(HotFunction(source, name, share, passes, options, summarise_for_speed(plan, name)))
    return tuple(found)


def _reason_for_no_candidate(evaluator: ProgramEvaluator) -> str:
    if evaluator.files:
        return "no candidate was built and ran right"
    for source, reason in evaluator.left_alone.items():
        return f"{source} is left as it is: {reason}"
    unseen = evaluator.profiler.name == "wall" and set(evaluator.baseline_profile) == {ELSEWHERE}
    hint = ": is it very short, linked statically, or ended by _exit?" * unseen
    return f"the profile shows no time in code that passopt may change{hint}"


def reason_against(runs: RunTimings, holdouts: RunTimings | None) -> str | None:
    """Return why a candidate with these timings is not kept, or None if it is."""
    if runs.overall.is_slower:
        return "the best candidate is slower"
    for command, timing in (*runs.each.items(), *(holdouts.each.items() if holdouts else ())):
        if timing.is_slower:
            return f"the best candidate is slower on {command}"
    if holdouts and holdouts.overall.is_slower:
        return "the best candidate is slower on the holdouts"
    return None if runs.overall.is_faster else "the interval includes 1, so the gain is not confirmed"


def judged(evaluator: ProgramEvaluator, candidates: Sequence[TunedBuild]) -> Tuned:
    """Time the best of `candidates` on the runs and the holdouts, and return it or else the baseline."""
    baseline, build = evaluator.baseline, evaluator.build
    winner, runs = confirm_best(evaluator, candidates) or (None, None)
    holdouts = None
    reason: str | None = _reason_for_no_candidate(evaluator)
    if winner and runs:
        try:
            if evaluator.holdouts:
                programs = (baseline.executable, winner.program.executable)
                holdouts = confirm_runs(evaluator.holdouts, *programs, baseline.waits)
            reason = reason_against(runs, holdouts)
        except RunFailure as failure:
            evaluator.failures[failure.reason] += 1
            reason = f"the best candidate fails on a holdout: {failure}"
    kept, profile, plans = TunedBuild({}, baseline), evaluator.baseline_profile, {}
    if winner and runs and not reason:
        kept, profile, speedup = winner, evaluator.profile(winner.program), round(runs.overall.speedup, 4)
        for index, plan in winner.plans.items():
            others = tuple(sorted(build.other_builds(index) - {plan.fingerprint}))
            plans[build.plan_paths[index]] = replace(plan, speedup=speedup, other_builds=others)
    functions = _functions(build.sources, profile, kept.plans)
    return Tuned(build.deliverable(kept.program), plans, runs, holdouts, reason, functions)


def tune(
    evaluator: ProgramEvaluator, proposer: Proposer, budget: CandidateBudget, seed: int, count_branches: bool = True
) -> Tuned:
    """Search within `budget`, and return the program to keep."""
    if evaluator.files and (start := whole_file_choices(evaluator, budget, count_branches)).plans:
        return judged(evaluator, finalists(evaluator, start, proposer, budget, seed))
    return judged(evaluator, [])
