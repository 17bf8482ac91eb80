import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import spearmanr

from cli.main import main
from env_service.client import Client, StatusError
from env_service.environment.advice import AdviceSource
from env_service.environment.service import EnvironmentService
from env_service.limits import ServerLimits
from env_service.sequence.live_policy import LivePolicy
from env_service.sequence.service import SequenceService
from env_service.server.listener import serving
from env_service.transport import TcpAddress
from passopt.driver.policies import load_proposer
from passopt.errors import CompileFailure, InputError
from passopt.policy.advice import ADVISOR_FEATURES, LEAVE, TAKE, TRY
from passopt.policy.network import SPEC_FILE, load_policy, read_policy
from ppo.checkpoint import Logdir
from ppo.config import ADVISORS
from ppo.model.initialisation import fresh_advisor
from ppo.runs import evaluate, new_run, train
from ppo.servers.sources import Servers

FEATURES, PRICE = ADVISOR_FEATURES["inlining"], 0.1
SETTINGS = {"steps": 6000, "batch_size": 300, "first_layer": 16, "second_layer": 0, "workers": 1}
SETTINGS |= {"actor_learning_rate": 0.01, "weight_decay": 0.1, "entropy_weight": 0.25, "evaluation_functions": 4}


def observations_of(chances):
    rows = np.zeros((len(chances), len(FEATURES)), np.float32)
    rows[:, 1] = 10 * np.asarray(chances)
    return rows


class Lottery:
    """Three rounds of candidates. Each shows its chance of saving 0.6, and otherwise loses as much."""

    program, target, tries = "lottery", "none", 0

    def __init__(self, advisor, split, rng):
        self._rounds = [(rng.random(size), rng.random(size)) for size in rng.integers(1, 100, 3)]
        self._fails = split == "training" and rng.random() < 0.2

    @property
    def names(self):
        return [f"{chance:.2f}" for chance in self._rounds[0][0]] if self._rounds else []

    @property
    def observations(self):
        return observations_of(self._rounds[0][0])

    def answer(self, advice):
        chances, draws = self._rounds.pop(0)
        if self._fails and not self._rounds:
            raise CompileFailure("crash", "LLVM crashed")
        savings = np.where(draws < chances, 0.6, -0.6)
        self.tries += advice.count(TRY)
        return np.choose(advice, (0, np.maximum(savings, 0) - PRICE, savings)).tolist()


@pytest.fixture(scope="module")
def servers(toolchain, pool):
    limits, compiler = ServerLimits(drain_seconds=0), toolchain.compiler
    environment = EnvironmentService(AdviceSource("inlining", Lottery), compiler, pool, limits)
    sequence = SequenceService(LivePolicy(), compiler, pool, limits)
    with serving(TcpAddress("127.0.0.1", 0), environment, sequence, limits) as address:
        yield Servers([str(address)], objective="inlining")


@pytest.fixture(scope="module")
def trained(servers, tmp_path_factory):
    logdir = Logdir(tmp_path_factory.mktemp("run"))
    return logdir, train(logdir, servers, SETTINGS)


def test_every_advisor_can_be_named_on_the_command_line():
    assert tuple(ADVISOR_FEATURES) == ADVISORS


def test_the_logits_come_to_be_the_expected_rewards_over_the_entropy_weight(trained):
    logdir, report = trained
    chances = np.linspace(0, 1, 21)
    logits = read_policy(logdir.path / "policy").advise(observations_of(chances))
    rewards = SETTINGS["entropy_weight"] * (logits - logits[:, [LEAVE]])
    assert rewards[:, TRY] == pytest.approx(0.6 * chances - PRICE, abs=0.12)
    assert spearmanr(rewards[:, TRY], chances).statistic > 0.95
    assert rewards[0, TAKE] < -0.3 < 0.3 < rewards[-1, TAKE]
    assert report.gain > report.random_gain


def test_a_run_counts_candidates_tries_and_failures_and_resumes_with_them(trained, servers, tmp_path):
    logdir, report = trained
    assert 6000 <= report.steps < 6300 and report.steps / 4 < report.tries < report.steps
    assert 0 < report.failures["crash"] < report.episodes
    assert evaluate(logdir, servers, {}) == report
    Logdir(tmp_path).save(logdir.checkpoint())
    resumed = train(Logdir(tmp_path), replace(servers, objective="size"), {"steps": report.steps + 200})
    assert resumed.tries > report.tries and resumed.updates == report.updates + 1


def test_an_advisors_run_stands_for_the_shipped_policy_with_that_advisor(trained):
    policy, own = load_proposer(trained[0].path).policy, read_policy(trained[0].path)
    assert policy.action_names == load_policy().action_names
    assert np.array_equal(policy.advisor("inlining").actor[0][0], own.actor[0][0])


def test_advisors_are_saved_with_their_policy_and_one_that_it_lacks_is_the_shipped_policys(trained, tmp_path):
    def version(folder):
        return json.loads((folder / SPEC_FILE).read_text())["version"]

    replace(load_policy(), advisors={}).save(bare := tmp_path / "bare")
    assert version(bare) == 1 and not load_policy(bare).advisors
    assert load_policy(bare).advisor("inlining").features == load_policy().advisors["inlining"].features

    assert main(["combine", str(trained[0].path), "--policy", str(bare), "-o", str(bare)]) == 0
    stored, seen = load_policy(bare).advisor("inlining"), observations_of([0.1, 0.9])
    assert np.array_equal(stored.advise(seen), read_policy(trained[0].path).advise(seen))
    assert version(bare) == 3 and len(list(bare.iterdir())) == 2
    assert main(["combine", str(bare), "-o", str(tmp_path / "none")]) == 1


def test_an_advisor_reads_its_features_by_name_and_one_that_is_not_computed_is_refused(tmp_path):
    layers, ones = [(np.array([[0, 1, 0], [0, 0, 1]], np.float32), np.zeros(3, np.float32))], np.ones(2, np.float32)
    advisor = replace(fresh_advisor("inlining", (), 0), features=(FEATURES[3], FEATURES[1]), actor=layers)
    advisor = replace(advisor, mean=0 * ones, deviation=ones, critic=[(ones[:, None], ones[:1])])
    advisor.save(tmp_path)
    assert read_policy(tmp_path).advise(np.arange(len(FEATURES), dtype=np.float32)).tolist() == [0, 3, 1]
    load_policy().with_advisors(replace(advisor, features=(FEATURES[3], "moon"))).save(tmp_path)
    with pytest.raises(InputError, match="inlining advisor reads 'moon'"):
        load_policy(tmp_path)


@pytest.mark.parametrize("settings", [{"algorithm": "dqn"}, {"lstm_units": 4}, {"entropy_weight": 0.0}])
def test_a_setting_that_cannot_train_an_advisor_is_refused(settings):
    with pytest.raises(InputError, match="an advisor"):
        new_run(None, settings, Servers(objective="unit"), False)


def test_a_step_must_answer_each_candidate_once_and_only_an_advisors_server_takes_it(servers, training_client):
    with Client(servers.addresses[0]) as client:
        opened = client.reset(0, "development")
        count = len(opened.functions)
        for actions, cause in (([TRY] * (count + 1), "cannot answer"), ([3] * count, "no action 3")):
            with pytest.raises(StatusError, match=cause):
                client.advise(opened.episode_id, actions)
        result = client.advise(opened.episode_id, [TRY] * count)
        assert len(result.rewards) == result.tries == count != len(result.functions)
    with pytest.raises(StatusError, match="only an advisor"):
        training_client.advise(training_client.reset(0).episode_id, [1])
