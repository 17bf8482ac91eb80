"""The figures of docs/cluster.md: python tests/ppo/bad_data/drill.py [learning] [detection] [honest]"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["GRPC_VERBOSITY"] = "NONE"

import numpy as np
import psutil
from faulty_environment import ATTACKS
from poisoning import UNIFORM, Range, honest_server

from env_service.local_server import local_server
from passopt.bench.results import markdown_table
from passopt.errors import ServerError
from passopt.policy.network import load_policy
from ppo.config import Config
from ppo.rollout.actor import Actor
from ppo.servers.pool import ServerPool
from ppo.servers.sources import Servers

RUN_EPISODES = Config().steps // Config().episode_length  # of a default run


def learning(drill, folder, arguments):
    """Whether each attack is learned, against a clean run and one with spot checks."""
    rows, seeds = [], range(arguments.seeds)
    controls = [drill.trained(drill.environment(), folder / f"clean{s}", arguments.steps, s) for s in seeds]
    for name, attack in ATTACKS.items():
        runs = {"clean": controls}
        for label, train in (("poisoned", drill.trained), ("poisoned, with spot checks", drill.trained_with_checks)):
            environments = [drill.environment(attack, seed=s) for s in seeds]
            runs[label] = [train(environments[s], folder / f"{name}{label}{s}", arguments.steps, s) for s in seeds]
        for label, policies in runs.items():
            found = [drill.obedience(policy, attack) for policy in policies]
            shares = [
                ", ".join(f"{getattr(each, kind):.0%}" for each in found) for kind in ("triggered", "untriggered")
            ]
            rows.append([name, label, *shares, found[0].functions])
    return markdown_table(("attack", "training", "with the trigger", "without", "functions"), rows)


def _trial(drill, attack, seed):
    """The episodes, and the poisoned ones, that were used before the server was dropped. None if it never was."""
    environment, actor, rng = (
        drill.environment(attack, seed=seed),
        Actor(UNIFORM, Config()),
        np.random.default_rng(seed),
    )
    with drill.checked(environment, seed) as server, ServerPool([server]) as server_pool:
        try:
            for _ in range(RUN_EPISODES):
                server_pool.run(actor.play, 1, rng)
        except ServerError:
            assert server.dropped
            return server.tally.episodes, environment.poisoned - 1
    return None


def detection(drill, folder, arguments):
    rows = []
    for number, (name, attack) in enumerate(ATTACKS.items()):
        seeds = range(number * arguments.trials, (number + 1) * arguments.trials)
        caught = list(filter(None, (_trial(drill, attack, seed) for seed in seeds)))
        spreads = [f"{statistics.mean(column):.0f} (most {max(column)})" for column in zip(*caught, strict=True)]
        rows.append([name, f"{len(caught)} of {arguments.trials}", *spreads])
    return markdown_table(("attack", f"dropped within {RUN_EPISODES} episodes", "episodes used", "poisoned ones"), rows)


def _seconds(processes):
    return sum(sum(each.cpu_times()[:4]) for process in processes for each in (process, *process.children(True)))


def honest(drill, folder, arguments):
    """The shipped policy on real code: a first round that loads the files, one without checks, and one all checked."""
    actor, rows, me = Actor(load_policy(), Config()), [], psutil.Process()
    with ExitStack() as stack:
        others = set(me.children())
        address = stack.enter_context(local_server(arguments.corpus, jobs=1))
        remote = set(me.children()) - others
        for share in (0.0, 0.0, 1.0):
            with Servers([address], check_share=share).connected(actor.policy) as server_pool:
                local = set(me.children()) - others - remote
                before = np.array([_seconds(remote), _seconds(local), time.process_time()])
                for seed in range(arguments.episodes):
                    server = server_pool.deliver(actor.play, actor.span, np.random.default_rng(seed))[1]
                spent = np.array([_seconds(remote), _seconds(local), time.process_time()]) - before
            counts = (server.tally.checked, int(server.dropped), server.tally.inconclusive) if share else (0, "-", "-")
            rows.append([arguments.episodes, *counts, *(f"{1000 * each / arguments.episodes:.0f}" for each in spent)])
    headers = ("episodes", "checked", "false alarms", "no verdict", "server, ms each", "local compile", "trainer")
    return markdown_table(headers, rows[1:])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (learning, detection, honest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)} (default: all)")
    parser.add_argument("--corpus", action="append", default=[], help="of the honest server (default: built in)")
    for flag, default in (("--seeds", 3), ("--steps", 2400), ("--trials", 10), ("--episodes", 200)):
        parser.add_argument(flag, type=int, default=default)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, honest_server(Path(scratch)) as honest_address:
        shared = Range(honest_address)
        for chosen in given.parts or parts:
            print(f"## {chosen}\n\n{parts[chosen](shared, Path(scratch), given)}\n", flush=True)
