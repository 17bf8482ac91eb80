"""The lever of the code generator's passes that one function does without, whatever the rest of its unit does."""

from collections.abc import Sequence

from msgspec.structs import replace

from passopt.errors import InputError
from passopt.plans.builder import Builder
from passopt.plans.lever import Decision, Lever, Recipe, Sampling
from passopt.plans.plan import AnyPlan, Plan

# Each option that leaves one pass out, with the name of that pass, in the order in which a search tries them.
SKIPPABLE = {
    "-disable-machine-licm": "early-machinelicm",
    "-disable-lsr": "Loop Strength Reduction",
    "-disable-machine-sink": "machine-sink",
    "-disable-machine-cse": "machine-cse",
    "-enable-misched=false": "machine-scheduler",
    "-disable-constant-hoisting": "consthoist",
    "-disable-block-placement": "block-placement",
    "-enable-shrink-wrap=false": "shrink-wrap",
    "-disable-x86-lea-opt": "x86-optimize-leas",
}


def usual_skips(plan: Plan) -> tuple[str, ...]:
    """Return those of the unit's options that leave a pass out."""
    return tuple(option for option in plan.early.backend if option in SKIPPABLE)


def skips_of(plan: Plan, name: str) -> tuple[str, ...]:
    """Return the options that leave a pass out for one function: its own, or else the unit's."""
    return plan.skips.get(name, usual_skips(plan))


def options_with(plan: Plan, skips: Sequence[str]) -> tuple[str, ...]:
    """Return all the code generator's options for a function that has these `skips`."""
    return tuple(sorted({*plan.early.backend}.difference(SKIPPABLE).union(skips)))


class SkippedPasses(Lever):
    """A frozen function skips nothing. Where the compiler cannot tell functions apart, the unit's options hold."""

    name, cause = "skip", "cause:    the code generator's option {passes}"

    def apply(self, plan: Plan, builder: Builder, recipe: Recipe) -> None:
        usual = usual_skips(plan)
        wanted = plan.skips | dict.fromkeys(builder.frozen, ())
        own = {name: skips for name, skips in wanted.items() if {*skips} != {*usual}}
        if own and builder.can_skip:
            recipe.codegen = options_with(plan, ())
            recipe.skips = {name: [SKIPPABLE[each] for each in skips] for name, skips in [(None, usual), *own.items()]}
            recipe.slice_options = {name: options_with(plan, skips) for name, skips in own.items()}

    def check(self, plan: Plan, unchecked: bool) -> None:
        if unknown := set().union(*plan.skips.values()).difference(SKIPPABLE):
            raise InputError(f"the option {min(unknown)[:80]!r} is not one that a single function can have")

    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        return [Decision(self.name, name, option) for name, skips in plan.skips.items() for option in skips]

    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        kept: dict[str | None, tuple[str, ...]] = dict.fromkeys(plan.skips, ())
        for decision in decisions:
            kept[decision.function] += (decision.passes,)
        return replace(plan, skips=kept)

    def draw(self, plan: AnyPlan, builder: Builder, sampling: Sampling) -> AnyPlan:
        rng = sampling.rng
        if not builder.can_skip or rng.random() < 0.5:
            return plan
        names = [name for name in builder.staged(plan).functions if name not in builder.frozen]
        return replace(plan, skips={name: tuple(each for each in SKIPPABLE if rng.random() < 0.3) for name in names})
