"""Judging whole objects against the baseline. Nothing reaches the user without passing through here."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from passopt.budget import Budget
from passopt.errors import CompileFailure
from passopt.flags import reason_to_decline
from passopt.objects import ObjectFile, objection
from passopt.outcome import Outcome
from passopt.plan import Plan
from passopt.staging import Staging

_NO_OPTIMISATION = (
    "every function is marked optnone, as in IR from -O0, so no pass can change it: "
    "make the IR with clang -Oz -Xclang -disable-llvm-passes -emit-llvm"
)
# A configuration file, a wrapper script or the IR itself can ask for instrumentation, so the flags may not show it.
_INSTRUMENTATION = re.compile(
    r"__(a|hwa|t|m|n|ty|df)san_init|__sanitizer_cov_.*|__cyg_profile_func_.*|llvm_gcda_.*|__llvm_profile_raw_version"
    r"|_?mcount|__gnu_mcount_nc|__fentry__"
)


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


def reason_not_to_try(staging: Staging) -> str | None:
    if reason := reason_to_decline(staging.unit.flags):
        return reason
    baseline = staging.unit.baseline
    if hook := min(filter(_INSTRUMENTATION.fullmatch, baseline.symbols), default=None):
        return f"instrumented code needs the compiler's own pipeline: it has {hook}"
    if not (baseline.functions and staging.source.functions):
        return "there are no functions to optimise"
    if all("optnone" in function.attributes for function in staging.source.functions.values()):
        return _NO_OPTIMISATION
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
