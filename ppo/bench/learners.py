"""`passopt bench learners`: every learner and option beside PPO and random, at equal environment steps."""

import io
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from msgspec import Struct, structs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from env_service.local_server import local_server
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.subjects import Benchmark
from passopt.cache import cache_key
from passopt.compiler.toolchain import Compiler
from passopt.corpus.store import Corpus, CorpusEntry, Manifest, store_blob
from passopt.errors import InputError
from passopt.storage import attempting
from ppo.checkpoint import Logdir
from ppo.config import VARIANTS, Config
from ppo.console import say
from ppo.evaluation import Evaluation
from ppo.runs import FRESH, new_run
from ppo.servers.sources import Servers

FUNCTION_BYTES = range(48, 401)
_MOST_FILE_BYTES = 24_000
_FILES_OF_A_PROJECT = {"training": 8, "development": 12}
RANDOM, SHIPPED = "random", "shipped policy"
_DRAWS = 160  # of development functions
_WORKERS = 4  # on any machine: lag and the ladder of epsilons depend on it
_CURVE_PARTS = 8


def small_corpus(sources: Sequence[Corpus], target: str, compiler: Compiler, folder: Path) -> Corpus:
    """Write a corpus on which many runs are affordable: the small functions of small files that have many."""
    with attempting(f"write {folder}"):
        (folder / "blobs").mkdir(parents=True, exist_ok=True)
    entries = list[CorpusEntry]()
    for split, most in _FILES_OF_A_PROJECT.items():
        found = [(corpus, entry) for corpus in sources for entry in corpus.entries(split, target)]
        files = Counter[str]()
        for corpus, entry in sorted(found, key=lambda pair: -len(pair[1].functions)):
            if entry.link or entry.baseline_bytes > _MOST_FILE_BYTES or files[entry.project] == most:
                continue
            unit = corpus.unit(entry, compiler)
            sizes = unit.baseline.functions
            if small := {name: key for name, key in entry.functions.items() if sizes.get(name, 0) in FUNCTION_BYTES}:
                files[entry.project] += 1
                store_blob(folder, unit.bitcode)
                store_blob(folder, unit.baseline.content)
                entries.append(structs.replace(entry, functions=small))
        if not files:
            raise InputError(f"the corpus has no small function for {target} in its {split} split")
    corpus = Corpus(folder, Manifest(compiler=sources[0].manifest.compiler, entries=tuple(entries)))
    corpus.save()
    return corpus


class Conditions(Struct, frozen=True):
    """What two runs must have in common to be compared."""

    engine: str
    target: str
    corpus: str  # a digest
    steps: int
    shipped: str  # the policy's identity; it gives the actions too


class LearnerRun(Struct, frozen=True):
    conditions: Conditions
    name: str
    seed: int
    gain: float  # of the last policy, on the development functions
    functions: int
    tries: int
    curve: tuple[float, ...] = ()  # a training episode's mean gain, in equal parts of the run
    cpu_seconds: float = 0.0  # of the trainer's process


def _by_name(runs: Sequence[LearnerRun]) -> dict[str, list[LearnerRun]]:
    return {name: [run for run in runs if run.name == name] for name in dict.fromkeys(run.name for run in runs)}


def _row(name: str, runs: Sequence[LearnerRun]) -> list[object]:
    gains, trained = [run.gain for run in runs], name not in (RANDOM, SHIPPED)
    return [
        *(name, f"{statistics.mean(gains):.2%}", f"{min(gains):.2%} to {max(gains):.2%}" if runs[1:] else "-"),
        *(len(runs), f"{statistics.mean(run.cpu_seconds for run in runs):.0f}" if trained else "-"),
    ]


def learner_table(runs: Sequence[LearnerRun]) -> str:
    first = runs[0]
    legend = (
        f"Each run takes {first.conditions.steps:,} environment steps from fresh weights on {first.conditions.target}. "
        f"Gain is that of its last policy, by total bytes, at {first.tries} tries on each of {first.functions} small "
        "development functions, averaged over seeds. CPU is the trainer's for one run, without the compiler's."
    )
    rows = [_row(name, own) for name, own in _by_name(runs).items()]
    return f"{legend}\n\n{markdown_table(('learner', 'gain', 'spread', 'seeds', 'CPU s'), rows)}"


def plot_learners(runs: Sequence[LearnerRun]) -> bytes:
    """Draw the training curves, and beside them each seed's gain, as a PNG."""
    figure, groups = Figure(figsize=(10, 3.9), dpi=120, layout="constrained"), _by_name(runs)
    curves, gains = figure.subplots(1, 2)
    for row, own in enumerate(groups.values()):
        colour = colormaps["tab10"](row % 10) if own[0].curve else "black"
        gains.plot([run.gain for run in own], [row] * len(own), "o", color=colour, alpha=0.7)
        if parts := len(own[0].curve):
            middles = (np.arange(parts) + 0.5) * own[0].conditions.steps / parts
            curves.plot(middles, np.mean([run.curve for run in own], axis=0), color=colour)
    curves.set(xlabel="environment steps", ylabel="gain of a training episode, exploring")
    curves.yaxis.set_major_formatter(PercentFormatter(1))
    gains.set_yticks(range(len(groups)), list(groups))
    gains.set(xlabel="development gain, a dot for each seed", ylim=(len(groups) - 0.5, -0.5))
    gains.xaxis.set_major_formatter(PercentFormatter(1))
    for axes in (curves, gains):
        axes.grid(color="#E5E5E5")
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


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


def _measure(
    wanted: Sequence[tuple[str, int]], conditions: Conditions, benchmark: Benchmark, corpus: Corpus, cc: str | None
) -> Iterator[LearnerRun]:
    """Yield a run for each name and seed. All share one server, which so prepares each file once."""
    from ppo.training import Trainer  # a report alone needs no TensorFlow

    selection = benchmark.selection
    policy, engine = selection.policy, selection.toolchain.engine
    with (
        local_server([corpus.folder], selection.policy_folder, engine=engine, cc=cc, jobs=benchmark.jobs) as address,
        (servers := Servers([address])).connected(policy) as pool,
    ):
        for name, seed in wanted:
            config, started = Config(seed=seed, evaluation_functions=_DRAWS), time.process_time()
            say(f"learners: {name}, seed {seed}")
            evaluation, curve = Evaluation(pool, config, _WORKERS), tuple[float, ...]()
            if name in (RANDOM, SHIPPED):
                gain = evaluation.gain(policy if name == SHIPPED else None)
            else:
                folder = corpus.folder.with_name(f"{name}-{seed}-{_digest(conditions)}")
                # No checkpoint before the last: picking the best of several would flatter the noisier learners.
                equal = {"steps": conditions.steps, "seed": seed, "workers": _WORKERS, "checkpoint_period": 10**9}
                with (logdir := Logdir(folder)).locked():
                    state = logdir.checkpoint() or new_run(FRESH, VARIANTS[name] | equal, servers, False)
                    trainer = Trainer(state, logdir, evaluation.gain)
                    trainer.run(pool, _WORKERS)
                gain, curve = trainer.best_gain, _curve(folder, conditions.steps)
            seconds = time.process_time() - started
            yield LearnerRun(conditions, name, seed, gain, evaluation.functions, config.episode_length, curve, seconds)


def compare_learners(benchmark: Benchmark, names: Sequence[str], steps: int, cc: str | None) -> Report | None:
    """Add the runs that the journal lacks, and report all that are comparable with them."""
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
