import dataclasses
import json
import random
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from passopt import catalogue
from passopt.compiler.toolchain import mllvm_flags
from passopt.compiler.unit import load_unit
from passopt.errors import InputError
from passopt.levers import codegen_options
from passopt.levers.thresholds import with_lists
from passopt.objectives.speed import SpeedObjective
from passopt.plans import speed_pipelines
from passopt.plans.lever import Sampling
from passopt.plans.plan import PLAN_VERSION, load_plan, parse_plan
from passopt.policy.actions import GENTLE_EDITS, default_actions
from passopt.policy.network import load_policy, shipped_policy
from passopt.policy.proposers import PolicyProposer
from passopt.search.options import SearchOptions
from passopt.tuning.evaluator import branch_counts


@pytest.fixture(scope="module")
def evaluator(open_evaluator, two_loops):
    return open_evaluator(two_loops)


@pytest.fixture(scope="module")
def file(evaluator):
    return evaluator.files[0]


@pytest.fixture(scope="module")
def plan(evaluator, file):
    return with_lists(
        file.first_plan("light", branch_counts(evaluator)), {"scan": (*speed_pipelines.STOCK, "-unroll-count=8")}
    )


def test_the_shipped_policy_has_the_gentle_edits_and_may_leave_out_any_speed_pass():
    actions = default_actions("speed")
    assert GENTLE_EDITS.issubset(actions.actions)
    assert set(actions.drops) <= set(speed_pipelines.STOCK)
    for name in ("loop-vectorize", "slp-vectorizer", "loop-unroll<O3>", speed_pipelines.UNSWITCH, catalogue.LICM):
        assert any(name not in action.apply(speed_pipelines.STOCK) for action in actions.actions), name


def test_this_llvm_knows_every_option(toolchain):
    def compiles(options):
        command = [
            *toolchain.compiler.command,
            *mllvm_flags(options),
            "-xc",
            "-c",
            "/dev/null",
            "-o",
            "/dev/null",
        ]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert compiles(
        [*catalogue.PASS_OPTIONS, *(o for rivals in codegen_options.speed_choices("EM_X86_64") for o in rivals)]
    )
    assert not compiles(["-no-such-option"])


def test_an_option_holds_for_its_function_alone_and_for_no_later_build(file):
    stock = with_lists(file.first_plan("light"), dict.fromkeys(("scan", "add"), speed_pipelines.STOCK))
    before = file.build(stock).functions
    after = file.build(replace(stock, options={"scan": ("-unroll-runtime=false",)})).functions
    assert after["scan"] < before["scan"]
    assert after["add"] == before["add"]
    assert SpeedObjective(file.unit, file.pool).build(stock).functions == before


def test_a_forced_vector_width_does_not_reorder_a_floating_point_sum(evaluator, file):
    forced = with_lists(file.first_plan("light"), {"add": (*speed_pipelines.STOCK, "-force-vector-width=8")})
    with evaluator.program({0: forced}) as program:
        evaluator.runner.run(program.executable)


def test_branch_counts_reach_the_passes_also_for_static_functions(file, plan, toolchain):
    ir = subprocess.run(
        [*toolchain.compiler.command, "-xir", "-", "-S", "-emit-llvm", "-o", "-"],
        input=file.staged(plan).bitcode,
        capture_output=True,
        check=True,
    ).stdout.decode()
    assert '"branch_weights"' in ir
    assert all(" !prof " in line for line in ir.splitlines() if line.startswith("define"))


def test_a_saved_plan_replays_to_the_same_bytes_from_another_folder(file, plan, toolchain, pool, tmp_path):
    plan.save(tmp_path / "plan.json")
    source = file.unit.name
    folder, _, name = source.rpartition("/")
    unit = load_unit(Path(name), ["-O3"], toolchain.compiler, pool, directory=Path(folder))
    outcome = SpeedObjective(unit, pool).replay(load_plan(tmp_path / "plan.json"))
    assert outcome.result.content == file.build(plan).content != unit.baseline.content


