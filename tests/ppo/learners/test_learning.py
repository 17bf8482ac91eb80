"""Every learner and option on toy tasks, through its own actor, and then on a real server."""

from dataclasses import replace

import numpy as np
import pytest

from env_service.client import FunctionState, ResetResult, StepResult
from passopt.policy.actions import ActionSet
from passopt.policy.episode import observation_names
from passopt.policy.network import load_policy
from ppo.checkpoint import Checkpoint, Logdir, RunProgress, load_checkpoint
from ppo.config import new_config
from ppo.evaluation import Evaluation
from ppo.learners.q_values import q_values
from ppo.learners.registry import LEARNERS
from ppo.model.initialisation import fresh_policy, with_options
from ppo.runs import train
from ppo.servers.pool import ServerPool
from ppo.servers.sources import Servers

ACTIONS = ActionSet(["stop", "start:", "append:adce", "append:dse"])
CUES = 3 * np.eye(len(observation_names(ACTIONS)), dtype=np.float32)
VARIANTS = {
    **{name: {"algorithm": name} for name in LEARNERS},
    "lstm": {"lstm_units": 8},
    "repeats": {"repeats": 3},
    "curiosity": {"curiosity": 0.05},
}
TOY = {"episode_length": 2, "actor_learning_rate": 0.01, "critic_learning_rate": 0.01, "evaluation_functions": 24}
TOY |= {"steps": 800, "batch_size": 32, "environments": 16, "replay_ratio": 4, "target_period": 2, "gamma": 0.5}


class Cues:
    """A task with a client's methods. Each step pays 1% for the action that the observation points at.

    With `once`, only the first observation points, and the same action pays at every step.
    """

    def __init__(self, once=False):
        self._once, self._episodes = once, {}

    def reset(self, seed, *_, **__):
        rng = np.random.default_rng(seed)
        right = rng.integers(1, 4)
        self._episodes[seed] = rng, right, 100
        return ResetResult(seed, str(seed), "", self._states(right, 100, 0.0))

    def step(self, episode_id, action):
        rng, right, cost = self._episodes[episode_id]
        paid, right = int(action == right), right if self._once else rng.integers(1, 4)
        self._episodes[episode_id] = rng, right, cost - paid
        return StepResult(self._states(0 if self._once else right, cost - paid, paid / 100), False, False)

    def close_episode(self, episode_id):
        del self._episodes[episode_id]

    def _states(self, cue, cost, reward):
        return (FunctionState("f", CUES[cue], np.ones(4, bool), 100, cost, reward, "", False, None),)


