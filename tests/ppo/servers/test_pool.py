import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest
from faulty_environment import FaultyEnvironment, served

from env_service import client as client_module
from env_service.local_server import local_server
from passopt.errors import LimitError, ServerError
from ppo.checkpoint import Logdir
from ppo.config import Config
from ppo.evaluation import Evaluation
from ppo.rollout.actor import Actor
from ppo.rollout.workers import RolloutWorkers
from ppo.runs import train
from ppo.servers import endpoint
from ppo.servers.sources import Servers


@pytest.fixture
def policy(preferring):
    return preferring({})


@pytest.fixture
def relay(training_server):
    """Makes honest servers that are quick to start and stop."""
    return lambda: FaultyEnvironment(training_server, seeds=4)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


def episode(client, interrupt=lambda client: None):
    opened = client.reset(0)
    interrupt(client)
    return client.step(opened.episode_id, 1).functions[0].cost, client.address


def once(action):
    pending = [action]
    return lambda client: pending and pending.pop()(client)


def test_an_episode_in_which_a_server_is_lost_is_played_again_on_another(relay, training_server, policy):
    with ExitStack() as first:
        address = first.enter_context(served(relay()))
        with Servers([address, training_server]).connected(policy) as server_pool:
            cost, used = server_pool.run(episode, prefer=0)
            assert used == address
            assert server_pool.run(episode, once(lambda _: first.close()), prefer=0) == (cost, training_server)


@pytest.mark.parametrize("status", [grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.ABORTED])
def test_an_episode_whose_step_is_refused_for_now_is_closed_and_played_again(relay, policy, status):
    busy, refuse = relay(), once(lambda context: context.abort(status, "try later"))
    busy.Step = lambda request, context: refuse(context) or FaultyEnvironment.Step(busy, request, context)
    with served(busy) as address, Servers([address]).connected(policy) as server_pool:
        assert server_pool.run(Actor(policy, Config()).play, 1, np.random.default_rng(0)).steps == 1
    assert busy.played == 2 and not busy._episodes


def test_a_servers_limit_on_episode_length_is_kept_to_or_named_and_never_waited_out(tiny_corpus, policy, tmp_path):
    policy.save(tmp_path)
    with (
        local_server([tiny_corpus], tmp_path, jobs=1, limits=["episode_length=18"]) as address,
        Servers([address], wait_seconds=0).connected(policy) as server_pool,
    ):
        assert server_pool.run(Actor(policy, Config()).play, 2, np.random.default_rng(0)).steps == 2
        with pytest.raises(LimitError, match="limit of 18: start it with --limit episode_length=19"):
            Evaluation(server_pool, Config(episode_length=3), 1)


def test_workers_past_a_servers_limit_on_calls_wait_their_turn(relay, policy, monkeypatch):
    monkeypatch.setattr(endpoint, "_MOST_JOBS", 1)
    alone = threading.Lock()

    def job(client):
        assert alone.acquire(blocking=False)
        client.describe()
        alone.release()

    with (
        served(relay()) as address,
        Servers([address]).connected(policy) as server_pool,
        ThreadPoolExecutor(4) as threads,
    ):
        list(threads.map(server_pool.run, [job] * 8))


def test_an_evaluation_waits_for_a_restarted_server_and_gives_the_same_gain(relay, policy, port, capsys):
    with ExitStack() as running:
        address = running.enter_context(served(relay(), port))
        with Servers([address]).connected(policy) as server_pool, ThreadPoolExecutor() as threads:
            # An evaluation measures no policy twice.
            first, second = (Evaluation(server_pool, Config(evaluation_functions=4, episode_length=2), 2) for _ in "12")
            before = first.gain(None)
            running.close()
            after = threads.submit(second.gain, None)
            while "lost the server" not in capsys.readouterr().err:
                time.sleep(0.05)
            running.enter_context(served(relay(), port))
            assert after.result() == before
    assert "is back" in capsys.readouterr().err


def test_a_server_that_comes_back_with_other_actions_is_not_used(relay, rash_server, policy, port, capsys):
    with ExitStack() as running:
        address = running.enter_context(served(relay(), port))
        with Servers([address], wait_seconds=0).connected(policy) as server_pool:
            running.close()
            with pytest.raises(ServerError, match=f"no server is left after 0 s of waiting: .*{address}"):
                server_pool.run(episode)
            running.enter_context(served(stranger := FaultyEnvironment(rash_server), port))
            while "cannot take" not in capsys.readouterr().err:
                time.sleep(0.1)
            with pytest.raises(ServerError, match="other actions"):
                server_pool.run(episode)
    assert not stranger.played


def test_with_no_server_left_the_run_saves_and_stops(relay, tmp_path):
    settings = {"first_layer": 8, "second_layer": 0, "episode_length": 1, "batch_size": 4, "evaluation_functions": 1}
    with ExitStack() as running, ThreadPoolExecutor() as threads:
        servers = Servers([running.enter_context(served(environment := relay()))], wait_seconds=0.5)
        run = threads.submit(train, Logdir(tmp_path), servers, settings | {"steps": 1000, "checkpoint_period": 1000})
        while environment.played < 80 and not run.done():
            time.sleep(0.01)
        running.close()
        with pytest.raises(ServerError, match=r"no server is left after 0\.5 s"):
            run.result()
    assert Logdir(tmp_path).checkpoint().progress.steps >= 40


def test_a_server_of_another_objective_is_refused(relay, policy):
    environment = relay()
    environment.description.objective = "speed"
    with served(environment) as address:
        for attempt in (Servers([address]).action_names, Servers([address]).connected(policy).__enter__):
            with pytest.raises(ServerError, match="measures 'speed', and this run is for size"):
                attempt()


def test_the_faster_server_plays_more_episodes(relay, policy):
    quick, stuck, release = relay(), relay(), threading.Event()
    stuck.Step = lambda request, context: release.wait() and FaultyEnvironment.Step(stuck, request, context)
    config = Config(episode_length=1, workers=4)
    with served(stuck) as one, served(quick) as other, Servers([one, other]).connected(policy) as server_pool:
        try:
            with RolloutWorkers(server_pool, Actor(policy, config), config, 4, 0) as rollouts:
                for _ in range(40):
                    rollouts.take()
                assert 1 <= stuck.played <= 2 and quick.played >= 40
                release.set()
        finally:
            release.set()


@pytest.mark.parametrize("stroke", [signal.SIGKILL, signal.SIGSTOP])
def test_the_trainers_own_server_is_started_again_if_it_dies_or_hangs(tiny_corpus, policy, monkeypatch, stroke):
    others = set(psutil.Process().children())
    with Servers(corpus=[tiny_corpus]).connected(policy) as server_pool:
        (server,) = set(psutil.Process().children()) - others
        cost, address = server_pool.run(episode)
        monkeypatch.setattr(client_module.Client.describe, "__defaults__", (3.0,))
        again, new_address = server_pool.run(episode, once(lambda _: os.kill(server.pid, stroke)))
        assert again == cost and new_address != address and not server.is_running()
    assert set(psutil.Process().children()) <= others
