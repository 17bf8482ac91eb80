"""Searching for per-project defaults. Each candidate is built as whole objects, with the general list everywhere."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from msgspec.structs import replace

from passopt.errors import CompileFailure
from passopt.levers import codegen_options
from passopt.levers.early_pipeline import EARLY_PIPELINES
from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.objectives.size import SizeObjective
from passopt.objects.object_file import ObjectFile
from passopt.policy.actions import ActionSet
from passopt.policy.defaults import ProjectDefaults
from passopt.search.size_search import starting_plan

_MARGIN = 0.002  # of the size, that another module pipeline must save
_STANDARD_ERRORS = 1.0  # by which a back-end option must lead, over the functions


@dataclass(frozen=True)
class _Build:
    objective: SizeObjective
    bitcode: bytes  # ready for the code generator; empty if LLVM failed
    options: tuple[str, ...]
    built: ObjectFile

    @property
    def cost(self) -> int:
        """The object's size. Growth of code that no other file shares counts twice: it can cost the whole gain."""
        return self.built.size + max(0, self.built.unshared_size - self.objective.unit.baseline.unshared_size)

    def with_code(self, bitcode: bytes, options: tuple[str, ...]) -> "_Build":
        if (bitcode, options) == (self.bitcode, self.options):
            return self
        unit = self.objective.unit
        try:
            return _Build(self.objective, bitcode, options, unit.emit(bitcode, options) if bitcode else unit.baseline)
        except CompileFailure:
            return _Build(self.objective, bitcode, options, unit.baseline)

    def under(self, actions: ActionSet) -> "_Build":
        try:
            plan = starting_plan(self.objective, self.objective.first_plan(), actions)
            return self.with_code(self.objective.finished(plan), plan.early.backend)
        except CompileFailure:
            return self.with_code(b"", ())

    def toggled(self, architecture: str, option: str) -> "_Build":
        applies = self.options and self.built.architecture == architecture
        return self.with_code(self.bitcode, codegen_options.toggled(self.options, option)) if applies else self


def _cost(builds: Sequence[_Build]) -> int:
    return sum(build.cost for build in builds)


def _standard_error(builds: Sequence[_Build], rivals: Sequence[_Build]) -> float:
    changes: list[int] = []
    for build, rival in zip(builds, rivals, strict=True):
        change = Counter(build.built.functions)
        change.subtract(rival.built.functions)
        changes += change.values()
    return math.hypot(*changes)


class DefaultsSearch:
    """Improves a project's defaults one choice at a time, for as long as `has_time` returns true."""

    def __init__(
        self, objectives: Sequence[SizeObjective], actions: ActionSet, threads: Executor, has_time: Callable[[], bool]
    ) -> None:
        self._actions, self._threads, self._has_time = actions, threads, has_time
        self._defaults, self._runs_modules = actions.defaults, objectives[0].pool.info.runs_modules
        blank = [_Build(objective, b"", (), objective.unit.baseline) for objective in objectives]
        self._best = list(threads.map(lambda build: build.under(actions), blank))

    def run(self) -> ProjectDefaults:
        if self._runs_modules:
            for early in EARLY_PIPELINES:
                self._try(stage=early)
            for late in LATE_PIPELINES:
                self._try(ending=late)
        for architecture, options in {b.built.architecture: b.options for b in self._best if b.options}.items():
            for option in codegen_options.options_for(architecture):
                if self._has_time() and self._toggle(architecture, option):
                    options = codegen_options.toggled(options, option)
                    self._defaults = replace(self._defaults, backend=self._defaults.backend | {architecture: options})
        return self._defaults

    def _try(self, **change: object) -> None:
        if (defaults := replace(self._defaults, **change)) != self._defaults and self._has_time():
            actions = ActionSet(self._actions.names, self._actions.unchecked, defaults)
            rivals = list(self._threads.map(lambda build: build.under(actions), self._best))
            if _cost(rivals) < _cost(self._best) * (1 - _MARGIN):
                self._defaults, self._best = defaults, rivals

    def _toggle(self, architecture: str, option: str) -> bool:
        rivals = list(self._threads.map(lambda build: build.toggled(architecture, option), self._best))
        if better := _cost(self._best) - _cost(rivals) > _STANDARD_ERRORS * _standard_error(self._best, rivals):
            self._best = rivals
        return better
