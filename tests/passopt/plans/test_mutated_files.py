"""A damaged plan or policy gives a clear error or a right result, and nothing else."""

import json
import shutil
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from cli.drills.mutations import damaged_json
from cli.drills.samples import PROGRAM, PROGRAM_OUTPUT
from passopt.errors import InputError
from passopt.plans.plan import load_plan
from passopt.policy.network import SHIPPED_POLICY, SPEC_FILE, load_policy
from passopt.policy.proposers import PolicyProposer

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=40)


@pytest.fixture(scope="module")
def unit(system_rig):
    return system_rig.unit(PROGRAM)


@pytest.fixture(scope="module")
def check(system_rig, unit):
    def check(act):
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                outcome = act()
        except InputError as error:
            assert 10 < len(str(error)) < 1000
            return
        assert outcome.result.size <= unit.baseline.size
        if outcome.result.content != unit.baseline.content:
            assert system_rig.run(outcome.result) == PROGRAM_OUTPUT.decode()

    return check


@pytest.fixture(scope="module")
def plan(system_rig, unit):
    """One that gains, or no mutation of it would give an object to run."""
    found = system_rig.search(unit, budget=2).plan
    found = replace(found, stage=replace(found.stage, inlining={"twice": "always"}, stock={"steps": ()}))
    assert system_rig.replay(unit, found).gain > 0
    return found


@QUICK
@given(data=st.data())
def test_a_mutated_plan_is_refused_or_gives_a_right_program(system_rig, unit, plan, check, tmp_path_factory, data):
    path = tmp_path_factory.mktemp("plan") / "plan.json"
    path.write_text(data.draw(damaged_json(json.loads(plan.to_json()))))
    check(lambda: system_rig.replay(unit, load_plan(path)))


@QUICK
@given(data=st.data())
def test_a_mutated_policy_is_refused_or_gives_a_right_program(system_rig, unit, check, tmp_path_factory, data):
    folder = shutil.copytree(SHIPPED_POLICY, tmp_path_factory.mktemp("policy"), dirs_exist_ok=True)
    spec = json.loads((folder / SPEC_FILE).read_text())
    if data.draw(st.integers(0, 3)):
        (folder / SPEC_FILE).write_text(data.draw(damaged_json(spec)))
    else:
        weights = bytearray((folder / spec["weights"]).read_bytes())
        at = data.draw(st.integers(-200, 200) | st.integers(0, len(weights) - 1))
        weights[at] ^= data.draw(st.integers(1, 255))
        (folder / spec["weights"]).write_bytes(weights[:at] if data.draw(st.booleans()) else weights)
    check(lambda: system_rig.search(unit, PolicyProposer(load_policy(folder)), budget=1))
    shutil.rmtree(folder)


def test_a_policy_with_a_pass_from_outside_the_catalogue_needs_an_explicit_flag(tmp_path):
    shutil.copytree(SHIPPED_POLICY, tmp_path, dirs_exist_ok=True)
    spec = json.loads((tmp_path / SPEC_FILE).read_text())
    spec["actions"][next(at for at, name in enumerate(spec["actions"]) if name.startswith("append:"))] = (
        "append:lower-atomic"
    )
    (tmp_path / SPEC_FILE).write_text(json.dumps(spec))
    with pytest.raises(InputError, match="lower-atomic"):
        load_policy(tmp_path)
    assert "append:lower-atomic" in load_policy(tmp_path, unchecked=True).actions.names
