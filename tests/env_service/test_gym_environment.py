import gc
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from env_service.client import OBSERVATIONS
from env_service.gym_environment import ENVIRONMENT_ID
from env_service.limits import ServerLimits
from passopt.errors import PassoptError
from passopt.policy.advice import TRY


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [ENVIRONMENT_ID, "passopt/ProgramSize-v0"])
@pytest.mark.parametrize("observations", [(), OBSERVATIONS], ids=["plain", "observed"])
def test_it_passes_gymnasiums_checks(address, name, observations):
    with gymnasium.make(name, address=address, observations=observations) as env:
        check_env(env.unwrapped)


@pytest.fixture
def env(address):
    with gymnasium.make(ENVIRONMENT_ID, address=address, render_mode="ansi", length=2).unwrapped as made:
        yield made


def test_each_listed_function_opens_and_renders(env):
    names = env.functions()
    assert len(names) == 4
    for name in names:
        info = env.reset(options={"function": name})[1]
        assert name == f"{info['program']}:{info['target']}:{info['function']}" and info["program"].endswith("five.c")
        assert f"@{info['function']}(" in env.render()


def test_what_cannot_be_honoured_is_an_error(env, address):
    for call, cause in (
        (lambda: env.reset(options={"function": "sum"}), "has no function 'sum'"),
        (lambda: env.reset(options={"function": ""}), "is empty"),
        (lambda: env.reset(options={"benchmark": "sum"}), "unknown option 'benchmark'"),
        (lambda: env.observe("tokens"), "unknown observation 'tokens'"),
        (lambda: gymnasium.make("passopt/ProgramSpeed-v0", address=address), "for size, not for speed"),
    ):
        with pytest.raises(PassoptError, match=cause):
            call()


def test_a_first_reset_that_was_refused_does_not_spoil_the_next(address):
    with gymnasium.make(ENVIRONMENT_ID, address=address) as env:
        with pytest.raises(PassoptError):
            env.reset(options={"function": "mistyped"})
        env.reset(seed=0)
        assert env.step(0)[2]


def test_a_policy_given_as_a_path_is_a_folder_whatever_its_name(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PassoptError, match="fixed"):
        gymnasium.make(ENVIRONMENT_ID, corpus=program, policy=Path("fixed")).close()


def test_the_ir_follows_the_steps_and_outlasts_the_last(env):
    env.reset(seed=1)
    assert "alloca" not in env.render()
    env.step(env.description.action_names.index("start:reg2mem"))
    assert env.step(0)[2] and "alloca" in env.render()
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


def test_a_fork_goes_its_own_way_and_outlives_the_original(env):
    env.reset(seed=1)
    before = env.render()
    with env.fork() as twin:
        first = env.step(grow := env.description.action_names.index("start:reg2mem"))
        assert twin.render() == before != env.render()
        following = env.reset()
        env.close()
        assert data_equivalence(twin.step(grow), first) and data_equivalence(twin.reset(), following)


def test_forks_that_are_dropped_leave_no_episode_open(limited_client):
    with limited_client(episodes=2) as client, gymnasium.make(ENVIRONMENT_ID, address=client.address) as env:
        env.reset(seed=0)
        assert len({env.unwrapped.fork().step(1)[1] for _ in range(3)}) == 1


def test_a_programs_rewards_add_up_to_its_gain(address):
    with gymnasium.make("passopt/ProgramSize-v0", address=address, observations="autophase").unwrapped as env:
        observation, info = env.reset(options={"program": env.programs()[0]})
        assert len(observation["autophase"]) == len(info["functions"]) == 4
        steps = [env.step(action) for action in (env.description.action_names.index("start:reg2mem"), 1)]
    assert steps[0][1] < 0 < steps[1][1]
    assert steps[0][1] + steps[1][1] == pytest.approx(1 - steps[1][4]["cost"] / info["baseline_cost"])


def test_a_pickled_copy_starts_its_own_server_and_gives_the_same_episode(address, program):
    others = set(psutil.Process().children())
    with gymnasium.make(ENVIRONMENT_ID, corpus=program).unwrapped as env:
        observation, details = env.reset(seed=3)
        (server,) = set(psutil.Process().children()) - others
        limits = [word.removeprefix("--limit=") for word in server.cmdline() if word.startswith("--limit=")]
        assert ServerLimits().with_settings(limits).idle_seconds > 10 * 365 * 86_400
        pickled = pickle.dumps(env)
    with pickle.loads(pickled) as copy:
        gc.collect()
        np.testing.assert_array_equal(copy.reset(seed=3)[0], observation)
        assert copy.step(copy.action_space.sample(details["action_mask"]))[4]["function"] == details["function"]


@pytest.mark.parametrize(("mode", "options"), [("sync", {}), ("async", {"context": "spawn"})])
def test_vector_environments_reset_on_the_step_after_the_end(address, mode, options):
    envs = gymnasium.make_vec(ENVIRONMENT_ID, 2, mode, options, address=address, length=2)
    try:
        envs.reset(seed=0)
        ends = [np.array(envs.step(np.array([0, 1]))[2:4]).tolist() for _ in range(3)]
    finally:
        envs.close()
    assert [terminated for terminated, _ in ends] == [[True, False], [False, True], [True, False]]
    assert not any(any(truncated) for _, truncated in ends)  # the observation counts the steps down


def test_resets_leave_no_episode_open(limited_client):
    with limited_client(episodes=1) as client:
        with gymnasium.make(ENVIRONMENT_ID, address=client.address) as env:
            env.reset(seed=0)
            env.reset()
        assert client.reset(0).functions


CALLS = """
int get(int);
static int clamp(int x, int most) { return x < 0 ? get(x) : x > most ? get(most) * 3 : x; }
static int mix(int x, int how) { return how ? get(x * 77) + get(x ^ 5) + get(x / how) : x + 1; }
int first(int x) { return clamp(x, 9) + clamp(get(x), 70); }
int second(int x) { return mix(x, 0) + mix(get(x), 0); }
int third(int x) { return mix(x, x); }
int fourth(int x) { return clamp(x, x - 4); }
static int twice(int x) { return get(x) + get(x + 1); }
int fifth(int x) { return twice(x) * twice(x + 2) * twice(7); }
"""


@pytest.mark.filterwarnings("error::UserWarning")
def test_inlining_is_answered_one_change_at_a_time_and_a_fork_earns_the_same(tmp_path, toolchain):
    (tmp_path / "calls.c").write_text(CALLS)

    def finish(env):
        steps = [env.step(TRY)]
        while not steps[-1][2]:
            steps.append(env.step(TRY))
        return steps

    with gymnasium.make("passopt/Inlining-v0", corpus=tmp_path / "calls.c").unwrapped as env:
        check_env(env, skip_close_check=True)  # that check would start a second server
        env.reset(seed=0)
        with pytest.raises(PassoptError, match="no action 3"):
            env.step(3)
        steps = finish(env)
        rewards = [reward for *_, info in steps for reward in info["rewards"]]
        assert len(rewards) == len(steps) > sum(bool(info["rewards"]) for *_, info in steps) > 1
        assert sum(step[1] for step in steps) == pytest.approx(sum(rewards)) and steps[-1][4]["tries"] > 0
        assert all(step[0] in env.observation_space for step in steps)
        env.reset(seed=0)
        for _ in steps[:-1]:
            env.step(TRY)
        with env.fork() as twin:
            assert data_equivalence(finish(twin), steps[-1:]) and data_equivalence(finish(env), steps[-1:])
