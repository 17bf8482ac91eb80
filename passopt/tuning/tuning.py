"""Tuning one program: each hot file's choices, then each hot function's passes, then a confirmation by paired runs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from msgspec.structs import replace

from passopt.driver.result import summarise_for_speed
from passopt.plans.plan import SpeedPlan
from passopt.policy.proposers import Proposer
from passopt.tuning.confirmation import PairedTiming, RunTimings, confirm_runs
from passopt.tuning.evaluator import CandidateBudget, Failure, Plans, ProgramEvaluator, TunedBuild, total
from passopt.tuning.hot_files import FileSearch, HotFiles
from passopt.tuning.hot_functions import HotFunctions, tune_functions
from passopt.tuning.program import ELSEWHERE, LinkedProgram, Profile
from passopt.tuning.running import RunFailure, Runner

_FIRST_SHARE, _LAST_SHARE = (
    0.4,
    0.12,
)  # of the candidates, for files: before the functions' lists, and after
_FEWEST_FOR_THE_FILES = 4
_SELECTION_RUNS = 4
_SMALLEST_SHARE_SHOWN = 0.01


def speedup_over(evaluator: ProgramEvaluator, candidate: LinkedProgram, reference: LinkedProgram, runs: int) -> float:
    pairs = [evaluator.compare(candidate, reference) for _ in range(runs if evaluator.profiler.noisy else 1)]
    return geometric_mean(total(theirs) / total(ours) for ours, theirs in pairs)


def finalists(files: HotFiles, proposer: Proposer, budget: CandidateBudget, seed: int) -> list[TunedBuild]:
    """Return the best build after each of the three parts of the search that found one."""
    evaluator, found = files.evaluator, list[TunedBuild]()
    with suppress(*Failure):
        for_files = budget.part(max(_FEWEST_FOR_THE_FILES, int(_FIRST_SHARE * budget.limit)))
        for_files.spend()
        start = evaluator.keep({index: files.first_plan(index) for index in evaluator.files})
        found.append(FileSearch(files, start, proposer, seed, restaging=True).run(for_files))
        hot = HotFunctions(evaluator, found[-1], proposer.actions)
        first = hot.plans()
        tune_functions(hot, proposer, budget.part(budget.left - 1 - int(_LAST_SHARE * budget.limit)), seed)
        if hot.plans() != first:
            budget.spend()
            found.append(evaluator.keep(hot.plans()))
    if found and (last := FileSearch(files, found[-1], proposer, seed, restaging=False).run(budget)) is not found[-1]:
        found.append(last)
    return found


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
            evaluator.note(failure)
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
            evaluator.note(failure)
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
    files = HotFiles(evaluator, count_branches)
    return judged(evaluator, finalists(files, proposer, budget, seed) if evaluator.files else [])
