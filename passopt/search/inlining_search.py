"""The search for inlining overrides. Those that touch different functions share one run of the early pipeline."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from passopt.catalogue import Passes
from passopt.checks.checker import Checker
from passopt.engines.interface import Measurement
from passopt.engines.survey import FunctionSummary
from passopt.errors import CompileFailure
from passopt.levers.inlining import Override, legal_overrides
from passopt.plans.builder import Builder
from passopt.plans.call_graph import CallGraph
from passopt.plans.plan import Plan
from passopt.plans.task import FunctionTask
from passopt.search.budget import Budget
from passopt.search.vetting import Vetting

_SMALLEST_SAVING = 2  # bytes; a slice's size is an estimate
_REFUSED = 1 << 30


@dataclass(frozen=True)
class OverrideResult:
    override: Override
    saved_bytes: int


class InliningSearch:
    """Each function is measured after the same `passes`, so that a difference is the inlining's doing."""

    def __init__(
        self, builder: Builder, plan: Plan, passes: Passes, budget: Budget, checker: Checker | None = None
    ) -> None:
        self._builder, self._passes, self._budget, self._checker = builder, passes, budget, checker
        self.plan = plan  # with the overrides that have saved bytes
        budget.measure_work_by(function.instructions for function in self._functions(plan).values())
        self.results: list[OverrideResult] = []
        self.measured: dict[bytes, Measurement] = {}  # by slice, for the per-function search to start from
        self._tasks: dict[tuple[str, bytes], FunctionTask] = {}  # those that were measured
        self._sizes: dict[tuple[str, bytes], int] = {}

    def run(self, score: Callable[[Sequence[Override]], list[float]], tries: int, rounds: int) -> None:
        """Spend at most `tries`, on the overrides that `score` expects most of for each try."""
        graph, floor = self._builder.before_inlining(self.plan), self._budget.left - tries
        work_floor = self._budget.work_left - tries
        for rounds_left in range(rounds, 0, -1):
            tried = {result.override.callee for result in self.results if result.saved_bytes >= _SMALLEST_SAVING}
            done = {(result.override.callee, result.override.decision) for result in self.results}
            overrides = [
                override
                for override in legal_overrides(
                    graph, self._functions(self.plan), self._builder.unit.baseline.functions
                )
                if override.callee not in tried and (override.callee, override.decision) not in done
            ]
            left = min(self._budget.left - floor, self._budget.work_left - work_floor)
            chosen = self._choose(overrides, score(overrides), left, min(left, 2 * left / rounds_left))
            if not chosen:
                return
            try:
                self._round(chosen, floor)
            except CompileFailure as failure:
                self._budget.note(failure)
                self.results += [OverrideResult(override, -_REFUSED) for override in chosen]

    def _functions(self, plan: Plan) -> Mapping[str, FunctionSummary]:
        return self._builder.staged(plan).functions

    def _cost(self, override: Override, functions: Mapping[str, FunctionSummary]) -> float:
        """Return the tries that measuring an override takes, or their work if that is more."""
        compiled = [*sorted(override.affected), *self._unmeasured(functions, override.affected)]
        work = sum(self._budget.weight(functions[name].instructions) for name in compiled if name in functions)
        return max(len(compiled), work)

    def _choose(
        self, overrides: Sequence[Override], scores: Sequence[float], tries: float, share: float
    ) -> list[Override]:
        """Return the best overrides that `tries` pays for, as far as they fit one round and about `share` of them."""
        functions = self._functions(self.plan)
        ranked = sorted(zip(overrides, scores, strict=True), key=lambda pair: -pair[1] / self._cost(pair[0], functions))
        chosen: list[Override] = []
        busy: set[str] = set()
        for override, _ in ranked:
            if (cost := self._cost(override, functions)) > tries:
                continue
            tries -= cost
            if share > 0 and busy.isdisjoint(override.affected):
                chosen.append(override)
                busy |= override.affected
                share -= cost
        return chosen

    def _with(self, overrides: Iterable[Override]) -> Plan:
        return self.plan.with_early(inlining=self.plan.early.inlining | {o.callee: o.decision for o in overrides})

    def _round(self, overrides: Sequence[Override], floor: int) -> None:
        trial = self._with(overrides)
        before, after = self._functions(self.plan), self._functions(trial)
        changed = {
            name
            for name in before.keys() | after.keys()
            if name not in before or name not in after or before[name].digest != after[name].digest
        }
        neighbours = [self._builder.staged(plan).graph for plan in (self.plan, trial)]
        unclaimed = changed.difference(*(override.affected for override in overrides))
        left, reach, wanted = self._budget.left - floor, {}, set[str]()
        for override in overrides:
            names = self._spread(override.affected & changed, unclaimed, neighbours)
            cost = sum(len(self._unmeasured(functions, names - wanted)) for functions in (before, after))
            if cost <= left:
                left, reach[override] = left - cost, names
                wanted |= names
        self._measure(((self.plan, wanted), (trial, wanted)))
        kept, vetting = [], cache(lambda in_trial: self._vetting(trial if in_trial else self.plan))

        def fails(name: str, in_trial: bool) -> bool:
            function = (after if in_trial else before).get(name)
            task = function and self._tasks.get((name, function.digest))
            if not (task and self._checker and name in self._checker.baseline.functions):
                return False
            return vetting(in_trial).vetted(task, self.measured[task.slice.bitcode]).refused

        for override in overrides:
            names = reach.get(override, set())
            saved = self._size(before, names) - self._size(after, names)
            if saved >= _SMALLEST_SAVING and any(
                fails(name, True) and not fails(name, False) for name in sorted(names)
            ):
                saved = -_REFUSED
            self.results.append(OverrideResult(override, saved))
            kept += [override] * (saved >= _SMALLEST_SAVING)
        self._functions(plan := self._with(kept))  # LLVM may fail on it
        self.plan = plan

    def _vetting(self, plan: Plan) -> Vetting:
        """Return the checks of a plan's slices, which take the tries made so far for its functions' code."""
        assert self._checker
        vetting = Vetting(self._checker, self._builder, plan)
        for name, function in self._functions(plan).items():
            if known := self._tasks.get((name, function.digest)):
                vetting.assume(known, self.measured[known.slice.bitcode])
        return vetting

    @staticmethod
    def _spread(names: Iterable[str], unclaimed: set[str], graphs: Iterable[CallGraph]) -> set[str]:
        """Return `names` and the changed functions next to them: a caller that shrank may be inlined in turn."""
        found, pending = set(names), list(names)
        while pending:
            name = pending.pop()
            for graph in graphs:
                near = {caller.name for caller in graph.callers.get(name, ())}
                near.update(graph.functions[name].calls if name in graph.functions else ())
                fresh = (near & unclaimed) - found
                found |= fresh
                pending += fresh
        return found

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
            self._sizes[task.name, digest] = _REFUSED
            if isinstance(outcome, CompileFailure):
                self._budget.note(outcome)
            elif task.admits(outcome):
                self._sizes[task.name, digest] = outcome.size
                self.measured[task.slice.bitcode], self._tasks[task.name, digest] = outcome, task
