"""Each learner's mathematics, against numbers worked out on paper."""

import math

import numpy as np
import pytest

from passopt.policy.actions import ActionSet
from ppo.checkpoint import Checkpoint, RunProgress
from ppo.config import Config
from ppo.learners.dqn import Replay, epsilon_ladder, importance_weights, replay_probabilities, scheduled_epsilon
from ppo.learners.q_values import GreedyActor, PrioritisingActor, double_q_targets, q_values, transitions_of
from ppo.model import losses
from ppo.model.backend import tf
from ppo.model.initialisation import fresh_policy
from ppo.model.samples import generalised_advantages, n_step_returns
from ppo.rollout.actor import Trajectory
from ppo.rollout.novelty import Novelty, episodic_bonus, lifelong_factors, squared_distances


def floats(*numbers):
    return np.array(numbers, np.float32)


@pytest.fixture
def q_policy():
    """In every state the best action is worth 2, and the three fall short by 0, 1 and 3."""
    policy = fresh_policy(ActionSet(["stop", "start:", "append:adce"]), (2,), 0)
    policy.actor[-1][1][:], policy.critic[-1][1][:] = (24, 16, 0), 2
    return policy


def two_steps(policy, terminated=False):
    seen, masks = np.zeros((3, len(policy.features)), np.float32), np.ones((2, 3), bool)
    last_mask = np.array([False, True, True])
    return Trajectory(seen, masks, np.array([0, 2]), floats(0, 0), floats(0.01, 0.04), terminated, last_mask)


def test_n_step_returns_stop_at_the_episodes_end_and_bootstrap_only_if_it_was_cut_short():
    rewards, values = floats(1, 2, 4), floats(9, 9, 8, 16)
    # 1 + 2/2 + 8/4;  2 + 4/2 + 16/4;  4 + 16/2
    assert n_step_returns(rewards, values, False, 0.5, 2).tolist() == [4, 8, 12]
    assert n_step_returns(rewards, values, True, 0.5, 2).tolist() == [4, 4, 4]


def test_a2cs_rate_falls_in_a_straight_line_over_the_whole_run():
    config = Config(algorithm="a2c", steps=400, actor_learning_rate=0.1)
    rates = [Checkpoint(config, None, None, RunProgress(steps=steps), {}).learning_rate for steps in (0, 100, 400, 500)]
    assert rates == pytest.approx([0.1, 0.075, 0, 0])


def test_the_policy_gradient_and_weighted_value_losses_match_their_formulas():
    assert float(losses.policy_gradient_loss(floats(-1, -2), floats(3, -1))) == 0.5
    assert float(losses.value_loss(floats(1, 2), floats(2, 5), floats(1, 1 / 9))) == pytest.approx(0.5)


def test_v_trace_shrinks_what_the_policy_now_likes_less_and_truncates_what_it_likes_more():
    # Errors: 1 + 2/2 - 1 = 1 and, as the episode ended, 4 + 0 - 2 = 2. Ratios: 0.5 and 1.
    # v1 = 2 + 2 = 4.  v0 = 1 + 0.5 * 1 + 0.5 * 0.5 * (4 - 2) = 2.  A0 = 0.5 * (1 + 4/2 - 1) = 1.
    assert generalised_advantages(floats(1, 4), floats(1, 2, 99), True, 0.5, 1, floats(0.5, 3)).tolist() == [1, 2]


def test_v_trace_without_lag_is_the_discounted_return_less_the_value():
    assert generalised_advantages(floats(1, 2), floats(1, 2, 4), False, 0.5, 1, floats(1, 1)).tolist() == [2, 2]


def test_the_online_network_picks_the_later_action_and_the_target_values_it():
    online, target = floats((1, 2, -np.inf), (5, 0, 0)), floats((9, 4, -np.inf), (7, 7, 7))
    assert double_q_targets(floats(1, 1), floats(0.5, 0), online, target).tolist() == [3, 1]


def test_q_values_count_from_the_best_legal_action_in_numpy_and_in_tensorflow(q_policy):
    seen, masks = two_steps(q_policy).observations[:2], np.array([[True, True, True], [False, True, True]])
    assert q_values(q_policy, seen, masks).tolist() == [[2, 1, -1], [-np.inf, 2, 0]]
    assert losses.duelling_values(floats(2, 2), floats((3, 2, 0), (3, 2, 0)), masks, [2, 2]).numpy().tolist() == [-1, 0]


