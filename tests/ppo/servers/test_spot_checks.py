import random
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from faulty_environment import ATTACKS, FaultyEnvironment, served

from env_service.client import Client, StatusError
from env_service.local_server import local_server
from env_service.v1.environment_pb2 import Task
from passopt.compiler.unit import front_end_bitcode
from passopt.errors import ServerError
from passopt.policy.network import load_policy
from ppo.checkpoint import Logdir
from ppo.config import Config
from ppo.rollout.actor import Actor
from ppo.rollout.workers import RolloutWorkers
from ppo.runs import train
from ppo.servers.endpoint import Endpoint
from ppo.servers.pool import ServerPool
from ppo.servers.sources import Servers
from ppo.servers.spot_checks import FIRST_CHECKED, CheckedServer


@pytest.fixture
def actor(preferring):
    return Actor(preferring({}), Config(episode_length=2, workers=1))


@pytest.fixture
def checked(training_client, actor):
    """Makes a pool of checked servers. The reference is real, and shared: one takes seconds to start."""
    with ExitStack() as stack:

        def make(*environments, share=1.0, required=True):
            addresses = [stack.enter_context(served(environment)) for environment in environments]
            endpoints = [stack.enter_context(Endpoint(each, partial(Client, each), actor.policy)) for each in addresses]
            members = [
                CheckedServer(e, ServerPool.of([training_client]), actor.policy, share, required) for e in endpoints
            ]
            return ServerPool(members), *members

        yield make


def play(server_pool, actor, episodes):
    rng = np.random.default_rng(0)
    return [server_pool.run(actor.play, 2, rng) for _ in range(episodes)]


def tampered(address, method, change):
    environment = FaultyEnvironment(address, seeds=4)

    def answer(request, context):
        reply = getattr(FaultyEnvironment, method)(environment, request, context)
        change(reply, reply.functions[0])
        return reply

    setattr(environment, method, answer)
    return environment


