"""The plain actor-critic gradient, which A2C, A3C and IMPALA share. They differ in its samples and in who takes it."""

from collections.abc import Mapping, Sequence

from passopt.policy.network import Floats, Policy
from ppo import losses
from ppo.actor_network import ActorWeights, actor_weights, log_probabilities_and_entropy
from ppo.backend import tf, traced
from ppo.config import Config
from ppo.learner import Learner
from ppo.networks import dense, flat
from ppo.samples import Samples
from ppo.trajectory import Gradients


@traced
def _gradients(
    actor: ActorWeights, critic: Sequence[tf.Tensor], samples: Samples, entropy_weight: float
) -> tuple[list[tf.Tensor], list[tf.Tensor], dict[str, tf.Tensor]]:
    with tf.GradientTape() as tape:
        tape.watch((actor, critic))
        chosen, entropy = log_probabilities_and_entropy(actor, samples)
        actor_loss = losses.policy_gradient_loss(chosen, samples.weights * samples.advantages)
        actor_loss -= entropy_weight * entropy
        critic_loss = losses.value_loss(dense(critic, samples.observations)[:, 0], samples.returns, samples.weights)
        loss = actor_loss + critic_loss
    of_actor, of_critic = tape.gradient(loss, (tf.nest.flatten(actor), critic))
    lag = losses.approximate_kl(chosen - samples.log_probabilities)
    scalars = {"loss/actor": actor_loss, "loss/critic": critic_loss, "actor/entropy": entropy, "actor/lag": lag}
    return of_actor, of_critic, scalars


def gradients_at(policy: Policy, samples: Samples, config: Config) -> Gradients:
    actor, critic, scalars = _gradients(actor_weights(policy), flat(policy.critic), samples, config.entropy_weight)
    return Gradients(
        [gradient.numpy() for gradient in actor],
        [gradient.numpy() for gradient in critic],
        {tag: float(value) for tag, value in scalars.items()},
    )


class PolicyGradientUpdater(Learner):
    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        super().__init__(policy, config, state)
        self._actor_step, self._critic_step = traced(self._actor.descend), traced(self._critic.descend)

    def _apply(self, gradients: Gradients, number: int) -> dict[str, float]:
        """One step of each optimiser, on clipped gradients."""
        norms = self._critic_step(gradients.critic, self._config.gradient_limit)
        if number >= self._config.critic_warmup:
            norms |= self._actor_step(gradients.actor, self._config.gradient_limit)
        return gradients.scalars | {tag: float(norm) for tag, norm in norms.items()}
