"""The inlining lever: callees that are always or never inlined, whatever the inliner would have done."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from passopt.engines.interface import InliningDecision
from passopt.engines.survey import FunctionSummary
from passopt.levers.early_pipeline import ANOTHER_ROUND
from passopt.plans.builder import Builder
from passopt.plans.call_graph import CallGraph
from passopt.plans.lever import Decision, Lever, Recipe, Sampling
from passopt.plans.plan import AnyPlan, Plan

_LARGEST_FORCED_GROWTH = 2000  # instructions

OVERRIDE_FEATURE_NAMES = (
    *("forced", "local", "shared", "address_taken", "in_baseline", "baseline_bytes", "instructions", "blocks"),
    *("staged_instructions", "staged_blocks", "arguments", "sites", "staged_sites", "callers", "constant_arguments"),
    *("calls_made", "affected", "affected_instructions", "largest_caller", "copied_instructions", "inline_hint"),
    *("no_return", "no_unwind", "unwind_table"),
)


@dataclass(frozen=True)
class Override:
    """An override is the opposite of what the inliner did with one callee."""

    callee: str
    decision: InliningDecision
    affected: frozenset[str]  # the callee, and the functions that hold or would hold its code
    features: tuple[float, ...]


def legal_overrides(
    graph: CallGraph, staged: Mapping[str, FunctionSummary], baseline_code: Mapping[str, int]
) -> list[Override]:
    """Return every legal change to the inlining that led from `graph` to `staged`."""
    after = CallGraph(staged.values())
    found = []
    for name, callee in graph.functions.items():
        if name not in graph.callers:
            continue
        staged_sites = sum(caller.calls[name] for caller in after.callers.get(name, ()))
        copied = staged[name].instructions * (staged_sites - 1) if name in staged else 0
        options: list[tuple[InliningDecision, set[str]]] = [("never", graph.holders([name], staged))]
        if copied <= _LARGEST_FORCED_GROWTH:
            options.append(("always", {caller.name for caller in after.callers.get(name, ())}))
        for decision, touched in options:
            if touched and graph.allows(name, decision):
                sizes = [staged[other].instructions for other in touched]
                features = _features(graph, callee, staged.get(name), staged_sites, sizes, baseline_code.get(name, 0))
                found.append(Override(name, decision, frozenset({name, *touched}), (decision == "always", *features)))
    return found


def _features(
    graph: CallGraph,
    callee: FunctionSummary,
    staged: FunctionSummary | None,
    staged_sites: int,
    sizes: list[int],
    code: int,
) -> tuple[float, ...]:
    callers = graph.callers[callee.name]
    sites = sum(caller.calls[callee.name] for caller in callers)
    counts = (
        *(code, callee.instructions, callee.blocks),
        *((staged.instructions, staged.blocks) if staged else (0, 0)),
        *(callee.arguments, sites, staged_sites, len(callers)),
        sum(caller.constant_arguments[callee.name] for caller in callers) / sites,
        *(sum(callee.calls.values()), len(sizes), sum(sizes), max(sizes)),
        (staged or callee).instructions * (sites - 1),
    )
    return (
        callee.linkage in ("internal", "private"),
        callee.linkage.endswith("_odr"),
        callee.address_taken,
        code > 0,
        *map(math.log1p, counts),
        *(attribute in callee.attributes for attribute in ("inlinehint", "noreturn", "nounwind", "uwtable")),
    )


class Inlining(Lever):
    name, cause = "inlining", "cause:    the decision to {passes} inline it"

    def apply(self, plan: Plan, builder: Builder, recipe: Recipe) -> None:
        if not (plan.early.inlining and plan.early.pipeline):
            return
        # A plan is users' text: its decisions hold only where they are legal now.
        graph = builder.before_inlining(plan)
        legal = {name: way for name, way in plan.early.inlining.items() if graph.allows(name, way)}
        if not plan.early.optimised:
            recipe.early = replace(recipe.early, inlining=legal)
            return
        # Only the callers are optimised again, which is quick, and leaves every other function's tries valid.
        frozen, touched = recipe.early.frozen, set[str]()
        for name in [name for name, way in legal.items() if way == "always"]:
            if frozen.isdisjoint(names := {name, *(caller.name for caller in graph.callers.get(name, ()))}):
                touched |= names
            else:
                del legal[name]
        others = frozenset(graph.functions.keys() - touched)
        recipe.after_early.append(
            replace(recipe.early, pipeline=f"always-inline,{ANOTHER_ROUND}", inlining=legal, frozen=others)
        )

    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        return [Decision(self.name, callee, way) for callee, way in plan.early.inlining.items()]

    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        kept = {decision.function for decision in decisions}
        return plan.with_early(inlining={name: way for name, way in plan.early.inlining.items() if name in kept})

    def draw(self, plan: AnyPlan, builder: Builder, sampling: Sampling) -> AnyPlan:
        if not plan.early.pipeline or not (share := sampling.rng.choice((0.0, 0.2, 0.6, 1.0))):
            return plan
        legal = legal_overrides(builder.before_inlining(plan), builder.staged(plan).functions, {})
        return plan.with_early(inlining={each.callee: each.decision for each in legal if sampling.rng.random() < share})
