"""The lever of functions that keep a frame pointer on x86-64.

It costs a register and three bytes. But without one, the unwind table needs an entry for each push and each pop.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from passopt.engines.interface import InliningDecision
from passopt.objects.contents import Processor
from passopt.plans.builder import Builder
from passopt.plans.call_graph import CallGraph
from passopt.plans.lever import Decision, Lever, Recipe, Sampling
from passopt.plans.plan import AnyPlan, Plan

ATTRIBUTES = {"frame-pointer": "non-leaf"}
_LEAST_FRAME = 24  # bytes in the baseline. Below it, one costs more than it saves


def _needing_the_register(graph: CallGraph) -> set[str]:
    """Return the functions whose assembly or calling convention may need it, and any that they may be inlined into."""
    found = {name for name, function in graph.functions.items() if function.context_sensitive}
    pending = list(found)
    while pending:
        callee = graph.functions[pending.pop()]
        callers = () if "noinline" in callee.attributes else graph.callers.get(callee.name, ())
        pending += (fresh := {caller.name for caller in callers} - found)
        found |= fresh
    return found


def may_keep_one(builder: Builder, graph: CallGraph) -> list[str]:
    """Return the functions of `graph` that may be given a frame pointer."""
    if builder.unit.baseline.architecture != Processor.X86_64 or not builder.pool.info.runs_modules or builder.unnamed:
        return []
    barred = _needing_the_register(graph) | builder.frozen
    return [
        name
        for name, function in graph.functions.items()
        if not (name in barred or function.sets_frame_pointer or "optnone" in function.attributes)
    ]


def with_usual_frame_pointers(plan: Plan, builder: Builder) -> Plan:
    """Return `plan` with one for each function that may keep one and has many pushes, if there is an unwind table."""
    baseline = builder.unit.baseline
    if not any(each.role == "unwind table" for each in baseline.contents.sections):
        return plan
    names = may_keep_one(builder, builder.staged(plan).graph)
    return replace(plan, frame_pointers=tuple(n for n in names if baseline.frames.get(n, _LEAST_FRAME) >= _LEAST_FRAME))


class FramePointers(Lever):
    name, cause = "frame", "cause:    its frame pointer"

    def apply(self, plan: Plan, builder: Builder, recipe: Recipe) -> None:
        if plan.frame_pointers:
            names = set(may_keep_one(builder, graph := builder.module_of(recipe).graph)).difference(plan.frozen)
            attributes = {name: ATTRIBUTES for name in plan.frame_pointers if name in names}
            # A function's passes may turn a call through a pointer into one that the late pipeline would inline.
            hidden = (name for name in _needing_the_register(graph) if graph.functions[name].address_taken)
            kept_out: dict[str, InliningDecision] = dict.fromkeys(sorted(hidden) if attributes else (), "never")
            recipe.late = replace(recipe.late, attributes=attributes, inlining=kept_out)

    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        return [Decision(self.name, name) for name in plan.frame_pointers]

    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        return replace(plan, frame_pointers=tuple(str(decision.function) for decision in decisions))

    def draw(self, plan: AnyPlan, builder: Builder, sampling: Sampling) -> AnyPlan:
        names = may_keep_one(builder, builder.staged(plan).graph)
        return replace(plan, frame_pointers=tuple(name for name in names if sampling.rng.random() < 0.5))
