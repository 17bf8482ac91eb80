"""Searching for the choices that hold for each of a program's hot files.

They move cost between a file's functions, so the cost of the whole file judges them. One candidate tries a choice on
each file, and each file keeps its own if its cost fell.
"""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache

import numpy as np
from msgspec.structs import replace

from passopt.compiler.toolchain import taken_by
from passopt.errors import ToolchainError
from passopt.levers.codegen_options import speed_choices, toggled
from passopt.plans.plan import SpeedPlan
from passopt.plans.speed_pipelines import COMPILERS_OWN, SECOND_ROUND
from passopt.policy.advice import Question
from passopt.policy.file_choices import FILE_CHOICES, FileChoice, FileSummary, file_observations
from passopt.policy.proposers import Proposer
from passopt.tuning.evaluator import CandidateBudget, Failure, ProgramEvaluator, TunedBuild, branch_counts, total
from passopt.tuning.program import ELSEWHERE, LinkedProgram, Profile
from passopt.tuning.savings import charged, hopeful, lasting

_WARM_SHARE, _CALLEE_SHARE = 0.003, 0.05  # of the run: for a function to get a second round, and to be inlined by force
_MOST_FORCED_CALLEES = 3
_GOOD_GAIN = 0.03  # of a file's time: it earns the advisor a reward of 1
_ROOM_LEFT = 0.015  # of a file's time: what its functions' own passes gain more, if they start before the loop passes
_WORTH_COMPILING = 0.25  # of the best hope of any file, for another file to join the candidate


def savings(profile: Profile, reference: Profile, changed: Collection[int]) -> dict[int, float]:
    """Return the share of the reference's run that each changed file saves. Savers pay for a rise anywhere else."""
    after, before = costs = [dict.fromkeys((*changed, ELSEWHERE.source), 0.0) for _ in range(2)]
    for by_file, each in zip(costs, (profile, reference), strict=True):
        for function, cost in each.items():
            by_file[function.source if function.source in changed else ELSEWHERE.source] += cost
    return {index: (before[index] - cost) / total(reference) for index, cost in charged(after, before, changed).items()}


class HotFiles:
    """The choices that are open to a program's hot files, and the plans that they give. It has no state of a search."""

    def __init__(self, evaluator: ProgramEvaluator, count_branches: bool = True) -> None:
        self.evaluator, self._count_branches = evaluator, count_branches
        self.shares, self._warm = defaultdict[int, float](float), defaultdict[int, dict[str, float]](dict)
        whole = total(evaluator.baseline_profile)
        for function, cost in sorted(evaluator.baseline_profile.items(), key=lambda item: -item[1]):
            self.shares[function.source] += cost / whole
            if cost >= _WARM_SHARE * whole:
                self._warm[function.source][function.name] = cost / whole
        self._counts, self._summary, self._rivals = cache(self._count), cache(self._summarise), cache(self._options)

    def _count(self, optimised: bool) -> bytes:
        try:
            return branch_counts(self.evaluator, optimised) if self._count_branches else b""
        except (ToolchainError, *Failure) as error:
            self._count_branches = False
            warnings.warn(f"tuning without branch counts, which gains less: {error}", stacklevel=1)
            return b""

    def _summarise(self, index: int) -> FileSummary:
        file, plan = self.evaluator.files[index], self.first_plan(index)
        features = {task.name: task.slice.features for task in file.tasks(plan, self._warm[index])}
        return FileSummary(len(file.unit.baseline.functions), self._warm[index], features)

    def first_plan(self, index: int, stage: str = COMPILERS_OWN, counted: bool = False) -> SpeedPlan:
        """Return a file's plan with the early pipeline of this name, and with branch counts if there can be any."""
        file = self.evaluator.files[index]
        counts = self._counts(stage in (COMPILERS_OWN, SECOND_ROUND)) if counted and file.may_restage else b""
        return file.first_plan(stage, counts, self._warm[index])

    def _options(self, index: int) -> dict[str, tuple[str, ...]]:
        """Return each option that the file may have, with those that it excludes."""
        file = self.evaluator.files[index]
        groups = speed_choices(file.unit.baseline.architecture, file.secrets)
        return {option: rivals for rivals in groups for option in taken_by(file.unit.compiler, rivals)}

    def applied(self, index: int, plan: SpeedPlan, choice: FileChoice) -> SpeedPlan:
        """Return `plan` with `choice`, or as it is if the choice is not open to it."""
        file, stage = self.evaluator.files[index], plan.early
        if choice.restages:
            if choice.lever == "counted" and not self._count_branches:
                return plan
            first = self.first_plan(index, choice.value, choice.lever == "counted")
            options = {*first.early.backend, *(option for option in stage.backend if option in self._rivals(index))}
            return first.with_early(backend=tuple(sorted(options))) if first.early.pipeline else plan
        if choice.lever == "threshold":
            if not (stage.pipeline or plan.functions):  # a second round may gain nothing until the threshold changes
                plan = self.applied(index, plan, FileChoice("stage", SECOND_ROUND))
            return replace(plan, inline_threshold=int(choice.value)) if "inline" in plan.early.pipeline else plan
        if choice.lever == "inlining" and not stage.optimised:
            graph, hot = file.graph(), [name for name, share in self._warm[index].items() if share > _CALLEE_SHARE]
            callees = [name for name in hot if name in graph.callers and graph.allows(name, "always")]
            return plan.with_early(inlining=stage.inlining | dict.fromkeys(callees[:_MOST_FORCED_CALLEES], "always"))
        if choice.lever == "backend" and not plan.frozen and (rivals := self._rivals(index).get(choice.value)):
            others = (option for option in stage.backend if option == choice.value or option not in rivals)
            return plan.with_early(backend=toggled(others, choice.value))
        return plan

    def choices(self, index: int, plan: SpeedPlan) -> list[FileChoice]:
        """Return the choices that may change `plan`. No branch is counted for this, so a stage may yet not."""
        may_restage = self.evaluator.files[index].may_restage
        return [
            choice
            for choice in FILE_CHOICES
            if (may_restage if choice.restages else self.applied(index, plan, choice) != plan)
        ]

    def question(self, index: int, plan: SpeedPlan, choices: list[FileChoice]) -> Question:
        """Return what the file advisor is asked about `choices`. Savings are shares of the whole run."""
        scale = _GOOD_GAIN * self.shares[index]
        usual = [scale / (1 + FILE_CHOICES.index(choice)) for choice in choices]
        return Question("file", lambda: file_observations(self._summary(index), plan, choices), scale, usual)


