import json
import math
import os
import shutil
import signal
import socket
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from env_service.client import Client
from env_service.local_server import local_server
from passopt.errors import InputError, PassoptError, ServerError
from passopt.policy.actions import ActionSet
from passopt.policy.network import load_policy
from ppo.checkpoint import Logdir, RunProgress, RunSources
from ppo.model.initialisation import fresh_policy
from ppo.rollout.actor import EpisodeGain, Rollout
from ppo.runs import evaluate, train
from ppo.servers.pool import ServerPool
from ppo.servers.sources import Servers
from ppo.training import Summaries

SMALL = {"first_layer": 8, "second_layer": 0, "episode_length": 2, "batch_size": 4, "evaluation_functions": 3}


def curves(folder):
    """Each tag's steps and values, in the order written and with nothing purged."""
    found = {}
    for path in sorted(folder.glob("events.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_very_short_run_updates_logs_and_leaves_a_policy(training_server, tmp_path):
    report = train(Logdir(tmp_path), Servers([training_server] * 2), {"steps": 50, "evaluation_functions": 2})
    assert (report.steps, report.updates) == (50, 1)
    policy = load_policy(tmp_path)
    assert policy.training["steps"] == 50 and policy.mean.any() and policy.actor[-1][0].any()
    assert curves(tmp_path).keys() >= {
        *("episode/reward", "episode/reward_moving_average", "gain/overall", "gain/development", "actions"),
        *("loss/actor", "loss/critic", "learning_rate/actor", "learning_rate/critic", "speed/steps_per_second"),
        *("ppo/ratio", "ppo/kl", "ppo/clip_fraction", "ppo/entropy", "ppo/explained_variance"),
        *(f"gradient_norm/{network}_{layer}" for network in ("actor", "critic") for layer in range(3)),
    }

    assert report.starting_gain == report.random_gain
    assert [step for step, _ in curves(tmp_path)["gain/development"]] == list(range(0, 51, 5))

    assert train(Logdir(tmp_path), Servers([training_server]), {"steps": 70}).steps == 70
    assert np.array_equal(load_policy(tmp_path / "policy").mean, policy.mean)


# The stock passes hoist the invariant out of the loop, which costs bytes.
_LOOP = "void f@(int *p, int n, int k) { for (int i = 0; i < n; i++) put(p[i] * (k * n + (k ^ @) * (n | 5))); }\n"


def test_training_turns_a_policy_that_gains_nothing_into_one_that_gains_what_the_best_action_does(tmp_path):
    (source := tmp_path / "loops.c").write_text("void put(int);" + "".join(_LOOP.replace("@", n) for n in "23456789"))
    policy = fresh_policy(ActionSet(["stop", "start:reg2mem", "start:sink,tailcallelim"]), (8,), 0)
    policy.actor[-1][1][1] = 1
    policy.save(first := tmp_path / "first")
    settings = {"episode_length": 1, "evaluation_functions": 1, "steps": 96, "batch_size": 16, "workers": 1}
    with local_server([source], first, jobs=1) as address, Client(address) as client:
        best = client.step(client.reset(0, "development").episode_id, 2).functions[0]
        before = evaluate(Logdir(first), Servers([address]), settings)
        settings |= {"actor_learning_rate": 0.05, "critic_warmup": 0}
        after = train(Logdir(tmp_path / "run"), Servers([address]), settings, str(first))
        assert evaluate(Logdir(tmp_path / "run"), Servers([address]), {}) == after
    assert before.gain == after.starting_gain == 0 < after.gain == pytest.approx(1 - best.cost / best.baseline_cost)
    assert before.starting_gain is None
    steps, gains = zip(*curves(tmp_path / "run")["gain/development"], strict=True)
    assert len(steps) == 11 and list(steps) == sorted(set(steps))
    assert (steps[0], gains[0], steps[-1], gains[-1]) == (0, 0, 96, pytest.approx(after.gain))


class Refused(Exception):
    """Ends a run at the moment when it would start its server."""


def sources_of(job, logdir, **given):
    """Return the sources with which `job` would start the server of the run in `logdir`."""

    class Unstarted(Servers):
        def connected(self, policy, workers=0):
            raise Refused(self.corpus, self.target)

    with pytest.raises(Refused) as refusal:
        job(logdir, Unstarted(**given), {})
    return refusal.value.args


def test_a_run_remembers_its_corpus_and_target_and_one_that_is_gone_is_an_error(training_client, tmp_path, monkeypatch):
    class Given(Servers):
        def connected(self, policy, workers=0):
            return ServerPool.of([training_client])

    first, second = tmp_path / os.fsdecode(b"caf\xe9.c"), tmp_path / "b.c"
    first.touch(), second.touch(), monkeypatch.chdir(tmp_path)
    fresh_policy(ActionSet(training_client.describe().action_names), (8,), 0).save(tmp_path / "first")
    logdir, settings = Logdir(tmp_path / "run"), SMALL | {"steps": 4, "workers": 1}
    train(logdir, Given(corpus=[Path(first.name)], target="thumb2"), settings, "first")
    monkeypatch.chdir("/")
    assert sources_of(train, logdir) == sources_of(evaluate, logdir) == ([first], "thumb2")

    first.unlink()
    before = contents(logdir.path)
    with pytest.raises(InputError, match="which is gone: if it has moved, give --corpus"):
        train(logdir, Servers(), {"steps": 8})
    assert contents(logdir.path) == before
    train(logdir, Given(corpus=[second]), {})
    assert sources_of(train, logdir) == ([second], "thumb2")


def test_a_run_that_does_not_know_its_corpus_never_takes_the_built_in_one_silently(tmp_path, capsys):
    shutil.copy(Path(__file__).parents[1] / "formats/checkpoint-1.npz", tmp_path / "checkpoint.npz")
    logdir = Logdir(tmp_path)
    for target in (None, "thumb2"):
        assert sources_of(train, logdir, target=target) == ((), target)
        assert "did not store its corpus" in capsys.readouterr().err
    logdir.save(replace(logdir.checkpoint(), sources=RunSources(remote=True)))
    for target in (None, "thumb2"):
        with pytest.raises(InputError, match="give --env again, or --corpus"):
            sources_of(train, logdir, target=target)


def test_the_starting_policy_stays_the_best_until_one_beats_it(training_server, preferring, tmp_path):
    preferring({}).save(tmp_path / "first")
    settings = SMALL | {"steps": 8}  # all within the critic's warm-up, so the actor is no better
    train(Logdir(tmp_path / "run"), Servers([training_server]), settings, str(tmp_path / "first"))
    assert not load_policy(tmp_path / "run").training
    assert load_policy(tmp_path / "run/policy").training["steps"] == 8


def test_a_failed_build_drops_its_episode_and_training_goes_on(rash_server, tmp_path):
    report = train(Logdir(tmp_path, True), Servers([rash_server]), SMALL | {"steps": 40, "episode_length": 1})
    assert report.failures["error"] > 0 and report.updates > 1
    assert report.episodes + report.failures["error"] == report.steps == 40


def test_a_run_in_which_every_build_fails_stops(rash_server, rashly_preferring, tmp_path):
    rashly_preferring({"append:no-such-pass": 50}).save(tmp_path / "first")
    with pytest.raises(PassoptError, match="200 by error"):
        train(Logdir(tmp_path / "run", True), Servers([rash_server]), SMALL, str(tmp_path / "first"))


def test_a_server_with_other_actions_is_refused(training_server, tmp_path):
    with pytest.raises(ServerError, match="other actions"):
        train(Logdir(tmp_path), Servers([training_server]), {}, "shipped")


def test_overall_gain_is_by_bytes_and_failures_are_counted_by_reason():
    def episode(gain, size):
        return Rollout(2, outcomes=(EpisodeGain(gain, size),))

    progress = RunProgress()
    for each in (episode(0.5, 100), Rollout(1, failures=("crash",)), episode(0, 300), Rollout(3, failures=("crash",))):
        progress = progress.with_rollout(each)
    assert progress == RunProgress(8, 0, 2, 1.0, 0.25, 400, 50, {"crash": 2}, math.log(0.5), gains=0.5)


def test_curves_go_on_from_the_checkpoint_even_if_the_last_record_was_torn(tmp_path):
    killed = Summaries(tmp_path, 0)
    for step in (10, 20, 30, 40):
        killed.write(step, {"loss": 1})
    killed.close()
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-5])
    for checkpoint_step, step in ((40, 50), (20, 25)):
        resumed = Summaries(tmp_path, checkpoint_step)
        resumed.write(step, {"loss": 2})
        resumed.close()
    assert curves(tmp_path) == {"loss": [(10, 1), (20, 1), (25, 2)]}


