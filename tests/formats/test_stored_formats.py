"""What users stored with a release must open in every later one. Never change these samples: add new ones."""

from pathlib import Path

import numpy as np
import pytest

from passopt.compiler.unit import load_unit
from passopt.corpus.store import Corpus
from passopt.errors import InputError
from passopt.objectives.size import SizeObjective
from passopt.plans.plan import load_plan
from passopt.policy.network import load_policy
from passopt.policy.proposers import PolicyProposer
from passopt.search.options import SearchOptions
from ppo.checkpoint import load_checkpoint

SAMPLES = Path(__file__).parent


@pytest.fixture(scope="module")
def unit(toolchain, pool):
    return load_unit(SAMPLES / "twins.c", ["--target=x86_64-linux-gnu"], toolchain.compiler, pool)


def test_a_plan_of_version_1_replays_to_a_smaller_object(unit, pool):
    outcome = SizeObjective(unit, pool).replay(load_plan(SAMPLES / "plan-1.json"))
    assert outcome.fallback is None
    assert outcome.result.size < unit.baseline.size


def test_a_plan_of_version_3_gives_a_function_the_compilers_way_with_no_repair(toolchain, pool):
    plan = load_plan(SAMPLES / "plan-3.json")
    assert (plan.stage.stock, plan.passes_of("forward")) == ({"forward": ("twice",)}, "")
    unit = load_unit(SAMPLES / "repaired.c", ["--target=x86_64-linux-gnu"], toolchain.compiler, pool)
    outcome = SizeObjective(unit, pool).replay(plan)
    assert (outcome.fallback, outcome.plan) == (None, plan)
    assert outcome.result.functions["forward"] == unit.baseline.functions["forward"]
    assert outcome.result.size < unit.baseline.size


def test_a_policy_of_version_1_drives_a_search(unit, pool):
    policy = load_policy(SAMPLES / "policy-1")
    assert policy.action_names[3] == "append:gvn"
    assert [kernel.shape[1] for kernel, _ in policy.inliner] == [2, 1]
    assert SizeObjective(unit, pool, SearchOptions(budget=2)).search(PolicyProposer(policy)).tries > 0


def test_a_checkpoint_of_version_1_has_its_counters_decay_and_optimiser_state():
    checkpoint = load_checkpoint(SAMPLES / "checkpoint-1.npz")
    assert (checkpoint.progress.steps, checkpoint.progress.updates) == (960, 60)
    assert checkpoint.learning_rate == pytest.approx(3.2e-4)
    assert checkpoint.learner["actor_steps"] == 7
    assert np.array_equal(checkpoint.policy.actor[0][0], load_policy(SAMPLES / "policy-1").actor[0][0])


def test_a_corpus_of_version_1_gives_its_units(toolchain):
    corpus = Corpus.open(SAMPLES / "corpus-1")
    (entry,) = corpus.entries("training")
    if toolchain.compiler.major < 22:
        with pytest.raises(InputError, match="LLVM 22"):
            corpus.unit(entry, toolchain.compiler)
    else:
        unit = corpus.unit(entry, toolchain.compiler)
        assert unit.baseline.size == entry.baseline_bytes
        assert set(unit.baseline.functions) == {"left", "right", "both"}
