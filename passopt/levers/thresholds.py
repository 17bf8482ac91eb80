"""The speed lever of thresholds: the inliner's for the unit, and those of each function's own passes."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from passopt.catalogue import PASS_OPTIONS, WITHDRAWN, Passes, without_withdrawn
from passopt.errors import InputError
from passopt.plans.builder import Builder
from passopt.plans.lever import Decision, Lever, Recipe, Sampling
from passopt.plans.plan import AnyPlan, Plan, SpeedPlan

O3_INLINE_THRESHOLD = "-inlinedefault-threshold=250"
_SAME_FLOATS = "-hints-allow-reordering=false"  # or a forced vector width would let sums be reordered


def with_lists(plan: SpeedPlan, lists: Mapping[str, Passes]) -> SpeedPlan:
    """Return `plan` with a policy's lists, which mix passes and their options. A plan keeps the two apart."""
    return replace(
        plan,
        functions=plan.functions | {name: ",".join(p for p in lists[name] if p not in PASS_OPTIONS) for name in lists},
        options={name: found for name in lists if (found := tuple(p for p in lists[name] if p in PASS_OPTIONS))},
    )


def _options(plan: Plan) -> dict[str, tuple[str, ...]]:
    return plan.options if isinstance(plan, SpeedPlan) else {}


def _inliners(plan: Plan) -> list[str]:
    threshold = plan.inline_threshold if isinstance(plan, SpeedPlan) else None
    return [] if threshold in (None, 250) else [f"-inline-threshold={threshold}"]


class Thresholds(Lever):
    name, cause = "threshold", "cause:    the option {passes}"

    def apply(self, plan: Plan, builder: Builder, recipe: Recipe) -> None:
        own = {name: (*options, _SAME_FLOATS) for name, options in _options(plan).items()}
        options = (*recipe.early.options, *(_inliners(plan) or [O3_INLINE_THRESHOLD]))
        recipe.early = replace(recipe.early, options=options)
        recipe.late = replace(recipe.late, function_options=own)

    def check(self, plan: Plan, unchecked: bool) -> None:
        if unknown := set().union(*_options(plan).values()).difference(PASS_OPTIONS, WITHDRAWN):
            raise InputError(f"the option {min(unknown)[:80]!r} is not in the catalogue")

    def without_withdrawn(self, plan: AnyPlan, secrets: bool) -> AnyPlan:
        kept = {name: tuple(filter(without_withdrawn, options)) for name, options in _options(plan).items()}
        return replace(plan, options=kept)

    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        named = [(None, _inliners(plan)), *_options(plan).items()]
        return [Decision(self.name, name, option) for name, options in named for option in options]

    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        kept: dict[str | None, tuple[str, ...]] = {}
        for decision in decisions:
            kept[decision.function] = (*kept.get(decision.function, ()), decision.passes)
        return replace(plan if kept.pop(None, ()) else replace(plan, inline_threshold=None), options=kept)

    def draw(self, plan: AnyPlan, builder: Builder, sampling: Sampling) -> AnyPlan:
        if not builder.pool.info.runs_modules:
            return plan
        rng = sampling.rng
        options = {name: (rng.choice(PASS_OPTIONS),) for name in plan.functions if rng.random() < 0.6}
        return replace(plan, inline_threshold=rng.choice((None, 60, 1000)), options=options)
