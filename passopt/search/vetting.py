"""Checking one function's tries as they come, so that the search spends its budget on what will be accepted.

A slice is only an estimate of the function's final code. The whole object is checked again.
"""

from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from passopt.checks.checker import Checker
from passopt.checks.machine.code import Code, Unreadable
from passopt.checks.pairs import Program
from passopt.engines.interface import Measurement
from passopt.errors import CompileFailure
from passopt.objects.object_file import read_object
from passopt.plans.builder import Builder
from passopt.plans.plan import Plan
from passopt.plans.task import FunctionTask

_MOST_CUTS = 4


class Vetting:
    """Checks the slices that one plan's early pipeline leaves."""

    def __init__(self, checker: Checker, builder: Builder, plan: Plan) -> None:
        self._checker, self._builder, self._plan, self._staged = checker, builder, plan, builder.staged(plan)
        self._tasks: dict[str, FunctionTask] = {}
        self._cuts = 0
        self._stock: dict[str, Code] = {}
        self._assumed: dict[str, Measurement] = {}
        self._reference = Program(self._staged.functions, self._stock_code, checker.origins)

    @property
    def baseline_code(self) -> Code:
        return self._checker.baseline_code

    def know(self, tasks: list[FunctionTask]) -> None:
        """Take slices that the caller has cut already."""
        self._tasks |= {task.name: task for task in tasks}

    def assume(self, task: FunctionTask, measurement: Measurement) -> None:
        """Let a try that was measured already stand for the function's stock code."""
        self._assumed[task.name] = measurement

    def _code(self, name: str, measurement: Measurement) -> Code:
        return self._checker.read(read_object(measurement.content, {name: measurement.frame}))

    def _stock_code(self, name: str) -> Code:
        """Return a function's code after the stock passes. That is no try, since it is never a candidate."""
        if name not in self._stock and name in self._assumed:
            self._stock[name] = self._code(name, self._assumed[name])
        if name not in self._stock:
            if name not in self._tasks:
                self._cuts += 1  # each reads the whole module, so after a few the rest are cut at once
                wanted = (
                    [name] if self._cuts < _MOST_CUTS else sorted(self._staged.functions.keys() - self._tasks.keys())
                )
                self.know(self._builder.tasks(self._plan, wanted) if name not in self._builder.frozen else [])
            try:
                task = self._tasks[name]
                self._stock[name] = self._code(name, self._builder.pool.attempt(task.slice, task.stock))
            except (KeyError, CompileFailure) as failure:
                raise Unreadable from failure
        return self._stock[name]

    def vetted(self, task: FunctionTask, measurement: Measurement) -> Measurement:
        """Return `measurement`, marked as refused if its code fails a check."""
        name, checker, own = task.name, self._checker, cache(lambda: self._code(task.name, measurement))
        # A function that the baseline inlined away stands in its callers' checks with its stock code.
        reference = checker.baseline if name in checker.baseline.functions else self._reference

        def verdict() -> tuple[str, bool]:
            candidate = Program(
                self._staged.functions, lambda each: own() if each == name else self._stock_code(each), checker.origins
            )
            pair, flaw = checker.compare(name, candidate, reference, checker.recurs)
            with suppress(Unreadable):
                return flaw.reason if flaw else "", bool(pair and not pair.with_partial_inlining.inlined)
            return flaw.reason if flaw else "", False

        try:
            code = reference.home(name)
            callees = sorted(code.function(name).callees | self._staged.functions[name].calls.keys())
            around = [
                (each, checker.recurs(each), each in reference.functions, each in self._staged.functions)
                for each in callees
            ]
            key = (
                measurement.content,
                measurement.frame,
                code.function(name).digest,
                code.object.frames.get(name),
                around,
                sorted(checker.rules.never_returning.intersection(callees)),
            )
        except Unreadable:
            return replace(measurement, refused=bool(verdict()[0]))
        rules = (checker.rules.frame_growth, checker.rules.secrets, checker.rules.same_calls, checker.rules.keep_speed)
        return replace(measurement, refused=bool(checker.remembered(("try", key, rules), verdict)))
