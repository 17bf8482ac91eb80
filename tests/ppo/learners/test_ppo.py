"""On a toy task: one step, in which the action that pays is the one that the observation points at."""

from dataclasses import replace

import numpy as np
import pytest

from passopt.errors import PassoptError
from passopt.policy.actions import ActionSet
from ppo.checkpoint import Checkpoint, RunProgress, load_checkpoint
from ppo.config import Config
from ppo.learners.ppo import PpoLearner
from ppo.model.initialisation import fresh_policy, normalised_for
from ppo.rollout.actor import Trajectory

ACTIONS = ActionSet(["stop", "start:", "append:adce", "append:dse"])


def toy_policy():
    return fresh_policy(ACTIONS, (16,), seed=0)


def cue(policy, action):
    return np.eye(len(policy.features), dtype=np.float32)[action] * 3 + 1


def toy_batch(policy, rng, size=64):
    batch = []
    for right in rng.integers(1, 4, size):
        mask = np.array([rng.random() < 0.5, True, True, True])
        log_probabilities = policy.log_probabilities(cue(policy, right), mask)
        action = np.argmax(log_probabilities + rng.gumbel(size=4), keepdims=True).astype(np.int32)
        rewards = np.array([0.01 * (action[0] == right)], np.float32)
        observations = np.stack([cue(policy, right)] * 2)
        batch.append(Trajectory(observations, mask[None], action, log_probabilities[action], rewards, True))
    return batch


def largest_move(before, after):
    return max(
        np.abs(new - old).max() for a, b in zip(before, after, strict=True) for old, new in zip(a, b, strict=True)
    )


@pytest.fixture(scope="module")
def trained():
    config, rng = Config(actor_learning_rate=0.01, critic_learning_rate=0.01, drop_share=0.25), np.random.default_rng(0)
    policy = toy_policy()
    batch = toy_batch(policy, rng)  # before the normalisation is known, as in a real run
    policy = normalised_for(policy, np.concatenate([episode.observations for episode in batch]))
    updater, updates = PpoLearner(policy, config, {}), []
    for number in range(25):
        updates.append(updater.update(batch, number, 1.0))
        batch = toy_batch(updates[-1].policy, rng)
    return config, updater, updates


def test_it_learns_a_task_whose_right_action_depends_on_the_state(trained):
    policy = trained[2][-1].policy
    for right in (1, 2, 3):
        assert np.exp(policy.log_probabilities(cue(policy, right), np.ones(4, bool))[right]) > 0.9
        assert policy.value(cue(policy, right)) == pytest.approx(1, abs=0.25)


def test_the_ratio_is_one_on_the_first_minibatch_of_fresh_data_and_then_moves(trained):
    scalars = [update.scalars for update in trained[2]]
    assert [each["ppo/first_ratio"] for each in scalars] == pytest.approx([1] * 25, abs=1e-5)
    assert scalars[0]["ppo/kl"] > 1e-4


def test_a_restored_updater_takes_the_same_step_as_one_that_never_stopped(trained, tmp_path):
    config, updater, updates = trained
    Checkpoint(config, updates[-1].policy, None, RunProgress(), updater.state()).save(tmp_path / "checkpoint.npz")
    stored = load_checkpoint(tmp_path / "checkpoint.npz")
    batch = toy_batch(stored.policy, np.random.default_rng(1))
    expected = updater.update(batch, 25, 0.5).policy
    restored = PpoLearner(stored.policy, stored.config, stored.learner).update(batch, 25, 0.5).policy
    assert largest_move(stored.policy.actor, expected.actor) > 0
    assert largest_move([*expected.actor, *expected.critic], [*restored.actor, *restored.critic]) == 0


def test_the_decayed_rates_reach_the_optimisers_even_after_tracing():
    # While the gradient stays the same, Adam moves a weight by the learning rate.
    config, policy = Config(epochs=1, actor_learning_rate=1e-4, critic_learning_rate=3e-4), toy_policy()
    updater, batch = PpoLearner(policy, config, {}), toy_batch(policy, np.random.default_rng(0))
    for number, decay in enumerate((1, 0.25)):
        before, policy = policy, updater.update(batch, number, decay).policy
        assert largest_move(before.actor[-1:], policy.actor[-1:]) == pytest.approx(1e-4 * decay, rel=0.05)
        assert largest_move(before.critic[-1:], policy.critic[-1:]) == pytest.approx(3e-4 * decay, rel=0.05)


def test_only_the_critic_learns_while_it_warms_up():
    policy = toy_policy()
    updater, batch = PpoLearner(policy, Config(critic_warmup=1), {}), toy_batch(policy, np.random.default_rng(0))
    warmed = updater.update(batch, 0, 1.0).policy
    assert largest_move(policy.actor, warmed.actor) == 0 < largest_move(policy.critic, warmed.critic)
    assert largest_move(policy.actor, updater.update(batch, 1, 1.0).policy.actor) > 0


def test_an_update_ends_early_past_the_kl_limit_and_a_diverged_one_is_never_published():
    policy = toy_policy()
    updater = PpoLearner(policy, Config(epochs=50, actor_learning_rate=0.1), {})
    batch = toy_batch(policy, np.random.default_rng(0))
    assert updater.update(batch, 0, 1.0).scalars["ppo/gradient_steps"] < 10
    with pytest.raises(PassoptError, match="diverged"):
        updater.update([replace(episode, rewards=episode.rewards * np.nan) for episode in batch], 1, 1.0)
