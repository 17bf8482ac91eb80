"""Building whole objects and comparing them with the baseline. Every result passes through here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from passopt.checks.checker import Checker
from passopt.errors import CompileFailure
from passopt.objects.object_file import ObjectFile
from passopt.plans.builder import Builder
from passopt.plans.plan import Plan
from passopt.search.budget import Budget
from passopt.search.outcome import Outcome
from passopt.search.repair import Repair

_DID_NOT_COMPILE = "the candidate did not compile: {}"


@dataclass(frozen=True)
class Candidate:
    """A plan and its object, or the reason why it has none. Only `Evaluator.accepted` gives one that may be used."""

    plan: Plan
    built: ObjectFile | None
    refusal: str | None = None
    size: float = math.inf  # what the object costs: its own bytes, or those of its image


@dataclass(frozen=True)
class Evaluator:
    """Builds and checks one unit's candidates, and counts their tries. It accepts only those below `size_to_beat`."""

    builder: Builder
    checker: Checker
    budget: Budget
    size_to_beat: float = math.inf
    progress: Callable[[int, int], None] | None = None

    @property
    def tries_for_unit(self) -> int:
        """The tries that one build of the whole unit counts for."""
        return len(self.builder.unit.baseline.functions)

    def report(self) -> None:
        if self.progress and self.budget.limit:
            self.progress(self.budget.spent, self.budget.limit)

    def build(self, plan: Plan, free: bool = False, emit: Callable[[], ObjectFile] | None = None) -> Candidate:
        """Return the plan's candidate, unchecked. Only a final object is `free`. `emit` may be a quicker way to it."""
        self.budget.spend_on_module(0 if free else self.tries_for_unit)
        self.report()
        try:
            return self._priced(plan, emit() if emit else self.builder.build(plan))
        except CompileFailure as failure:
            self.budget.note(failure)
            return Candidate(plan, None, _DID_NOT_COMPILE.format(failure))

    def _priced(self, plan: Plan, built: ObjectFile) -> Candidate:
        cost = self.builder.unit.cost(built)
        return Candidate(plan, built, size=cost) if isinstance(cost, int) else Candidate(plan, built, cost)

    def accepted(self, candidate: Candidate) -> Candidate:
        """Return the candidate, repaired until it passes every check, or else with the reason for its refusal."""
        if not candidate.built:
            return candidate
        try:
            plan, built, flaws = Repair(self.builder, self.checker).run(
                candidate.plan, candidate.built, self.size_to_beat
            )
        except CompileFailure as failure:
            self.budget.note(failure)
            return Candidate(candidate.plan, None, _DID_NOT_COMPILE.format(failure))
        if not flaws and (repaired := self._priced(plan, built)).size < self.size_to_beat:
            return repaired
        if flaws and (candidate.refusal or candidate.size < self.size_to_beat):
            return Candidate(plan, None, f"the candidate was refused by {flaws[0]}")
        return Candidate(plan, None, (not flaws and repaired.refusal) or "no candidate was smaller")

    def outcome(self, accepted: Sequence[Candidate]) -> Outcome:
        """Return the cheapest of these candidates, or the baseline and the first one's refusal."""
        best, baseline = min(accepted, key=lambda candidate: candidate.size), self.builder.unit.baseline
        info, plan, budget = self.builder.pool.info, best.plan, self.budget
        if not best.built:
            plan = type(plan)(engine=info.name, llvm=info.llvm_version, fingerprint=plan.fingerprint)
        return Outcome(baseline, best.built or baseline, plan, info.name, best.refusal, budget.spent, budget.timeouts)
