"""What users stored with a release must open in every later one. Never change these samples: add new ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from passopt.compiler.unit import load_unit
from passopt.corpus.store import Corpus
from passopt.errors import InputError
from passopt.objectives.size import SizeObjective
from passopt.plans.plan import load_plan
from passopt.policy.advice import ADVISOR_FEATURES, LEAVE, TAKE, TRY
from passopt.policy.network import forward, load_policy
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
    assert SizeObjective(unit, pool, SearchOptions(budget=2)).search(PolicyProposer(policy)).tries > 0


def test_a_checkpoint_of_version_1_has_its_counters_decay_and_optimiser_state():
    checkpoint = load_checkpoint(SAMPLES / "checkpoint-1.npz")
    assert (checkpoint.progress.steps, checkpoint.progress.updates) == (960, 60)
    assert checkpoint.learning_rate == pytest.approx(3.2e-4)
    assert checkpoint.learner["actor_steps"] == 7
    assert np.array_equal(checkpoint.policy.actor[0][0], load_policy(SAMPLES / "policy-1").actor[0][0])


@pytest.mark.parametrize(
    ("archive", "key", "load"),
    [
        ("policy-1/weights-4759b99d251a.npz", "inliner_{}_{}", lambda path: load_policy(path.parent)),
        ("checkpoint-1.npz", "inliner/{}/{}", lambda path: load_checkpoint(path).policy),
    ],
)
def test_a_stored_inliner_becomes_an_advisor_that_ranks_as_it_did_and_takes_nothing(archive, key, load, tmp_path):
    shutil.copytree(SAMPLES / "policy-1", tmp_path / "policy-1")
    rng, keys = np.random.default_rng(0), [[key.format(n, part) for part in ("kernel", "bias")] for n in range(2)]
    with np.load(SAMPLES / archive) as stored:  # the sample's inliner gives 0 for everything
        noise = {name: rng.normal(size=stored[name].shape).astype(np.float32) for layer in keys for name in layer}
        np.savez(tmp_path / archive, **{**stored, **noise})
    names, spec = ADVISOR_FEATURES["inlining"], json.loads((SAMPLES / "policy-1/policy.json").read_text())
    observations = rng.uniform(0, 20, (50, len(names))).astype(np.float32)
    inputs = observations[:, [names.index(name) for name in spec["inlining_features"]]]
    expected = forward([(noise[kernel], noise[bias]) for kernel, bias in keys], inputs)[:, 0]
    assert expected.std() > 0

    (migrated := load(tmp_path / archive)).save(tmp_path / "saved")
    for policy in (migrated, load_policy(tmp_path / "saved")):
        logits = policy.advisors["inlining"].advise(observations)
        assert logits[:, TRY] - logits[:, LEAVE] == pytest.approx(expected, abs=1e-3)
        assert TAKE not in logits.argmax(axis=1)


def test_a_policy_and_a_checkpoint_of_version_3_have_their_advisor_and_the_run_its_sources():
    checkpoint, seen = load_checkpoint(SAMPLES / "checkpoint-3.npz"), {"sites": 5, "local": 3}
    observation = np.array([seen.get(name, 0) for name in ADVISOR_FEATURES["inlining"]], np.float32)
    for advisor in (load_policy(SAMPLES / "policy-3-advisors").advisors["inlining"], checkpoint.policy):
        assert advisor.advise(observation).tolist() == [0, 2.5, 2]
    assert checkpoint.progress.tries == 700
    assert (checkpoint.sources.corpus, checkpoint.sources.target) == ((b"/src/caf\xe9",), "thumb2")


@pytest.mark.parametrize("version", [1, 2])
def test_a_corpus_of_each_version_gives_its_units(toolchain, version):
    corpus = Corpus.open(SAMPLES / f"corpus-{version}")
    (entry,) = corpus.entries("training")
    if toolchain.compiler.major < 22:
        with pytest.raises(InputError, match="LLVM 22"):
            corpus.unit(entry, toolchain.compiler)
    else:
        unit = corpus.unit(entry, toolchain.compiler)
        assert unit.baseline.size == entry.baseline_bytes
        assert set(unit.baseline.functions) == {"left", "right", "both"}
        assert unit.from_linker == (version == 2) and unit.null_object.functions == unit.baseline.functions
