"""The speed lever of branch counts: a profile of the workload, which steers inlining and layout."""

import zlib
from collections.abc import Sequence

from msgspec.structs import replace

from passopt.catalogue import split_pipeline
from passopt.engines.interface import Transform
from passopt.errors import InputError
from passopt.plans.builder import Builder
from passopt.plans.lever import Decision, Lever, Recipe, Sampling
from passopt.plans.plan import AnyPlan, Plan, SpeedPlan
from passopt.plans.speed_pipelines import BEFORE_COUNTS, EARLY_INLINE_THRESHOLD, PREPARE, USE_COUNTS

MAX_PROFILE_BYTES = 256 << 20
KEEP_SELECTS = "-disable-cgp-select2branch"  # or branch counts would make a branch of each predictable select
# A static function's counts go by its file's name alone, so they hold from any folder.
_ANY_FOLDER = "-static-func-full-module-prefix=false"
_OPTIONS = (f"-inline-threshold={EARLY_INLINE_THRESHOLD}", _ANY_FOLDER)
_LATE_OPTIONS = (_ANY_FOLDER, "-pgo-instr-select=false")  # a select with no counts stays one, with no such option
COUNTING = Transform(pipeline=f"{BEFORE_COUNTS},pgo-instr-gen,instrprof", options=_OPTIONS)
COUNTING_LATE = Transform(pipeline="pgo-instr-gen,instrprof", options=_LATE_OPTIONS)  # for the compiler's own IR


def _unpacked(profile: bytes) -> bytes:
    try:
        unpacker = zlib.decompressobj()
        content = unpacker.decompress(profile, MAX_PROFILE_BYTES)
    except zlib.error as error:
        raise InputError("the plan's profile is corrupt") from error
    if not unpacker.eof:
        raise InputError(f"the plan's profile is cut short, or past the limit of {MAX_PROFILE_BYTES >> 20} MiB")
    return content


class BranchCounts(Lever):
    name, cause = "counts", "cause:    the use of branch counts"

    def apply(self, plan: Plan, builder: Builder, recipe: Recipe) -> None:
        if not (isinstance(plan, SpeedPlan) and self.decisions(plan, ())):
            return
        profile = plan.profile and _unpacked(plan.profile)
        if plan.early.optimised:
            recipe.early = replace(recipe.early, options=_LATE_OPTIONS, profile=profile, uncounted=recipe.early.frozen)
        else:
            recipe.prepare[-1] = replace(recipe.prepare[-1], options=_OPTIONS, profile=profile)
            recipe.codegen += (KEEP_SELECTS,) * builder.secrets

    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        return [Decision(self.name, passes=USE_COUNTS)] * (USE_COUNTS in (plan.early.prepare or plan.early.pipeline))

    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        if decisions or not self.decisions(plan, ()):
            return plan
        if plan.early.optimised:
            rest = (name for name in split_pipeline(plan.early.pipeline) if name != USE_COUNTS)
            return replace(plan.with_early(pipeline=",".join(rest)), profile=b"")
        return replace(plan.with_early(prepare=PREPARE), profile=b"")

    def draw(self, plan: AnyPlan, builder: Builder, sampling: Sampling) -> AnyPlan:
        """Return `plan` as it is, since only a run of the program gives counts that fit its code."""
        return plan
