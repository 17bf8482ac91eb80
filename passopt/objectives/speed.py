"""The objective of speed. Only a workload can measure its cost, so `passopt tune` does the real search.

With no workload, the compiler's own passes stay unless the policy predicts enough of a gain. A plan that was timed is
replayed only where nothing has changed.
"""

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import replace as with_fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from passopt import catalogue
from passopt.checks.checker import Checker
from passopt.compiler.flags import level_of
from passopt.engines.features import FEATURE_NAMES
from passopt.engines.interface import Measurement, Slice
from passopt.errors import CompileFailure
from passopt.levers.branch_counts import COUNTING, COUNTING_LATE, BranchCounts
from passopt.levers.codegen_options import ALIGNED_FUNCTIONS, WHOLE_CONDITIONS, CodegenOptions, speed_choices
from passopt.levers.early_pipeline import EarlyPipeline, compilers_way
from passopt.levers.function_passes import FunctionPasses
from passopt.levers.inlining import Inlining
from passopt.levers.late_pipeline import LatePipeline
from passopt.levers.thresholds import O3_INLINE_THRESHOLD, Thresholds, with_lists
from passopt.objectives.objective import Objective
from passopt.objects.contents import Processor
from passopt.objects.object_file import ObjectFile
from passopt.plans import speed_pipelines as o3
from passopt.plans.lever import Recipe
from passopt.plans.plan import ModuleStage, Plan, SpeedPlan
from passopt.plans.task import FunctionTask
from passopt.search.budget import Budget
from passopt.search.evaluator import Candidate, Evaluator
from passopt.search.repair import Repair
from passopt.storage import read_bytes

if TYPE_CHECKING:
    from passopt.policy.actions import ActionSet
    from passopt.policy.episode import Episode
    from passopt.policy.proposers import Proposer

WHOLE_RUN = 1_000_000  # costs are millionths of the run in which every function has the stock passes
_NO_PREDICTED_GAIN = "the policy predicts no gain, and only passopt tune can measure one"
_FRAME_GROWTH = 4096  # bytes: inlining and unrolling are meant to use more stack
_ALL_OF_O3 = f"{o3.PREPARE},{compilers_way((*o3.SCALAR, *o3.LOOPS, *o3.REDUNDANCY), (*o3.VECTORS, *o3.UNROLLING))}"
_VECTORISER_FLAG = re.compile(r"-f(no-)?(?:tree-)?(slp-)?vectorize")
_IN_EVERY_HOSTED_LINK = re.compile(
    r"mem(cpy|move|set|cmp|chr)|bcmp|strlen|__stack_chk_fail|_GLOBAL_OFFSET_TABLE_|_Z.*|__cxa_.*|__gxx_.*|_Unwind_.*"
)


