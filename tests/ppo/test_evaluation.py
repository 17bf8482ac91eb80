import numpy as np

from env_service.client import Client
from ppo.config import Config
from ppo.evaluation import Evaluation
from ppo.rollout.actor import Actor
from ppo.servers.pool import ServerPool


def test_a_larger_or_failed_try_counts_as_no_gain(rash_server, rashly_preferring):
    growing, failing = rashly_preferring({"start:reg2mem": 50}), rashly_preferring({"append:no-such-pass": 50})
    with Client(rash_server) as client:
        assert Actor(growing, Config()).play(client, 1, np.random.default_rng(0)).outcomes[0].gain < 0
        evaluation = Evaluation(ServerPool.of([client]), Config(evaluation_functions=8, episode_length=1), 2)
        assert evaluation.gain(growing) == evaluation.gain(failing) == 0


def test_with_tries_for_every_action_the_policy_repeats_none_and_ties_with_random(training_client, preferring):
    evaluation = Evaluation(ServerPool.of([training_client]), Config(evaluation_functions=20, episode_length=30), 2)
    assert 1 <= evaluation.functions <= 2  # all that the tiny corpus holds out
    assert evaluation.gain(preferring({"stop": 50, "append:adce": 20})) == evaluation.gain(None)