def halve_the_cost(reply, state):
    state.reward += (state.cost - state.cost // 2) / state.baseline_cost
    state.cost //= 2


def set_first_feature(value):
    return lambda reply, state: setattr(state, "observation", np.float32(value).tobytes() + state.observation[4:])


@pytest.mark.parametrize(
    ("method", "change", "cause"),
    [
        ("Reset", set_first_feature(9), "at the start of .* another observation"),
        ("Step", set_first_feature(9), "in step 1 of .* another observation"),
        ("Step", lambda reply, state: setattr(state, "mask", bytes([1] * len(state.mask))), "another mask"),
        ("Step", lambda reply, state: setattr(state, "failure", "crash"), "another mask or failure"),
        ("Step", set_first_feature("nan"), "values that no function has"),
        ("Step", lambda reply, state: setattr(state, "reward", 0.5), "a reward is not the change in cost"),
        ("Step", lambda reply, state: setattr(state, "observation", b"odd"), "not a list of numbers"),
        ("Step", lambda reply, state: reply.ClearField("functions"), "shape"),
        ("Reset", lambda reply, state: reply.ClearField("task"), "did not send"),
    ],
)
def test_each_kind_of_lie_drops_the_server_before_its_episode_is_used(
    training_server, checked, actor, method, change, cause
):
    server_pool, server = checked(tampered(training_server, method, change))
    with pytest.raises(ServerError, match=f"no server is left: .* failed a spot check: .*{cause}"):
        play(server_pool, actor, 1)
    assert server.dropped and not server.tally.episodes


def test_forged_costs_that_fit_their_rewards_are_caught_by_the_compile(training_server, checked, actor):
    server_pool, _ = checked(tampered(training_server, "Step", halve_the_cost))
    with pytest.raises(ServerError, match=r"in step 1 of 'scale_\d' it gave \d+ of \d+ bytes, and the compiler here"):
        server_pool.run(actor.play, 1, np.random.default_rng(0))


def test_a_server_cannot_hide_behind_functions_that_give_no_verdict(training_server, checked, actor):
    server_pool, _ = checked(tampered(training_server, "Reset", lambda reply, _: setattr(reply.task, "ir", b"junk")))
    with pytest.raises(ServerError, match=r"4 of 4 checks gave no verdict.*--check-share 0"):
        play(server_pool, actor, 5)


def test_a_rare_liar_is_dropped_and_the_honest_server_finishes_the_run(training_server, checked, actor, capsys):
    liar = FaultyEnvironment(training_server, ATTACKS["any poor"], share=0.0, seeds=4)
    server_pool, honest, lying = checked(FaultyEnvironment(training_server, seeds=4), liar, share=0.1)
    honest.chance, lying.chance = random.Random(0), random.Random(0)
    play(server_pool, actor, 4 * FIRST_CHECKED)
    liar.share = 0.5
    while not lying.dropped:
        play(server_pool, actor, 1)
    played = liar.played
    assert len(play(server_pool, actor, 4)) == 4 and liar.played == played
    assert not honest.dropped and FIRST_CHECKED <= honest.tally.checked < honest.tally.episodes / 2
    assert lying.disagreed and lying.tally.unchecked and "dropped" in capsys.readouterr().err


def trained(server_pool, folder, steps):
    class Given(Servers):
        def connected(self, policy, workers=0):
            return server_pool

    settings = {"steps": steps, "episode_length": 2, "batch_size": 8, "workers": 1, "evaluation_functions": 1}
    return train(Logdir(folder / "run"), Given(), settings | {"checkpoint_period": 1}, init=str(folder / "start"))


def test_a_run_goes_back_to_before_a_liars_first_unchecked_episode_even_in_an_earlier_sitting(
    training_server, checked, actor, tmp_path, capsys
):
    actor.policy.save(tmp_path / "start")
    liar, run = FaultyEnvironment(training_server, ATTACKS["any poor"], share=0.0, seeds=4), Logdir(tmp_path / "run")
    server_pool, honest = checked(FaultyEnvironment(training_server, seeds=4))
    trained(server_pool, tmp_path, 8)
    sound, best = run.checkpoint(), run.best()

    def sitting(share):
        server_pool, server = checked(liar, share=share)
        server.name, server.tally.checked = "the liar", FIRST_CHECKED
        return server_pool, server

    trained(sitting(share=0.0)[0], tmp_path, 24)
    liar.share = 1.0
    with pytest.raises(ServerError, match="no server is left"):
        trained(sitting(share=1.0)[0], tmp_path, 40)
    assert "went back to step 8" in capsys.readouterr().err
    assert (run.checkpoint().progress, run.checkpoint().config.steps) == (sound.progress, 40)
    for now, then in ((load_policy(run.path / "policy"), sound.policy), (run.best(), best)):
        np.testing.assert_array_equal(now.critic[0][0], then.critic[0][0])

    trained(sitting(share=0.0)[0], tmp_path, 24)
    before = honest.tally.episodes
    assert trained(ServerPool([honest, sitting(share=1.0)[1]]), tmp_path, 40).steps == 40
    assert honest.tally.episodes - before >= (40 - 8) // 2


def test_the_waiting_episodes_of_a_dropped_server_are_not_learned_from(training_server, checked, actor):
    liar = FaultyEnvironment(training_server, ATTACKS["any poor"], share=0.0, seeds=4)
    server_pool, server = checked(liar)
    with RolloutWorkers(server_pool, actor, actor.config, 1, 0) as rollouts:
        while server.tally.episodes < 2:
            time.sleep(0.05)
        liar.share = 1.0
        while not server.dropped:
            time.sleep(0.05)
        with pytest.raises(ServerError, match="failed a spot check"):
            rollouts.take()


def test_a_server_of_an_older_release_is_used_after_a_warning_unless_checks_were_asked_for(
    training_server, checked, actor, capsys
):
    server_pool, server = checked(
        tampered(training_server, "Reset", lambda reply, _: reply.ClearField("task")), required=False
    )
    assert len(play(server_pool, actor, 2)) == 2 and not server.tally.checked
    assert capsys.readouterr().err.count("is not checked") == 1


def test_a_server_with_another_llvm_is_used_after_a_warning_unless_checks_were_asked_for(
    training_server, actor, capsys
):
    environment = FaultyEnvironment(training_server, seeds=4)
    environment.description.compiler, environment.description.llvm_version = "clang-7 7.0.1", "7.0.1"
    with served(environment) as address:
        with Servers([address], check_share=None).connected(actor.policy) as server_pool:
            assert play(server_pool, actor, 1)[0].steps == 2
        assert "is not checked" in capsys.readouterr().err
        with pytest.raises(ServerError, match=r"cannot be checked: .*7\.0\.1.*--check-share 0"):
            Servers([address], check_share=0.05).connected(actor.policy).__enter__()


def test_honest_servers_of_both_engines_pass_every_check(training_server, tiny_corpus, actor, tmp_path, capsys):
    actor.policy.save(tmp_path)
    with (
        local_server([tiny_corpus], tmp_path, engine="llvmlite", jobs=1) as embedded,
        Servers([training_server, embedded], check_share=1.0).connected(actor.policy) as server_pool,
    ):
        servers = {server_pool.deliver(actor.play, 2, np.random.default_rng(seed))[1] for seed in range(6)}
    assert [(server.tally.checked, server.tally.inconclusive) for server in servers] == [(3, 0)] * 2
    assert "dropped" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("code", "backend", "cause"),
    [
        ('void f(void) { __asm__(".incbin \\"SECRET\\""); }', (), "refuses the assembly"),
        ("void f(void) {}", ("-stats",), "not in the catalogue"),
        ("void g(void) {}", (), "does not define 'f'"),
    ],
)
def test_a_remote_servers_function_gets_no_more_trust_than_a_clients(
    training_client, toolchain, tmp_path, code, backend, cause
):
    (secret := tmp_path / "secret").write_text("secret")
    ir = front_end_bitcode(toolchain.compiler, ["-Oz"], code.replace("SECRET", str(secret)).encode(), "c")
    with pytest.raises(StatusError, match=cause):
        training_client.reset(0, task=Task(name="f", ir=ir, backend=backend))
