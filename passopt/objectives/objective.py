"""What every objective does with a unit: search for a plan, or replay one."""

import importlib
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace as with_fields
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from passopt.checks.checker import Checker
from passopt.checks.flaw import Rules
from passopt.compiler.unit import Unit
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError
from passopt.plans.admission import NOTHING_TO_DO, reason_not_to_try
from passopt.plans.builder import Builder
from passopt.plans.lever import Decision, Sampling
from passopt.plans.plan import AnyPlan, Plan
from passopt.search.budget import Budget
from passopt.search.evaluator import Candidate, Evaluator
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.search.reduction import fewest

if TYPE_CHECKING:
    from passopt.policy.proposers import Proposer  # a replay does without NumPy

OBJECTIVES = ("size", "speed")  # each is a file here, loaded when it is first asked for

_NO_OUTLINING = ("-mno-outline", "-enable-machine-outliner=never")


class Objective(Builder):
    """A cost, what it accepts and its levers, applied to one unit."""

    name: ClassVar[str]
    level: ClassVar[str]  # of the baseline, unless the user's flags name one
    never_larger: ClassVar[bool] = False  # than the baseline, also once it is linked
    plan_type: ClassVar[type[Plan]] = Plan
    checker_type: ClassVar[type[Checker]] = Checker  # only the benchmark of the checks' cost has another

    def __init__(self, unit: Unit, pool: EnginePool, options: SearchOptions | None = None) -> None:
        self.options = options = options or SearchOptions()
        super().__init__(unit, pool, options.excluded, not options.no_secrets)

    @property
    def frame_growth(self) -> int:
        return self.options.frame_growth

    @property
    def keeps_speed(self) -> bool:
        """Whether a saving of bytes must cost no time."""
        asked = self.options.keep_speed
        return self.never_larger and (self.unit.minds_speed if asked is None else asked)

    @abstractmethod
    def first_plan(self) -> Plan:
        """Return the plan that a search starts from."""

    @abstractmethod
    def _candidates(self, evaluator: Evaluator, proposer: "Proposer") -> list[Candidate]:
        """Search, and return what `evaluator` has accepted or refused."""

    def evaluator(self, budget: Budget, plan: Plan | None = None) -> Evaluator:
        """Return the evaluator of a search's candidates, or of `plan`."""
        return Evaluator(
            self,
            self.checker_type(self.unit.baseline, self.rules, self.pool.cache),
            budget,
            math.inf,
            self.options.progress,
        )

    def _reason_against(self, plan: Plan) -> str | None:
        """Return why `plan` may not be built for this unit, if it may not."""
        if self.unnamed and (plan.early.backend or not plan.early.optimised):
            return "the plan would change a function that has no symbol"
        if self.fortified and not plan.early.optimised:
            return "the plan could drop checks of _FORTIFY_SOURCE or __builtin_object_size"
        return None

    def _is_stale(self, plan: Plan) -> bool:
        return bool(plan.fingerprint) and plan.fingerprint != self.fingerprint

    @cached_property
    def rules(self) -> Rules:
        # That is how users say that a linker script places functions by the names of their sections.
        words = {*self.unit.flags, *self.unit.expansion.words}
        same_calls = "-ffunction-sections" in words and not words.isdisjoint(_NO_OUTLINING)
        later = not self.unit.from_linker
        return Rules(
            self.frame_growth,
            self.secrets,
            keep_speed=self.keeps_speed,
            linked_later=later,
            same_calls=same_calls,
            excluded=self.excluded,
            placed=self.placed,
            never_returning=self.unit.never_returning,
            linkable=self.unit.linkable.__contains__,
        )

    def search(self, proposer: "Proposer") -> Outcome:
        """Return the best object found within the budget, or the baseline and the reason."""
        budget = Budget(self.options.budget * len(self.unit.baseline.functions))
        return self._outcome(budget, None, lambda evaluator: self._candidates(evaluator, proposer))

    def replay(self, plan: Plan, unchecked: bool = False) -> Outcome:
        """Return what `plan` gives. It is held to all that a search's result is, so a stale one does no harm."""
        self.check(plan, unchecked)
        if (
            plan.stage
            and not self.pool.info.runs_modules
            and (plan.stage.prepare or plan.stage.pipeline or plan.ending)
        ):
            raise InputError("the plan needs the libllvm engine, and this is llvmlite: install clang, or search anew")
        stale = False

        def replayed(evaluator: Evaluator) -> list[Candidate]:
            nonlocal stale
            stale = self._is_stale(plan)
            if reason := self._reason_against(plan) if plan.stage else "the plan keeps the baseline":
                return [Candidate(self.plan_type() if plan.stage else plan, None, reason)]
            return [evaluator.accepted(evaluator.build(self.without_withdrawn(plan, self.secrets), free=True))]

        return with_fields(self._outcome(Budget(0), plan, replayed), stale=stale)

    def _outcome(self, budget: Budget, plan: Plan | None, find: Callable[[Evaluator], list[Candidate]]) -> Outcome:
        try:
            if not (reason := reason_not_to_try(self)):
                evaluator = self.evaluator(budget, plan)
                return evaluator.outcome(find(evaluator))
        except CompileFailure as failure:
            budget.note(failure)
            reason = f"the module stage failed: {failure}"
        info, baseline = self.pool.info, self.unit.baseline
        blank = self.plan_type(engine=info.name, llvm=info.llvm_version)
        unable = bool(baseline.functions) and reason not in NOTHING_TO_DO
        return Outcome(baseline, baseline, blank, info.name, reason, budget.spent, budget.timeouts, unable=unable)

    @classmethod
    def check(cls, plan: Plan, unchecked: bool = False) -> None:
        """Raise InputError unless `plan` is for this objective, and every lever allows its part."""
        if plan.objective != cls.name or not isinstance(plan, cls.plan_type):
            raise InputError(f"the plan is for {plan.objective[:40]!r}, not for {cls.name}")
        for lever in cls.levers if plan.stage else ():
            lever.check(plan, unchecked)

    @classmethod
    def without_withdrawn(cls, plan: AnyPlan, secrets: bool = True) -> AnyPlan:
        """Return `plan` less the parts that are no longer allowed, with a warning for each."""
        for lever in cls.levers if plan.stage else ():
            plan = lever.without_withdrawn(plan, secrets)
        return plan

    @classmethod
    def decisions(cls, plan: Plan, functions: Sequence[str] = ()) -> list[Decision]:
        """Return every decision of `plan` for a unit with these `functions`, in the order of their effect."""
        return [each for lever in cls.levers if plan.stage for each in lever.decisions(plan, functions)]

    @classmethod
    def keeping(cls, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        """Return `plan` with only these of its decisions."""
        for lever in cls.levers:
            plan = lever.keeping(plan, [each for each in decisions if each.part == lever.name])
        return plan

    def reduced(self, plan: AnyPlan, fails: Callable[[AnyPlan], bool]) -> AnyPlan:
        """Return `plan`, which fails, with as few decisions as still fail."""
        decisions = self.decisions(plan, sorted(self.staged(plan).functions))
        return self.keeping(plan, fewest(decisions, lambda kept: fails(self.keeping(plan, kept))))

    def random_plan(self, sampling: Sampling) -> Plan:
        """Return a legal plan that no search would choose."""
        plan = self.first_plan()
        for lever in self.levers:
            plan = lever.draw(plan, self, sampling)
        return plan


def objective_named(name: str) -> type[Objective]:
    if name not in OBJECTIVES:
        raise InputError(f"unknown objective {name[:40]!r}: choose from {', '.join(OBJECTIVES)}")
    found: type[Objective] = getattr(importlib.import_module(f"{__package__}.{name}"), f"{name.title()}Objective")
    return found
