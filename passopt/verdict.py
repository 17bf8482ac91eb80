"""Judging whole objects against the baseline. Nothing reaches the user without passing through here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from passopt.budget import Budget
from passopt.errors import CompileFailure
from passopt.objects import ObjectFile, objection
from passopt.outcome import Outcome
from passopt.plan import Plan
from passopt.staging import Staging


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    built: ObjectFile | None
    flaw: str | None  # why it cannot stand in for the baseline, its size aside

    @property
    def size(self) -> float:
        return self.built.size if self.built and not self.flaw else math.inf


def judge(plan: Plan, build: Callable[[], ObjectFile], staging: Staging, budget: Budget) -> Candidate:
    try:
        built = build()
    except CompileFailure as failure:
        budget.note(failure)
        return Candidate(plan, None, f"it did not compile: {failure}")
    return Candidate(plan, built, objection(built, staging.unit.baseline, staging.frame_growth))


def shortcoming(candidate: Candidate, baseline: ObjectFile) -> str | None:
    if candidate.flaw or not candidate.built:
        return f"the candidate was refused: {candidate.flaw}"
    if candidate.built.size >= baseline.size:
        return "no candidate was smaller"
    if candidate.built.unshared_size > baseline.unshared_size:
        return "the candidate was smaller only in inline functions or unwind tables, so a link might have grown"
    return None


def blank_plan(staging: Staging, fingerprint: str = "") -> Plan:
    return Plan(engine=staging.pool.info.name, llvm=staging.pool.info.llvm_version, fingerprint=fingerprint)


def baseline_outcome(staging: Staging, reason: str, budget: Budget, fingerprint: str = "") -> Outcome:
    baseline, plan = staging.unit.baseline, blank_plan(staging, fingerprint)
    return Outcome(baseline, baseline, plan, plan.engine, reason, budget.spent, budget.timeouts)


def best_outcome(staging: Staging, candidates: Sequence[Candidate], budget: Budget) -> Outcome:
    baseline = staging.unit.baseline
    judged = [(shortcoming(candidate, baseline), candidate) for candidate in candidates]
    reason, best = min(judged, key=lambda pair: (pair[0] is not None, pair[1].size))
    if reason or not best.built:
        return baseline_outcome(staging, str(reason), budget, best.plan.fingerprint)
    return Outcome(baseline, best.built, best.plan, staging.pool.info.name, None, budget.spent, budget.timeouts)
