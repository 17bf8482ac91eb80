"""Choosing the module stage and the back-end options.

Whole objects are compared, since slices cannot show what the machine outliner would have shared.
"""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from passopt import backend, stages
from passopt.budget import EFFORTS
from passopt.errors import CompileFailure
from passopt.plan import ModuleStage
from passopt.staging import StagedModule
from passopt.verdict import judge
from passopt.whole_tries import WholeTries

_STAGE_SHARE = 0.19  # of the budget, at most
_BACKEND_SHARE = 0.06
_MARGIN = 0.004  # a stage that does more leaves less to the per-function search
_BACKEND_MARGIN = 0.0005
# Shares of the IR that outlining must remove: to be worth measuring, and to be taken unmeasured.
_OUTLINING_WORTH_A_TRY, _OUTLINING_SURE = 0.02, 0.14
_OUTLINED_INSTRUCTIONS = 2000  # at most, for each try of the budget: on a large module it is slower than all of clang


def _instructions(staged: StagedModule) -> int:
    return sum(function.instructions for function in staged.functions.values())


class StageSearch:
    def __init__(self, tries: WholeTries) -> None:
        self._tries, self._staging = tries, tries.staging
        first = tries.habits.first_stage(self._staging.first_stage, self._staging.unit.baseline.architecture)
        self._best = self._stage(replace(first, pipeline=self._staging.pool.spell(first.pipeline)))
        self._size: float | None = None  # of the best, once something has to be compared with it
        self._left = tries.allowance(_STAGE_SHARE)

    def run(self) -> StagedModule:
        levers = self._tries.options.levers
        if "stage" in levers and self._staging.pool.info.runs_modules:
            if self._left >= 2:
                for stage in self._other_stages():
                    self._compare(self._staged(stage))
            self._outline()
        if self._best.stage.backend:
            self._toggle_options()
        return self._best

    def _other_stages(self) -> Iterator[ModuleStage]:
        """One try stays over for outlining."""
        first = self._best.stage
        for pipeline in () if first.optimised else map(self._staging.pool.spell, stages.STAGES.values()):
            if not pipeline.startswith(first.pipeline) and self._left > 1 + (self._size is None):
                yield replace(first, pipeline=pipeline)
        if self._size == math.inf and self._left:  # no stage of ours gives an object that can stand in
            yield ModuleStage(backend=first.backend)

    def _stage(self, stage: ModuleStage) -> StagedModule:
        """Less the levers that an ablation leaves out."""
        levers = self._tries.options.levers
        pipeline = stage.pipeline if "endings" in levers else stage.pipeline.replace(stages.EARLY_MERGING, "")
        return self._staging.stage(
            replace(stage, pipeline=pipeline, backend=stage.backend if "backend" in levers else ())
        )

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

    def _outline(self) -> None:
        habit = self._tries.habits.outlining
        budget = max(self._tries.options.budget, EFFORTS["default"] if habit else 0)
        if _instructions(self._best) > _OUTLINED_INSTRUCTIONS * budget:
            return
        stage = self._best.stage
        rival = self._staged(replace(stage, pipeline=",".join(filter(None, (stage.pipeline, stages.OUTLINING)))))
        removed = 1 - _instructions(rival) / max(1, _instructions(self._best)) if rival else 0
        if removed >= _OUTLINING_WORTH_A_TRY and self._left >= 1 + (self._size is None):
            self._compare(rival)
        elif rival and (removed >= _OUTLINING_SURE if habit is None else habit):
            self._best, self._size = rival, None

    def _toggle_options(self) -> None:
        """The same IR serves for all: only the compiler's last step is run again."""
        staging, tries, stage = self._staging, self._tries, self._best.stage
        if (allowed := tries.allowance(_BACKEND_SHARE)) < 2:
            return
        plan = tries.plan_for(stage)
        bitcode = staging.finish(self._best, plan)

        def size_with(options: tuple[str, ...]) -> float:
            tries.budget.spend_on_module(tries.cost)
            tries.report()
            return judge(plan, lambda: staging.unit.emit(bitcode, options), staging, tries.budget).size

        best, size = stage.backend, size_with(stage.backend)
        for option in backend.options_for(staging.unit.baseline.architecture)[: allowed - 1]:
            if (rival_size := size_with(rival := backend.toggled(best, option))) < size * (1 - _BACKEND_MARGIN):
                best, size = rival, rival_size
        if best != stage.backend:
            staging.pool.retire_idle_workers(keeping=best)
            self._best = staging.stage(replace(stage, backend=best))
