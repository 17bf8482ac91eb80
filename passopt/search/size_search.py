"""The search for a smaller object. It takes the levers in turn, and they share one budget."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace as with_fields

import numpy as np
from msgspec.structs import replace

from passopt.catalogue import STOCK, Passes
from passopt.checks.machine.code import Code, Unreadable
from passopt.engines.interface import Measurement
from passopt.levers.frame_pointers import with_usual_frame_pointers
from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.plans.builder import Builder
from passopt.plans.plan import ModuleStage, Plan
from passopt.policy.actions import ActionSet
from passopt.policy.proposers import Proposer
from passopt.search.budget import Budget
from passopt.search.evaluator import Candidate, Evaluator
from passopt.search.function_search import search_functions
from passopt.search.inlining_search import InliningSearch
from passopt.search.options import SearchOptions
from passopt.search.unit_search import UnitSearch

# The last of a function's tries saves about this share of its size, over the number that it gets. That is the price of
# a try: the other levers get those that should save more, up to their shares of the budget.
_LAST_TRY = 0.01
_UNIT_SHARE, _INLINING_SHARE = 0.3, 0.4
_SMALL_LOSS = 0.002  # of the baseline's size. Functions that grew by more in all are worth another build
_FRAME_POINTER_BYTES = 16
_SMALL_GAIN = 0.99  # of the baseline's size. A result above it is worth a second search


def _general_list(actions: ActionSet, without: str) -> Passes:
    return STOCK if without == "function" else actions.general


def starting_plan(builder: Builder, first: Plan, actions: ActionSet, without: str = "") -> Plan:
    """Return `first` with the policy's per-project defaults, and its general list for every function."""
    stage = actions.defaults.applied_to(first.early, builder.unit.baseline.architecture, builder.secrets)
    options = () if without == "backend" else stage.backend
    plan = replace(first, stage=replace(stage, pipeline=builder.pool.spell(stage.pipeline), backend=options))
    if stage.optimised:
        return plan
    general = builder.spell(",".join(_general_list(actions, without)))
    return replace(
        plan, default=general, ending=LATE_PIPELINES["plain" if without == "ending" else actions.defaults.ending]
    )


class SizeSearch:
    """One search, from the plan `first`."""

    def __init__(self, evaluator: Evaluator, first: Plan, proposer: Proposer, options: SearchOptions) -> None:
        self._evaluator, self._builder, self._budget = evaluator, evaluator.builder, evaluator.budget
        self._first, self._proposer, self._options = first, proposer, options

    def run(self) -> list[Candidate]:
        """Return the best candidates, checked and repaired, with the searched one first."""
        evaluator, options, proposer = self._evaluator, self._options, self._proposer
        rng = np.random.default_rng(options.seed)
        price = _LAST_TRY * sum(self._builder.unit.baseline.functions.values()) / max(1, self._budget.limit)
        unit = UnitSearch(evaluator, starting_plan(self._builder, self._first, proposer.actions, options.without))
        unit.run(proposer, int(_UNIT_SHARE * options.budget), price * evaluator.tries_for_unit, options.without, rng)
        first = self._framed(unit.plan)
        general = () if first.early.optimised else _general_list(proposer.actions, options.without)
        inlining = InliningSearch(evaluator, first, general)
        if self._builder.may_restage:
            tries, rounds = int(_INLINING_SHARE * self._budget.limit), round(2 * math.sqrt(options.budget))
            inlining.run(proposer, tries, price, rounds, options.without, rng)
            evaluator.report()
        searched = self._search_functions(evaluator, inlining.plan, self._budget.left, inlining.measured)
        found = [best := evaluator.accepted(evaluator.build(searched, free=True))]
        if best.built and (mended := self._second_thoughts(best, searched)) != best.plan:
            found.append(self._if_flawless(evaluator.build(mended, free=True)))
        # The compiler's own IR is the other starting point. Each function can fall back on its code from there.
        gained = best.plan.early.pipeline and best.size < _SMALL_GAIN * evaluator.size_to_beat
        if first.early.pipeline and not gained:
            own = self._framed(replace(self._first, stage=ModuleStage(backend=first.early.backend)))
            found.append(evaluator.accepted(evaluator.build(self._search_again(own), free=True)))
        return found

    def _framed(self, plan: Plan) -> Plan:
        return plan if self._options.without == "frame" else with_usual_frame_pointers(plan, self._builder)

    def _search_functions(
        self,
        evaluator: Evaluator,
        plan: Plan,
        tries: int,
        measured: Mapping[bytes, Measurement],
        names: Collection[str] | None = None,
    ) -> Plan:
        if (without := self._options.without) != "function":
            plan = search_functions(
                evaluator, plan, self._proposer, tries, self._options.seed, measured, names, without
            )
        return plan

    def _second_thoughts(self, best: Candidate, searched: Plan) -> Plan:
        """Return the repaired plan with new lists for what the repair put back, and the compiler's for what grew."""
        assert best.built
        plan, builder, baseline = best.plan, self._builder, self._builder.unit.baseline
        ours, theirs = Code(best.built), self._evaluator.checker.baseline_code
        growth = {}
        for name in sorted(
            best.built.functions.keys() & baseline.functions.keys() - builder.frozen - {*plan.early.stock}
        ):
            with suppress(Unreadable, KeyError):
                more = best.built.functions[name] - baseline.functions[name]
                # A frame pointer adds code, and saves elsewhere.
                more -= _FRAME_POINTER_BYTES * (name in plan.frame_pointers)
                if more > 0 and ours.function(name).callees == theirs.function(name).callees:  # not by inlining
                    growth[name] = more
        if sum(growth.values()) > _SMALL_LOSS * baseline.size and self._options.without != "function":
            stock = "" if plan.early.optimised else builder.spell(",".join(STOCK))
            skips = dict.fromkeys(growth if builder.can_skip else (), ())
            lists = plan.functions | dict.fromkeys(growth, stock)
            kept = {name: passes for name, passes in lists.items() if passes != plan.default}
            plan = replace(plan, functions=kept, skips=plan.skips | skips)
        put_back = sorted(plan.early.stock.keys() - searched.early.stock.keys())
        return self._search_again(plan, put_back) if put_back else plan

    def _search_again(self, plan: Plan, names: Collection[str] | None = None) -> Plan:
        """Search `names` or all functions anew, after a repair. That has a budget of its own, of half the effort."""
        functions = self._builder.staged(plan).functions
        budget = Budget(self._options.budget * len(names or functions) // 2)
        budget.measure_work_by(functions[name].instructions for name in names or functions if name in functions)
        again = with_fields(self._evaluator, budget=budget, progress=None)
        plan = self._search_functions(again, plan, budget.left, {}, names)
        self._budget.timeouts += budget.timeouts
        return plan

    def _if_flawless(self, candidate: Candidate) -> Candidate:
        """Return `candidate` if it needs no repair. One would only lead back to the plan that it came from."""
        flawed = not candidate.built or self._evaluator.checker.flaws(candidate.built)
        return (
            Candidate(candidate.plan, None) if flawed or candidate.size >= self._evaluator.size_to_beat else candidate
        )
