"""Never change the sample: a plan that `tune` left must still count as made for its source."""

from pathlib import Path

from msgspec.structs import replace

from passopt.compiler.unit import load_unit
from passopt.objectives.speed import SpeedObjective
from passopt.plans.plan import load_plan

SAMPLES = Path(__file__).parent


def test_a_plan_of_version_2_replays_with_its_branch_counts_and_options(toolchain, pool):
    plan = load_plan(SAMPLES / "plan-2.json")
    assert (plan.speedup, plan.inline_threshold, plan.options) == (1.05, 1000, {"main": ("-unroll-count=2",)})
    unit = load_unit(SAMPLES / "counted.c", ["--target=x86_64-linux-gnu", "-O3"], toolchain.compiler, pool)
    outcome = SpeedObjective(unit, pool).replay(plan)
    assert outcome.fallback is None

    # The counts must reach the machine code, and not only the IR.
    stage = replace(plan.stage, prepare=plan.stage.prepare.replace(",pgo-instr-use,pgo-icall-prom", ""))
    uncounted = SpeedObjective(unit, pool).replay(replace(plan, stage=stage, profile=b""))
    assert uncounted.fallback is None and uncounted.result.content != outcome.result.content
    assert b"function_entry_count" in SpeedObjective(unit, pool).staged(plan).bitcode
