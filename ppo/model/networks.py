"""The networks in TensorFlow, with their optimiser. They load from, and export to, a policy's NumPy layers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from passopt.policy.network import Floats, Layers, Policy
from ppo.model import losses
from ppo.model.backend import tf
from ppo.model.samples import Samples

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-5


def flat(layers: Layers) -> list[Floats]:
    return [array for layer in layers for array in layer]


def dense(weights: Sequence[tf.Tensor], inputs: tf.Tensor) -> tf.Tensor:
    """`weights` are kernels and biases in turn, with ReLU between the layers."""
    *hidden, (last_kernel, last_bias) = zip(weights[::2], weights[1::2], strict=True)
    for kernel, bias in hidden:
        inputs = tf.nn.relu(tf.matmul(inputs, kernel) + bias)
    return tf.matmul(inputs, last_kernel) + last_bias


class Network:
    """Dense layers with ReLU between them, trained by Adam. `state` may hold an earlier `optimiser_state()`."""

    def __init__(self, name: str, layers: Layers, state: Mapping[str, Floats]) -> None:
        self.name = name
        self.weights = [tf.Variable(array) for array in flat(layers)]
        self.learning_rate = tf.Variable(0.0)  # a variable, so that a traced step sees it change
        self._slots: dict[str, tf.Variable] = {}

        def slot(label: str, shape: tuple[int, ...]) -> tf.Variable:
            key = f"{name}_{label}"
            self._slots[key] = tf.Variable(state.get(key, np.zeros(shape, np.float32)))
            return self._slots[key]

        self._steps = slot("steps", ())
        self._moments = [
            (slot(f"{index}_mean", tuple(weight.shape)), slot(f"{index}_square", tuple(weight.shape)))
            for index, weight in enumerate(self.weights)
        ]

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        return dense(self.weights, inputs)

    def apply_gradients(self, gradients: list[tf.Tensor], gradient_limit: float) -> dict[str, tf.Tensor]:
        """One step of Adam. Returns each layer's gradient norm before clipping, by its TensorBoard tag."""
        clipped, _ = tf.clip_by_global_norm(gradients, gradient_limit)
        steps = self._steps.assign_add(1.0)
        for weight, (mean, square), gradient in zip(self.weights, self._moments, clipped, strict=True):
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle,
                m=mean.handle,
                v=square.handle,
                beta1_power=_BETA_1**steps,
                beta2_power=_BETA_2**steps,
                lr=self.learning_rate,
                beta1=_BETA_1,
                beta2=_BETA_2,
                epsilon=_EPSILON,
                grad=gradient,
            )
        return {
            f"gradient_norm/{self.name}_{index // 2}": tf.linalg.global_norm(gradients[index : index + 2])
            for index in range(0, len(gradients), 2)
        }

    def layers(self) -> Layers:
        """A copy, which later steps leave alone."""
        arrays = [weight.numpy() for weight in self.weights]
        return list(zip(arrays[::2], arrays[1::2], strict=True))

    def optimiser_state(self) -> dict[str, Floats]:
        return {key: np.asarray(variable.numpy()) for key, variable in self._slots.items()}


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
