"""Choosing the module stage and the back-end options.

Whole objects are compared, since slices cannot show what the machine outliner would have shared.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from passopt.errors import CompileFailure
from passopt.levers import codegen_options
from passopt.plans import size_pipelines
from passopt.plans.plan import ModuleStage
from passopt.plans.staging import StagedModule
from passopt.search.verdict import attempt
from passopt.search.whole_tries import WholeTries

_STAGE_SHARE = 0.19  # of the budget, at most
_BACKEND_SHARE = 0.06
_MARGIN = 0.004  # a stage that does more leaves less to the per-function search
_BACKEND_MARGIN = 0.0005


class StageSearch:
    def __init__(self, tries: WholeTries) -> None:
        self._tries, self._staging = tries, tries.staging
        first = tries.defaults.first_stage(
            self._staging.first_stage, self._staging.unit.baseline.architecture, self._staging.secrets
        )
        self._best = self._stage(replace(first, pipeline=self._staging.pool.spell(first.pipeline)))
        self._size: float | None = None  # of the best, once something has to be compared with it
        self._left = tries.allowance(_STAGE_SHARE)

    def run(self) -> StagedModule:
        if "stage" in self._tries.options.levers and self._staging.pool.info.runs_modules:
            for stage in self._other_stages():
                self._compare(self._staged(stage))
        if self._best.stage.backend:
            self._toggle_options()
        return self._best

    def _other_stages(self) -> Iterator[ModuleStage]:
        """Yield the other module pipelines to measure, for as long as the budget allows."""
        first = self._best.stage
        for pipeline in () if first.optimised else map(self._staging.pool.spell, size_pipelines.STAGES.values()):
            if not pipeline.startswith(first.pipeline) and self._left >= 1 + (self._size is None):
                yield replace(first, pipeline=pipeline)

    def _stage(self, stage: ModuleStage) -> StagedModule:
        """Less the levers that an ablation leaves out."""
        return self._staging.stage(stage if "backend" in self._tries.options.levers else replace(stage, backend=()))

    def _staged(self, stage: ModuleStage) -> StagedModule | None:
        try:
            staged = self._stage(stage)
            return None if staged.functions == self._best.functions else staged
        except CompileFailure as failure:
            self._tries.budget.note(failure)
            return None

    def _measure(self, staged: StagedModule) -> float:
        self._left -= 1
        return self._tries.build(staged, self._tries.plan_for(staged.stage)).size

    def _compare(self, rival: StagedModule | None) -> None:
        if rival:
            self._size = self._measure(self._best) if self._size is None else self._size
            if (size := self._measure(rival)) < self._size * (1 - _MARGIN):
                self._best, self._size = rival, size

    def _toggle_options(self) -> None:
        """The same IR serves for all: only the compiler's last step is run again."""
        staging, tries, stage = self._staging, self._tries, self._best.stage
        if (allowed := tries.allowance(_BACKEND_SHARE)) < 2:
            return
        plan = tries.plan_for(stage)
        bitcode = staging.finish(self._best, plan)

        def built_with(options: tuple[str, ...]) -> tuple[float, int]:
            """Return the size, and how many flaws would have to be repaired."""
            tries.budget.spend_on_module(tries.cost)
            tries.report()
            candidate = attempt(plan, lambda: staging.unit.emit(bitcode, options), tries.budget)
            return candidate.size, len(tries.checker.flaws(candidate.built, linked=False)) if candidate.built else 0

        best, (size, flaws) = stage.backend, built_with(stage.backend)
        for option in codegen_options.options_for(staging.unit.baseline.architecture)[: allowed - 1]:
            rival_size, rival_flaws = built_with(rival := codegen_options.toggled(best, option))
            if rival_size < size * (1 - _BACKEND_MARGIN) and rival_flaws <= flaws:
                best, size, flaws = rival, rival_size, rival_flaws
        if best != stage.backend:
            staging.pool.retire_idle_workers(keeping=best)
            self._best = staging.stage(replace(stage, backend=best))
