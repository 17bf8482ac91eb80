"""Plans and policies from before a pass or option was withdrawn still work, and say once what they lose."""

import json
import re
import shutil
from pathlib import Path

import pytest

from passopt.catalogue import module_leaves
from passopt.levers.early_pipeline import EARLY_PIPELINES
from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.plans.plan import load_plan

SAMPLES = Path(__file__).parent
BRANCHING = ["-min-jump-table-entries=8", "-optsize-jump-table-density=60", "-x86-br-merging-base-cost=-1"]


@pytest.fixture
def infer(run_passopt, tmp_path):
    """Gives the parts that the command said it left out, once for each warning, and the plan of its object."""

    def run(source, *words):
        outputs = ("-o", tmp_path / "a.o", "--plan-out", tmp_path / "plan.json", "--json", "--jobs", "1")
        done = run_passopt("infer", SAMPLES / source, *outputs, *words, "--", "--target=x86_64-linux-gnu")
        assert json.loads(done.stdout)["fallback"] is None
        left_out = re.findall(r"^passopt: warning: the (?:plan|policy)'s (\S+) is left out: ", done.stderr, re.M)
        return sorted(left_out), load_plan(tmp_path / "plan.json")

    return run


def parts_of(plan):
    pipelines = (plan.stage.prepare, plan.stage.pipeline, plan.default, *plan.functions.values(), plan.ending)
    return [*(name for pipeline in pipelines for name in module_leaves(pipeline)), *plan.stage.backend]


def test_a_plan_of_version_1_loses_function_merging_and_the_options_that_branch(infer):
    left_out, used = infer("twins.c", "--plan", SAMPLES / "plan-1.json")
    assert left_out == [*BRANCHING, "mergefunc"]
    assert parts_of(used) == [part for part in parts_of(load_plan(SAMPLES / "plan-1.json")) if part not in left_out]


def test_code_with_no_secrets_keeps_the_options_that_branch(infer):
    left_out, used = infer("twins.c", "--plan", SAMPLES / "plan-1.json", "--no-secrets")
    assert left_out == ["mergefunc"]
    assert set(BRANCHING) <= set(used.stage.backend)


def test_a_plan_of_version_2_loses_two_passes_and_keeps_its_counts_and_options(infer):
    stored = load_plan(SAMPLES / "plan-2.json")
    left_out, used = infer("counted.c", "--objective", "speed", "--plan", SAMPLES / "plan-2.json")
    assert left_out == ["chr", "loop-sink"]
    assert parts_of(used) == [part for part in parts_of(stored) if part not in left_out]
    assert (used.profile, used.options) == (stored.profile, stored.options)


@pytest.mark.parametrize("policy", ["policy-1", "policy-2-options"])
def test_a_policy_with_no_withdrawn_part_gives_no_warning(infer, policy):
    assert infer("repaired.c", "--policy", SAMPLES / policy)[0] == []


def test_a_policy_of_version_2_loses_its_outlining_and_keeps_its_other_defaults(infer, pool):
    left_out, used = infer("repaired.c", "--policy", SAMPLES / "policy-2-habits", "--budget", "2")
    assert left_out == ["iroutliner"]
    assert (used.stage.pipeline, used.stage.backend) == (pool.spell(EARLY_PIPELINES["light"]), ("-disable-lsr",))
    assert used.ending == LATE_PIPELINES["propagate"]


def test_a_policy_of_version_1_keeps_the_rest_of_a_list_that_had_withdrawn_passes(infer, tmp_path):
    spec = shutil.copytree(SAMPLES / "policy-1", tmp_path / "policy") / "policy.json"
    spec.write_text(
        spec.read_text().replace("append:gvn", "append:slsr").replace(",simplifycfg", ",slsr,flatten-cfg,sink")
    )
    left_out, used = infer("repaired.c", "--policy", spec.parent)
    assert left_out == ["flatten-cfg", "slsr"]
    assert used.default == "instcombine<no-verify-fixpoint>,sink"
    assert not set(left_out) & set(parts_of(used))