def wait_for_step(process, folder, step):
    deadline = time.monotonic() + 600
    while not ((state := Logdir(folder).checkpoint()) and state.progress.steps >= step):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.2)


def test_the_command_resumes_a_killed_run_saves_on_sigterm_and_evaluates_without_a_change(
    passopt_command, run_passopt, tiny_corpus, training_server, tmp_path
):
    folder, config, logdir = tmp_path / "my run", tmp_path / "config.toml", Logdir(tmp_path / "my run")
    settings = SMALL | {"decay_period": 2, "decay_factor": 0.99, "actor_learning_rate": 0.01, "workers": 1}
    train(logdir, Servers([training_server]), settings | {"steps": 28})
    last_saved = logdir.checkpoint()
    train(logdir, Servers([training_server]), {"steps": 40})
    logdir.save(last_saved)  # as `kill -9` leaves it, with curves past the checkpoint. The drills send the real signal
    killed = last_saved.progress

    config.write_text("checkpoint_period = 7\nsteps = 100000\n")
    command = [passopt_command, "train", "-t", "y", "-l", folder, "--config", config, "--corpus", tiny_corpus]
    variables = os.environ | {"KERAS_BACKEND": "jax"}  # the user's choice for other work
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as process:
        try:
            wait_for_step(process, folder, killed.steps + 1)
            loaded = Path(f"/proc/{process.pid}/maps").read_text()
        finally:
            process.send_signal(signal.SIGTERM)
        errors = process.stderr.read()
    assert process.returncode == 130
    assert "tensorflow" in loaded and "llvmlite" not in loaded and "libLLVM" not in loaded
    saved = Logdir(folder).checkpoint().progress
    assert f"resuming at step {killed.steps}," in errors and f"saved at step {saved.steps}:" in errors
    assert f"on {tiny_corpus}" in errors
    assert "Traceback" not in errors and "WARNING" not in errors and "\x1b" not in errors

    steps, rates = zip(*curves(folder)["learning_rate/actor"], strict=True)
    assert list(steps) == sorted(set(steps)) and len(steps) > killed.updates
    assert rates == pytest.approx([0.01 * 0.99 ** (update // 2) for update in range(len(steps))])

    before = contents(folder)
    words = ("train", "-t", "N", "-l", folder, "--env", training_server, "--check-share", "0", "--json")
    result = run_passopt(*words, env={"PYTHONPROFILEIMPORTTIME": "1"})
    report = json.loads(result.stdout)
    assert (report["steps"], report["updates"], report["episodes"]) == (saved.steps, saved.updates, saved.episodes)
    assert report["learning_rate"] == pytest.approx(0.01 * 0.99 ** (saved.updates // 2))
    assert report["gain"] == report["starting_gain"] == report["random_gain"] == 0  # no action shrinks these functions
    assert contents(folder) == before and "tensorflow" not in result.stderr


@pytest.fixture
def no_server():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-t N", "there is no policy in runs/default"),
        ("-t Y --env {}", "no server answers"),
        ("-t Y --corpus missing.c", "missing.c"),
        ("-t Y --objective speed --corpus a.c", "--workloads"),
        ("-t Y --workloads a.toml", "--objective speed"),
        ("-t Y --algorithm DQN --repeats 2", "repeats is for the actor-critic learners"),
        ("-t Y --algorithm sarsa", "sarsa"),
    ],
)
def test_what_cannot_be_done_gets_one_line_and_leaves_no_file(run_passopt, no_server, tmp_path, words, cause):
    result = run_passopt("train", *words.format(no_server).split(), cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert cause in result.stderr and not contents(tmp_path)


@pytest.mark.parametrize(
    ("words", "cause"), [("--steps 0", "--steps: must be a whole number from 1"), ("--check-share 1", "named by --env")]
)
def test_a_flag_out_of_range_or_of_no_effect_is_wrong_usage(run_passopt, tmp_path, words, cause):
    result = run_passopt("train", "-t", "Y", *words.split(), cwd=tmp_path)
    assert result.returncode == 2 and cause in result.stderr


_SUM = """
#include <stdio.h>
__attribute__((noinline)) unsigned mix(unsigned x) { for (int i = 0; i < 40; i++) x = x * 33 + (x >> 7); return x; }
int main(void) { unsigned x = 1; for (int i = 0; i < 20000; i++) x = mix(x) ^ i; printf("%u\\n", x); }
"""


def test_a_run_for_speed_counts_program_steps_and_shows_the_speed_up(toolchain, tmp_path):
    if toolchain.engine != "libllvm":
        pytest.skip("the speed objective needs clang")
    (tmp_path / "sum.c").write_text(_SUM)
    (workloads := tmp_path / "sum.toml").write_text('[[workload]]\nname = "sum"\nsources = ["sum.c"]\nrun = "{exe}"\n')
    logdir, servers = Logdir(tmp_path / "run"), Servers(objective="speed", workloads=[workloads])
    report = train(logdir, servers, {"steps": 4, "episode_length": 2, "evaluation_functions": 1})
    assert (report.objective, report.steps, report.episodes, report.functions) == ("speed", 4, 2, 1)
    assert load_policy(logdir.path).objective == logdir.checkpoint().policy.objective == "speed"
    logged = curves(logdir.path)
    assert logged["speedup/overall"][-1][1] == pytest.approx(1 / (1 - logged["gain/overall"][-1][1]))
    assert logged["speedup/development"][-1][1] >= 1
