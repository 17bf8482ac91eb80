"""Repairing a plan: what fails a check goes back to the compiler's way, and the rest keeps its gain."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from passopt.checks.checker import Checker
from passopt.checks.flaw import Flaw
from passopt.checks.machine.code import Unreadable
from passopt.levers import codegen_options
from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.levers.skipped_passes import SKIPPABLE, skips_of, usual_skips
from passopt.objects.object_file import ObjectFile
from passopt.plans.builder import Builder
from passopt.plans.plan import AnyPlan, ModuleStage, Plan

MAX_REPAIRS = 20
_ROUNDS_BEFORE_GIVING_UP_THE_STAGE = 10
_NO_LAYOUT = ("-disable-block-placement",)


def _next_skips(plan: Plan, name: str, first_step: bool) -> tuple[str, ...]:
    """Return what a function skips next: what its unit does, then nothing, then a layout that is not the compiler's."""
    now = skips_of(plan, name)
    if first_step:
        return now and usual_skips(plan)
    return _NO_LAYOUT if now in ((), _NO_LAYOUT) and codegen_options.SMALL_LAYOUT in plan.early.backend else ()


def _restages(stage: ModuleStage) -> bool:
    """Return whether the functions' own passes start from other IR than the compiler's."""
    return bool(stage.pipeline or stage.sites) or not stage.optimised


class Repair:
    """Mends plans for one unit. The same plan always gets the same repair, so a replay gets the same bytes."""

    def __init__(self, builder: Builder, checker: Checker) -> None:
        self._builder, self._checker = builder, checker

    def _holders(self, names: Collection[str]) -> set[str]:
        """Return the baseline's functions that hold the code of `names`."""
        graph, there = self._builder.source, self._checker.baseline.functions
        found, pending = set(names), [name for name in names if name not in there]
        while pending:
            fresh = {caller.name for caller in graph.callers.get(pending.pop(), ())} - found
            found |= fresh
            pending += [name for name in fresh if name not in there]
        return {name for name in found if name in there}

    def _inlined_into(self, name: str) -> Iterator[str]:
        """Yield the function, and those that the baseline seems to have inlined into it."""
        functions, seen, pending = self._builder.source.functions, {name}, [name]
        with suppress(Unreadable):
            sites = self._checker.baseline.calls(name).sites
            while pending:
                yield (caller := pending.pop())
                calls = functions[caller].calls if caller in functions else {}
                fresh = {each for each, count in calls.items() if each in functions and sites[each] < count} - seen
                seen |= fresh
                pending += fresh

    def put_back(self, plan: AnyPlan, names: Collection[str]) -> AnyPlan:
        """Return `plan` with these functions a step nearer to the compiler's way, or as it is if none is left."""
        holders, builder = sorted(self._holders(names)), self._builder
        passes = "" if builder.can_skip else codegen_options.passes_in_place_of(plan.early.backend)
        mended = self._with_stock(plan, holders) if _restages(plan.early) else plan
        lists, skips = dict(plan.functions), dict(plan.skips)
        framed = dict.fromkeys(plan.frame_pointers)
        for name in (name for name in holders if name not in builder.frozen):
            if new := plan.passes_of(name) != passes:
                lists[name] = passes
            new |= name in mended.early.stock and name not in plan.early.stock
            if builder.can_skip and (fewer := _next_skips(plan, name, new)) != skips_of(plan, name):
                skips[name] = fewer
            if not new:
                framed.pop(name, None)
        return replace(mended, functions=lists, skips=skips, frame_pointers=tuple(framed))

    def _with_stock(self, plan: AnyPlan, names: Sequence[str]) -> AnyPlan:
        """Return `plan` with these functions spared its early pipeline."""
        stage, spared = plan.early, set(names)
        sites = {name: tuple(each for each in callees if each not in spared) for name, callees in stage.sites.items()}
        plan = plan.with_early(sites={name: kept for name, kept in sites.items() if kept and name not in spared})
        if stage.optimised:
            return plan.with_early(stock=dict.fromkeys(names, ()) | stage.stock)
        stock = {name: tuple(sorted({*self._inlined_into(name)} - {name})) for name in names}
        # A forced callee is inlined even into a function that no other pass may touch.
        functions = self._builder.source.functions
        called = {each for name in {*stock}.union(*stock.values()) & functions.keys() for each in functions[name].calls}
        inlining = {name: way for name, way in stage.inlining.items() if way == "never" or name not in called}
        return plan.with_early(inlining=inlining, stock=stage.stock | stock)

    def _mended(self, plan: AnyPlan, flaws: Sequence[Flaw], rounds: int) -> AnyPlan | None:
        """Return the plan after the smallest step back that is left, or None if there is none."""
        grown = {name for flaw in flaws if flaw.kind in ("stack", "link size") for name in flaw.functions}
        if framed := grown.intersection(plan.frame_pointers):
            # It takes a slot of the frame and some bytes of code, so it is the likeliest cause.
            others = {name for flaw in flaws for name in flaw.functions} - framed
            kept_pointers = tuple(name for name in plan.frame_pointers if name not in framed)
            return self.put_back(replace(plan, frame_pointers=kept_pointers), others)
        stage, blamed = plan.early, {name for flaw in flaws for name in flaw.functions}
        stubborn = [flaw for flaw in flaws if self.put_back(plan, flaw.functions) == plan]
        mended = self.put_back(plan, blamed)
        late = rounds >= _ROUNDS_BEFORE_GIVING_UP_THE_STAGE and bool(stage.pipeline)
        if not (stubborn or late):
            return mended
        if plan.ending not in ("", LATE_PIPELINES["plain"]) and self._checker.rules.for_size:
            return replace(mended, ending=LATE_PIPELINES["plain"])
        # A function that was put back is free of the options that leave a pass out.
        kept = {codegen_options.ALIGNED_FUNCTIONS, codegen_options.WHOLE_CONDITIONS}
        kept |= set(SKIPPABLE if self._builder.can_skip else ())
        options = codegen_options.one_fewer(stage.backend, kept, any(flaw.kind == "stack" for flaw in stubborn))
        if options != stage.backend and not late:
            return self.put_back(mended.with_early(backend=options), blamed)
        if _restages(stage):
            start = ModuleStage(backend=tuple(option for option in stage.backend if option in kept))
            return self.put_back(replace(mended, stage=start, default="", ending=""), blamed)
        return mended if mended != plan else None

    def run(self, plan: AnyPlan, built: ObjectFile, most: float = math.inf) -> tuple[AnyPlan, ObjectFile, list[Flaw]]:
        """Return the last plan tried and its object, with the last flaws found unless that plan passes below `most`.

        The first repair may save bytes. Later ones cost them, so they end once the unit's cost is `most`.
        """

        def too_large() -> bool:  # the cost of a merged module takes a link
            return most < math.inf and isinstance(cost := self._builder.unit.cost(built), int) and cost >= most

        flaws = last = self._checker.flaws(built, linked=not too_large())
        for rounds in range(MAX_REPAIRS):
            if not flaws or (rounds and too_large()):
                break
            # A flaw of the whole object may go with those of its functions.
            if not (mended := self._mended(plan, [flaw for flaw in flaws if flaw.functions] or flaws, rounds)):
                break
            plan, built = mended, self._builder.build(mended)
            last = (flaws := self._checker.flaws(built, linked=not too_large())) or last
        return plan, built, last if flaws or too_large() else []
