"""The legal changes to a plan's inlining, and what the inlining advisor sees of each."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from passopt.engines.interface import SITE_FEATURE_NAMES, InliningDecision
from passopt.levers.inlined_sites import legal_sites, with_sites
from passopt.levers.inlining import LARGEST_FORCED_GROWTH
from passopt.plans.builder import Builder, StagedModule
from passopt.plans.call_graph import CallGraph
from passopt.plans.plan import Plan
from passopt.policy.episode import ARCHITECTURES

_DISCARDABLE = ("internal", "private", "linkonce_odr")
_LARGEST_COPY = 250  # instructions, where the callee stays
_ATTRIBUTES = ("inlinehint", "noreturn", "nounwind", "uwtable")
# What the inliner adds up to a site's cost, less what the call itself costs, which is negative.
_COSTS = [at for at, name in enumerate(SITE_FEATURE_NAMES) if name.endswith(("penalty", "setup", "cost", "losses"))]
_COSTS += [SITE_FEATURE_NAMES.index("unsimplified_common_instructions")]
_NO_SITE = np.zeros(len(SITE_FEATURE_NAMES))

OVERRIDE_FEATURE_NAMES = (
    *("forced", "local", "shared", "address_taken", "in_baseline", "baseline_bytes", "instructions", "blocks"),
    *("staged_instructions", "staged_blocks", "arguments", "sites", "staged_sites", "callers", "constant_arguments"),
    *("calls_made", "affected", "affected_instructions", "largest_caller", "copied_instructions", "inline_hint"),
    *("no_return", "no_unwind", "unwind_table"),
    *ARCHITECTURES,
    *("optimised", "removes_callee", "changed_sites", "baseline_bytes_per_instruction", "shared_callers"),
    *("advised", "site_cost", "cost_of_sites", "cost_of_copies"),
    *(f"site_{name}" for name in SITE_FEATURE_NAMES),
)


@dataclass(frozen=True)
class Override:
    """The opposite of what the inliner did: to keep a callee out of all its callers, or to inline it into `callers`."""

    callee: str
    decision: InliningDecision
    callers: tuple[str, ...]
    affected: frozenset[str]  # the functions whose code should change
    removes_callee: bool = False

    @property
    def kind(self) -> str:
        return "never" if self.decision == "never" else "always" if self.removes_callee else "site"

    def __str__(self) -> str:
        return f"{self.decision} inline {self.callee}" + (f" into {self.callers[0]}" if self.kind == "site" else "")


def with_overrides(plan: Plan, overrides: Sequence[Override]) -> Plan:
    kept_out = {each.callee: each.decision for each in overrides if each.decision == "never"}
    sites = [(caller, each.callee) for each in overrides if each.decision == "always" for caller in each.callers]
    return with_sites(plan.with_early(inlining=plan.early.inlining | kept_out), list(dict.fromkeys(sites)))


def legal_overrides(builder: Builder, plan: Plan, decision: InliningDecision) -> list[Override]:
    """Return every change of this kind that is legal, and that `plan` has not made."""
    return list((_kept_out if decision == "never" else _inlined)(builder, plan))


def _kept_out(builder: Builder, plan: Plan) -> Iterator[Override]:
    if plan.early.optimised:
        return
    graph, staged = builder.graph(), builder.staged(plan).functions
    for name in graph.functions:
        if (
            name not in plan.early.inlining
            and graph.allows(name, "never")
            and (holders := graph.holders([name], staged))
        ):
            yield Override(name, "never", tuple(each.name for each in graph.callers[name]), frozenset({name, *holders}))


def _inlined(builder: Builder, plan: Plan) -> Iterator[Override]:
    graph, by_callee = builder.staged(plan).graph, defaultdict[str, list[str]](list)
    copied = set().union(*plan.early.sites.values())  # a change to one of these would reach its callers too
    for caller, name in legal_sites(plan, builder):
        still_calls = caller in graph.functions and name in graph.functions[caller].calls
        if still_calls and caller not in copied and name not in plan.early.sites.get(caller, ()):
            by_callee[name].append(caller)
    for name, callers in by_callee.items():
        callee, sites = graph.functions[name], sum(graph.functions[caller].calls[name] for caller in callers)
        goes = callee.linkage in _DISCARDABLE and not callee.address_taken and name not in builder.kept
        goes &= len(callers) == len(graph.callers[name])
        if goes and callee.instructions * (sites - 1) <= LARGEST_FORCED_GROWTH:
            yield Override(name, "always", tuple(callers), frozenset({name, *callers}), removes_callee=True)
        if (len(callers) > 1 or not goes) and callee.instructions <= _LARGEST_COPY:
            yield from (Override(name, "always", (caller,), frozenset({caller})) for caller in callers)


def override_observations(builder: Builder, plan: Plan, overrides: Sequence[Override]) -> NDArray[np.float32]:
    """Return a row for each of `overrides`, which are all of one decision."""
    staged, baseline = builder.staged(plan).graph, builder.unit.baseline
    before: StagedModule = (
        builder.prepared() if overrides[0].decision == "never" else builder.staged(plan.with_early(sites={}))
    )
    graph: CallGraph = builder.graph() if overrides[0].decision == "never" else before.graph

    @cache
    def calls_of(name: str, within: CallGraph) -> int:
        return sum(caller.calls[name] for caller in within.callers.get(name, ()))

    def row(override: Override) -> tuple[float, ...]:
        name, callers = override.callee, [graph.functions[each] for each in override.callers]
        callee, now, code = graph.functions[name], staged.functions.get(name), baseline.functions.get(name, 0)
        sites = calls_of(name, graph)
        changed = sum(caller.calls[name] for caller in callers)
        holders = [staged.functions[each] for each in override.affected - {name}] or [callee]
        sizes = [each.instructions for each in holders]
        counts = (
            *(code, callee.instructions, callee.blocks),
            *((now.instructions, now.blocks) if now else (0, 0)),
            *(callee.arguments, sites, calls_of(name, staged)),
            len(graph.callers[name]),
            sum(caller.constant_arguments[name] for caller in callers) / changed,
            *(sum(callee.calls.values()), len(sizes), sum(sizes), max(sizes)),
            (now or callee).instructions * (sites - 1),
        )
        advised = [(seen, each.calls[name]) for each in callers if (seen := before.call_sites.get((each.name, name)))]
        site = np.average([s for s, _ in advised], 0, [n for _, n in advised]) if advised else _NO_SITE
        cost = float(site[_COSTS].sum()) / 5
        return (
            override.decision == "always",
            *(callee.linkage in ("internal", "private"), callee.linkage.endswith("_odr"), callee.address_taken),
            code > 0,
            *map(math.log1p, counts),
            *(attribute in callee.attributes for attribute in _ATTRIBUTES),
            *(baseline.architecture == each for each in ARCHITECTURES),
            *(plan.early.optimised, override.removes_callee, math.log1p(changed)),
            min(8, code / max(1, callee.instructions)),
            sum(each.linkage.endswith("_odr") for each in holders) / len(holders),
            *(bool(advised), *np.arcsinh((cost, cost * changed, cost * changed - callee.instructions))),
            *np.arcsinh(site),
        )

    return np.array(list(map(row, overrides)), np.float32)
