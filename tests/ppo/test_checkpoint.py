from pathlib import Path

import numpy as np
import pytest

from ppo.checkpoint import load_checkpoint
from ppo.learner import Learner
from ppo.model.backend import tf, traced
from ppo.model.networks import actor_weights

SAMPLES = Path(__file__).parents[1] / "formats"
GRADIENT = 1e-3
NETWORKS = {"actor": actor_weights, "critic": lambda policy: policy.critic}


class ConstantGradient(Learner):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        weights = self._actor.weights, self._critic.weights
        self._gradients = tf.nest.map_structure(lambda each: np.full(each.shape, GRADIENT, np.float32), weights)

    def _learn(self, batch, number):
        return traced(self._apply_gradients)(*self._gradients, True)


@pytest.mark.parametrize("version", [1, 2])
def test_an_old_checkpoint_goes_on_with_its_moments_its_step_count_and_its_decayed_rate(version):
    stored = load_checkpoint(SAMPLES / f"checkpoint-{version}.npz")
    config, decay = stored.config, 0.5 * stored.decay
    # The first sample has only a step count, so it gets moments under the names that its release wrote.
    state = {"critic_steps": np.float32(9)} if version == 1 else {}
    for name, layers_of in NETWORKS.items() if version == 1 else ():
        for index, array in enumerate(tf.nest.flatten(layers_of(stored.policy))):
            state[f"{name}_{index}_mean"] = np.full_like(array, -0.01 * (index + 1))
            state[f"{name}_{index}_square"] = np.full_like(array, 1e-4 * (index + 1))
    state |= stored.learner
    learner = ConstantGradient(stored.policy, config, state)
    learner._curiosity = None  # it would need a batch
    moved = learner.update([], 0, decay).policy

    for name, layers_of in NETWORKS.items():
        before, after = (tf.nest.flatten(layers_of(policy)) for policy in (stored.policy, moved))
        gradient = GRADIENT * min(1, config.gradient_limit / (GRADIENT * np.sqrt(sum(each.size for each in before))))
        steps = float(state[f"{name}_steps"]) + 1
        rate = getattr(config, f"{name}_learning_rate") * decay * np.sqrt(1 - 0.999**steps) / (1 - 0.9**steps)
        assert learner.state()[f"{name}_steps"] == steps > 1
        assert any(state[f"{name}_{index}_mean"].any() for index in range(len(before)))
        for index, (old, new) in enumerate(zip(before, after, strict=True)):
            mean = 0.9 * state[f"{name}_{index}_mean"] + 0.1 * gradient
            square = 0.999 * state[f"{name}_{index}_square"] + 0.001 * gradient**2
            np.testing.assert_allclose(old - new, rate * mean / (np.sqrt(square) + 1e-5), rtol=1e-3, atol=2e-7)
