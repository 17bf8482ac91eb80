import threading
from dataclasses import replace

import pytest

from passopt.errors import ServerError
from ppo.config import Config
from ppo.rollout.actor import Actor
from ppo.rollout.workers import RolloutWorkers
from ppo.servers.pool import ServerPool


@pytest.fixture
def server_pool(training_client):
    return ServerPool.of([training_client])


@pytest.fixture
def actor(preferring):
    return Actor(preferring({}), Config(episode_length=12))


def test_many_workers_make_exactly_the_steps_that_are_left_even_if_episodes_end_early(server_pool, actor):
    episodes = []
    with RolloutWorkers(server_pool, actor, Config(steps=80, episode_length=12, batch_size=1), 4, 7) as rollouts:
        while sum(episode.steps for episode in episodes) < 73:
            episodes.append(rollouts.take())
    assert sum(episode.steps for episode in episodes) == 73
    assert any(episode.trajectories[0].terminated and episode.steps < 12 for episode in episodes)


def test_a_dead_thread_stops_the_run_with_its_error_and_the_others_end(server_pool, actor):
    config = Config(episode_length=2, batch_size=1)
    with pytest.raises(ValueError, match="broadcast"), RolloutWorkers(server_pool, actor, config, 3, 0) as rollouts:
        rollouts.take()
        rollouts.actor = replace(actor, policy=replace(actor.policy, mean=actor.policy.mean[:2]))
        for _ in range(20):
            rollouts.take()
    for thread in threading.enumerate():
        if thread.name.startswith("rollout"):
            thread.join(60)
            assert not thread.is_alive()


def test_a_lost_connection_stops_the_run(training_client, server_pool, actor):
    with pytest.raises(ServerError), RolloutWorkers(server_pool, actor, Config(batch_size=1), 2, 0) as rollouts:
        training_client.close()
        for _ in range(20):
            rollouts.take()
