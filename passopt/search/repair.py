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
from passopt.objects.object_file import ObjectFile
from passopt.plans.builder import Builder
from passopt.plans.plan import AnyPlan, ModuleStage

MAX_REPAIRS = 16
_ROUNDS_BEFORE_GIVING_UP_THE_STAGE = 8
_ALWAYS_KEPT = (codegen_options.ALIGNED_FUNCTIONS,)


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
        """Return `plan` with these functions compiled in the compiler's way."""
        if not (holders := self._holders(names)):
            return plan
        stock = {name: tuple(sorted(set(self._inlined_into(name)) - {name})) for name in sorted(holders)}
        # A forced callee is inlined even into a function that no other pass may touch.
        functions = self._builder.source.functions
        called = {
            callee for name in set(stock).union(*stock.values()) & functions.keys() for callee in functions[name].calls
        }
        inlining = {name: way for name, way in plan.early.inlining.items() if way == "never" or name not in called}
        return replace(
            plan,
            stage=plan.early
            if plan.early.optimised
            else replace(plan.early, inlining=inlining, stock=plan.early.stock | stock),
            functions=plan.functions
            | dict.fromkeys(sorted(holders), codegen_options.passes_in_place_of(plan.early.backend)),
        )

    def _mended(self, plan: AnyPlan, flaws: Sequence[Flaw], rounds: int) -> AnyPlan | None:
        """Return the plan after the smallest step back that is left, or None if there is none."""
        stage = plan.early
        mendable = [
            any(
                plan.passes_of(name) != codegen_options.passes_in_place_of(stage.backend)
                or not (stage.optimised or name in stage.stock)
                for name in self._holders(flaw.functions)
            )
            for flaw in flaws
        ]
        blamed = {name for flaw in flaws for name in flaw.functions}
        mended = self.put_back(plan, blamed)
        late = rounds >= _ROUNDS_BEFORE_GIVING_UP_THE_STAGE and not stage.optimised
        if all(mendable) and not late:
            return mended
        if plan.ending not in ("", LATE_PIPELINES["plain"]) and self._checker.rules.for_size:
            return replace(mended, ending=LATE_PIPELINES["plain"])
        frames_grew = any(flaw.kind == "stack" for flaw, can in zip(flaws, mendable, strict=True) if not can)
        if (
            options := codegen_options.one_fewer(stage.backend, _ALWAYS_KEPT, frames_grew)
        ) != stage.backend and not late:
            fewer = mended.with_early(backend=options)
            return self.put_back(fewer, blamed)
        if not stage.optimised:
            kept = tuple(option for option in stage.backend if option in _ALWAYS_KEPT)
            return self.put_back(replace(mended, stage=ModuleStage(backend=kept), default="", ending=""), blamed)
        return mended if any(mendable) else None

    def run(self, plan: AnyPlan, built: ObjectFile, most: float = math.inf) -> tuple[AnyPlan, ObjectFile, list[Flaw]]:
        """Return the last plan tried and its object, with the flaws of `built` unless that plan passes below `most`.

        The first repair may save bytes. Later ones cost them, so they end once the object has `most`.
        """
        flaws = first = self._checker.flaws(built, linked=built.size < most)
        for rounds in range(MAX_REPAIRS):
            if not flaws or (rounds and built.size >= most):
                break
            # A flaw of the whole object may go with those of its functions.
            if not (mended := self._mended(plan, [flaw for flaw in flaws if flaw.functions] or flaws, rounds)):
                break
            plan, built = mended, self._builder.build(mended)
            flaws = self._checker.flaws(built, linked=built.size < most)
        return plan, built, first if flaws or built.size >= most else []