class FileSearch:
    """Tries the choices that the proposer expects most of, and keeps the fastest build in `best`.

    With `restaging` it also tries other early pipelines, which start each function's list anew.
    """

    def __init__(self, files: HotFiles, start: TunedBuild, proposer: Proposer, seed: int, restaging: bool) -> None:
        self._files, self._evaluator, self.best, self._proposer = files, files.evaluator, start, proposer
        self._rng = np.random.default_rng((seed, restaging))
        closed = [choice for choice in FILE_CHOICES if choice.restages and not restaging]
        self._tried = {index: set(closed) for index in start.plans}

    def run(self, budget: CandidateBudget) -> TunedBuild:
        """Try choices until they or the budget run out."""
        while budget.left and (choices := self._next_choices()):
            trial = {}
            for index, choice in choices.items():
                self._tried[index].add(choice)
                if (plan := self._files.applied(index, self.best.plans[index], choice)) != self.best.plans[index]:
                    trial[index] = plan
            if trial:
                budget.spend()
                with suppress(*Failure):
                    for index in self._keep_the_better(trial):
                        if choices[index].restages:  # the other choices now meet other code
                            self._tried[index] = {each for each in self._tried[index] if each.restages}
        return self.best

    def _next_choices(self) -> dict[int, FileChoice]:
        hopes = {}
        for index, plan in self.best.plans.items():
            if choices := [each for each in self._files.choices(index, plan) if each not in self._tried[index]]:
                expected = self._proposer.advise(self._files.question(index, plan, choices), self._rng).if_tried
                hopes[index] = expected.max(), choices[expected.argmax()]
        most = max((hope for hope, _ in hopes.values()), default=0)
        return {index: choice for index, (hope, choice) in hopes.items() if hope >= _WORTH_COMPILING * most}

    def _keep_the_better(self, trial: Mapping[int, SpeedPlan]) -> list[int]:
        """Build and run one candidate, and return the files whose plans in it are now the best.

        Most plans save nothing, so only those that seem to are checked, repaired and run again.
        """
        evaluator, before = self._evaluator, self.best.plans
        with evaluator.program({**before, **trial}, checked=False) as program:
            first = hopeful(self._gains(program, trial))
        if not first:
            return []
        plans = {index: evaluator.part(index, trial[index])[0] for index in first}
        with evaluator.program({**before, **{index: trial[index] for index in first}}) as program:
            better = lasting(first, lambda _: self._gains(program, plans), evaluator.profiler.noisy)
        if better:
            self.best = evaluator.keep({**before, **{index: trial[index] for index in better}})
        return list(better)

    def _gains(self, program: LinkedProgram, plans: Mapping[int, SpeedPlan]) -> dict[int, float]:
        """Return the share of the run that each of `plans` saves, with the room that it leaves for more."""
        best, gains = self.best, dict.fromkeys(plans, 0.0)
        ours, theirs = program.parts, best.program.parts
        if changed := [index for index in plans if ours[index].object.content != theirs[index].object.content]:
            for index, saved in savings(*self._evaluator.compare(program, best.program), changed).items():
                opened = best.plans[index].early.optimised - plans[index].early.optimised
                gains[index] = saved + _ROOM_LEFT * self._files.shares[index] * opened
        return gains
