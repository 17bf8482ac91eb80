"""The gradient steps of `passopt adapt`, which fine-tune a policy's choice among its starts, and MAML on top of them.

Every start has been measured, so the policy gradient is exact: the loss is the saving that a sampled start would bring.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tqdm import trange

from passopt.mining.examples import Examples
from passopt.policy.network import Floats, Policy
from ppo.model.backend import tf
from ppo.model.networks import Network

_STEPS = 5
_RATE_FOR_EACH_FUNCTION, _HIGHEST_RATE = 0.001, 0.1  # a few functions are little evidence
_TEMPERATURE = 3.0  # a trained actor is so sure of itself that a start which it dislikes would get no gradient
RATE = 1e-4
_TASKS_IN_AN_UPDATE = 4
_GRADIENT_LIMIT = 1.0


@dataclass(frozen=True)
class Batch:
    inputs: Floats
    savings: Floats  # scaled, so that one rate suits projects of small and of large functions

    @classmethod
    def of(cls, policy: Policy, choices: Examples) -> "Batch":
        spread = np.nanstd(choices.gains, axis=1).mean()
        return cls(policy.normalise(choices.inputs), choices.gains / max(spread, np.float32(1)))


@tf.function(reduce_retracing=True)  # type: ignore[untyped-decorator]
def _gradients(weights: list[tf.Tensor], starts: tf.Tensor, inputs: tf.Tensor, savings: tf.Tensor) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(weights)
        for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            inputs = tf.nn.relu(tf.matmul(inputs, kernel) + bias)
        logits = tf.gather(tf.matmul(inputs, weights[-2]) + weights[-1], starts, axis=1) / _TEMPERATURE
        legal = tf.math.is_finite(savings)
        odds = tf.nn.softmax(tf.where(legal, logits, -1e9))
        loss = -tf.reduce_mean(tf.reduce_sum(odds * tf.where(legal, savings, 0.0), axis=1))
    return list(tape.gradient(loss, weights))


def gradients(policy: Policy, batch: Batch) -> list[tf.Tensor]:
    """For each array of the actor in turn."""
    weights = [array for layer in policy.actor for array in layer]
    return list(_gradients(weights, policy.actions.starts, batch.inputs, batch.savings))


def fine_tuned(policy: Policy, choices: Examples) -> Policy:
    batch, starts = Batch.of(policy, choices), policy.actions.starts
    weights = [array for layer in policy.actor for array in layer]
    rate = np.float32(min(_HIGHEST_RATE, _RATE_FOR_EACH_FUNCTION * len(np.unique(choices.groups))))
    for _ in range(_STEPS):
        steps = _gradients(weights, starts, batch.inputs, batch.savings)
        weights = [weight - rate * step.numpy() for weight, step in zip(weights, steps, strict=True)]
    return replace(policy, actor=list(zip(weights[::2], weights[1::2], strict=True)))


def _task_gradients(policy: Policy, task: Examples, rng: np.random.Generator) -> list[tf.Tensor]:
    inner, outer = np.array_split(rng.permutation(np.unique(task.groups)), 2)
    adapted = fine_tuned(policy, task.of_groups(inner))
    return gradients(adapted, Batch.of(policy, task.of_groups(outer)))


def meta_trained(policy: Policy, tasks: Sequence[Examples], updates: int, seed: int = 0) -> Policy:
    """Each task is one project on one target, with two functions or more."""
    rng, network = np.random.default_rng(seed), Network("actor", policy.actor, {})
    network.learning_rate.assign(RATE)
    for _ in trange(updates, desc="meta-training", disable=None):
        drawn = [_task_gradients(policy, tasks[at], rng) for at in rng.choice(len(tasks), _TASKS_IN_AN_UPDATE)]
        network.apply_gradients([tf.add_n(parts) / len(drawn) for parts in zip(*drawn, strict=True)], _GRADIENT_LIMIT)
        policy = replace(policy, actor=network.layers())
    return replace(policy, training={"method": "first-order MAML", "tasks": len(tasks), "updates": updates})
