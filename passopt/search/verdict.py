"""Judging whole objects against the baseline. Nothing reaches the user for size without passing through here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from passopt.checks.checker import Checker
from passopt.errors import CompileFailure
from passopt.objects.object_file import ObjectFile
from passopt.plans.plan import Plan
from passopt.plans.staging import Staging
from passopt.search.budget import Budget
from passopt.search.outcome import Outcome
from passopt.search.repair import Repair


@dataclass(frozen=True)
class Candidate:
    """A plan and its object. Only `repaired` gives one that may stand in for the baseline."""

    plan: Plan
    built: ObjectFile | None
    refusal: str | None = None

    @property
    def size(self) -> float:
        return self.built.size if self.built and not self.refusal else math.inf


def attempt(plan: Plan, build: Callable[[], ObjectFile], budget: Budget) -> Candidate:
    try:
        return Candidate(plan, build())
    except CompileFailure as failure:
        budget.note(failure)
        return Candidate(plan, None, f"the candidate was refused: it did not compile: {failure}")


def repaired(candidate: Candidate, staging: Staging, checker: Checker, budget: Budget) -> Candidate:
    """Return the candidate once it is smaller than the baseline and passes every check, or else with a refusal."""
    most = staging.unit.baseline.size
    if not candidate.built:
        return candidate
    try:
        plan, built, flaws = Repair(staging, checker).run(candidate.plan, candidate.built, staging.build, most)
    except CompileFailure as failure:
        budget.note(failure)
        return Candidate(candidate.plan, None, f"the candidate was refused: it did not compile: {failure}")
    if not flaws and built.size < most:
        return Candidate(plan, built)
    if candidate.size >= most:
        return Candidate(plan, None, "no candidate was smaller")
    return Candidate(plan, None, f"the candidate was refused: {checker.flaws(candidate.built)[0].reason}")


def blank_plan(staging: Staging, fingerprint: str = "") -> Plan:
    return Plan(engine=staging.pool.info.name, llvm=staging.pool.info.llvm_version, fingerprint=fingerprint)


def baseline_outcome(staging: Staging, reason: str, budget: Budget, fingerprint: str = "") -> Outcome:
    baseline, plan = staging.unit.baseline, blank_plan(staging, fingerprint)
    return Outcome(baseline, baseline, plan, plan.engine, reason, budget.spent, budget.timeouts)


def best_outcome(staging: Staging, judged: Sequence[Candidate], budget: Budget) -> Outcome:
    """Return the smallest of candidates that `repaired` gave, or the baseline and the first one's refusal."""
    best = min(judged, key=lambda candidate: candidate.size)
    if not best.built:
        return baseline_outcome(staging, str(best.refusal), budget, best.plan.fingerprint)
    baseline = staging.unit.baseline
    return Outcome(baseline, best.built, best.plan, staging.pool.info.name, None, budget.spent, budget.timeouts)