class SpeedObjective(Objective):
    """Makes one unit faster."""

    name, level, plan_type, stock_passes = "speed", "-O3", SpeedPlan, o3.STOCK
    for_speed = True
    levers = (
        # Functions that are put back get all of -O3 first, before any branch counts could steer it.
        EarlyPipeline(tuple(o3.EARLY_PIPELINES.values()), _ALL_OF_O3, (O3_INLINE_THRESHOLD,), stock_first=True),
        BranchCounts(),
        CodegenOptions(lambda processor: sum(speed_choices(processor), ()), steer_passes=False),
        Inlining(),
        FunctionPasses(catalogue.FUNCTION_PASSES + catalogue.SPEED_PASSES, o3.ANALYSES),
        Thresholds(),
        LatePipeline((o3.LATE_PIPELINE,)),
    )

    @property
    def frame_growth(self) -> int:
        return _FRAME_GROWTH

    @property
    def may_restage(self) -> bool:
        return super().may_restage and not self.frozen  # which branch counts and aligned functions would change

    @property
    def can_skip(self) -> bool:
        return False

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the code, its CPU and floating-point modes and the user's profile: a timing holds for no other."""
        settings = sorted({function.settings for function in self.source.functions.values()})
        more = [hashlib.sha256(self._users_profile).hexdigest()] if self._users_profile else []
        if self.unit.from_linker:  # its level is the linker's to choose, and its profile is in the IR already
            more += [str(level_of(self.unit.flags)), str(b"ProfileSummary" in self.unit.bitcode)]
        return hashlib.sha256(repr((super().fingerprint, settings, *more)).encode()).hexdigest()[:32]

    @cached_property
    def _users_profile(self) -> bytes:
        """The content of the file that -fprofile-use names, if there is one."""
        paths = self.unit.expansion.values("-fprofile-instrument-use-path=")
        return read_bytes(Path(self.unit.directory or "", paths[-1])) if paths else b""

    def first_plan(self, early: str = "stock", profile: bytes = b"", hot: Collection[str] = ()) -> SpeedPlan:
        """Return the plan in which every function has the stock passes, with the early pipeline of this name.

        One that starts from the compiler's own IR changes only the `hot` functions.
        """
        info, options = self.pool.info, () if self.frozen else (ALIGNED_FUNCTIONS,)
        plan = SpeedPlan(
            engine=info.name,
            llvm=info.llvm_version,
            fingerprint=self.fingerprint,
            level="-O2" if level_of(self.unit.flags) == "-O2" else "-O3",
            stage=ModuleStage(backend=options),
            frozen=tuple(sorted(self.frozen)),
        )
        if not self.may_restage or (early == o3.COMPILERS_OWN and not profile):
            return plan
        if profile and self.secrets and self.unit.baseline.architecture == Processor.X86_64:
            plan = plan.with_early(backend=(*options, WHOLE_CONDITIONS))
        if early in (o3.COMPILERS_OWN, o3.SECOND_ROUND):
            cold = dict.fromkeys((name for name in self.staged(plan).functions if name not in hot), ())
            pipeline = self.pool.spell(o3.after_the_compiler(early, bool(profile)))
            return replace(plan.with_early(pipeline=pipeline, stock=cold), profile=profile)
        if self._users_profile and not profile:  # only the compiler's own pipeline reads it
            return plan
        prepare, pipeline = o3.WITH_COUNTS if profile else o3.PREPARE, self.pool.spell(o3.EARLY_PIPELINES[early])
        plan = plan.with_early(prepare=prepare, pipeline=pipeline)
        return replace(plan, default=self.pool.spell(",".join(o3.STOCK)), ending=o3.LATE_PIPELINE, profile=profile)

    def recipe(self, plan: Plan) -> Recipe:
        level = plan.level if isinstance(plan, SpeedPlan) else self.level
        return with_fields(super().recipe(plan), flags=() if level == level_of(self.unit.flags) else (level,))

    def spell(self, passes: str) -> str:
        """Return a function's list as the engine is to run it, less the vectorisers that the user's flags turn off."""
        kept = (name for name in catalogue.split_pipeline(passes) if not name.startswith(self._turned_off))
        return self.pool.spell(",".join(kept))

    @cached_property
    def _turned_off(self) -> tuple[str, ...]:
        last = {bool(found[2]): found[1] for flag in self.unit.flags if (found := _VECTORISER_FLAG.fullmatch(flag))}
        return tuple("slp-vectorizer" if slp else "loop-vectorize" for slp, negated in last.items() if negated)

    def tasks(self, plan: Plan, names: Iterable[str] | None = None) -> list[FunctionTask]:
        return [
            with_fields(task, stock_passes=() if task.name in plan.early.stock else o3.STOCK, baseline_code=0)
            for task in super().tasks(plan, names)
        ]

    def counting_object(self, optimised: bool = False) -> ObjectFile:
        """Return code that counts the source's branches, or those of its `optimised` IR, for LLVM's profile runtime."""
        if optimised:
            bitcode = self.transform(self.staged(self.first_plan(o3.COMPILERS_OWN)).bitcode, COUNTING_LATE)
        else:
            bitcode = self.transform(self.unit.bitcode, COUNTING)
        return with_fields(self.unit, flags=(*self.unit.flags, "-O1")).emit(bitcode)

    def preview(self, plan: SpeedPlan, piece: Slice, cost: int = 0) -> Measurement:
        """Return the digest and features of one function's IR after its passes. No code is generated."""
        bitcode = self.pool.transform(piece.bitcode, replace(self.recipe(plan).late, pipeline=""))
        after = self.pool.slices(bitcode, [piece.name])[0].features
        return Measurement(self.pool.survey(bitcode)[0].digest, cost, features=after)

    def _checker(self, linked: bool) -> Checker:
        """Return the checks. An object that has been `linked` and run may call a little more than the baseline."""

        def linkable(name: str) -> bool:
            usual = name in self.source.callers or bool(_IN_EVERY_HOSTED_LINK.fullmatch(name))
            return name in self.unit.linkable or (linked and usual)

        return Checker(self.unit.baseline, with_fields(self.rules, for_size=False, linkable=linkable))

    @cached_property
    def checker(self) -> Checker:
        """The checks on an object for a program that will be linked and run."""
        return self._checker(linked=True)

    def checked(self, plan: SpeedPlan, built: ObjectFile | None = None) -> tuple[SpeedPlan, ObjectFile]:
        """Return such a program's plan as it was repaired, and its object; or raise. `built` is the plan's own."""
        plan, built, flaws = Repair(self, self.checker).run(plan, built or self.build(plan))
        if flaws:
            raise CompileFailure("refused", flaws[0].reason)
        return plan, built

    def evaluator(self, budget: Budget, plan: Plan | None = None) -> Evaluator:
        timed = isinstance(plan, SpeedPlan) and plan.speedup is not None
        return Evaluator(self, self._checker(linked=timed), budget, progress=self.options.progress)

    def _staleness(self, plan: Plan) -> str | None:
        if super()._is_stale(plan):
            return "the code or its flags have changed since the plan was made"
        if plan.llvm.partition(".")[0] not in ("", self.pool.info.llvm_version.partition(".")[0]):
            return "the plan was made with another LLVM"
        if isinstance(plan, SpeedPlan) and plan.level == "-O2" and level_of(self.unit.flags) == "-O3":
            return "the plan was timed against -O2, not -O3"
        return None

    def _is_stale(self, plan: Plan) -> bool:
        return bool(plan.stage and self._staleness(plan)) and not self._is_other_build(plan)

    def _is_other_build(self, plan: Plan) -> bool:
        return isinstance(plan, SpeedPlan) and self.fingerprint in plan.other_builds

    def _reason_against(self, plan: Plan) -> str | None:
        if self._is_other_build(plan):
            return "the plan is for another program's build of the source"
        if self.frozen and (plan.early.backend or plan.early.pipeline or not plan.early.optimised):
            return self._staleness(plan) or "the plan would change a function that is excluded or placed"
        return self._staleness(plan) or super()._reason_against(plan)

    def _candidates(self, evaluator: Evaluator, proposer: "Proposer") -> list[Candidate]:
        """Edit each function that has a loop and whose predicted gain passes the policy's own threshold."""
        import numpy as np  # a replay does without it

        from passopt.policy.network import REWARD_SCALE
        from passopt.policy.proposers import PolicyProposer

        plan, rng, lists = self.first_plan(), np.random.default_rng(self.options.seed), {}
        if not isinstance(proposer, PolicyProposer) or (threshold := proposer.policy.gain_threshold) is None:
            return [Candidate(plan, None, _NO_PREDICTED_GAIN)]
        tasks = [task for task in self.tasks(plan) if task.slice.features[FEATURE_NAMES.index("loops")]]
        if not tasks:
            return [Candidate(plan, None, "no function has a loop")]
        evaluator.budget.limit = len(tasks)
        for task in tasks:
            episode = self._gentle_episode(plan, task, proposer.actions)
            if float(proposer.policy.value(episode.observation())) / REWARD_SCALE > threshold:
                lists[task.name] = next((each.passes for each in proposer.proposals(episode, rng)), task.stock)
            evaluator.budget.spend_on_function(task.instructions)
            evaluator.report()
        if not lists:
            return [Candidate(plan, None, _NO_PREDICTED_GAIN)]
        return [evaluator.accepted(evaluator.build(with_lists(plan, lists), free=True))]

    def _gentle_episode(self, plan: SpeedPlan, task: FunctionTask, actions: "ActionSet") -> "Episode":
        """Return the function's episode at the stock passes, in which only the edits that risk little are open."""
        from passopt.policy.actions import GENTLE_EDITS
        from passopt.policy.episode import Episode

        info = self.pool.info
        gentle = actions.available(info.passes, info.runs_modules) & [each in GENTLE_EDITS for each in actions.actions]
        episode = Episode(task, actions, gentle, retry=False)
        # With no profile, each function is treated as a typical hot one.
        episode.record(task.stock, self.preview(with_lists(plan, {task.name: task.stock}), task.slice, WHOLE_RUN // 3))
        return episode
