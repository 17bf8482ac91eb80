"""The search for a smaller object. It takes the levers in turn, and they share one budget."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace as with_fields

import numpy as np
from msgspec.structs import replace

from passopt.catalogue import STOCK, Passes
from passopt.engines.interface import Measurement
from passopt.errors import CompileFailure
from passopt.levers.codegen_options import options_for, toggled
from passopt.levers.early_pipeline import EARLY_PIPELINES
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

# The most of the budget that each lever may take. What is left goes to the functions' passes.
_EARLY_SHARE, _CODEGEN_SHARE, _INLINING_SHARE, _LATE_SHARE = 0.19, 0.06, 0.25, 0.04
_SKIP_SHARES = {False: 0.3, True: 0.5}  # of the functions' tries, by whether they start from the compiler's own IR
_SMALL_GAIN = 0.99  # of the baseline's size. A result above it is worth a second search
_EARLY_MARGIN = 0.004  # a pipeline that does more leaves less to the search of each function
_CODEGEN_MARGIN = 0.0005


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
    """One search, from the plan `first`.

    Choices for the whole unit are compared as whole objects, since slices cannot show what the outliner would share.
    """

    def __init__(self, evaluator: Evaluator, first: Plan, proposer: Proposer, options: SearchOptions) -> None:
        self._evaluator, self._builder, self._budget = evaluator, evaluator.builder, evaluator.budget
        self._first, self._proposer, self._options = first, proposer, options
        self._rivals: list[Candidate] = []  # whole objects that were built on the way

    def run(self) -> list[Candidate]:
        """Return the best candidates, checked and repaired, with the searched one first."""
        evaluator, budget = self._evaluator, self._budget
        first = starting_plan(self._builder, self._first, self._proposer.actions, self._options.without)
        inlining = self._search_inlining(self._search_codegen(self._search_early(first)))
        late = self._other_late_pipelines()
        tries = budget.left - len(late) * evaluator.tries_for_unit
        searched = self._search_functions(evaluator, inlining.plan, tries, inlining.measured)
        found = [best := evaluator.accepted(searched)]
        if best.built and not best.plan.early.optimised:
            affordable = late[: budget.left // evaluator.tries_for_unit]
            self._rivals += [evaluator.build(replace(best.plan, ending=ending)) for ending in affordable]
        if best.built and (put_back := sorted(best.plan.early.stock.keys() - searched.plan.early.stock.keys())):
            found.append(self._if_flawless(self._search_again(best.plan, put_back)))
        # The compiler's own IR is the other starting point. Each function can fall back on its code from there.
        gained = best.plan.early.pipeline and best.size < _SMALL_GAIN * evaluator.size_to_beat
        if first.early.pipeline and not gained:
            own = replace(self._first, stage=ModuleStage(backend=first.early.backend))
            found.append(evaluator.accepted(self._search_again(own)))
        rival = min(self._rivals, key=lambda each: each.size, default=None)
        if rival and rival.size < min(each.size for each in found):
            found.append(evaluator.accepted(rival))
        return found

    def _builds(self, lever: str, share: float) -> int:
        """Return how many builds of the whole unit a lever's share of the budget pays for."""
        return 0 if self._options.without == lever else int(share * self._options.budget)

    @contextmanager
    def _unless_llvm_fails(self) -> Iterator[None]:
        try:
            yield
        except CompileFailure as failure:
            self._budget.note(failure)

    def _search_early(self, best: Plan) -> Plan:
        def size_of(plan: Plan) -> float:
            self._rivals.append(self._evaluator.build(plan))
            return self._rivals[-1].size

        builder, first, size, builds = self._builder, best, None, self._builds("stage", _EARLY_SHARE)
        for pipeline in () if first.early.optimised else map(builder.pool.spell, EARLY_PIPELINES.values()):
            if pipeline == first.early.pipeline or builds - len(self._rivals) < 1 + (size is None):
                continue
            with self._unless_llvm_fails():
                rival = first.with_early(pipeline=pipeline)
                if builder.staged(rival).functions != builder.staged(best).functions:
                    size = size_of(best) if size is None else size
                    if (rival_size := size_of(rival)) < size * (1 - _EARLY_MARGIN):
                        best, size = rival, rival_size
        return best

    def _search_codegen(self, plan: Plan) -> Plan:
        """Toggle one option at a time. The same IR serves for all, so only the compiler's last step runs again."""
        builder, evaluator, best = self._builder, self._evaluator, plan.early.backend
        if not best or (builds := self._builds("backend", _CODEGEN_SHARE)) < 2:
            return plan
        bitcode = builder.finished(plan)

        def size_and_flaws(options: tuple[str, ...]) -> tuple[float, int]:
            candidate = evaluator.build(plan, emit=lambda: builder.unit.emit(bitcode, options))
            return candidate.size, len(evaluator.checker.flaws(candidate.built, linked=False)) if candidate.built else 0

        size, flaws = size_and_flaws(best)
        for option in options_for(builder.unit.baseline.architecture)[: builds - 1]:
            rival_size, rival_flaws = size_and_flaws(rival := toggled(best, option))
            if rival_size < size * (1 - _CODEGEN_MARGIN) and rival_flaws <= flaws:
                best, size, flaws = rival, rival_size, rival_flaws
        builder.pool.retire_idle_workers(keeping=best)
        return plan.with_early(backend=best)

    def _search_inlining(self, plan: Plan) -> InliningSearch:
        options, architecture = self._options, self._builder.unit.baseline.architecture
        general = () if plan.early.optimised else _general_list(self._proposer.actions, options.without)
        search = InliningSearch(self._builder, plan, general, self._budget, self._evaluator.checker)
        rng = np.random.default_rng(options.seed)
        if options.without != "inlining" and plan.early.pipeline:
            search.run(
                lambda overrides: self._proposer.override_scores(overrides, architecture, rng),
                tries=int(_INLINING_SHARE * self._budget.limit),
                rounds=round(math.sqrt(options.budget)),
            )
            self._evaluator.report()
        return search

    def _other_late_pipelines(self) -> list[str]:
        if not self._builder.may_restage or self._builder.unit.from_linker:
            return []
        others = [each for name, each in LATE_PIPELINES.items() if name != self._proposer.actions.defaults.ending]
        return others[: self._builds("ending", _LATE_SHARE)]

    def _search_functions(
        self,
        evaluator: Evaluator,
        plan: Plan,
        tries: int,
        measured: Mapping[bytes, Measurement],
        names: Collection[str] | None = None,
    ) -> Candidate:
        if self._options.without != "function":
            share = 0 if self._options.without == "skip" else _SKIP_SHARES[plan.early.optimised]
            plan = search_functions(evaluator, plan, self._proposer, tries, self._options.seed, measured, share, names)
        return evaluator.build(plan, free=True)

    def _search_again(self, plan: Plan, names: Collection[str] | None = None) -> Candidate:
        """Search `names` or all functions anew, after a repair. That has a budget of its own, of half the effort."""
        functions = self._builder.staged(plan).functions
        budget = Budget(self._options.budget * len(names or functions) // 2)
        budget.measure_work_by(functions[name].instructions for name in names or functions if name in functions)
        again = with_fields(self._evaluator, budget=budget, progress=None)
        candidate = self._search_functions(again, plan, budget.left, {}, names)
        self._budget.timeouts += budget.timeouts
        return candidate

    def _if_flawless(self, candidate: Candidate) -> Candidate:
        """Return `candidate` if it needs no repair. One would only lead back to the plan that it came from."""
        flawed = not candidate.built or self._evaluator.checker.flaws(candidate.built)
        return (
            Candidate(candidate.plan, None) if flawed or candidate.size >= self._evaluator.size_to_beat else candidate
        )
