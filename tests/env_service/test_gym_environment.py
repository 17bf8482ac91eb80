import gc
import pickle

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import check_env

from env_service.gym_environment import ENVIRONMENT_ID
from env_service.limits import ServerLimits


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_passes_gymnasiums_checks(address):
    with gymnasium.make(ENVIRONMENT_ID, address=address, render_mode=None) as env:
        check_env(env.unwrapped)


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
