from dataclasses import replace

import numpy as np
import pytest

from env_service.client import FunctionState, ResetResult, StepResult
from passopt.errors import InputError, ServerError
from passopt.policy.actions import STOP
from ppo.checkpoint import Logdir, RunProgress
from ppo.config import Config
from ppo.learners.ppo import PpoLearner
from ppo.model.initialisation import with_options
from ppo.model.samples import samples_of
from ppo.rollout.actor import Actor, EpisodeGain, Rollout
from ppo.runs import evaluate, new_run, train
from ppo.servers.sources import Servers


def play(client, policy, length, **more):
    return Actor(policy, Config(episode_length=4), **more).play(client, length, np.random.default_rng(0))


def test_a_trajectory_holds_the_masks_and_probabilities_that_its_actions_were_drawn_with(training_client, preferring):
    policy = preferring({"stop": 50, "append:dse": 1})
    (episode,), steps = play(training_client, policy, 4).trajectories, np.arange(4)
    assert episode.masks[steps, episode.actions].all() and not episode.masks[:, STOP].any()
    again = policy.log_probabilities(episode.observations[:-1], episode.masks)[steps, episode.actions]
    assert episode.log_probabilities == pytest.approx(again)
    assert not episode.terminated


def test_the_policy_sees_its_history_and_as_in_a_search_no_end(training_client, preferring):
    policy = preferring({})
    observations = play(training_client, policy, 4).trajectories[0].observations
    assert (np.diff(observations[:, policy.features.index("steps")]) > 0).all()
    assert (observations[:, policy.features.index("steps_left")] == 1).all()


def test_environments_in_lock_step_share_each_forward_pass(training_client, preferring, monkeypatch):
    policy, batches = preferring({}), []
    scores = type(policy).scores
    monkeypatch.setattr(type(policy), "scores", lambda *words: batches.append(len(words[1])) or scores(*words))
    rollout = play(training_client, policy, 10, environments=3)
    assert [episode.steps for episode in rollout.trajectories] == [4, 4, 2] and batches == [3, 3, 2, 2]


def test_a_repetition_ends_when_its_action_is_masked(training_client, preferring):
    policy = with_options(preferring({"append:adce": 50}), 0, 4, 0)
    policy.repeater[0][1][3] = 50
    (episode,) = play(training_client, policy, 4).trajectories
    # The first try always stands, and so may be repeated. The second gains nothing.
    assert episode.repeats.tolist() == [4, 0, 4, 4] and episode.actions[0] == episode.actions[1] != episode.actions[2]
    assert episode.masks[1].sum() == 1 and episode.log_probabilities[1] == 0


class Program:
    """A task with a client's methods: three functions, of which the second is hottest until the third is.

    Each likes another action, the first may never take the third's, and the second step fails.
    """

    def __init__(self, policy):
        self._cues, self.actions = np.eye(len(policy.features), dtype=np.float32), []

    def reset(self, *_, whole_program):
        assert whole_program
        return ResetResult("", "", "", self._states((0.2, 0.5, 0.3), None))

    def step(self, _, action):
        self.actions.append(action)
        failure = "wrong output" if len(self.actions) == 2 else None
        return StepResult(self._states((0.2, 0.3, 0.5), failure), False, False, 9.0 if failure else 1.25)

    def close_episode(self, _):
        pass

    def _states(self, shares, failure):
        masks = [np.arange(7) != 4, np.ones(7, bool), np.ones(7, bool)]
        return tuple(
            FunctionState("f", self._cues[row], masks[row], 100, 100, (row + 1) / 100, "", True, failure, share)
            for row, share in enumerate(shares)
        )


@pytest.fixture
def speed_policy(preferring):
    """The function in row n all but always picks action n + 2."""
    policy = preferring({})
    kernel = np.zeros((len(policy.features), 7), np.float32)
    kernel[:3, 2:5] = 8 * np.eye(3)
    return replace(policy, objective="speed", actor=[(kernel, np.zeros(7, np.float32))])


def test_the_hottest_function_picks_and_each_learns_from_its_own_legal_steps_that_did_not_fail(speed_policy):
    rollout = play(program := Program(speed_policy), speed_policy, 3)
    assert program.actions == [3, 4, 4]
    assert [episode.actions.tolist() for episode in rollout.trajectories] == [[3], [3, 4], [3, 4]]
    assert [episode.rewards.sum() for episode in rollout.trajectories] == pytest.approx([0.01, 0.04, 0.06])
    assert (rollout.steps, rollout.failures, rollout.outcomes[0].gain) == (3, ("wrong output",), pytest.approx(0.2))
    assert play(Program(speed_policy), speed_policy, 2).outcomes[0].gain == pytest.approx(0.2)


def test_a_function_that_did_not_pick_the_action_weighs_less_and_the_first_ratio_is_still_one(speed_policy):
    batch = play(Program(speed_policy), speed_policy, 3).trajectories
    second = batch[1]
    assert second.importances == pytest.approx([1, np.exp(-8)], rel=1e-3)
    keener = replace(second, importances=np.array([3, 0.5]))
    assert samples_of(keener, speed_policy, second.rewards, second.rewards).weights.tolist() == [1, 0.5]
    scalars = PpoLearner(speed_policy, Config(epochs=1), {}).update(batch, 0, 1.0).scalars
    assert scalars["ppo/first_ratio"] == pytest.approx(1, abs=1e-5)


def test_speed_ups_are_averaged_by_geometric_mean():
    outcomes = (EpisodeGain(0.75, 1), EpisodeGain(0, 999))  # 4 times and 1
    assert RunProgress().with_rollout(Rollout(2, (), outcomes)).overall_gain("speed") == 0.5


def test_a_run_a_policy_or_a_server_for_another_objective_is_refused(training_server, tmp_path):
    logdir, speed = Logdir(tmp_path), Servers(objective="speed")
    logdir.save(new_run(None, {}, speed, False))
    for job in (train, evaluate):
        with pytest.raises(InputError, match="is for speed, not size"):
            job(logdir, Servers(), {}, objective="size")
        with pytest.raises(ServerError, match="this run is for speed"):
            job(logdir, Servers([training_server]), {})
    with pytest.raises(InputError, match="is for speed, not size"):
        new_run(str(tmp_path), {}, Servers(), False)


def test_a_speed_run_is_small_and_starts_from_fresh_weights_unless_the_user_brings_workloads(tmp_path):
    fresh = new_run(None, {}, Servers(objective="speed"), False)
    assert (fresh.origin, fresh.config.steps, fresh.config.hidden_layers) == (None, 400, (64,))
    own = new_run(None, {}, Servers(objective="speed", workloads=[tmp_path]), False)
    assert (own.origin.name, own.policy.objective) == ("shipped", "speed")
