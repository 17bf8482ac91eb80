"""PPO for an advisor, which is a contextual bandit: a sample is one candidate, one answer and one reward.

With a fixed entropy weight, the best policy's logits are the expected rewards over that weight. So a search can rank
candidates by `logit(try) - logit(leave)`. Advantages keep the rewards' scale for that reason.
"""

from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from passopt.policy.advice import LEAVE
from passopt.policy.network import Floats, Policy, forward, masked_log_softmax
from ppo.config import Config
from ppo.learners.ppo import PpoLearner, Prepared
from ppo.model import losses
from ppo.model.backend import tf
from ppo.model.samples import Samples, explained_variance, joined, most_informative, rows
from ppo.rollout.actor import Actor, Trajectory
from ppo.rollout.advice import AdviceActor


class AdvisorLearner(PpoLearner):
    """Learns from each batch together with a draw of earlier samples, since a batch holds only a few files.

    The ratio is to the policy at the start of the update, and each sample is weighted by how much less likely its
    action has become, as in decoupled PPO (Hilton and others, 2022).
    """

    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        super().__init__(policy, config, state)
        self._earlier = deque[Samples]()

    def _acting(self, steps: int, workers: int) -> Actor:
        return AdviceActor(self._policy, self._config)

    def _samples(self, batch: Sequence[Trajectory], rng: np.random.Generator) -> Prepared:
        config, policy, new = self._config, self._policy, joined(map(self._of_round, batch))
        share = config.replay_ratio * len(new.actions) / max(1, self._remembered)
        replayed = [rows(each, np.flatnonzero(rng.random(len(each.actions)) < share)) for each in self._earlier]
        self._earlier.append(new)
        while self._remembered > config.replay_size:
            self._earlier.popleft()

        samples = joined([new, *replayed])
        odds = masked_log_softmax(forward(policy.actor, samples.observations), samples.masks)
        chosen = odds[np.arange(len(odds)), samples.actions]
        # The entropy bonus is paid with the reward. Leaving earns 0, so its bonus is a baseline that needs no critic.
        expected = config.entropy_weight * (chosen - odds[:, LEAVE])
        weights = np.exp(np.minimum(chosen - samples.log_probabilities, 0))
        scalars = {"ppo/explained_variance": explained_variance(expected[: len(new.returns)], new.returns)}
        samples = samples._replace(log_probabilities=chosen, weights=weights, advantages=samples.returns - expected)
        return samples, most_informative(samples.advantages, config.drop_share), scalars

    def _actor_loss(self, samples: Samples, log_ratios: tf.Tensor, entropy: tf.Tensor) -> tf.Tensor:
        """Return the clipped loss, with the entropy bonus of the present weights in the advantages."""
        advantages = samples.advantages - self._config.entropy_weight * tf.stop_gradient(log_ratios)
        return losses.clipped_surrogate_loss(tf.exp(log_ratios), samples.weights * advantages, self._config.clip)

    @property
    def _remembered(self) -> int:
        return sum(len(each.actions) for each in self._earlier)

    def _of_round(self, answered: Trajectory) -> Samples:
        return Samples(
            observations=self._policy.normalise(answered.observations),
            times=np.zeros(answered.steps, np.int32),
            masks=answered.masks,
            actions=answered.actions,
            repeats=np.ones(answered.steps, np.int32),
            log_probabilities=answered.log_probabilities,
            weights=np.ones(answered.steps, np.float32),
            advantages=answered.rewards,
            returns=answered.rewards,
        )
