"""Searching for per-project defaults. Each candidate is built as whole objects, with the general list everywhere."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from msgspec.structs import replace

from passopt.checks.checker import Checker
from passopt.errors import CompileFailure
from passopt.levers import codegen_options
from passopt.objects.object_file import ObjectFile
from passopt.plans import size_pipelines
from passopt.plans.staging import StagedModule, Staging
from passopt.policy.actions import ActionSet
from passopt.policy.defaults import ProjectDefaults
from passopt.search.budget import EFFORTS, Budget
from passopt.search.options import SearchOptions
from passopt.search.stage_search import StageSearch
from passopt.search.whole_tries import WholeTries

_MARGIN = 0.002  # of the size, for a change of stage or ending
_STANDARD_ERRORS = 1.0  # by which a back-end option must lead, over the functions


def fast_start(staging: Staging, actions: ActionSet) -> tuple[WholeTries, StagedModule]:
    """Return the state from which a search at fast effort starts on the functions' passes."""
    checker = Checker(staging.unit.baseline, staging.check_rules)
    tries = WholeTries(staging, actions, SearchOptions(EFFORTS["fast"]), Budget(0), checker)
    return tries, StageSearch(tries).run()


@dataclass(frozen=True)
class _Build:
    staging: Staging
    bitcode: bytes  # ready for the code generator; empty if LLVM failed
    options: tuple[str, ...]
    built: ObjectFile

    @property
    def cost(self) -> int:
        """The object's size. Growth of code that no other file shares counts twice: it can cost the whole gain."""
        return self.built.size + max(0, self.built.unshared_size - self.staging.unit.baseline.unshared_size)

    def with_code(self, bitcode: bytes, options: tuple[str, ...]) -> "_Build":
        if (bitcode, options) == (self.bitcode, self.options):
            return self
        unit = self.staging.unit
        try:
            return _Build(self.staging, bitcode, options, unit.emit(bitcode, options) if bitcode else unit.baseline)
        except CompileFailure:
            return _Build(self.staging, bitcode, options, unit.baseline)

    def under(self, actions: ActionSet) -> "_Build":
        try:
            tries, staged = fast_start(self.staging, actions)
            return self.with_code(self.staging.finish(staged, tries.plan_for(staged.stage)), staged.stage.backend)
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
        self, stagings: Sequence[Staging], actions: ActionSet, threads: Executor, has_time: Callable[[], bool]
    ) -> None:
        self._actions, self._threads, self._has_time = actions, threads, has_time
        self._habits, self._runs_modules = actions.defaults, stagings[0].pool.info.runs_modules
        blank = [_Build(staging, b"", (), staging.unit.baseline) for staging in stagings]
        self._best = list(threads.map(lambda build: build.under(actions), blank))

    def run(self) -> ProjectDefaults:
        if self._runs_modules:
            for stage in size_pipelines.STAGES:
                self._try(stage=stage)
            for ending in size_pipelines.ENDINGS:
                self._try(ending=ending)
        for architecture, options in {b.built.architecture: b.options for b in self._best if b.options}.items():
            for option in codegen_options.options_for(architecture):
                if self._has_time() and self._toggle(architecture, option):
                    options = codegen_options.toggled(options, option)
                    self._habits = replace(self._habits, backend=self._habits.backend | {architecture: options})
        return self._habits

    def _try(self, **change: object) -> None:
        if (habits := replace(self._habits, **change)) != self._habits and self._has_time():
            actions = ActionSet(self._actions.names, self._actions.unchecked, habits)
            rivals = list(self._threads.map(lambda build: build.under(actions), self._best))
            if _cost(rivals) < _cost(self._best) * (1 - _MARGIN):
                self._habits, self._best = habits, rivals

    def _toggle(self, architecture: str, option: str) -> bool:
        rivals = list(self._threads.map(lambda build: build.toggled(architecture, option), self._best))
        if better := _cost(self._best) - _cost(rivals) > _STANDARD_ERRORS * _standard_error(self._best, rivals):
            self._best = rivals
        return better
