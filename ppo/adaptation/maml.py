"""First-order MAML: move a policy to where fine-tuning on a project serves that project's other functions best."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tqdm import trange

from passopt.adaptation.choices import Choices
from passopt.policy.network import Policy
from ppo.adaptation.fine_tuning import Batch, fine_tuned, gradients
from ppo.backend import tf
from ppo.networks import Network

RATE = 1e-4
_TASKS_IN_AN_UPDATE = 4
_GRADIENT_LIMIT = 1.0


def _task_gradients(policy: Policy, task: Choices, rng: np.random.Generator) -> list[tf.Tensor]:
    inner, outer = np.array_split(rng.permutation(np.unique(task.functions)), 2)
    adapted = fine_tuned(policy, task.of_functions(inner))
    return gradients(adapted, Batch.of(policy, task.of_functions(outer)))


def meta_trained(policy: Policy, tasks: Sequence[Choices], updates: int, seed: int = 0) -> Policy:
    """Each task is one project on one target, with two functions or more."""
    rng, network = np.random.default_rng(seed), Network("actor", policy.actor, {})
    network.learning_rate.assign(RATE)
    for _ in trange(updates, desc="meta-training", disable=None):
        drawn = [_task_gradients(policy, tasks[at], rng) for at in rng.choice(len(tasks), _TASKS_IN_AN_UPDATE)]
        network.descend([tf.add_n(parts) / len(drawn) for parts in zip(*drawn, strict=True)], _GRADIENT_LIMIT)
        policy = replace(policy, actor=network.layers())
    return replace(policy, training={"method": "first-order MAML", "tasks": len(tasks), "updates": updates})
