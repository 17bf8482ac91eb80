import json
import os
import time

import numpy as np
import pytest

from env_service.client import Client
from env_service.environment.service import _OpenEpisodes
from env_service.environment.size import RewardedEpisode, SizeSource
from env_service.limits import ServerLimits
from env_service.local_server import local_server
from env_service.server.confinement import ClientCodeLoader
from env_service.server.interceptor import UnknownEpisode
from env_service.v1.environment_pb2 import ResetRequest
from passopt.catalogue import STOCK
from passopt.corpus.sampling import TaskSampler
from passopt.corpus.sources import open_corpora
from passopt.engines.interface import Measurement
from passopt.policy.actions import STOP, default_actions
from passopt.policy.episode import Episode
from passopt.policy.network import load_policy


@pytest.fixture(scope="module")
def action(client):
    return client.describe().action_names.index


def test_describe_names_every_action_and_feature_of_the_policy(client):
    described, policy = client.describe(), load_policy()
    function = client.reset(0).functions[0]
    assert described.action_names[: len(policy.action_names)] == policy.action_names
    assert described.action_names[-1] == "append:no-such-pass"
    assert function.observation.shape == (len(described.feature_names),)
    assert function.mask.shape == (len(described.action_names),)


def test_a_seed_names_one_function_and_the_splits_share_none(client):
    def names(split):
        return [client.reset(seed, split).functions[0].name for seed in range(12)]

    training = names("training")
    assert names("training") == training
    assert len(set(training)) > 1
    assert not set(training) & set(names("development"))


@pytest.mark.parametrize("keep_best", [True, False])
def test_rewards_add_up_to_the_gain(client, action, keep_best):
    opened = client.reset(1, length=8, keep_best=keep_best)
    assert opened.functions[0].cost == opened.functions[0].baseline_cost > 0
    results = [client.step(opened.episode_id, action("start:reg2mem"))]
    rng = np.random.default_rng(0)
    for _ in range(7):
        results.append(client.step(opened.episode_id, rng.choice(np.flatnonzero(results[-1].functions[0].mask)[1:])))
    states = [result.functions[0] for result in results]
    assert states[0].reward < 0
    assert sum(state.reward for state in states) == pytest.approx(1 - states[-1].cost / states[-1].baseline_cost)
    assert [result.truncated for result in results] == [False] * 7 + [True]
    assert not any(result.terminated for result in results)


@pytest.mark.parametrize("keep_best", [True, False])
def test_a_step_that_grows_the_function_is_undone_only_with_keep_best(client, action, keep_best):
    opened = client.reset(1, keep_best=keep_best)
    stock = client.step(opened.episode_id, action(f"start:{','.join(STOCK)}")).functions[0]
    grown = client.step(opened.episode_id, action("append:reg2mem")).functions[0]
    assert (stock.reward, stock.cost) == (0, stock.baseline_cost)
    assert (grown.reward == 0, grown.changed, grown.passes == stock.passes) == (keep_best, not keep_best, keep_best)


def test_stop_ends_and_closes_the_episode(client, refusal):
    opened = client.reset(0)
    result = client.step(opened.episode_id, STOP)
    assert (result.terminated, result.truncated, result.functions[0].reward) == (True, False, 0)
    refusal("NOT_FOUND", client.step, opened.episode_id, STOP)
    client.close_episode(opened.episode_id)


def test_an_episode_that_is_kept_open_can_be_observed_but_not_stepped_after_its_end(client, refusal):
    episode_id = client.reset(0, keep_open=True).episode_id
    client.step(episode_id, STOP)
    (found,) = client.observe(episode_id, "assembly")
    assert "ret" in found.assembly and found.ir is found.bitcode is found.autophase is found.graph is None
    for ended in (episode_id, client.fork(episode_id)):
        refusal("NOT_FOUND", client.step, ended, 1)


def test_every_listed_function_opens_though_a_file_is_built_twice_and_one_is_placed(tmp_path, toolchain, pool):
    (tmp_path / "a.c").write_text(
        'int f(int x) { return x * N; } __attribute__((section(".ram"))) int placed(int x) { return x + N; }'
    )
    commands = [{"directory": str(tmp_path), "file": "a.c", "command": f"cc -DN={n} -c a.c"} for n in (5, 9)]
    (tmp_path / "compile_commands.json").write_text(json.dumps(commands))
    loader = ClientCodeLoader(toolchain.compiler, pool, ServerLimits())
    source = SizeSource(default_actions(), lambda: open_corpora([tmp_path], toolchain.compiler, pool), loader)
    names = source.names("training").functions
    episodes = [source.sample("training", ResetRequest(function=name))[0] for name in names]
    assert len({episode.observe(["ir"])[0].ir for episode in episodes}) == len(names) == 2


