"""The objectives, as the driver sees them. Each loads its own modules only when it is used."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from passopt.compiler.unit import Unit
from passopt.engines.pool import EnginePool
from passopt.objects.object_file import ObjectFile
from passopt.plans.plan import Plan, SpeedPlan
from passopt.plans.staging import Staging
from passopt.search.options import SearchOptions
from passopt.search.outcome import Outcome
from passopt.search.replay import replay

if TYPE_CHECKING:
    from passopt.policy.proposers import Proposer


@dataclass(frozen=True)
class Objective:
    """What is minimised, and how a plan for it is found and built."""

    name: str
    level: str
    replay: Callable[[Unit, EnginePool, Plan, SearchOptions, bool], Outcome] = replay

    def search(self, unit: Unit, pool: EnginePool, proposer: "Proposer", options: SearchOptions) -> Outcome:
        if self.name == "speed":
            from passopt.objectives.prediction import predict

            return predict(unit, pool, proposer, options)
        from passopt.search.size_search import search

        return search(unit, pool, proposer, options)

    def build(self, unit: Unit, pool: EnginePool, plan: Plan, options: SearchOptions) -> ObjectFile:
        if isinstance(plan, SpeedPlan):
            from passopt.objectives.speed_staging import SpeedStaging

            return SpeedStaging(unit, pool, options.excluded, options.no_secrets).build(plan)
        return Staging(unit, pool, options.excluded).build(plan)


def objective_named(name: str) -> Objective:
    return Objective(name, {"size": "-Oz", "speed": "-O3"}[name])