def test_the_huber_loss_is_square_near_zero_and_straight_beyond():
    assert float(losses.huber_loss(tf.constant([0.5, -3.0]), floats(1, 0.5))) == (0.125 + 1.25) / 2


def test_an_apex_actor_gives_each_step_its_n_step_error(q_policy):
    actor = PrioritisingActor(q_policy, Config(gamma=0.5, return_steps=2))
    # 1 + 4/2 + 2/4 against 2;  4 + 2/2 against -1
    assert actor.prepared(two_steps(q_policy)).priorities == pytest.approx([1.5, 6])
    assert transitions_of(two_steps(q_policy), actor.config).later_masks.tolist() == [[False, True, True]] * 2


def test_epsilon_falls_and_levels_for_dqn_and_is_a_ladder_for_apex():
    config = Config(steps=1000, first_epsilon=1, last_epsilon=0.2, exploration_share=0.4)
    assert [scheduled_epsilon(steps, config) for steps in (0, 100, 400, 900)] == pytest.approx([1, 0.8, 0.2, 0.2])
    assert epsilon_ladder(0.4, 0.4**8, 8) == pytest.approx([0.4**power for power in range(1, 9)])
    assert epsilon_ladder(1, 0.25, 1) == (0.5,)


def test_each_worker_explores_at_its_own_rate_and_never_takes_a_masked_action(q_policy):
    actor, rng = GreedyActor(q_policy, Config(), epsilons=(0.0, 1.0)), np.random.default_rng(0)
    picks = [{actor.pick(floats(-np.inf, -9, -1), rng, worker) for _ in range(30)} for worker in range(3)]
    assert picks == [{2}, {1, 2}, {2}]


def test_priorities_become_probabilities_and_weights_undo_them():
    probabilities = replay_probabilities(floats(1, 16), 0.5)
    assert probabilities == pytest.approx([0.2, 0.8])
    assert importance_weights(probabilities, 0.5) == pytest.approx([1, 0.5])


def test_the_replay_forgets_its_oldest_steps_and_draws_by_the_latest_errors(q_policy):
    replay, steps = Replay(3, 1, 1), transitions_of(two_steps(q_policy), Config())
    replay.add(steps._replace(actions=np.array([0, 1])), floats(2.99, 2.99))
    replay.add(steps._replace(actions=np.array([2, 3])))  # at the highest priority
    replay.reprioritise(np.array([1]), floats(-5.99))
    _, drawn, weights = replay.draw(4000, np.random.default_rng(0))
    assert np.bincount(drawn.actions) / 4000 == pytest.approx([0, 0.5, 0.25, 0.25], abs=0.03)
    assert weights == pytest.approx(np.where(drawn.actions == 1, 0.5, 1))


def test_a_step_that_only_repeats_has_no_choice_of_repeats():
    probabilities = np.exp(losses.repeat_log_softmax(floats((0, math.log(3)), (0, 9)), np.array([2, 0])))
    assert probabilities == pytest.approx(floats((0.25, 0.75), (1, 0)))


def test_the_episodic_bonus_is_one_over_the_root_of_the_visits():
    assert [each.tolist() for each in squared_distances(floats((0, 0), (3, 4), (0, 1)))] == [[25], [1, 18]]
    assert episodic_bonus(floats(0, 0, 0, 0), 1) == pytest.approx(0.001**0.5 / 2.001)
    # 2.014 / 2 - 0.008 = 0.999, so the kernel is 0.001 / 1.
    assert episodic_bonus(floats(2.014), 2) == pytest.approx(1 / (1 + 0.001**0.5), rel=1e-4)


def test_the_lifelong_factor_is_between_one_and_five_and_multiplies_the_episodic_bonus():
    assert lifelong_factors(floats(0, 3, 99), 2, 0.5).tolist() == [1, 3, 5]
    same, nothing = [(floats((1,)), floats(0))], [(floats((0,)), floats(0))]
    novelty = Novelty(same, same, nothing, usual_distance=4, error_mean=2, error_deviation=1)  # the error at 2 is 4
    assert novelty.bonuses(floats((0,), (2,))) == pytest.approx([3 * episodic_bonus(floats(4), 4)])
