"""Building a plan with no search. It is held to all that a search's result is, so a stale one does no harm."""

from dataclasses import replace

from passopt.checks.checker import Checker
from passopt.compiler.unit import Unit
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError
from passopt.plans.admission import reason_not_to_try
from passopt.plans.plan import Plan, SpeedPlan, check_plan
from passopt.plans.staging import Staging
from passopt.search.budget import Budget
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.search.verdict import attempt, baseline_outcome, best_outcome, repaired


def replay(unit: Unit, pool: EnginePool, plan: Plan, options: SearchOptions, unchecked: bool = False) -> Outcome:
    check_plan(plan, unchecked)
    staging, budget = Staging(unit, pool, options.excluded, options.frame_growth, options.no_secrets), Budget(0)
    if plan.stage and not pool.info.runs_modules and (plan.stage.prepare or plan.stage.pipeline or plan.ending):
        raise InputError("the plan needs the libllvm engine, and this is llvmlite: install clang, or search anew")
    if isinstance(plan, SpeedPlan):
        from passopt.objectives.speed_replay import replay_for_speed  # a build for size does without it

        return replay_for_speed(unit, pool, plan, options)
    try:
        if reason := reason_not_to_try(staging):
            return baseline_outcome(staging, reason, budget)
        stale = bool(plan.fingerprint) and plan.fingerprint != staging.fingerprint
        if plan.stage is None:
            outcome = baseline_outcome(staging, "the plan keeps the baseline", budget, plan.fingerprint)
        elif staging.frozen and (plan.stage.backend or not plan.stage.optimised):
            outcome = baseline_outcome(staging, "the plan would change a function that is excluded or placed", budget)
        elif staging.fortified and not plan.stage.optimised:
            outcome = baseline_outcome(
                staging, "the plan could drop checks of _FORTIFY_SOURCE or __builtin_object_size", budget
            )
        else:
            plan = plan.without_withdrawn(staging.secrets)
            candidate = attempt(plan, lambda: staging.build(plan), budget)
            outcome = best_outcome(
                staging, [repaired(candidate, staging, Checker(unit.baseline, staging.check_rules), budget)], budget
            )
    except CompileFailure as failure:
        return baseline_outcome(staging, f"the module stage failed: {failure}", budget)
    return replace(outcome, stale=stale)
