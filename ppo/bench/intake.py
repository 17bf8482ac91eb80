"""`passopt bench intake`: the steps that one learner takes in, beside those that one compile core gives."""

import importlib.util
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import psutil
from msgspec import Struct, structs

from env_service.client import Client
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.subjects import Benchmark
from passopt.policy.network import Policy
from ppo.checkpoint import Checkpoint, Logdir, Origin, RunProgress
from ppo.config import Config, new_config
from ppo.evaluation import Evaluation
from ppo.rollout.actor import Actor, Rollout
from ppo.rollout.workers import play
from ppo.servers.pool import JOBS_FOR_A_CORE, ServerPool
from ppo.servers.sources import Servers

EPISODES, STEPS = 48, 3072
# Learner, steps in an update, and steps in a gradient.
SETTINGS = (("ppo", 96, 64), ("ppo", 1024, 512), ("impala", 1024, 1024))
# The weights stay where the episodes were played, or PPO would end its updates early and seem quicker.
_STANDSTILL = {"actor_learning_rate": 1e-12, "critic_learning_rate": 1e-12, "checkpoint_period": 10**9}


class Intake(Struct, frozen=True):
    """One measurement, as the journal stores it."""

    policy: str
    through_ray: bool
    algorithm: str
    batch_size: int
    minibatch_size: int
    learner_rate: float  # steps for each CPU second of the trainer's process
    compile_rate: float  # steps for each CPU second of all other processes


def _recalled(client: Client, recorded: Sequence[Rollout], number: int, *_: object) -> Rollout:
    return recorded[number % len(recorded)]


class _RecordedPool(ServerPool):
    """Sends each job's arguments through `pool`, as training would, and gets a recorded episode back."""

    def __init__(self, pool: ServerPool, recorded: Sequence[Rollout]) -> None:
        super().__init__()
        self._recall, self._numbers = partial(pool.deliver, _recalled, recorded), count()

    def deliver(self, job: object, *arguments: Any, prefer: int | None = None) -> Any:
        return self._recall(next(self._numbers), *arguments)


def _descendants_seconds() -> float:
    seconds = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def _record(pool: ServerPool, policy: Policy) -> tuple[list[Rollout], float]:
    """Return full episodes, and the steps that compiling gives for each CPU second.

    Only the second round is timed, since a long run has read most files before.
    """
    actor = Actor(policy, Config())
    for _ in range(2):
        before = _descendants_seconds()
        rollouts = [pool.run(play, actor, actor.span, seed) for seed in range(EPISODES)]
    rate = sum(rollout.steps for rollout in rollouts) / (_descendants_seconds() - before)
    return [rollout for rollout in rollouts if rollout.steps == actor.span and rollout.trajectories], rate


def _learner_rate(pool: ServerPool, replay: ServerPool, policy: Policy, config: Config) -> float:
    from ppo.training import Trainer  # a report alone needs no TensorFlow

    warm_up = structs.replace(config, steps=2 * config.batch_size, evaluation_functions=1)
    with tempfile.TemporaryDirectory(prefix="passopt-") as folder:
        state = Checkpoint(warm_up, policy, Origin("measured", {}), RunProgress(), {})
        trainer = Trainer(state, Logdir(Path(folder)), Evaluation(pool, warm_up, 1).gain)
        trainer.run(replay, JOBS_FOR_A_CORE)
        trainer.state = replace(trainer.state, config=structs.replace(warm_up, steps=warm_up.steps + STEPS))
        before = time.process_time()
        trainer.run(replay, JOBS_FOR_A_CORE)
        return STEPS / (time.process_time() - before)


def _measure(benchmark: Benchmark, identity: str) -> Iterator[Intake]:
    policy, through_ray = benchmark.selection.policy, bool(importlib.util.find_spec("ray"))
    corpus = [benchmark.corpus_folder] if benchmark.corpus_folder else []
    with Servers(corpus=corpus, ray="local" if through_ray else None).connected(policy, JOBS_FOR_A_CORE) as pool:
        recorded, compile_rate = _record(pool, policy)
        for algorithm, batch, minibatch in SETTINGS:
            settings = {"algorithm": algorithm, "batch_size": batch, "minibatch_size": minibatch} | _STANDSTILL
            rate = _learner_rate(pool, _RecordedPool(pool, recorded), policy, new_config(settings))
            yield Intake(identity, through_ray, algorithm, batch, minibatch, rate, compile_rate)


def intake_report(benchmark: Benchmark) -> Report | None:
    """Measure what the journal lacks, and report it."""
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
