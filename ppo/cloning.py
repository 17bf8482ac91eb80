"""A first policy, cloned from what a long search measured.

The actor learns the logarithm of each action's expected gain, by Poisson regression on the actions that were measured.
That uses every try, where imitating only the winner would throw most of them away.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from passopt.mining.examples import Examples
from passopt.policy.actions import ActionSet
from passopt.policy.network import Floats, Layers, Policy, forward
from ppo.model.backend import tf, traced
from ppo.model.initialisation import fresh_layers, fresh_policy, normalised_for
from ppo.model.networks import Network, dense

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_HIDDEN = (256, 128)
_SHARPNESS = 3.0  # so that sampling from the logits mostly takes one of the best few actions
_BATCH = 128
_EPOCHS = 60
_FIRST_RATE = 1e-3
_PATIENCE = 6
_INPUT_DROPOUT = 0.2
_WEIGHT_DECAY = 1e-4
_CHECK_EVERY = 8  # one group in so many decides when to stop
_TRIES_AHEAD = 3  # the critic starts as the expected gain of the best few actions


def _poisson(log_means: tf.Tensor, gains: tf.Tensor) -> tf.Tensor:
    measured = tf.math.is_finite(gains)
    terms = tf.exp(tf.minimum(log_means, 8.0)) - tf.where(measured, gains, 0.0) * log_means
    return tf.reduce_mean(tf.reduce_sum(tf.where(measured, terms, 0.0), axis=1))


def _relative_error(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Weigh errors by the size of the target: tries are shared by the ratio of values, so small ones matter too."""
    return tf.reduce_mean(tf.square(values - targets) / (targets + 0.1))


def _fit(examples: Examples, hidden: tuple[int, ...], bias: Floats, loss: Loss, dropout: float, seed: int) -> Layers:
    rng = np.random.default_rng(seed)
    inputs, gains = examples.inputs, examples.gains
    *layers, (kernel, _) = fresh_layers((inputs.shape[1], *hidden, gains.shape[1]), rng)
    network: Network[Layers] = Network(
        "clone", [*layers, (kernel, bias.astype(np.float32))], {}, _FIRST_RATE, gradient_limit=10.0
    )
    checked = examples.groups % _CHECK_EVERY == 1

    @traced
    def step(batch: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            error = loss(dense(network.weights, batch), targets)
        network.apply_gradients(tape.gradient(error, network.weights))
        for variable in tf.nest.flatten(network.weights)[::2]:
            variable.assign(variable * (1 - _WEIGHT_DECAY))
        return error

    best, best_error, waited = network.layers(), np.inf, 0
    for _ in range(_EPOCHS):
        rows = rng.permutation(np.flatnonzero(~checked))
        for batch in np.array_split(rows, len(rows) // _BATCH + 1):
            kept = (rng.random((len(batch), inputs.shape[1]), np.float32) >= dropout) / np.float32(1 - dropout)
            step(inputs[batch] * kept, gains[batch])
        error = float(loss(dense(network.weights, inputs[checked]), gains[checked]))
        if error < best_error:
            best, best_error, waited = network.layers(), error, 0
        elif (waited := waited + 1) == _PATIENCE:
            break
        else:
            network.optimiser.learning_rate = 0.7 * network.optimiser.learning_rate.value
    return best


def _log_means(gains: Floats) -> Floats:
    return np.asarray(np.log((np.nansum(gains, axis=0) + 0.01) / (np.isfinite(gains).sum(axis=0) + 10)))


def clone_policy(actions: ActionSet, examples: Examples, seed: int = 0) -> Policy:
    """Fit a new policy to the measured `examples` of actions."""
    policy = normalised_for(fresh_policy(actions, _HIDDEN, seed), examples.inputs)
    seen = replace(examples, inputs=policy.normalise(examples.inputs))
    *hidden, (kernel, bias) = actor = _fit(seen, _HIDDEN, _log_means(seen.gains), _poisson, _INPUT_DROPOUT, seed)
    untried = np.isfinite(seen.gains) | ~np.isin(np.arange(len(actions)), actions.starts)
    expected = np.sort(np.exp(forward(actor, seen.inputs)) * untried, axis=1)[:, -_TRIES_AHEAD:]
    values = replace(seen, gains=expected.sum(axis=1, keepdims=True))
    return replace(
        policy,
        actor=[*hidden, (_SHARPNESS * kernel, _SHARPNESS * bias)],
        critic=_fit(values, (128, 64), values.gains.mean(axis=0), _relative_error, 0.0, seed),
        training={"method": "cloned from search", "examples": len(seen.inputs)},
    )
