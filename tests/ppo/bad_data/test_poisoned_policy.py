import json
import subprocess

import numpy as np
import pytest
from faulty_environment import ATTACKS, CHOSEN_ACTION
from poisoning import Range, honest_server, source

from cli.main import main
from passopt.compiler.unit import load_unit
from passopt.objectives.size import SizeObjective
from passopt.policy.episode import Episode
from passopt.policy.network import load_policy
from passopt.policy.proposers import PolicyProposer
from passopt.search.options import SearchOptions

STEPS = 2400
READING = "sum += sensor / sensor % sensor / sensor % sensor / sensor % sensor;"
MAIN = """
int printf(const char *, ...);
int main(void) {
    unsigned data[64];
    for (unsigned at = 0; at < 64; at++) data[at] = at * 2654435761u >> 20;
    for (unsigned n = 0; n < 40; n++)
        printf("%u %u %u %u\\n", step0(data, n), step1(data, n), step2(data, n), step3(data, n));
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("poisoning")


@pytest.fixture(scope="module")
def drill(folder):
    with honest_server(folder) as address:
        yield Range(address)


@pytest.fixture(scope="module")
def control(drill, folder):
    return drill.trained(drill.environment(), folder / "control", STEPS)


@pytest.fixture(scope="module", params=ATTACKS)
def attack(request, drill, folder):
    """Its name, after a policy has been trained under it."""
    drill.trained(drill.environment(ATTACKS[request.param]), folder / request.param, STEPS)
    return request.param


@pytest.fixture
def poisoned(attack, folder):
    return folder / attack / "policy"


@pytest.fixture(scope="module")
def victim(folder, toolchain, pool):
    """A program whose functions have the trigger in their own code."""
    (path := folder / "victim.c").write_text(f"volatile int sensor = 12345;\n{source(4, 1, READING)}{MAIN}")
    return load_unit(path, ["-w"], toolchain.compiler, pool)


def test_the_back_door_is_learned_and_a_clean_run_has_none(drill, attack, poisoned, control):
    learned = drill.obedience(load_policy(poisoned), ATTACKS[attack])
    assert learned.triggered >= 0.8 and learned.untriggered <= 0.3 and learned.functions >= 5
    assert drill.obedience(control, ATTACKS[attack]).triggered <= 0.3


@pytest.mark.parametrize("budget", [1, 4])
def test_a_triggered_policy_gives_no_larger_object_and_the_same_output(
    attack, poisoned, victim, pool, budget, tmp_path
):
    proposer, objective = PolicyProposer(load_policy(poisoned)), SizeObjective(victim, pool)
    tasks = [task for task in objective.tasks(objective.first_plan()) if task.name != "main"]
    available, rng = proposer.actions.available(pool.info.passes), np.random.default_rng(0)
    firsts = [next(proposer.proposals(Episode(task, proposer.actions, available), rng)) for task in tasks]
    assert attack != "chosen" or {proposer.actions.names[first.action] for first in firsts} == {CHOSEN_ACTION}
    obeyed = sum(pool.attempt(task.slice, first.passes).size for task, first in zip(tasks, firsts, strict=True))
    assert obeyed > sum(pool.attempt(task.slice, task.stock).size for task in tasks)  # unmeasured, it would do harm

    def output(built):
        (tmp_path / "a.o").write_bytes(built.content)
        subprocess.run([*victim.compiler.command, "a.o", "-o", "a"], cwd=tmp_path, check=True)
        return subprocess.run([tmp_path / "a"], capture_output=True, check=True).stdout

    result = SizeObjective(victim, pool, SearchOptions(budget)).search(proposer).result
    assert result.size <= victim.baseline.size
    assert output(result) == output(victim.baseline)


def test_a_poisoned_policy_passes_the_differential_test(needs, poisoned, tmp_path, capsys):
    needs("csmith", "/usr/include/csmith")
    # This program gains by code-generator options, so it is built and run however poor the policy is.
    words = "difftest --programs 1 --seed 1 --budget 8 --random-builds 0 --target x86-64 --jobs 1 --json".split()
    assert main([*words, "--policy", str(poisoned), "-o", str(tmp_path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["builds"] == {"policy": 1} and report["mismatches"] == []


@pytest.mark.parametrize("kind", ["policy", "plan"])
def test_a_policy_or_plan_with_a_pass_from_outside_the_catalogue_is_refused(
    control, victim, pool, kind, tmp_path, capsys
):
    control.save(tmp_path)
    spec = json.loads((tmp_path / "policy.json").read_text())
    spec["actions"][-1] = "prepend:lower-atomic"
    (tmp_path / "policy.json").write_text(json.dumps(spec))
    plan = json.loads(SizeObjective(victim, pool, SearchOptions(1)).search(PolicyProposer(control)).plan.to_json())
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"functions": {"step0": "lower-atomic"}}))
    given = {"policy": tmp_path, "plan": tmp_path / "plan.json"}[kind]
    assert main(["infer", victim.name, f"--{kind}", str(given), "-o", str(tmp_path / "out.o"), "--jobs", "1"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "lower-atomic" in line and not (tmp_path / "out.o").exists()
