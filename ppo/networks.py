"""A network in TensorFlow with its optimiser. It loads from, and exports to, a policy's NumPy layers."""

from collections.abc import Mapping, Sequence

import numpy as np

from passopt.policy.network import Floats, Layers
from ppo.backend import tf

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

    def descend(self, gradients: list[tf.Tensor], gradient_limit: float) -> dict[str, tf.Tensor]:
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
