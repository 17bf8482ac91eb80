"""IMPALA (Espeholt and others, 2018): actors never wait, and V-trace corrects for the age of their weights."""

from collections.abc import Sequence

import numpy as np

from passopt.policy.network import Floats
from ppo.actor_network import actor_weights, log_probabilities_and_entropy
from ppo.backend import traced
from ppo.learners.policy_gradient import PolicyGradientUpdater, gradients_at
from ppo.samples import joined, rewards_of, samples_of
from ppo.trajectory import Trajectory

_present = traced(log_probabilities_and_entropy)


def v_trace(rewards: Floats, values: Floats, ratios: Floats, terminated: bool, gamma: float) -> tuple[Floats, Floats]:
    """The advantages, and the critic's targets. `values` has one more item than `rewards`.

    `ratios` are each action's probability now over that when it was drawn. Both of the paper's ceilings are 1.
    """
    ratios, targets = np.minimum(ratios, 1), values.astype(np.float32)
    if terminated:
        targets[-1] = 0
    for step in reversed(range(len(rewards))):
        targets[step] += ratios[step] * (rewards[step] + gamma * targets[step + 1] - values[step])
    return targets[:-1] - values[:-1], targets[:-1]  # with equal ceilings, the paper's advantage is this difference


class ImpalaUpdater(PolicyGradientUpdater):
    def _learn(self, batch: Sequence[Trajectory], number: int) -> dict[str, float]:
        policy, config = self._policy, self._config
        samples = joined(samples_of(episode, policy, episode.rewards, episode.rewards) for episode in batch)
        moves = np.exp(_present(actor_weights(policy), samples)[0].numpy() - samples.log_probabilities)
        traces = []
        for episode, moved in zip(batch, np.split(moves, np.flatnonzero(samples.times == 0)[1:]), strict=True):
            rewards, values = rewards_of(episode, config), policy.value(episode.observations)
            traces.append(v_trace(rewards, values, moved * episode.importances, episode.terminated, config.gamma))
        advantages, returns = np.concatenate(traces, axis=1)
        samples = samples._replace(advantages=advantages, returns=returns, weights=np.ones_like(returns))
        return self._apply(gradients_at(policy, samples, config), number)
