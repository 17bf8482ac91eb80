"""`passopt bench learners`: every learner and option beside PPO and random, at equal environment steps."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from env_service.local_server import local_server
from passopt.bench.results import Journal, Report
from passopt.bench.subjects import Benchmark
from passopt.cache import cache_key
from passopt.corpus.store import Corpus
from ppo.bench.learner_reports import RANDOM, SHIPPED, Conditions, LearnerRun, learner_table, plot_learners
from ppo.bench.small_corpus import small_corpus
from ppo.config import VARIANTS, Config
from ppo.console import say
from ppo.evaluation import Evaluation
from ppo.fleet import Fleet
from ppo.logdir import Logdir
from ppo.servers import Servers
from ppo.start import FRESH, begun

_DRAWS = 160  # of development functions
_WORKERS = 4  # on any machine: lag and the ladder of epsilons depend on it
_CURVE_PARTS = 8


def _corpus(benchmark: Benchmark) -> Corpus:
    selection = replace(benchmark.selection, targets=benchmark.selection.targets[:1], projects=(), files=())
    if benchmark.corpus_folder:
        sources = [Corpus.open(benchmark.corpus_folder)]
    else:
        splits = ("training", "development")
        sources = [replace(selection, split=split).standard_corpus(benchmark.jobs) for split in splits]
    folder = benchmark.folder / "learners" / "corpus"
    return small_corpus(sources, selection.targets[0], selection.toolchain.compiler, folder)


def _digest(content: object) -> str:
    return cache_key(content).hex()[:12]


def _curve(folder: Path, steps: int) -> tuple[float, ...]:
    events = EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload().Scalars("episode/reward")
    ends = [0, *(event.step for event in events)]
    totals = np.cumsum([0, *(np.diff(ends) * [event.value for event in events])])
    edges = np.linspace(0, steps, _CURVE_PARTS + 1)
    return tuple((np.diff(np.interp(edges, ends, totals)) / np.diff(edges)).tolist())


def _trained(logdir: Logdir, settings: dict[str, object], servers: Servers, fleet: Fleet, judge: Evaluation) -> float:
    from ppo.training import Trainer  # a report alone needs no TensorFlow

    with logdir.locked():
        trainer = Trainer(logdir.checkpoint() or begun(FRESH, settings, servers, False), logdir, judge)
        trainer.run(fleet, _WORKERS)
    return trainer.best_gain


def _measure(
    wanted: Sequence[tuple[str, int]], conditions: Conditions, benchmark: Benchmark, corpus: Corpus, cc: str | None
) -> Iterator[LearnerRun]:
    """All runs share one server, which so prepares each file once."""
    selection = benchmark.selection
    policy, engine = selection.policy, selection.toolchain.engine
    with (
        local_server([corpus.folder], selection.policy_folder, engine=engine, cc=cc, jobs=benchmark.jobs) as address,
        (servers := Servers([address])).connected(policy) as fleet,
    ):
        for name, seed in wanted:
            config, started = Config(seed=seed, evaluation_functions=_DRAWS), time.process_time()
            say(f"learners: {name}, seed {seed}")
            judge, curve = Evaluation(fleet, config, _WORKERS), tuple[float, ...]()
            if name in (RANDOM, SHIPPED):
                gain = judge.gain(policy if name == SHIPPED else None)
            else:
                folder = corpus.folder.with_name(f"{name}-{seed}-{_digest(conditions)}")
                # No checkpoint before the last: picking the best of several would flatter the noisier learners.
                equal = {"steps": conditions.steps, "seed": seed, "workers": _WORKERS, "checkpoint_period": 10**9}
                gain = _trained(Logdir(folder), VARIANTS[name] | equal, servers, fleet, judge)
                curve = _curve(folder, conditions.steps)
            seconds = time.process_time() - started
            yield LearnerRun(conditions, name, seed, gain, judge.functions, config.episode_length, curve, seconds)


def compare_learners(benchmark: Benchmark, names: Sequence[str], steps: int, cc: str | None) -> Report | None:
    """Adds the runs that the journal lacks, and reports all that are comparable with them."""
    selection, journal = benchmark.selection, Journal(benchmark.folder / "learners.jsonl", LearnerRun)
    conditions = Conditions(selection.engine, selection.targets[0], "", steps, selection.identities["policy"])
    if benchmark.measuring:
        corpus = _corpus(benchmark)
        conditions = msgspec.structs.replace(conditions, corpus=_digest(corpus.manifest))
        done = {(run.name, run.seed) for run in journal.read() if run.conditions == conditions}
        every = [(SHIPPED, 0), *((name, seed) for seed in range(benchmark.seeds) for name in (RANDOM, *names))]
        if wanted := [pair for pair in every if pair not in done]:
            for run in _measure(wanted, conditions, benchmark, corpus, cc):
                journal.append(run)
    elif earlier := journal.read():
        conditions = earlier[-1].conditions
    order = (*VARIANTS, RANDOM, SHIPPED)
    runs = [run for name in order for run in journal.read() if (run.name, run.conditions) == (name, conditions)]
    return Report(learner_table(runs), runs, plot_learners(runs)) if runs else None
