import math

import numpy as np
import pytest

from ppo.model import losses
from ppo.model.backend import tf


def test_the_surrogate_stops_paying_past_the_clip_but_never_stops_charging():
    ratios, advantages = tf.constant([1.5, 0.5, 1.5, 1.1]), tf.constant([1.0, -1.0, -1.0, 2.0])
    assert float(losses.clipped_surrogate_loss(ratios, advantages, 0.2)) == pytest.approx(-(1.2 - 0.8 - 1.5 + 2.2) / 4)
    assert float(losses.clip_fraction(ratios, 0.2)) == 0.75


def test_a_masked_action_has_no_probability_no_entropy_and_no_gradient():
    logits = tf.Variable([[0.0, math.log(3), 50.0]])
    with tf.GradientTape() as tape:
        log_probabilities = losses.masked_log_softmax(logits, [[True, True, False]])
        entropy = losses.entropy(log_probabilities)
    assert np.exp(log_probabilities[0]) == pytest.approx([0.25, 0.75, 0])
    assert float(entropy) == pytest.approx(0.25 * math.log(4) + 0.75 * math.log(4 / 3))
    slope = 0.25 * 0.75 * math.log(3)
    assert tape.gradient(entropy, logits).numpy()[0] == pytest.approx([slope, -slope, 0], abs=1e-6)


def test_value_loss_and_kl_match_their_formulas():
    assert float(losses.value_loss(tf.constant([1.0, 2.0]), tf.constant([2.0, 5.0]))) == 2.5
    assert float(losses.approximate_kl(tf.math.log([2.0, 0.5]))) == pytest.approx(0.25)
