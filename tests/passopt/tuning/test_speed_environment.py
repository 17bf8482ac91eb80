"""The server for speed, and training against it."""

import json
import platform
import threading

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from cli.main import main
from env_service.client import Client, StatusError
from env_service.environment.speed import SpeedEpisode
from env_service.local_server import local_server
from passopt.objectives.speed import WHOLE_RUN
from passopt.policy.actions import default_actions
from passopt.policy.network import load_policy, read_policy, shipped_policy
from passopt.tuning.hot_functions import HotFunctions
from passopt.tuning.noise import FunctionNoise, WorkloadNoise

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="block counts are for x86-64")

ACTIONS = default_actions("speed")
UNROLL = ACTIONS.names.index("append:-unroll-count=8")


@pytest.fixture(scope="module")
def workloads(two_loops):
    """It prints something else for as long as a file `spoil` is beside it."""
    path = two_loops.sources[0].with_name("workloads.toml")
    run = f'sh -c \'\\"$0\\" 2000000; cat \\"{path.parent}/spoil\\"; true\' {{exe}}'
    path.write_text(f'[[workload]]\nname = "loops"\nsources = ["loops.c"]\nrun = "{run}"\n')
    return path


@pytest.fixture(scope="module")
def address(workloads):
    with local_server(objective="speed", workloads=[workloads], profiler="blocks") as started:
        yield started


@pytest.fixture(scope="module")
def client(address):
    with Client(address) as connected:
        yield connected


def test_each_profiled_function_is_rewarded_for_its_own_change(client):
    assert client.describe().objective == "speed"
    opened = client.reset(0, "training", 4)
    assert {function.name for function in opened.functions} == {"scan", "add"}
    assert 0.9 < sum(function.share for function in opened.functions) <= 1
    first = client.step(opened.episode_id, ACTIONS.names.index("drop:tailcallelim"))
    assert not any(function.reward or function.changed for function in first.functions)
    step = client.step(opened.episode_id, UNROLL)
    assert step.speedup > first.speedup
    assert len({function.reward for function in step.functions}) == 2
    for function in step.functions:
        assert function.reward == pytest.approx(1 - function.cost / function.baseline_cost)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_gymnasium_environment_passes_its_checks_and_shows_what_a_step_did(address):
    with gymnasium.make("env_service.gym_environment:passopt/ProgramSpeed-v0", address=address).unwrapped as env:
        check_env(env)
        assert env.programs() == ["loops"] == [env.reset(options={"program": "loops"})[1]["program"]]
        before = env.observe("ir")
        _, reward, _, _, info = env.step(UNROLL)
        assert reward == pytest.approx(1 - info["cost"] / info["baseline_cost"]) and reward > 0
        assert sum(map(len, env.observe("ir"))) > sum(map(len, before))
        with pytest.raises(StatusError, match="no workload 'other'"):
            env.reset(options={"program": "other"})


def test_a_step_with_wrong_output_is_neither_rewarded_nor_kept(client, workloads):
    opened = client.reset(0, "training", 4)
    (spoil := workloads.with_name("spoil")).write_text("wrong")
    try:
        step = client.step(opened.episode_id, UNROLL)
    finally:
        spoil.unlink()
    for before, after in zip(opened.functions, step.functions, strict=True):
        assert (after.failure, after.reward, after.cost, after.passes) == (
            "wrong output",
            0,
            before.cost,
            before.passes,
        )


def test_a_server_runs_only_the_workloads_that_its_operator_gave_it(client):
    assert {client.reset(seed, split, 1).program for seed in (0, 2) for split in ("training", "development")} == {
        "loops"
    }
    with pytest.raises(StatusError, match="no workload in its validation split"):
        client.reset(0, "validation", 1)


def test_a_change_within_the_noise_earns_little(open_evaluator, two_loops):
    evaluator = open_evaluator(two_loops, "blocks")
    hot = HotFunctions(evaluator, evaluator.keep({0: evaluator.files[0].first_plan("light")}), ACTIONS)

    def scan_after_unrolling(sigma):
        noise = WorkloadNoise("loops", "", 10, WHOLE_RUN, 0, (FunctionNoise(0, "scan", 1, sigma),))
        step = SpeedEpisode(hot, noise, 4, True, threading.Semaphore()).step(UNROLL)
        return next(state for state in step.functions if state.name == "scan")

    exact = scan_after_unrolling(0)
    saved = exact.baseline_cost - exact.cost
    assert saved > 0
    scaled = [scan_after_unrolling(saved / 2 / rho).reward / exact.reward for rho in (0.4, 0.7, 1.1)]
    assert scaled == pytest.approx([0.1, 0.5, 1])


def test_training_for_speed_logs_the_speedup_and_exports_a_speed_policy(run_passopt, address, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    words = ("--objective", "speed", "--env", address, "--steps", 12, "--batch-size", 4, "--episode-length", 2)
    done = run_passopt("train", "-t", "Y", "-l", tmp_path, *words, "--check-share", 0, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] == 12
    assert json.loads((tmp_path / "policy/policy.json").read_text())["objective"] == "speed"
    tags = EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload().Tags()
    assert "speedup/overall" in [*tags["scalars"], *tags["tensors"]]


def test_the_file_advisor_trains_on_workloads_and_joins_a_speed_policy(run_passopt, workloads, tmp_path):
    words = ("--advisor", "file", "--workloads", workloads, "--steps", 12, "--evaluation-functions", 1, "--json")
    done = run_passopt("train", "-t", "Y", "-l", tmp_path / "run", *words)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["tries"] > 0
    assert main(["combine", str(tmp_path / "run/policy"), "--gain-threshold", "0.5", "-o", str(tmp_path / "all")]) == 0
    policy, trained = load_policy(tmp_path / "all"), read_policy(tmp_path / "run/policy")
    assert (policy.objective, policy.gain_threshold) == ("speed", 0.5)
    assert (policy.advisor("file").actor[-1][1] == trained.actor[-1][1]).all()
    assert main(["combine", str(tmp_path / "run"), "--policy", str(shipped_policy()), "-o", str(tmp_path / "no")]) == 1
