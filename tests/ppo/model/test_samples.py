import numpy as np
import pytest

from ppo.model.samples import (
    explained_variance,
    generalised_advantages,
    learning_rewards,
    most_informative,
    standardised,
)


def floats(*numbers):
    return np.array(numbers, np.float32)


def test_an_episode_that_was_cut_short_takes_the_value_of_its_last_state():
    # Errors: 1 + 0.5 * 2 - 1 = 1, and 2 + 0.5 * 4 - 2 = 2. The first advantage is 1 + 0.5 * 0.5 * 2.
    assert generalised_advantages(floats(1, 2), floats(1, 2, 4), False, 0.5, 0.5).tolist() == [1.5, 2]


def test_an_episode_that_ended_is_worth_nothing_more():
    assert generalised_advantages(floats(1, 2), floats(1, 2, 4), True, 0.5, 0.5).tolist() == [1, 0]


def test_rewards_within_the_limit_are_the_gain_in_percent():
    assert learning_rewards(floats(-0.02, 0, 0.05), 0.1) == pytest.approx([-2, 0, 5])


def test_a_great_loss_and_its_undoing_earn_nothing():
    assert learning_rewards(floats(-0.5, 0.25, 0.125, 0.125), 0.1) == pytest.approx([-10, 0, 0, 10])


def test_the_samples_dropped_are_those_with_advantages_nearest_zero():
    assert most_informative(floats(-3, 0.1, 2, -0.2), 0.5).tolist() == [0, 2]
    assert most_informative(floats(0.1), 0.99).tolist() == [0]


def test_a_batch_with_no_spread_divides_by_no_zero():
    assert standardised(floats(1, 3)) == pytest.approx([-1, 1], abs=1e-5)
    assert standardised(floats(2, 2)).tolist() == [0, 0]
    assert explained_variance(floats(1, 2), floats(0, 0)) == 0


def test_explained_variance_is_the_share_of_the_returns_spread_that_the_critic_foresaw():
    assert explained_variance(floats(1, 3), floats(0, 4)) == 0.75