@pytest.mark.parametrize("flag", ["-Dfloat=double", "-mavx2", "-ffast-math"])
def test_a_plan_for_other_code_or_another_cpu_keeps_the_baseline(two_loops, plan, toolchain, pool, tmp_path, flag):
    text = two_loops.sources[0].read_text()
    (source := tmp_path / "loops.c").write_text(text.replace("float", "double") if flag.startswith("-D") else text)
    unit = load_unit(source, ["-O3", *[flag] * (flag[1] != "D")], toolchain.compiler, pool)
    outcome = SpeedObjective(unit, pool).replay(plan)
    assert outcome.stale
    assert outcome.result is unit.baseline


@pytest.mark.parametrize(("threshold", "edits"), [(None, False), (0.04, False), (0.02, True)])
def test_with_no_workload_the_compilers_code_stays_unless_the_predicted_gain_passes_the_threshold(
    file, threshold, edits
):
    policy = load_policy(shipped_policy("speed"))
    three_percent = [(np.zeros((len(policy.features), 1), np.float32), np.float32([3]))]
    outcome = file.search(PolicyProposer(dataclasses.replace(policy, critic=three_percent, gain_threshold=threshold)))
    assert (outcome.result is not file.unit.baseline) == bool(outcome.plan.functions) == edits


def test_a_plan_does_not_touch_an_excluded_function(file, plan):
    outcome = SpeedObjective(file.unit, file.pool, SearchOptions(excluded="scan".__eq__)).replay(plan)
    assert "excluded" in outcome.fallback


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"options": {"scan": ["-enable-unsafe-fp-math"]}}, "not in the catalogue"),
        ({"functions": {"scan": "-unroll-count=8"}}, "not in the catalogue"),
        ({"level": "-Ofast"}, "not a valid plan"),
        ({"profile": "AAAA"}, "profile is corrupt"),
        ({"version": PLAN_VERSION + 1}, "upgrade"),
    ],
)
def test_a_plan_with_anything_unlisted_is_refused(file, plan, change, cause):
    with pytest.raises(InputError, match=cause):
        file.replay(parse_plan(json.loads(plan.to_json()) | change, "it"))


def test_a_profile_that_llvm_cannot_read_keeps_the_baseline(file, plan):
    outcome = SpeedObjective(file.unit, file.pool).replay(replace(plan, profile=zlib.compress(b"not a profile")))
    assert outcome.result is file.unit.baseline


def test_random_plans_are_legal_and_keep_the_programs_output(evaluator, file):
    rng = random.Random(1)
    for _ in range(6):
        file.check(drawn := file.random_plan(Sampling(rng, rng)))
        with evaluator.program({0: drawn}) as program:
            evaluator.runner.run(program.executable)


def test_the_embedded_engine_adds_passes_to_the_compilers_own(two_loops, embedded_toolchain, embedded_pool):
    unit = load_unit(two_loops.sources[0], ["-O3"], embedded_toolchain.compiler, embedded_pool)
    file = SpeedObjective(unit, embedded_pool)
    drawn = file.random_plan(Sampling(random.Random(0), random.Random(0)))
    assert drawn.stage.optimised
    assert file.build(drawn).functions.keys() == unit.baseline.functions.keys()


def test_a_vectoriser_that_the_users_flags_turn_off_stays_off(toolchain, pool):
    def vectorised(*flags):
        source = b"void twice(float *restrict p, int n) { for (int at = 0; at < n; at++) p[at] *= 3; }"
        unit = load_unit(source, ["-O3", "--target=x86_64-linux-gnu", *flags], toolchain.compiler, pool, "c")
        file = SpeedObjective(unit, pool)
        return b"mulps" in file.assembly(file.first_plan())

    assert vectorised("-fno-vectorize", "-fvectorize")
    assert not vectorised("-fno-tree-vectorize", "-fno-slp-vectorize")


def test_a_plan_gives_the_object_that_was_timed_at_any_level_that_it_was_confirmed_for(
    two_loops, file, toolchain, pool
):
    own = file.first_plan(speed_pipelines.COMPILERS_OWN)
    at_o2 = load_unit(two_loops.sources[0], ["-O2"], toolchain.compiler, pool)
    assert SpeedObjective(at_o2, pool).replay(own).result.content == file.build(own).content
    assert "-O2" in SpeedObjective(file.unit, pool).replay(replace(own, level="-O2")).fallback
