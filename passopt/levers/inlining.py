"""The lever of callees that the early pipeline always or never inlines, whatever its inliner would have done."""

from collections.abc import Sequence

from msgspec.structs import replace

from passopt.engines.interface import InliningDecision
from passopt.plans.builder import Builder
from passopt.plans.lever import Decision, Lever, Recipe, Sampling
from passopt.plans.plan import AnyPlan, Plan

LARGEST_FORCED_GROWTH = 2000  # instructions


class Inlining(Lever):
    name, cause = "inlining", "cause:    the decision to {passes} inline it"

    def apply(self, plan: Plan, builder: Builder, recipe: Recipe) -> None:
        if plan.early.inlining and not plan.early.optimised:
            # A plan is users' text: its decisions hold only where they are legal now.
            legal = {name: way for name, way in plan.early.inlining.items() if builder.graph().allows(name, way)}
            recipe.early = replace(recipe.early, inlining=legal)

    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        return [Decision(self.name, callee, way) for callee, way in plan.early.inlining.items()]

    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        kept = {decision.function for decision in decisions}
        return plan.with_early(inlining={name: way for name, way in plan.early.inlining.items() if name in kept})

    def draw(self, plan: AnyPlan, builder: Builder, sampling: Sampling) -> AnyPlan:
        if plan.early.optimised or not (share := sampling.rng.choice((0.0, 0.2, 0.6, 1.0))):
            return plan
        graph, staged, drawn = builder.graph(), builder.staged(plan).graph, dict[str, InliningDecision]()
        for name in (name for name in graph.callers if name in graph.functions):
            sites = sum(caller.calls[name] for caller in staged.callers.get(name, ()))
            copied = staged.functions[name].instructions * (sites - 1) if name in staged.functions else 0
            way: InliningDecision = "always" if sites and copied <= LARGEST_FORCED_GROWTH else "never"
            if graph.allows(name, way) and sampling.rng.random() < share:
                drawn[name] = way
        return plan.with_early(inlining=drawn)
