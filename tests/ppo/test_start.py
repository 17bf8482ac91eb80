from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from passopt.errors import InputError
from passopt.policy.actions import ActionSet
from passopt.policy.network import forward, inlining_advisor, load_policy
from ppo import checkpoint
from ppo.checkpoint import Logdir
from ppo.config import Config
from ppo.model.initialisation import DEVIATION_FLOOR, fresh_layers, fresh_policy, normalised_for
from ppo.runs import new_run, resumed_run
from ppo.servers.sources import Servers

OWN_CODE = Servers(corpus=[Path("src")])


@pytest.fixture
def teacher(tmp_path):
    """A saved policy in which every number matters."""
    rng = np.random.default_rng(0)
    policy = fresh_policy(ActionSet(["stop", "start:", "drop:adce", "append:dse"]), (8,), 0)

    def noisy(layers):
        return [tuple(rng.normal(size=array.shape).astype(np.float32) for array in layer) for layer in layers]

    advisor = inlining_advisor(noisy(fresh_layers((2, 1), rng)), ("sites", "local"))
    policy = normalised_for(policy, rng.normal(size=(4, len(policy.features))).astype(np.float32))
    policy = replace(policy, actor=noisy(policy.actor), critic=noisy(policy.critic)).with_advisors(advisor)
    replace(policy, training={"method": "cloned"}).save(tmp_path / "teacher")
    return str(tmp_path / "teacher")


def test_users_own_code_starts_from_the_shipped_policy_and_gently():
    tuning, fresh = new_run(None, {}, OWN_CODE, False), new_run(None, {}, Servers(), False)
    assert (tuning.origin.name, fresh.origin) == ("shipped", None)
    assert np.array_equal(tuning.policy.actor[0][0], load_policy().actor[0][0])
    assert tuning.learning_rate < fresh.learning_rate and tuning.config.critic_warmup > 0


def test_other_layer_sizes_mean_fresh_weights_unless_a_policy_was_named():
    state = new_run(None, {"first_layer": 7, "second_layer": 0}, OWN_CODE, False)
    assert state.origin is None and [len(bias) for _, bias in state.policy.critic] == [7, 1]
    with pytest.raises(InputError, match="--init none"):
        new_run("shipped", {"first_layer": 7}, OWN_CODE, False)


def test_own_pipelines_need_the_flag_to_start_and_to_resume(teacher, tmp_path):
    with pytest.raises(InputError, match="--unchecked-passes"):
        new_run(teacher, {"pipelines": ("lower-atomic",)}, OWN_CODE, False)
    Logdir(tmp_path).save(new_run(teacher, {"pipelines": ("lower-atomic",)}, OWN_CODE, True))
    with pytest.raises(InputError, match="--unchecked-passes"):
        Logdir(tmp_path).checkpoint()
    assert "append:lower-atomic" in load_policy(tmp_path, unchecked=True).action_names


def test_a_policy_grown_for_own_pipelines_scores_its_old_actions_as_before(teacher):
    old, new = load_policy(Path(teacher)), new_run(teacher, {"pipelines": ("lower-atomic",)}, OWN_CODE, True).policy
    observation = np.random.default_rng(0).normal(size=len(new.features)).astype(np.float32)
    known = observation[[new.features.index(name) for name in old.features]]
    logits = forward(new.actor, new.normalise(observation))
    assert len(logits) == 7 and len(observation) > len(known)
    assert logits[:4] == pytest.approx(forward(old.actor, old.normalise(known)), abs=1e-3)
    assert new.value(observation) == pytest.approx(old.value(known), abs=1e-3)


def test_exports_keep_the_advisors_normalisation_and_origin_through_a_checkpoint(teacher, tmp_path):
    logdir = Logdir(tmp_path)
    logdir.save(new_run(teacher, {}, OWN_CODE, False))
    logdir.save(logdir.checkpoint())
    old, new = load_policy(Path(teacher)), load_policy(tmp_path)
    assert np.array_equal(*(policy.advisors["inlining"].actor[0][0] for policy in (old, new)))
    assert np.array_equal(old.mean, new.mean) and np.array_equal(old.deviation, new.deviation)
    assert new.training["origin"] == {"name": "teacher", "training": {"method": "cloned"}}


def test_a_feature_that_never_varied_gets_the_floor_for_its_deviation():
    policy = normalised_for(load_policy(), np.array([[0, 1], [0, 5]], np.float32))
    assert policy.deviation == pytest.approx([DEVIATION_FLOOR, 2])


def test_a_resumed_run_keeps_its_settings_but_for_those_given_again():
    state = new_run("none", {"gamma": 0.5, "first_layer": 4}, Servers(), False)
    assert resumed_run(state, {"steps": 9, "first_layer": 4}).config == Config(gamma=0.5, first_layer=4, steps=9)
    with pytest.raises(InputError, match="first_layer = 4"):
        resumed_run(state, {"first_layer": 5})


def test_a_damaged_or_newer_checkpoint_is_refused(teacher, tmp_path, monkeypatch):
    path = tmp_path / "checkpoint.npz"
    new_run(teacher, {}, OWN_CODE, False).save(path)
    whole = path.read_bytes()
    for damaged in (b"", b"text", whole[: len(whole) // 2], whole[:2000] + bytes(8) + whole[2008:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="corrupt"):
            Logdir(tmp_path).checkpoint()
    path.write_bytes(whole)
    monkeypatch.setattr(checkpoint, "CHECKPOINT_VERSION", 0)
    with pytest.raises(InputError, match="upgrade"):
        Logdir(tmp_path).checkpoint()


def test_one_trainer_has_a_folder_and_none_may_write_over_a_policy(teacher, tmp_path):
    with Logdir(tmp_path / "run").locked(), pytest.raises(InputError, match="another passopt train"):
        Logdir(tmp_path / "run").locked().__enter__()
    with pytest.raises(InputError, match="holds a policy"):
        Logdir(Path(teacher)).locked().__enter__()
