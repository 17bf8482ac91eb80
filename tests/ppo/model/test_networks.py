"""Policies with an LSTM or a repetition head: NumPy beside TensorFlow, their files, and the search."""

import json
from dataclasses import replace

import numpy as np
import pytest

from passopt.errors import InputError
from passopt.policy.actions import ActionSet
from passopt.policy.network import load_policy, lstm_step, masked_log_softmax
from ppo.checkpoint import Logdir
from ppo.config import Config
from ppo.model.backend import tf
from ppo.model.initialisation import fresh_policy, with_options
from ppo.model.networks import actor_weights, log_probabilities_and_entropy
from ppo.model.samples import joined, minibatches, samples_of
from ppo.rollout.actor import Trajectory
from ppo.runs import new_run, resumed_run
from ppo.servers.sources import Servers

ACTIONS = ActionSet(["stop", "start:", "append:adce", "append:dse"])


@pytest.fixture
def policy():
    """Every number in it matters."""
    rng, fresh = np.random.default_rng(0), with_options(fresh_policy(ACTIONS, (6,), 0), 5, 3, 0)
    noisy = tf.nest.map_structure(lambda each: rng.normal(0, 0.4, each.shape).astype(np.float32), actor_weights(fresh))
    return replace(fresh, **noisy._asdict())


def acted(policy, steps):
    rng, memory, chosen = np.random.default_rng(steps), None, []
    seen, masks = rng.normal(size=(steps + 1, len(policy.features))).astype(np.float32), np.ones((steps, 4), bool)
    actions, repeats = rng.integers(4, size=steps, dtype=np.int32), rng.integers(1, 4, steps)
    for step in range(steps):
        logits, counts, memory = policy.scores(seen[step], memory)
        both = masked_log_softmax(logits, masks[step]), masked_log_softmax(counts, np.ones(3, bool))
        chosen.append(both[0][actions[step]] + both[1][repeats[step] - 1])
    zeros = np.zeros(steps, np.float32)
    episode = Trajectory(seen, masks, actions, np.array(chosen), zeros, False, repeats=repeats)
    return samples_of(episode, policy, zeros, zeros)


def test_the_numpy_lstm_is_keras_lstm(policy):
    (kernel, bias), _ = policy.lstm
    inputs, memory = np.random.default_rng(0).normal(size=(2, 4, 6)).astype(np.float32), np.zeros((2, 10), np.float32)
    cell = tf.keras.layers.LSTMCell(5)
    cell.build((2, 6))
    cell.set_weights([kernel[:6], kernel[6:], bias])
    states = np.split(memory, 2, axis=1)
    for step in range(4):
        (expected, states), (output, memory) = (
            cell(inputs[:, step], states),
            lstm_step(kernel, bias, inputs[:, step], memory),
        )
        assert output == pytest.approx(expected.numpy(), abs=1e-5)


def test_tensorflow_agrees_with_numpy_on_shuffled_trajectories_of_any_lengths(policy):
    samples, config = joined(acted(policy, steps) for steps in (3, 1, 5, 2)), Config(lstm_units=5, minibatch_size=5)
    parts = minibatches(samples, np.arange(1, 11), config, np.random.default_rng(0))
    assert len(parts) == 2 and sum(part.weights.sum() for part in parts) == 10
    for part in parts:
        chosen, _ = log_probabilities_and_entropy(actor_weights(policy), part)
        assert chosen.numpy() == pytest.approx(part.log_probabilities, abs=1e-4)


def test_only_a_policy_that_needs_it_has_the_newer_format(policy, tmp_path):
    for version, saved in ((1, replace(policy, lstm=(), repeater=())), (2, replace(policy, lstm=())), (2, policy)):
        saved.save(tmp_path)
        assert json.loads((tmp_path / "policy.json").read_text())["version"] == version
        np.testing.assert_equal(*(tf.nest.flatten(actor_weights(each)) for each in (load_policy(tmp_path), saved)))


@pytest.mark.parametrize("change", [{"lstm_units": 4}, {"lstm_units": -1}, {"repeats": 2}, {"repeats": 10**9}])
def test_a_spec_that_does_not_fit_its_lstm_or_head_is_refused(policy, tmp_path, change):
    policy.save(tmp_path)
    (tmp_path / "policy.json").write_text(json.dumps(json.loads((tmp_path / "policy.json").read_text()) | change))
    with pytest.raises(InputError, match="cannot use the policy"):
        load_policy(tmp_path)


def test_options_added_to_a_trained_policy_leave_its_scores_as_they_were():
    old, new = load_policy(), new_run("shipped", {"lstm_units": 4, "repeats": 2}, Servers(), False).policy
    assert (new.lstm_units, new.repeats) == (4, 2)
    assert new.scores(old.mean + 1).actions == pytest.approx(old.scores(old.mean + 1).actions, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "objective", "version"),
    [({}, "size", 1), ({}, "speed", 2), ({"algorithm": "a2c"}, "size", 2), ({"curiosity": 0.1}, "size", 2)],
)
def test_a_checkpoint_that_an_older_release_would_misread_has_the_newer_format(tmp_path, settings, objective, version):
    Logdir(tmp_path).save(new_run("none", settings | {"first_layer": 2}, Servers(objective=objective), False))
    with np.load(tmp_path / "checkpoint.npz") as archive:
        assert json.loads(archive["header"].tobytes())["version"] == version
    assert Logdir(tmp_path).checkpoint().policy.objective == load_policy(tmp_path).objective == objective


@pytest.mark.parametrize("change", [{"algorithm": "ppo"}, {"lstm_units": 4}, {"repeats": 2}, {"curiosity": 0.1}])
def test_a_run_keeps_its_learner_and_a_q_learner_takes_no_option(change):
    with pytest.raises(InputError, match=next(iter(change))):
        resumed_run(new_run("none", {"algorithm": "dqn", "first_layer": 2}, Servers(), False), change)