def played(actor, task, rng, steps=32):
    rollouts = [actor.play(task, actor.span, rng, worker) for worker in range(steps // actor.span)]
    return [episode for rollout in rollouts for episode in rollout.trajectories]


def trained(settings, task):
    shorter = {"steps": 256} if settings.get("algorithm") == "a3c" else {}  # it takes a gradient for each episode
    config, rng = new_config(TOY | settings | shorter), np.random.default_rng(0)
    policy = with_options(fresh_policy(ACTIONS, (16,), 0), config.lstm_units, config.repeats, 0)
    updater = LEARNERS[config.algorithm](policy, config, {})
    for number in range(config.steps // 32):
        update = updater.update(played(updater.actor(32 * number, 4), task, rng), number, 1.0)
        assert update.scalars.get("ppo/first_ratio", 1) == pytest.approx(1, abs=1e-4)
    return config, updater, update.policy


def gain(policy, config, task):
    return Evaluation(ServerPool.of([task]), config, 1).gain(policy)


@pytest.fixture(scope="module", params=VARIANTS)
def learnt(request):
    """An LSTM or a repetition head gets the task that cannot be done without one."""
    settings = VARIANTS[request.param]
    task = Cues(once="lstm_units" in settings or "repeats" in settings)
    return task, *trained(settings, task)


def test_it_learns_a_task_whose_right_action_depends_on_the_state(learnt):
    task, config, _, policy = learnt
    assert gain(policy, config, task) == pytest.approx(0.02)
    assert gain(None, config, task) < 0.012
    if config.lstm_units or config.repeats > 1:
        assert gain(replace(policy, lstm=(), repeater=()), config, task) < 0.017
    if config.algorithm in ("dqn", "apex"):  # 1 + 0.5 + 0.25 + ... if this step is right, and 1 less if not
        assert q_values(policy, CUES[2], np.arange(4) > 0) == pytest.approx([-np.inf, 1, 2, 1], abs=0.35)


def test_a_restored_learner_has_the_state_and_the_actor_of_one_that_never_stopped(learnt, tmp_path):
    task, config, updater, policy = learnt
    Checkpoint(config, policy, None, RunProgress(), updater.state()).save(tmp_path / "checkpoint.npz")
    stored = load_checkpoint(tmp_path / "checkpoint.npz")
    restored = LEARNERS[stored.config.algorithm](stored.policy, stored.config, stored.learner)
    assert restored.state()["actor_steps"] >= 20
    np.testing.assert_equal(restored.state(), updater.state())
    first, second = (played(each.actor(100, 4), task, np.random.default_rng(1)) for each in (updater, restored))
    np.testing.assert_equal(*([(each.log_probabilities, each.bonuses) for each in batch] for batch in (first, second)))


def test_workers_compute_what_their_learner_leaves_to_them_and_no_bonus_is_in_a_gain(learnt):
    task, config, updater, _ = learnt
    actor = updater.actor(config.steps, 4)
    rollout = actor.play(task, actor.span, np.random.default_rng(0))
    episode = rollout.trajectories[0]
    assert (len(rollout.outcomes), actor.synchronous) == ((16, True) if config.algorithm == "a2c" else (1, False))
    assert (episode.gradients is not None) == (config.algorithm == "a3c")
    assert (episode.priorities is not None) == (config.algorithm == "apex")
    assert np.all(episode.bonuses > 0) == (config.curiosity > 0)
    assert rollout.outcomes[0].gain == pytest.approx(episode.rewards.sum())
    assert rollout.outcomes[0].gain in (0, 0.01, 0.02)


def test_a3c_with_every_option_applies_the_workers_gradient_and_not_one_of_its_own():
    config = new_config(TOY | {"algorithm": "a3c", "lstm_units": 8, "repeats": 2, "curiosity": 0.05})
    policy = with_options(fresh_policy(ACTIONS, (16,), 0), 8, 2, 0)
    updater = LEARNERS["a3c"](policy, config, {})
    (episode,) = played(updater.actor(0, 1), Cues(), np.random.default_rng(0), 2)
    downhill = episode.gradients._replace(critic=[np.ones_like(each) for each in episode.gradients.critic])
    moved = updater.update([replace(episode, gradients=downhill)], 0, 1.0).policy
    assert moved.critic[0][0] - policy.critic[0][0] == pytest.approx(-0.01, rel=0.05)


@pytest.mark.parametrize("name", VARIANTS)
def test_it_trains_on_the_real_environment_and_resumes(name, training_server, tmp_path):
    small = {"first_layer": 8, "second_layer": 0, "episode_length": 2, "batch_size": 4, "evaluation_functions": 1}
    logdir, servers = Logdir(tmp_path), Servers([training_server])
    first = train(logdir, servers, VARIANTS[name] | small | {"steps": 12, "workers": 2})
    before = logdir.checkpoint()
    second = train(logdir, servers, {"steps": 16})
    after, policy = logdir.checkpoint(), load_policy(tmp_path / "policy")
    assert (first.steps, second.steps) == (12, 16) and second.updates > first.updates
    assert after.learner["actor_steps"] > before.learner["actor_steps"] > 0
    assert policy.training["method"] == second.algorithm == VARIANTS[name].get("algorithm", "ppo")
    assert (policy.lstm_units, policy.repeats) == (after.config.lstm_units, after.config.repeats)
