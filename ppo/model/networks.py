"""The networks in TensorFlow, with their optimiser. They load from, and export to, a policy's NumPy layers."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar, cast

from passopt.policy.network import Floats, Layers, Policy
from ppo.model import losses
from ppo.model.backend import keras, tf, traced
from ppo.model.samples import Samples

Weights = TypeVar("Weights", Layers, "ActorWeights")


class ActorWeights(NamedTuple):
    """The layers of a policy that the actor's optimiser trains, under the names that `Policy` gives them."""

    actor: Layers
    lstm: Layers
    repeater: Layers


def actor_weights(policy: Policy) -> ActorWeights:
    return ActorWeights(policy.actor, policy.lstm, policy.repeater)


def dense(layers: Layers, inputs: tf.Tensor) -> tf.Tensor:
    """Apply `layers` to `inputs`, with ReLU between one layer and the next."""
    *hidden, (last_kernel, last_bias) = layers
    for kernel, bias in hidden:
        inputs = tf.nn.relu(tf.matmul(inputs, kernel) + bias)
    return tf.matmul(inputs, last_kernel) + last_bias


class Network(Generic[Weights]):
    """Layers as TensorFlow variables, trained by Adam. `state` is empty, or holds an earlier `optimiser_state()`."""

    def __init__(
        self,
        name: str,
        layers: Weights,
        state: Mapping[str, Floats],
        learning_rate: float,
        gradient_limit: float,
        weight_decay: float = 0.0,
    ) -> None:
        self.name, self._gradient_limit = name, gradient_limit
        self.weights: Weights = tf.nest.map_structure(tf.Variable, layers)
        self.optimiser = keras.optimizers.Adam(learning_rate, epsilon=1e-5, weight_decay=weight_decay or None)
        self.optimiser.build(tf.nest.flatten(self.weights))
        self._stored = {f"{name}_steps": self.optimiser.iterations}  # by the names that checkpoints give them
        for ours, theirs in (("mean", "momentum"), ("square", "velocity")):
            moments = [variable for variable in self.optimiser.variables if variable.name.endswith(theirs)]
            self._stored |= {f"{name}_{index}_{ours}": moment for index, moment in enumerate(moments)}
        for key in self._stored.keys() & state.keys():
            self._stored[key].assign(state[key])
        # One graph reads all the variables in half the time that it takes to read them one by one.
        self._read_weights = traced(lambda: self.weights)
        self._read_state = traced(lambda: {key: tf.cast(each.value, tf.float32) for key, each in self._stored.items()})

    def apply_gradients(self, gradients: Any) -> dict[str, tf.Tensor]:
        """Take one step of Adam, and return each layer's gradient norm before clipping, by its TensorBoard tag."""
        flat = tf.nest.flatten(gradients)
        self.optimiser.apply(tf.clip_by_global_norm(flat, self._gradient_limit)[0], tf.nest.flatten(self.weights))
        layers = enumerate(zip(flat[::2], flat[1::2], strict=True))
        return {f"gradient_norm/{self.name}_{index}": tf.linalg.global_norm(layer) for index, layer in layers}

    def layers(self) -> Weights:
        """Return a NumPy copy of the weights, which later steps leave alone."""
        return cast(Weights, self._read_weights())

    def optimiser_state(self) -> dict[str, Floats]:
        return dict(self._read_state())


def lstm_outputs(kernel: tf.Tensor, bias: tf.Tensor, inputs: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
    """Run the LSTM over trajectories that lie end to end in `inputs`. Its memory is empty wherever the time is 0."""
    episodes = tf.cumsum(tf.cast(tf.equal(times, 0), tf.int32)) - 1
    places, units = tf.stack((times, episodes), axis=1), tf.shape(bias)[0] // 4
    longest, count = tf.reduce_max(times) + 1, episodes[-1] + 1
    empty, no_peephole = tf.zeros((count, units)), tf.zeros((units,))
    # Keras's LSTM layer gives the same numbers, but it is not one fused kernel, and updates take a quarter longer.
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
    """Return the log-probability of each sample's action with its number of repeats, and the mean entropy.

    This is the actor's forward pass, and must compute what `Policy.scores` does in NumPy.
    """
    hidden = tf.nn.relu(dense(weights.actor[:-1], samples.observations)) if weights.actor[:-1] else samples.observations
    if weights.lstm:
        hidden += dense(weights.lstm[1:], lstm_outputs(*weights.lstm[0], hidden, samples.times))
    of_actions = losses.masked_log_softmax(dense(weights.actor[-1:], hidden), samples.masks)
    chosen, entropy = tf.gather(of_actions, samples.actions, batch_dims=1), losses.entropy(of_actions)
    if weights.repeater:
        of_repeats = losses.repeat_log_softmax(dense(weights.repeater, hidden), samples.repeats)
        chosen += tf.gather(of_repeats, tf.maximum(samples.repeats - 1, 0), batch_dims=1)
        entropy += losses.entropy(of_repeats)
    return chosen, entropy


def critic_loss(critic: Layers, samples: Samples) -> tf.Tensor:
    return losses.value_loss(dense(critic, samples.observations)[:, 0], samples.returns, samples.weights)