def test_a_failed_compile_is_a_result_and_its_action_is_then_masked(client, action):
    opened, failing = client.reset(0), action("append:no-such-pass")
    failed = client.step(opened.episode_id, failing)
    assert (failed.failure, failed.functions[0].reward, failed.functions[0].mask[failing]) == ("error", 0, False)
    assert client.step(opened.episode_id, failing).failure is None  # masked, so not compiled
    assert client.step(opened.episode_id, action("start:reg2mem")).functions[0].changed


def test_a_fork_goes_on_by_itself_with_the_same_results(client, action):
    original = client.reset(2, keep_best=False).episode_id
    client.step(original, action("start:reg2mem"))
    twin = client.fork(original)
    first = client.step(original, 1).functions[0]
    client.close_episode(original)
    second = client.step(twin, 1).functions[0]
    assert first.changed and (first.cost, first.reward, first.passes) == (second.cost, second.reward, second.passes)
    np.testing.assert_array_equal(first.observation, second.observation)


def test_a_whole_program_has_a_reward_for_every_function(client, action):
    opened = client.reset(0, whole_program=True)
    stepped = client.step(opened.episode_id, action("start:reg2mem")).functions
    assert [f.name for f in stepped] == [f.name for f in opened.functions] and len(stepped) == 4
    assert all(f.changed and f.reward == pytest.approx(f.gain) and f.reward < 0 for f in stepped)


def test_bad_requests_get_their_statuses(client, refusal):
    opened = client.reset(0)
    assert "no action" in refusal("INVALID_ARGUMENT", client.step, opened.episode_id, 1 << 30)
    assert "validation" in refusal("FAILED_PRECONDITION", client.reset, 0, "validation")
    refusal("RESOURCE_EXHAUSTED", client.reset, 0, length=1 << 30)
    refusal("NOT_FOUND", client.fork, "é" * 100_000)


def test_open_episodes_are_bounded(limited_client, refusal):
    with limited_client(episodes=2) as client:
        first = client.reset(0).episode_id
        client.fork(first)
        refusal("RESOURCE_EXHAUSTED", client.reset, 0)
        refusal("RESOURCE_EXHAUSTED", client.fork, first)
        client.close_episode(first)
        assert client.reset(0).functions


def test_a_vanished_clients_episode_expires_and_makes_room(limited_client, refusal):
    with limited_client(episodes=1, idle_seconds=0.05) as client:
        left = client.reset(0).episode_id
        time.sleep(0.1)
        assert client.reset(0).functions
        refusal("NOT_FOUND", client.step, left, 1)


def test_a_baseline_of_zero_divides_nothing_by_zero(program, toolchain, pool):
    (corpus,) = open_corpora([program], toolchain.compiler, pool)
    task, actions = (
        TaskSampler(corpus, corpus.entries("training"), toolchain.compiler, pool).tasks(0)[0],
        default_actions(),
    )
    episode = Episode(task, actions, actions.available(pool.info.passes))
    state = RewardedEpisode(episode, Measurement(b"", size=0), pool).step(int(actions.starts[0]))
    assert state.reward == -state.cost < 0


def test_the_embedded_engine_serves_both_services(program, refusal):
    with local_server([program], engine="llvmlite", jobs=1) as address, Client(address) as client:
        opened = client.reset(0)
        mask = opened.functions[0].mask
        assert client.describe().engine == "llvmlite" and 1 < mask.sum() < len(mask)
        assert client.step(opened.episode_id, np.flatnonzero(mask)[-1]).functions[0].reward >= 0
        result = client.optimise(program.read_text(), "c", effort="fast")
        assert 0 < result.bytes <= result.baseline_bytes
        assert "reads no files" in refusal("INVALID_ARGUMENT", client.optimise, f'#include "{program}"', "c")


def test_a_server_for_size_loads_no_code_for_speed(serve, program, tmp_path):
    variables = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    with (
        (tmp_path / "imports").open("w") as log,
        serve("--corpus", program, stderr=log, env=variables) as (_, address),
        Client(address) as client,
    ):
        client.step(client.reset(0).episode_id, 1)
    imports = (tmp_path / "imports").read_text()
    assert "env_service.environment.size" in imports
    assert "environment.speed" not in imports and "passopt.tuning" not in imports


def test_an_episode_in_a_long_step_does_not_expire():
    episodes = _OpenEpisodes(ServerLimits(idle_seconds=600))
    busy, idle = episodes.open(object()), episodes.open(object())
    with episodes.use(busy):
        for slot in episodes._slots.values():
            slot.used -= 601
        assert episodes.count() == 1
    with episodes.use(busy), pytest.raises(UnknownEpisode), episodes.use(idle):
        pass
