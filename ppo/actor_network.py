"""The actor in TensorFlow, with its LSTM and repetition head. It computes what `Policy.scores` does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from passopt.policy.network import Layers, Policy
from ppo import losses
from ppo.backend import tf
from ppo.networks import dense, flat
from ppo.samples import Samples


class ActorWeights(NamedTuple):
    """Kernels and biases in turn: arrays, tensors or variables."""

    dense: Sequence[Any]
    lstm: Sequence[Any]
    repeater: Sequence[Any]


def actor_layers(policy: Policy) -> Layers:
    """All that the actor's optimiser trains."""
    return [*policy.actor, *policy.lstm, *policy.repeater]


def with_actor_layers(policy: Policy, layers: Layers) -> Policy:
    first, second = len(policy.actor), len(policy.actor) + len(policy.lstm)
    return replace(policy, actor=layers[:first], lstm=layers[first:second], repeater=layers[second:])


def actor_weights(policy: Policy) -> ActorWeights:
    return ActorWeights(flat(policy.actor), flat(policy.lstm), flat(policy.repeater))


def lstm_outputs(kernel: tf.Tensor, bias: tf.Tensor, inputs: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
    """`inputs` are whole trajectories, one after another. Each starts from an empty memory where its time is 0."""
    episodes = tf.cumsum(tf.cast(tf.equal(times, 0), tf.int32)) - 1
    places, units = tf.stack((times, episodes), axis=1), tf.shape(bias)[0] // 4
    longest, count = tf.reduce_max(times) + 1, episodes[-1] + 1
    empty, no_peephole = tf.zeros((count, units)), tf.zeros((units,))
    steps = tf.raw_ops.BlockLSTMV2(
        seq_len_max=tf.cast(longest, tf.int64),
        x=tf.scatter_nd(places, inputs, (longest, count, tf.shape(inputs)[1])),
        cs_prev=empty,
        h_prev=empty,
        w=kernel,
        wci=no_peephole,
        wcf=no_peephole,
        wco=no_peephole,
        b=bias,
    )
    return tf.gather_nd(steps.h, places)


def log_probabilities_and_entropy(weights: ActorWeights, samples: Samples) -> tuple[tf.Tensor, tf.Tensor]:
    """Of each sample's action together with its number of repeats; and the mean entropy of those choices."""
    hidden = tf.nn.relu(dense(weights.dense[:-2], samples.observations)) if weights.dense[:-2] else samples.observations
    if weights.lstm:
        hidden += dense(weights.lstm[2:], lstm_outputs(weights.lstm[0], weights.lstm[1], hidden, samples.times))
    of_actions = losses.masked_log_softmax(dense(weights.dense[-2:], hidden), samples.masks)
    chosen, entropy = tf.gather(of_actions, samples.actions, batch_dims=1), losses.entropy(of_actions)
    if weights.repeater:
        of_repeats = losses.repeat_log_softmax(dense(weights.repeater, hidden), samples.repeats)
        chosen += tf.gather(of_repeats, tf.maximum(samples.repeats - 1, 0), batch_dims=1)
        entropy += losses.entropy(of_repeats)
    return chosen, entropy
