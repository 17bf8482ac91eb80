"""The search for inlining overrides. Those that touch different functions are measured in one round."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from passopt.catalogue import Passes
from passopt.engines.interface import InliningDecision, Measurement
from passopt.engines.survey import FunctionSummary
from passopt.errors import CompileFailure
from passopt.plans.call_graph import CallGraph
from passopt.plans.plan import Plan
from passopt.plans.task import FunctionTask
from passopt.policy.advice import SETBACK, Advice, Question
from passopt.policy.overrides import Override, legal_overrides, override_observations, with_overrides
from passopt.policy.proposers import Proposer
from passopt.search.evaluator import Evaluator
from passopt.search.vetting import Vetting

SMALLEST_SAVING = 2  # bytes; a slice's size is an estimate

_SCALE = 12.0  # bytes
_USUAL_SAVING = {"never": 0.6, "always": 4.2, "site": 0.3}  # bytes, on the training split
_FAILED = 1 << 30
_ROUND_PRICE = 0.1  # in tries for each function: a round runs passes on the whole module
_DOUBLING_SIZE = 100  # instructions of a callee
_SURE_SAVING = 1  # bytes that an override must promise, to be taken unmeasured


def _groups(overrides: Sequence[Override], before: CallGraph, after: CallGraph) -> list[set[str]]:
    """Return the changed functions in groups whose changes may have one cause.

    A caller that shrank may be inlined in turn, which carries one override's effect to the functions of another.
    """
    old, new = before.functions, after.functions
    both = old.keys() & new.keys()
    changed = (old.keys() ^ new.keys()) | {name for name in both if old[name].digest != new[name].digest}
    links = [changed & each.affected for each in overrides]
    for name in changed - (both & set().union(*links)):
        links.append({name, *(caller.name for graph in (before, after) for caller in graph.callers.get(name, ()))})
    for name in both & changed.difference(*(each.affected for each in overrides)):
        links.append({name, *(callee for callee, _ in old[name].calls.items() ^ new[name].calls.items())})
    group_of = {name: {name} for name in changed}
    for link in links:
        joined = sorted({id(group_of[name]): group_of[name] for name in link & changed}.values(), key=len)
        for smaller in joined[:-1]:
            joined[-1] |= smaller
            group_of |= dict.fromkeys(smaller, joined[-1])
    return sorted({id(group): group for group in group_of.values()}.values(), key=min)


def apart(overrides: Iterable[Override]) -> list[Override]:
    """Return those of `overrides` that touch no function of an earlier one, and copy no code that it changes."""
    chosen, busy, copied = [], set[str](), set[str]()
    for each in overrides:
        if busy.isdisjoint(each.affected | {each.callee}) and copied.isdisjoint(each.affected):
            chosen.append(each)
            busy |= each.affected
            copied.add(each.callee)
    return chosen


class InliningSearch:
    """Each function is measured after the same `passes`, so that a difference is the inlining's doing."""

    def __init__(self, evaluator: Evaluator, plan: Plan, passes: Passes) -> None:
        self._builder, self._checker, self._budget = evaluator.builder, evaluator.checker, evaluator.budget
        self.plan, self._passes = plan, passes  # the plan has the overrides that have saved bytes
        self._budget.measure_work_by(function.instructions for function in self._functions(plan).values())
        self.measured: dict[bytes, Measurement] = {}  # by slice, for the per-function search to start from
        self._tasks: dict[tuple[str, bytes], FunctionTask] = {}  # those that were measured
        self._sizes: dict[tuple[str, bytes], int] = {}
        self._done: set[str] = set()

    def open_overrides(self, decision: InliningDecision) -> list[Override]:
        return [each for each in legal_overrides(self._builder, self.plan, decision) if str(each) not in self._done]

    def question(self, overrides: Sequence[Override]) -> Question:
        plan, usual = self.plan, [_USUAL_SAVING[each.kind] for each in overrides]
        return Question("inlining", lambda: override_observations(self._builder, plan, overrides), _SCALE, usual)

    def run(
        self, proposer: Proposer, tries: int, price: float, rounds: int, without: str, rng: np.random.Generator
    ) -> None:
        """Spend at most `tries`, on the overrides that should save more than `price` bytes for each."""
        floor, work_floor = self._budget.left - tries, self._budget.work_left - tries
        phases: tuple[tuple[InliningDecision, int, float], ...] = (
            ("never", math.ceil(rounds / 4) * (without != "inlining"), tries / 2),
            ("always", rounds * (without != "site"), 0),
        )
        for decision, count, reserve in phases:
            for _ in range(count):
                left = min(self._budget.left - floor, self._budget.work_left - work_floor) - reserve
                try:
                    if not self._step(proposer, self.open_overrides(decision), left, price, rng):
                        break
                except CompileFailure as failure:  # of LLVM's advisor: the other levers can still gain
                    self._budget.note(failure)
                    break

    def _advice(self, proposer: Proposer, overrides: list[Override], rng: np.random.Generator) -> Advice:
        """Return the proposer's advice, raised for large callees: rewards are clipped, and those may save much more."""
        advice = proposer.advise(self.question(overrides), rng)
        functions = self._builder.graph().functions if overrides[0].kind == "never" else self._functions(self.plan)
        sizes = np.array([0 if each.kind == "site" else functions[each.callee].instructions for each in overrides])
        return advice._replace(if_tried=advice.if_tried * (1 + np.minimum(sizes / _DOUBLING_SIZE, 4)))

    def _step(
        self, proposer: Proposer, overrides: list[Override], tries: float, price: float, rng: np.random.Generator
    ) -> bool:
        """Take the overrides that are sure to gain, and measure the most promising. Return whether there were any."""
        if not overrides:
            return False
        functions, advice = self._functions(self.plan), self._advice(proposer, overrides, rng)
        costs = np.array([self._cost(each, functions) for each in overrides])
        profits = advice.if_tried - price * costs
        sure = advice.if_taken > np.maximum(profits, _SURE_SAVING)
        ranks = np.where(sure, _FAILED + advice.if_taken, advice.if_tried / costs)
        index = {overrides[at]: at for at in np.argsort(-ranks, kind="stable") if sure[at] or profits[at] > 0}
        taken, tried, profit = list[Override](), list[Override](), 0.0
        for each in apart(each for each, at in index.items() if sure[at] or costs[at] <= tries):
            if sure[at := index[each]]:
                taken.append(each)
                profit += advice.if_taken[at]
            elif costs[at] <= tries:
                tried.append(each)
                tries, profit = tries - costs[at], profit + profits[at]
        if profit <= _ROUND_PRICE * price * len(functions):
            return False
        try:
            savings = self.savings(tried) if tried else []
            self.keep([*taken, *(each for each, saved in zip(tried, savings, strict=True) if saved >= SMALLEST_SAVING)])
        except CompileFailure as failure:
            self._budget.note(failure)
        self.pass_over([*taken, *tried])
        return True

    def pass_over(self, overrides: Iterable[Override]) -> None:
        self._done.update(map(str, overrides))

    def keep(self, overrides: Sequence[Override]) -> None:
        self._functions(plan := with_overrides(self.plan, overrides))  # LLVM may fail on it
        self.plan = plan

    def _functions(self, plan: Plan) -> Mapping[str, FunctionSummary]:
        return self._builder.staged(plan).functions

    def _cost(self, override: Override, functions: Mapping[str, FunctionSummary]) -> float:
        """Return the tries that measuring an override takes, or their work if that is more."""
        after = override.affected - {override.callee} if override.removes_callee else override.affected
        compiled = [*sorted(after), *self._unmeasured(functions, override.affected)]
        work = sum(self._budget.weight(functions[name].instructions) for name in compiled if name in functions)
        return max(1, len(compiled), work)

    def savings(self, overrides: Sequence[Override]) -> list[float]:
        """Return the bytes that each of `overrides`, which are `apart`, would save. Those of one group share them."""
        trial = with_overrides(self.plan, overrides)
        before, after = self._builder.staged(self.plan).graph, self._builder.staged(trial).graph
        left, groups, touching = self._budget.left, [], defaultdict[str, set[int]](set)
        for at, each in enumerate(overrides):
            for name in each.affected:
                touching[name].add(at)
        for group in _groups(overrides, before, after):
            causes = [overrides[at] for at in set().union(*(touching[name] for name in group))]
            cost = sum(len(self._unmeasured(graph.functions, group)) for graph in (before, after))
            if causes and cost <= left:
                groups.append((group, causes))
                left -= cost
        wanted = set().union(*(group for group, _ in groups))
        self._measure(((self.plan, wanted), (trial, wanted)))
        vetting = cache(lambda in_trial: self._vetting(trial if in_trial else self.plan))

        def fails(name: str, in_trial: bool) -> bool:
            function = (after if in_trial else before).functions.get(name)
            if not (task := function and self._tasks.get((name, function.digest))):
                return False
            measurement = self.measured[task.slice.bitcode]
            in_baseline = name in self._checker.baseline.functions
            return not task.admits(measurement) or (in_baseline and vetting(in_trial).vetted(task, measurement).refused)

        found = dict.fromkeys(overrides, 0.0)
        for group, causes in groups:
            old, new = self._size(before.functions, group), self._size(after.functions, group)
            saved = float(old - new if old < _FAILED else 0)
            if saved >= SMALLEST_SAVING and any(fails(name, True) and not fails(name, False) for name in sorted(group)):
                saved = -SETBACK * old
            found |= dict.fromkeys(causes, saved / len(causes))
        return list(found.values())

    def _vetting(self, plan: Plan) -> Vetting:
        """Return the checks of a plan's slices, which take the tries made so far for its functions' code."""
        vetting = Vetting(self._checker, self._builder, plan)
        for name, function in self._functions(plan).items():
            if known := self._tasks.get((name, function.digest)):
                vetting.assume(known, self.measured[known.slice.bitcode])
        return vetting

    def _unmeasured(self, functions: Mapping[str, FunctionSummary], names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if name in functions and (name, functions[name].digest) not in self._sizes)

    def _size(self, functions: Mapping[str, FunctionSummary], names: Iterable[str]) -> int:
        return sum(self._sizes.get((name, functions[name].digest), 0) for name in names if name in functions)

    def _measure(self, wanted: Iterable[tuple[Plan, set[str]]]) -> None:
        pool = self._builder.pool

        def attempt(task: FunctionTask) -> Measurement | CompileFailure:
            try:
                return pool.attempt(task.slice, self._passes)
            except CompileFailure as failure:
                return failure

        def tasks_of(plan: Plan, names: set[str]) -> list[tuple[bytes, FunctionTask]]:
            functions = self._functions(plan)
            found = self._builder.tasks(plan, self._unmeasured(functions, names))
            return [(functions[task.name].digest, task) for task in found]

        tasks = [pair for found in pool.threads.map(lambda pair: tasks_of(*pair), wanted) for pair in found]
        for (digest, task), outcome in zip(tasks, pool.threads.map(attempt, [task for _, task in tasks]), strict=True):
            self._budget.spend_on_function(task.instructions)
            if isinstance(outcome, CompileFailure):
                self._sizes[task.name, digest] = _FAILED
                self._budget.note(outcome)
            else:
                self._sizes[task.name, digest] = outcome.size
                self.measured[task.slice.bitcode], self._tasks[task.name, digest] = outcome, task
