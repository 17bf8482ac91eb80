"""What every lever of every objective must do, so that a new one is held to it by its line in the tuple."""

import itertools
import random

import pytest
from msgspec.structs import replace

from passopt import catalogue
from passopt.objectives.objective import OBJECTIVES, objective_named
from passopt.objectives.size import SizeObjective
from passopt.plans.lever import Decision, Sampling
from passopt.plans.plan import ModuleStage, Plan
from passopt.search.reduction import fewest, needed

SOURCE = "static int twice(int a) { return 2 * a; } int f(int a) { return twice(a) + twice(a + 7); }"


@pytest.fixture(scope="module", params=OBJECTIVES)
def drawn(request, system_rig):
    kind, rng = objective_named(request.param), random.Random(0)
    objective = kind(system_rig.unit(SOURCE, kind.level), system_rig.pool)
    return objective, [objective.random_plan(Sampling(rng, random.Random(5))) for _ in range(60)]


def test_random_plans_are_legal_and_use_every_pass_and_lever(drawn):
    objective, plans = drawn
    for plan in plans:
        objective.check(plan)
    decisions = [each for plan in plans for each in objective.decisions(plan)]
    assert {each.part for each in decisions} == {lever.name for lever in objective.levers} - {"counts"}
    assert {each.passes for each in decisions} >= set(map(objective.pool.spell, catalogue.FUNCTION_PASSES))


def test_a_plan_keeps_exactly_the_decisions_that_it_is_told_to(drawn):
    (objective, plans), rng = drawn, random.Random(1)
    for plan in plans:
        first, *others = objective.decisions(plan)
        assert objective.keeping(plan, [first, *others]) == plan
        kept = [first, *(each for each in others if rng.random() < 0.5)]
        left = objective.decisions(objective.keeping(plan, kept))
        assert [(each.part, each.function, each.passes) for each in left] == [
            (each.part, each.function, each.passes) for each in kept
        ]


def test_a_part_of_a_plan_keeps_what_a_repair_put_back():
    stage = ModuleStage("prepare", {"helper": "always"}, "pipeline", ("option",), {"back": ("helper",)})
    plan = Plan(stage=stage, default="gvn", functions={"f": "sccp,adce", "back": ""}, ending="globaldce")
    decisions = SizeObjective.decisions(plan, ["f", "g", "back"])
    assert [each.part for each in decisions] == ["stage", "backend", "inlining", *["function"] * 4, "ending"]
    assert decisions[4] == Decision("function", "f", "adce", 2)
    bare, half, whole = (SizeObjective.keeping(plan, decisions[:count]) for count in (0, 4, None))
    assert bare == Plan(stage=replace(stage, inlining={}, backend=()))
    assert (half.stage, half.passes_of("f"), half.passes_of("g")) == (stage, "sccp", "")
    assert whole == plan


def test_reduction_keeps_only_what_the_fault_needs():
    for length in range(2, 12):
        for culprits in itertools.combinations(range(length), 2):
            assert fewest(range(length), set(culprits).issubset) == list(culprits)


def test_the_first_culprit_takes_one_binary_search():
    trials = []
    assert next(needed(range(1000), lambda kept: trials.append(kept) or 617 in kept)) == 617
    assert len(trials) <= 11
