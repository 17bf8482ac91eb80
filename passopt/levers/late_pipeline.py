"""The lever of the late module pipeline, which runs once every function has had its own passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from passopt import catalogue
from passopt.plans.builder import Builder
from passopt.plans.lever import Decision, Lever, Recipe, Sampling
from passopt.plans.plan import AnyPlan, Plan

_TIDY = "globalopt,globaldce,constmerge,rel-lookup-table-converter"
LATE_PIPELINES = {
    "plain": _TIDY,
    "propagate": f"cgscc(function-attrs),ipsccp,deadargelim,{_TIDY}",
    "inline": f"cgscc(inline,function-attrs),deadargelim,function(early-cse,instsimplify),{_TIDY}",
}


@dataclass(frozen=True)
class LatePipeline(Lever):
    choices: Sequence[str] = tuple(LATE_PIPELINES.values())

    name, cause = "ending", "pass:     {passes} (number {position} of the late module pipeline)"

    def apply(self, plan: Plan, builder: Builder, recipe: Recipe) -> None:
        recipe.late = replace(recipe.late, pipeline=plan.ending)

    def check(self, plan: Plan, unchecked: bool) -> None:
        if not unchecked:
            catalogue.check_module_passes(catalogue.module_leaves(plan.ending))

    def without_withdrawn(self, plan: AnyPlan, secrets: bool) -> AnyPlan:
        return replace(plan, ending=catalogue.without_withdrawn(plan.ending))

    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        return [Decision(self.name, None, each, at) for at, each in enumerate(catalogue.split_pipeline(plan.ending), 1)]

    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        return replace(plan, ending=",".join(decision.passes for decision in decisions))

    def draw(self, plan: AnyPlan, builder: Builder, sampling: Sampling) -> AnyPlan:
        return replace(plan, ending=sampling.rng.choice(self.choices)) if builder.pool.info.runs_modules else plan
