"""The lever of call sites that are inlined once the early pipeline is done. Each changes its caller and no other."""

from collections.abc import Container, Iterator, Sequence

from passopt.engines.interface import Transform
from passopt.levers.early_pipeline import CLEAN_UPS
from passopt.levers.inlining import LARGEST_FORCED_GROWTH
from passopt.plans.builder import Builder
from passopt.plans.call_graph import CallGraph
from passopt.plans.lever import Decision, Lever, Recipe, Sampling
from passopt.plans.plan import AnyPlan, Plan


def _is_legal(graph: CallGraph, caller: str, callee: str, spared: Container[str]) -> bool:
    there = caller in graph.functions and callee in graph.functions[caller].calls
    return there and caller not in spared and callee not in spared and graph.allows(callee, "always", [caller])


def _spared(plan: Plan, builder: Builder) -> frozenset[str]:
    return builder.frozen.union(plan.frozen, plan.early.stock)


def legal_sites(plan: Plan, builder: Builder) -> Iterator[tuple[str, str]]:
    """Yield each caller and callee that `plan` could inline, if the callee's copies are not too large."""
    graph, spared = builder.staged(plan.with_early(sites={})).graph, _spared(plan, builder)
    for name, caller in graph.functions.items() if builder.may_restage else ():
        for callee, count in caller.calls.items():
            if _is_legal(graph, name, callee, spared):
                yield from [(name, callee)] * (graph.functions[callee].instructions * count <= LARGEST_FORCED_GROWTH)


class InlinedSites(Lever):
    name, cause = "site", "cause:    the decision to inline {passes} into it"

    def apply(self, plan: Plan, builder: Builder, recipe: Recipe) -> None:
        if not (plan.early.sites and builder.may_restage):
            return
        # A plan is users' text: its decisions hold only where they are legal now.
        graph, spared = builder.module_of(recipe).graph, _spared(plan, builder)
        sites = {
            caller: legal
            for caller, callees in plan.early.sites.items()
            if (legal := tuple(callee for callee in callees if _is_legal(graph, caller, callee, spared)))
        }
        job = Transform(
            pipeline=f"always-inline,function({','.join(CLEAN_UPS[plan.early.optimised])}),globaldce",
            sites=sites,
            frozen=frozenset(graph.functions.keys() - sites.keys()),
            backend=recipe.early.backend,
        )
        recipe.after_early += [job] * bool(sites)

    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        return [Decision(self.name, caller, each) for caller, callees in plan.early.sites.items() for each in callees]

    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        return with_sites(plan.with_early(sites={}), [(str(each.function), each.passes) for each in decisions])

    def draw(self, plan: AnyPlan, builder: Builder, sampling: Sampling) -> AnyPlan:
        share = sampling.rng.choice((0.0, 0.1, 0.5))
        return with_sites(plan, [site for site in legal_sites(plan, builder) if sampling.rng.random() < share])


def with_sites(plan: AnyPlan, more: Sequence[tuple[str, str]]) -> AnyPlan:
    """Return `plan` with more callers and callees to inline."""
    sites = dict(plan.early.sites)
    for caller, callee in more:
        sites[caller] = (*sites.get(caller, ()), callee)
    return plan.with_early(sites=sites)
