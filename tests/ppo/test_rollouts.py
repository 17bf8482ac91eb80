import threading
from dataclasses import replace

import numpy as np
import pytest

from passopt.actions import STOP
from passopt.errors import ServerError
from ppo.config import Config
from ppo.rollouts import Rollouts, play


@pytest.fixture
def policy(preferring):
    return preferring({})


def test_a_trajectory_holds_the_masks_and_probabilities_that_its_actions_were_drawn_with(training_client, preferring):
    policy = preferring({"stop": 50, "append:dse": 1})
    episode = play(training_client, policy, 4, np.random.default_rng(0))
    steps = np.arange(4)
    assert episode.masks[steps, episode.actions].all() and not episode.masks[:, STOP].any()
    again = policy.log_probabilities(episode.observations[:-1], episode.masks)[steps, episode.actions]
    assert episode.log_probabilities == pytest.approx(again)
    assert not episode.terminated


def test_the_policy_sees_its_history_and_as_in_a_search_no_end(training_client, policy):
    observations = play(training_client, policy, 4, np.random.default_rng(0)).observations
    assert (np.diff(observations[:, policy.features.index("steps")]) > 0).all()
    assert (observations[:, policy.features.index("steps_left")] == 1).all()


def test_many_workers_make_exactly_the_steps_that_are_left_even_if_episodes_end_early(training_client, policy):
    episodes = []
    with Rollouts([training_client], policy, Config(steps=80, episode_length=12, batch_size=1), 4, 7) as rollouts:
        while sum(episode.steps for episode in episodes) < 73:
            episodes.append(rollouts.take())
    assert sum(episode.steps for episode in episodes) == 73
    assert any(episode.terminated and episode.steps < 12 for episode in episodes)


def test_a_dead_thread_stops_the_run_with_its_error_and_the_others_end(training_client, policy):
    config = Config(episode_length=2, batch_size=1)
    with pytest.raises(ValueError, match="broadcast"), Rollouts([training_client], policy, config, 3, 0) as rollouts:
        rollouts.take()
        rollouts.policy = replace(policy, mean=policy.mean[:2])
        for _ in range(20):
            rollouts.take()
    for thread in threading.enumerate():
        if thread.name.startswith("rollout"):
            thread.join(60)
            assert not thread.is_alive()


def test_a_lost_connection_stops_the_run(training_client, policy):
    with pytest.raises(ServerError), Rollouts([training_client], policy, Config(batch_size=1), 2, 0) as rollouts:
        training_client.close()
        for _ in range(20):
            rollouts.take()
