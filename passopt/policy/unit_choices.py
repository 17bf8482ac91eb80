"""The choices that hold for a whole unit, and what the unit advisor sees of each."""

import math
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from passopt.checks.machine.code import Code
from passopt.compiler.toolchain import taken_by
from passopt.levers.codegen_options import options_for, toggled
from passopt.levers.early_pipeline import EARLY_PIPELINES
from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.objects.object_file import MACHINE_OUTLINED
from passopt.plans.builder import Builder
from passopt.plans.plan import Plan
from passopt.policy.episode import ARCHITECTURES
from passopt.policy.machine_features import MACHINE_FEATURE_NAMES, machine_features


@dataclass(frozen=True)
class UnitChoice:
    """Another early or late module pipeline, by its name, or an option of the code generator to toggle."""

    lever: str
    value: str

    def __str__(self) -> str:
        return f"{self.lever} {self.value}"

    def applied(self, plan: Plan, builder: Builder) -> Plan:
        if self.lever == "stage":
            return plan.with_early(pipeline=builder.pool.spell(EARLY_PIPELINES[self.value]))
        if self.lever == "ending":
            return replace(plan, ending=LATE_PIPELINES[self.value])
        return plan.with_early(backend=toggled(plan.early.backend, self.value))


_OPTIONS = tuple(dict.fromkeys(option for each in ARCHITECTURES for option in options_for(each)))
_CHOICES = (
    *(UnitChoice("stage", name) for name in EARLY_PIPELINES),
    *(UnitChoice("ending", name) for name in LATE_PIPELINES),
    *(UnitChoice("backend", option) for option in _OPTIONS),
)

UNIT_FEATURE_NAMES = (
    *ARCHITECTURES,
    *("optimised", "mangled_share", "local_share", "inlined_share", "functions", "instructions", "mean_instructions"),
    *("block_share", "call_share", "outlined_share", "code_share", "code_per_instruction", "turns_off"),
    *(f"baseline_{name}" for name in MACHINE_FEATURE_NAMES),
    *(f"chooses_{choice.lever}_{choice.value}" for choice in _CHOICES),
)


def unit_choices(builder: Builder, plan: Plan) -> list[UnitChoice]:
    """Return the choices that would change `plan`, of those that its unit allows."""
    unit, open_options = builder.unit, tuple[str, ...]()
    # A frozen function can be spared only some of the options, and the first plan has those.
    if plan.early.backend and not builder.frozen_branches:
        open_options = taken_by(unit.compiler, options_for(unit.baseline.architecture))
    return [
        choice
        for choice in _CHOICES
        if (choice.value in open_options if choice.lever == "backend" else not plan.early.optimised)
        and choice.applied(plan, builder) != plan
    ]


def unit_observations(builder: Builder, plan: Plan, choices: list[UnitChoice], code: Code) -> NDArray[np.float32]:
    """Return a row for each of `choices`. `code` is the baseline's."""
    functions, baseline = builder.source.functions.values(), builder.unit.baseline
    count, instructions = len(functions), 1 + sum(each.instructions for each in functions)
    machine = np.sum([machine_features(code, name) for name in code.functions], axis=0)
    outlined = sum(each.size for name, each in code.symbols.items() if name.startswith(MACHINE_OUTLINED))
    state = (
        *(baseline.architecture == name for name in ARCHITECTURES),
        plan.early.optimised,
        sum(each.name.startswith(("_Z", "_R")) for each in functions) / count,
        sum(each.linkage == "internal" for each in functions) / count,
        sum(each.name not in baseline.functions for each in functions) / count,
        *(math.log(count), math.log(instructions), math.log(instructions / count)),
        10 * sum(each.blocks for each in functions) / instructions,
        10 * sum(sum(each.calls.values()) for each in functions) / instructions,
        *(20 * outlined / baseline.size, machine[0] / baseline.size, machine[0] / instructions),
    )
    densities = np.log1p(100 * machine / (machine[1] + 10))
    rows = [
        (*state, choice.value in plan.early.backend, *densities, *(choice == each for each in _CHOICES))
        for choice in choices
    ]
    return np.array(rows, np.float32)
