"""`passopt bench intake`: the steps that one learner takes in, beside those that one compile core gives."""

import importlib.util
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import cast

import numpy as np
import psutil
from msgspec import Struct, structs

from env_service.client import Client
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.subjects import Benchmark
from passopt.policy.network import Policy
from ppo.checkpoint import Checkpoint, Logdir, Origin, RunProgress
from ppo.config import Config, new_config
from ppo.evaluation import Evaluation
from ppo.rollout.actor import Actor
from ppo.rollout.runner import Rollout
from ppo.servers.pool import JOBS_FOR_A_CORE, Result, ServerPool
from ppo.servers.sources import Servers

EPISODES, STEPS = 48, 3072
# Learner, steps in an update, and steps in a gradient.
SETTINGS = (("ppo", 96, 64), ("ppo", 1024, 512), ("impala", 1024, 1024))
# The weights stay where the episodes were played, or PPO would end its updates early and seem quicker.
_STANDSTILL = {"actor_learning_rate": 1e-12, "critic_learning_rate": 1e-12, "checkpoint_period": 10**9}


class Intake(Struct, frozen=True):
    policy: str
    through_ray: bool
    algorithm: str
    batch_size: int
    minibatch_size: int
    learner_rate: float  # steps for each CPU second of the trainer's process
    compile_rate: float  # steps for each CPU second of all other processes


def _played(client: Client, actor: Actor, seed: int) -> Rollout:
    return actor.play(client, actor.span, np.random.default_rng(seed))


def _recalled(client: Client, recorded: Sequence[Rollout], number: int, *_: object) -> Rollout:
    return recorded[number % len(recorded)]


@dataclass(frozen=True)
class _Replay:
    """A member whose jobs go to the real pool with their weights, and come back with a recorded episode."""

    pool: ServerPool
    recorded: Sequence[Rollout]
    numbers: Iterator[int] = field(default_factory=count)
    width: int = JOBS_FOR_A_CORE
    trouble: None = None
    dropped: bool = False

    def run(self, job: Callable[..., Result], arguments: Sequence[object]) -> Result:
        return cast(Result, self.pool.run(_recalled, self.recorded, next(self.numbers), *arguments))


def _descendants_seconds() -> float:
    seconds = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def _record(pool: ServerPool, policy: Policy) -> tuple[list[Rollout], float]:
    """The second round is timed. A long run has read most files before, and a faster core asks more of the learner."""
    actor = Actor(policy, Config())
    for _ in range(2):
        before = _descendants_seconds()
        rollouts = [pool.run(_played, actor, seed) for seed in range(EPISODES)]
    rate = sum(rollout.steps for rollout in rollouts) / (_descendants_seconds() - before)
    return [rollout for rollout in rollouts if rollout.steps == actor.span and rollout.trajectories], rate


def _learner_rate(pool: ServerPool, replay: ServerPool, policy: Policy, config: Config) -> float:
    from ppo.training import Trainer  # a report alone needs no TensorFlow

    warm_up = structs.replace(config, steps=2 * config.batch_size, evaluation_functions=1)
    with tempfile.TemporaryDirectory(prefix="passopt-") as folder:
        state = Checkpoint(warm_up, policy, Origin("measured", {}), RunProgress(), {})
        trainer = Trainer(state, Logdir(Path(folder)), Evaluation(pool, warm_up, 1))
        trainer.run(replay, replay.width)
        trainer.state = replace(trainer.state, config=structs.replace(warm_up, steps=warm_up.steps + STEPS))
        before = time.process_time()
        trainer.run(replay, replay.width)
        return STEPS / (time.process_time() - before)


def _measure(benchmark: Benchmark, identity: str) -> Iterator[Intake]:
    policy, through_ray = benchmark.selection.policy, bool(importlib.util.find_spec("ray"))
    corpus = [benchmark.corpus_folder] if benchmark.corpus_folder else []
    with Servers(corpus=corpus, ray="local" if through_ray else None).connected(policy, JOBS_FOR_A_CORE) as pool:
        recorded, compile_rate = _record(pool, policy)
        for algorithm, batch, minibatch in SETTINGS:
            config = new_config(
                {"algorithm": algorithm, "batch_size": batch, "minibatch_size": minibatch} | _STANDSTILL
            )
            rate = _learner_rate(pool, ServerPool([_Replay(pool, recorded)]), policy, config)
            yield Intake(identity, through_ray, algorithm, batch, minibatch, rate, compile_rate)


def intake_report(benchmark: Benchmark) -> Report | None:
    journal, identity = Journal(benchmark.folder / "intake.jsonl", Intake), benchmark.selection.identities["policy"]
    if benchmark.measuring and not any(old.policy == identity for old in journal.read()):
        for intake in list(_measure(benchmark, identity)):
            journal.append(intake)
    if not (intakes := [intake for intake in journal.read() if intake.policy == identity]):
        return None
    rows = [
        [
            *(each.algorithm, each.batch_size, each.minibatch_size, f"{each.learner_rate:,.0f}"),
            *(f"{each.compile_rate:,.0f}", f"{each.learner_rate / each.compile_rate:.0f}"),
        ]
        for each in intakes
    ]
    legend = (
        "Steps for each second of CPU: taken in by the trainer's process from replayed episodes, and given by a server "
        f"with its compile worker. Ray {'carried them' if intakes[0].through_ray else 'is not installed'}."
    )
    headers = ("learner", "batch", "minibatch", "taken in", "given by a core", "cores served")
    return Report(f"{legend}\n\n{markdown_table(headers, rows)}", intakes)
