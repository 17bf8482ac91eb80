"""The gradient steps of `passopt adapt`, which fine-tune a policy's choice among its starts, and MAML on top of them.

Every start has been measured, so the policy gradient is exact: the loss is the saving that a sampled start would bring.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tqdm import trange

from passopt.mining.examples import Examples
from passopt.policy.network import Layers, Policy
from ppo.model.backend import tf, traced
from ppo.model.networks import Network, dense

_STEPS = 5
_RATE_FOR_EACH_FUNCTION, _HIGHEST_RATE = 0.001, 0.1  # a few functions are little evidence
_TEMPERATURE = 3.0  # a trained actor is so sure of itself that a start which it dislikes would get no gradient
META_RATE = 1e-4
_TASKS_IN_AN_UPDATE = 4


@traced
def _policy_gradient(actor: Layers, starts: tf.Tensor, inputs: tf.Tensor, savings: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        tape.watch(actor)
        logits, legal = tf.gather(dense(actor, inputs), starts, axis=1) / _TEMPERATURE, tf.math.is_finite(savings)
        odds = tf.nn.softmax(tf.where(legal, logits, -1e9))
        loss = -tf.reduce_mean(tf.reduce_sum(odds * tf.where(legal, savings, 0.0), axis=1))
    return tape.gradient(loss, actor)


def _gradients(policy: Policy, choices: Examples) -> object:
    # Savings are scaled by their spread, so that one rate suits projects of small and of large functions.
    savings = choices.gains / max(np.nanstd(choices.gains, axis=1).mean(), np.float32(1))
    return _policy_gradient(policy.actor, policy.actions.starts, policy.normalise(choices.inputs), savings)


def fine_tuned(policy: Policy, choices: Examples) -> Policy:
    """Return `policy` after a few steps of plain gradient descent on `choices`. This is also MAML's inner update."""
    rate = np.float32(min(_HIGHEST_RATE, _RATE_FOR_EACH_FUNCTION * len(np.unique(choices.groups))))
    for _ in range(_STEPS):
        actor = tf.nest.map_structure(lambda old, step: old - rate * step, policy.actor, _gradients(policy, choices))
        policy = replace(policy, actor=actor)
    return policy


def meta_trained(policy: Policy, tasks: Sequence[Examples], updates: int, seed: int = 0) -> Policy:
    """Move `policy`, by first-order MAML, to where fine-tuning on a project serves its other functions best.

    Each task is one project on one target, with two functions or more.
    """
    rng, network = np.random.default_rng(seed), Network("actor", policy.actor, {}, META_RATE, gradient_limit=1.0)
    for _ in trange(updates, desc="meta-training", disable=None):
        drawn = []
        for task in (tasks[index] for index in rng.choice(len(tasks), _TASKS_IN_AN_UPDATE)):
            inner, outer = map(task.of_groups, np.array_split(rng.permutation(np.unique(task.groups)), 2))
            drawn.append(_gradients(fine_tuned(policy, inner), outer))
        network.apply_gradients(tf.nest.map_structure(lambda *parts: tf.add_n(parts) / len(parts), *drawn))
        policy = replace(policy, actor=network.layers())
    return replace(policy, training={"method": "first-order MAML", "tasks": len(tasks), "updates": updates})
