"""Tuning one program: whole-file choices, then each hot function's passes, then a confirmation by timing."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from passopt.driver.result import summarise_for_speed
from passopt.errors import ToolchainError
from passopt.plans.plan import SpeedPlan
from passopt.policy.proposers import Proposer
from passopt.tuning.confirmation import PairedTiming, confirm
from passopt.tuning.evaluator import CandidateBudget, Failure, ProgramEvaluator, TunedBuild, branch_counts, total
from passopt.tuning.hot_functions import HotFunctions, tune_functions
from passopt.tuning.processes import RunFailure
from passopt.tuning.program import ELSEWHERE, STRIPPING, LinkedProgram, Profile, linked
from passopt.tuning.program_tuning import ProgramTuning, speedup_over
from passopt.tuning.running import Runner

_PROGRAM_SHARE = 0.3  # of the candidates, at most
_FEWEST_FOR_THE_PROGRAM = 4
_SELECTION_RUNS = 4
_SMALLEST_SHARE_SHOWN = 0.01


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


def confirm_best(
    evaluator: ProgramEvaluator, candidates: Sequence[TunedBuild]
) -> tuple[TunedBuild, PairedTiming] | None:
    """Return the best candidate, timed by runs that had no part in choosing it, or None if none ran right."""
    if winner := select(evaluator, candidates):
        baseline = evaluator.baseline.executable
        is_short = evaluator.profiler.short and evaluator.workload.short_run
        runner = Runner(evaluator.workload, baseline) if is_short else evaluator.runner
        try:
            return winner, confirm(runner, baseline, [winner.program.executable], evaluator.shares_a_core)[0]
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

    executable: bytes
    plans: Mapping[Path, SpeedPlan]  # by source; none if the baseline is kept
    timing: PairedTiming | None  # of the best candidate, kept or not
    fallback: str | None  # why the baseline is kept
    functions: tuple[HotFunction, ...]

    @property
    def speedup(self) -> float:
        """The speed-up of the program that is written."""
        return self.timing.speedup if self.timing and not self.fallback else 1.0

    @property
    def interval(self) -> tuple[float, float]:
        low, high = self.timing.interval if self.timing else (1.0, 1.0)
        return low, max(high, 1.0)


def _executable(evaluator: ProgramEvaluator, program: LinkedProgram) -> bytes:
    """Link `program` again with any stripping flags, which the profiled build had to leave out."""
    stripping = [flag for flag in evaluator.workload.flags + evaluator.workload.link_flags if flag in STRIPPING]
    with linked(evaluator.workload, evaluator.compiler, program.parts, stripping) as final:
        return final.executable.read_bytes()


def _functions(
    evaluator: ProgramEvaluator, profile: Profile, plans: Mapping[int, SpeedPlan]
) -> tuple[HotFunction, ...]:
    found = []
    for function in sorted(profile, key=profile.__getitem__, reverse=True):
        if function != ELSEWHERE and (share := profile[function] / total(profile)) >= _SMALLEST_SHARE_SHOWN:
            plan = plans.get(function.source, SpeedPlan())
            source, name = str(evaluator.workload.sources[function.source]), function.name
            passes, options = plan.passes_of(name), plan.options.get(name, ())
            found.append(HotFunction(source, name, share, passes, options, summarise_for_speed(plan, name)))
    return tuple(found)


def _reason_to_keep(evaluator: ProgramEvaluator, timing: PairedTiming | None) -> str | None:
    if not evaluator.files:
        unseen = evaluator.profiler.name == "wall" and set(evaluator.baseline_profile) == {ELSEWHERE}
        hint = ": is it very short, linked statically, or ended by _exit?" * unseen
        return f"the profile shows no time in code that passopt may change{hint}"
    if not timing:
        return "no candidate was built and ran right"
    if timing.interval[1] < 1:
        return "the best candidate is slower"
    return None if timing.is_faster else "the interval includes 1, so the gain is not confirmed"


def tune(
    evaluator: ProgramEvaluator, proposer: Proposer, budget: CandidateBudget, seed: int, count_branches: bool = True
) -> Tuned:
    winner = timing = None
    if evaluator.files and (start := whole_file_choices(evaluator, budget, count_branches)).plans:
        winner, timing = confirm_best(evaluator, finalists(evaluator, start, proposer, budget, seed)) or (None, None)
    if (reason := _reason_to_keep(evaluator, timing)) or not (winner and timing):
        functions = _functions(evaluator, evaluator.baseline_profile, {})
        return Tuned(_executable(evaluator, evaluator.baseline), {}, timing, reason, functions)
    sources, profile = evaluator.workload.sources, evaluator.profile(winner.program)
    stamped = {sources[index]: replace(plan, speedup=round(timing.speedup, 4)) for index, plan in winner.plans.items()}
    return Tuned(
        _executable(evaluator, winner.program), stamped, timing, None, _functions(evaluator, profile, winner.plans)
    )
