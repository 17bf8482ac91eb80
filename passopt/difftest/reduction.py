"""Cutting a faulty plan down to the fewest functions and passes that still show the fault."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from passopt.catalogue import split_pipeline
from passopt.plans.plan import Plan

Item = TypeVar("Item")


def fewest(items: Sequence[Item], faulty: Callable[[list[Item]], bool]) -> list[Item]:
    """Drops ever shorter runs of `items`, for as long as what is left is faulty."""
    kept, width = list(items), len(items)
    while width:
        at = 0
        while at < len(kept):
            if faulty(trial := kept[:at] + kept[at + width :]):
                kept = trial
            else:
                at += width
        width = 0 if width == 1 else (min(width, len(kept)) + 1) // 2
    return kept


def reduce_plan(plan: Plan, functions: Iterable[str], faulty: Callable[[Plan], bool]) -> Plan:
    """`functions` are those that the plan's stage leaves."""
    assert plan.stage, "the baseline has nothing to reduce"
    stage = plan.stage
    plan = replace(plan, default="", functions={name: plan.passes_of(name) for name in functions})

    def cut(items: Sequence[Item], put: Callable[[list[Item]], Plan]) -> Plan:
        return put(fewest(items, lambda kept: faulty(put(kept))))

    def with_passes(name: str) -> Callable[[list[str]], Plan]:
        return lambda kept: replace(plan, functions=plan.functions | {name: ",".join(kept)})

    def with_stage(**changes: object) -> Plan:
        assert plan.stage
        return replace(plan, stage=replace(plan.stage, **changes))

    plan = cut(list(plan.functions.items()), lambda kept: replace(plan, functions=dict(kept)))
    for name, passes in plan.functions.items():
        plan = cut(split_pipeline(passes), with_passes(name))
    plan = cut(split_pipeline(plan.ending), lambda kept: replace(plan, ending=",".join(kept)))
    plan = cut(list(stage.inlining.items()), lambda kept: with_stage(inlining=dict(kept)))
    return cut(list(stage.stock.items()), lambda kept: with_stage(stock=dict(kept)))
