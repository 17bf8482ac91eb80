"""Samples from a run of IMPALA with an LSTM, a repetition head and curiosity. Never change them: add new ones."""

from pathlib import Path

import numpy as np
import pytest

from passopt.compiler.unit import load_unit
from passopt.objectives.size import SizeObjective
from passopt.policy.network import load_policy
from passopt.policy.proposers import PolicyProposer
from passopt.search.options import SearchOptions
from ppo.checkpoint import load_checkpoint
from ppo.learners.registry import LEARNERS

SAMPLES = Path(__file__).parent


class Watched(PolicyProposer):
    def __init__(self, policy):
        super().__init__(policy)
        vars(self)["taken"] = []

    def proposals(self, episode, rng):
        self.taken.append(own := [])
        for proposal in super().proposals(episode, rng):
            own.append(proposal.action)
            yield proposal


def test_a_policy_of_version_2_drives_a_search_and_repeats_its_action(toolchain, pool):
    unit = load_unit(SAMPLES / "twins.c", ["--target=x86_64-linux-gnu"], toolchain.compiler, pool)
    policy = load_policy(SAMPLES / "policy-2-options")
    assert (policy.lstm_units, policy.repeats) == (2, 2)
    assert SizeObjective(unit, pool, SearchOptions(budget=16)).search(proposer := Watched(policy)).fallback is None
    assert max(proposer.taken, key=len)[:2] == [2, 2]


@pytest.mark.parametrize(("version", "algorithm", "steps"), [(1, "ppo", 7), (2, "impala", 3)])
def test_a_checkpoint_restores_its_learner(version, algorithm, steps):
    stored = load_checkpoint(SAMPLES / f"checkpoint-{version}.npz")
    assert stored.config.algorithm == algorithm
    state = LEARNERS[algorithm](stored.policy, stored.config, stored.learner).state()
    assert state["actor_steps"] == steps
    np.testing.assert_equal({name: state[name] for name in stored.learner}, dict(stored.learner))
