"""Building a speed plan with no workload. Nothing here can time it, so on any doubt the baseline stays."""

from dataclasses import replace

from passopt.compiler.flags import level_of
from passopt.compiler.unit import Unit
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure
from passopt.objectives.speed_staging import SpeedStaging
from passopt.plans.admission import reason_not_to_try
from passopt.plans.plan import SpeedPlan
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome


def kept(file: SpeedStaging, reason: str) -> Outcome:
    info, baseline = file.pool.info, file.unit.baseline
    return Outcome(baseline, baseline, SpeedPlan(engine=info.name, llvm=info.llvm_version), info.name, reason)


def built(file: SpeedStaging, plan: SpeedPlan) -> Outcome:
    try:
        plan, result = file.checked(plan, linked=plan.speedup is not None)
    except CompileFailure as failure:
        if failure.reason != "refused":
            raise
        return kept(file, f"the candidate was refused: {failure}")
    return Outcome(file.unit.baseline, result, plan, file.pool.info.name)


def replay_for_speed(unit: Unit, pool: EnginePool, plan: SpeedPlan, options: SearchOptions) -> Outcome:
    """The plan's passes have been checked."""
    file = SpeedStaging(unit, pool, options.excluded, options.no_secrets)
    try:
        if reason := reason_not_to_try(file.rules):
            return kept(file, reason)
        if plan.stage is None:
            return kept(file, "the plan keeps the baseline")
        if plan.fingerprint and plan.fingerprint != file.fingerprint:
            return replace(kept(file, "the code or its flags have changed since the plan was made"), stale=True)
        if plan.llvm.partition(".")[0] not in ("", pool.info.llvm_version.partition(".")[0]):
            return replace(kept(file, "the plan was made with another LLVM"), stale=True)
        if plan.level == "-O2" and level_of(unit.flags) == "-O3":
            return replace(kept(file, "the plan was timed against -O2, not -O3"), stale=True)
        if (file.rules.frozen and plan.stage.backend) or not (file.stageable or plan.stage.optimised):
            return kept(file, "the plan would change a function that is excluded, placed or fortified")
        return built(file, plan.without_withdrawn(file.rules.secrets))
    except CompileFailure as failure:
        return kept(file, f"the module stage failed: {failure}")
