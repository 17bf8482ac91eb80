"""Training the networks behind curiosity: an embedding by inverse dynamics, and random network distillation."""

from collections.abc import Mapping, Sequence

import numpy as np

from passopt.policy.network import Floats, Layers, Policy, forward
from ppo.checkpoint import layer_arrays, stored_layers
from ppo.config import Config
from ppo.model.backend import tf, traced
from ppo.model.initialisation import fresh_layers
from ppo.model.networks import Network, dense
from ppo.rollout.actor import Trajectory
from ppo.rollout.novelty import Novelty, squared_distances

_HIDDEN, _EMBEDDING = 64, 16
_LEARNING_RATE = 1e-3
_NEWEST_SHARE = 0.1  # of each running statistic
_SMALLEST = 1e-6


class Curiosity:
    """Trains the networks of the curiosity bonus. Workers need `novelty`, which is None until the first update."""

    def __init__(self, policy: Policy, config: Config, state: Mapping[str, Floats]) -> None:
        self._policy, rng = policy, np.random.default_rng((config.seed, 1))

        def random() -> Layers:
            return fresh_layers((len(policy.features), _HIDDEN, _EMBEDDING, 1), rng)[:-1]

        def network(name: str, fresh: Layers) -> Network[Layers]:
            return Network(name, stored_layers(state, name) or fresh, state, _LEARNING_RATE, config.gradient_limit)

        self._target = stored_layers(state, "random_target") or random()
        self._embedding, self._predictor = network("embedding", random()), network("predictor", random())
        inverse_layers = fresh_layers((2 * _EMBEDDING, _HIDDEN, len(policy.action_names)), rng)
        self._inverse_model = network("guesser", inverse_layers)  # its name in checkpoints
        self._networks = (self._embedding, self._inverse_model, self._predictor)
        self._usual = state.get("curiosity_statistics")
        self._step = traced(self._gradient_step)

    @property
    def novelty(self) -> Novelty | None:
        return None if self._usual is None else self._novelty(self._usual)

    def state(self) -> dict[str, Floats]:
        state = layer_arrays("random_target", self._target)
        for network in self._networks:
            state |= layer_arrays(network.name, network.layers()) | network.optimiser_state()
        return state if self._usual is None else state | {"curiosity_statistics": self._usual}

    def update(self, batch: Sequence[Trajectory]) -> dict[str, float]:
        seen = [self._policy.normalise(episode.observations) for episode in batch]
        before, after = np.concatenate([each[:-1] for each in seen]), np.concatenate([each[1:] for each in seen])
        actions = np.concatenate([episode.actions for episode in batch])
        report = self._step(before, after, actions, forward(self._target, after))

        novelty = self._novelty(np.ones(3, np.float32))
        distances = np.concatenate(
            [near for each in seen for near in squared_distances(forward(novelty.embedding, each))]
        )
        errors = novelty.errors(after)
        now = np.maximum(np.array((distances.mean(), errors.mean(), errors.std()), np.float32), _SMALLEST)
        self._usual = now if self._usual is None else self._usual + _NEWEST_SHARE * (now - self._usual)
        bonus = np.mean([np.mean(episode.bonuses) for episode in batch])
        return {**report, "curiosity/bonus": float(bonus)}

    def _novelty(self, usual: Floats) -> Novelty:
        return Novelty(self._embedding.layers(), self._target, self._predictor.layers(), *usual.tolist())

    def _gradient_step(
        self, before: tf.Tensor, after: tf.Tensor, actions: tf.Tensor, targets: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            both = tf.concat([dense(self._embedding.weights, states) for states in (before, after)], axis=1)
            logits = dense(self._inverse_model.weights, both)
            inverse = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(actions, logits))
            distilling = tf.reduce_mean(tf.square(dense(self._predictor.weights, after) - targets))
        gradients = tape.gradient((inverse, distilling), [network.weights for network in self._networks])
        for network, own in zip(self._networks, gradients, strict=True):
            network.apply_gradients(own)
        return {"loss/inverse_dynamics": inverse, "loss/distillation": distilling}
