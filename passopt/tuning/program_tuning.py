"""The choices that hold for whole files: the stage, branch counts, inlining and the code generator's options.

They move cost between functions, so only the whole run's cost judges them.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from statistics import geometric_mean

from msgspec.structs import replace

from passopt.levers import codegen_options
from passopt.objectives.speed import COMPILERS_OWN
from passopt.plans.plan import SpeedPlan
from passopt.tuning.evaluator import CandidateBudget, Failure, Plans, ProgramEvaluator, TunedBuild, total
from passopt.tuning.program import FunctionId, LinkedProgram

_WORTH_A_SECOND_LOOK, _WORTH_KEEPING = 1.006, 1.004
_FRESH_RUNS = 2
_INLINE_THRESHOLDS = (1000, 3000, 60)
_MOST_FORCED_CALLEES = 3
_ROOM_LEFT = {"light": 1.015, "stock": 1.0, COMPILERS_OWN: 0.99}  # for each function's own passes to gain more

Change = Callable[[int, SpeedPlan], SpeedPlan]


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
        for stage, profile in (
            ("light", counts),
            ("stock", counts),
            ("light", b""),
            (COMPILERS_OWN, b""),
            ("stock", b""),
        ):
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
        evaluator = self._evaluator
        with evaluator.program(plans) as program:
            if [part.object.content for part in program.parts] == [
                part.object.content for part in self.best.program.parts
            ]:
                return
            if speedup_over(evaluator, program, self.best.program, 1) < _WORTH_A_SECOND_LOOK:
                return
            if speedup_over(evaluator, program, self.best.program, _FRESH_RUNS) < _WORTH_KEEPING:
                return
        self.best = evaluator.keep(plans)

    def _changes(self) -> Iterator[Change]:
        """Yield the changes to try. The likeliest gains come first, for the sake of a small budget."""
        choices = codegen_options.speed_choices(
            self._evaluator.baseline.parts[0].object.architecture, not self._evaluator.no_secrets
        )
        yield partial(_with_threshold, _INLINE_THRESHOLDS[0])
        yield from (partial(_toggled, rivals[0], rivals) for rivals in choices[:4])
        yield from (partial(_with_threshold, threshold) for threshold in _INLINE_THRESHOLDS[1:])
        with suppress(*Failure):
            yield from (partial(_with_inlined, callee) for callee in self._hot_callees()[:_MOST_FORCED_CALLEES])
        yield from (partial(_toggled, rivals[0], rivals) for rivals in choices[4:])
        yield from (partial(_toggled, option, rivals) for rivals in choices for option in rivals[1:])

    def _hot_callees(self) -> list[FunctionId]:
        """Return the hot functions that are still called, and that may be inlined."""
        evaluator = self._evaluator
        profile = evaluator.profile(self.best.program)
        return [
            function
            for function in sorted(profile, key=profile.__getitem__, reverse=True)
            if profile[function] > 0.05 * total(profile)
            and (file := evaluator.files.get(function.source))
            and file.may_restage
            and function.name in file.graph().callers
            and file.graph().allows(function.name, "always")
        ]
