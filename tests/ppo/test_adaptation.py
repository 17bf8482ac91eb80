from dataclasses import replace

import numpy as np

from passopt.mining.examples import Examples
from passopt.policy.actions import ActionSet
from ppo import adaptation
from ppo.adaptation import fine_tuned
from ppo.model.initialisation import fresh_policy

ACTIONS = ActionSet(["stop", "append:dse", "start:adce", "start:dse", "start:sink"])
POLICY = fresh_policy(ACTIONS, (32,), 0)


def task(sign, rng, functions=64):
    """The first feature says which of two starts saves bytes, and `sign` which way round. The third is not legal."""
    observations = np.zeros((functions, len(POLICY.features)), np.float32)
    observations[:, 0] = rng.choice((-3, 3), functions)
    first = sign * observations[:, 0] > 0
    savings = 10 * np.column_stack((first, ~first, np.full(functions, np.nan))).astype(np.float32)
    return Examples(observations, savings, np.arange(functions))


def expected_saving(policy, choices):
    legal = np.array([False, False, True, True, False])
    return (np.exp(policy.log_probabilities(choices.inputs, legal))[:, 2:4] * choices.gains[:, :2]).sum(1).mean()


def test_fine_tuning_learns_a_choice_that_depends_on_the_function():
    rng = np.random.default_rng(0)
    for sign in (1, -1):
        tuned, unseen = fine_tuned(POLICY, task(sign, rng)), task(sign, rng)
        chosen = tuned.scores(unseen.inputs).actions[:, 2:4].argmax(axis=1)
        assert np.array_equal(chosen, unseen.gains[:, :2].argmax(axis=1))
        assert not tuned.actor[-1][0][:, [0, 1, 4]].any() and not POLICY.actor[-1][0].any()


def test_a_maml_start_adapts_further_where_tasks_disagree_and_no_one_policy_suits_them(monkeypatch):
    monkeypatch.setattr(adaptation, "META_RATE", 0.02)
    rng = np.random.default_rng(0)
    plain = replace(POLICY, actor=[(0.3 * kernel, bias) for kernel, bias in POLICY.actor])
    meta = adaptation.meta_trained(plain, [task(sign, rng) for sign in (1, -1) * 4], updates=25)

    def after_adapting(start):
        return np.mean([expected_saving(fine_tuned(start, task(sign, rng)), task(sign, rng)) for sign in (1, -1)])

    assert after_adapting(meta) > after_adapting(plain) + 0.5
