"""Selecting the searches that a benchmark covers, and running those that its journal lacks.

A process runs one search at a time, so all its CPU time is that search's.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path

from msgspec import msgpack
from tqdm import tqdm

from passopt.bench.comparisons import METHODS, SMALLEST_BASELINE, Record, Run
from passopt.bench.controls import method_identity, proposer_for
from passopt.bench.results import Journal
from passopt.bench.usage import Usage, cpu_seconds, usage_of
from passopt.cache import Cache, cache_folder, cache_key
from passopt.checks.checker import Checker
from passopt.checks.flaw import Flaw
from passopt.compiler.skipping import Skips
from passopt.compiler.toolchain import Toolchain, embedded_compiler
from passopt.compiler.unit import Unit
from passopt.corpus.projects import PROJECTS, SourceFile, source_files
from passopt.corpus.sources import build_corpus
from passopt.corpus.store import MANIFEST_FILE, Corpus
from passopt.engines.pool import EnginePool
from passopt.errors import InputError, PassoptError
from passopt.objectives.size import SizeObjective
from passopt.objects.object_file import ObjectFile, read_object
from passopt.policy.network import Policy
from passopt.search.options import SearchOptions
from passopt.storage import write_together
from passopt.supervision import kill_on_hang_up

CHECKS = "checks"  # left out like a lever, to measure what they cost
_CACHE_BYTES = 8 << 30


@dataclass(frozen=True)
class Selection:
    """The toolchain, policy and files that a benchmark covers."""

    toolchain: Toolchain
    policy: Policy
    policy_folder: Path
    split: str
    targets: tuple[str, ...]
    projects: tuple[str, ...] = ()  # none: all
    files: tuple[str, ...] = ()  # globs

    @property
    def engine(self) -> str:
        return f"{self.toolchain.engine} {self.toolchain.compiler.version}"

    @cached_property
    def identities(self) -> dict[str, str]:
        return {method: method_identity(method, self.policy) for method in METHODS}

    def run(self, name: str, jobs: int, *words: object) -> Usage:
        """Run the real `passopt name --json` with this policy, engine and compiler, and with an empty cache."""
        compiler, engine = self.toolchain.compiler, self.toolchain.engine
        options = ["--json", "--jobs", jobs, "--policy", self.policy_folder, "--engine", engine]
        options += [] if compiler == embedded_compiler() else ["--cc", compiler.command[0]]
        with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
            python = ("env", f"PASSOPT_CACHE_DIR={scratch}", sys.executable, "-P")
            return usage_of([*python, "-m", "passopt", name, "-o", Path(scratch, "output"), *options, *words])

    def _has(self, project: str, file: str, target: str) -> bool:
        named = any(fnmatchcase(file, pattern) for pattern in self.files or ("*",))
        return named and target in self.targets and project in (self.projects or (project,))

    def sources(self, targets: Sequence[str]) -> list[SourceFile]:
        """Return the selected files of the standard corpus."""
        projects = [p for p in PROJECTS if p.split == self.split and p.name in (self.projects or (p.name,))]
        found = [source for project in projects for target in targets for source in source_files(project, target)]
        if not (found := [source for source in found if self._has(source.project, source.name, source.target)]):
            raise InputError(f"the {self.split} split has no file of the projects and names asked for")
        return found

    def standard_corpus(self, jobs: int) -> Corpus:
        """Return a corpus of just the selected files. It is built once, in the cache folder."""
        sources, compiler = self.sources(self.targets), self.toolchain.compiler
        folder = cache_folder() / "bench" / cache_key(repr(sources), compiler.identity).hex()[:12]
        if (folder / MANIFEST_FILE).exists():
            return Corpus.open(folder)
        with EnginePool(self.toolchain.library, jobs) as pool:
            return build_corpus(sources, folder, compiler, pool)[0]

    def runs(
        self, corpus: Corpus, variants: Sequence[tuple[str, str]], budgets: Sequence[int], seeds: int
    ) -> list[Run]:
        """Return the searches for `variants`: methods, each with a lever to leave out. Comparisons finish in order."""
        entries = [
            entry
            for entry in corpus.entries(self.split)
            if entry.baseline_bytes >= SMALLEST_BASELINE and self._has(entry.project, entry.name, entry.target)
        ]
        if missing := set(self.projects) - {entry.project for entry in entries}:
            raise InputError(f"the {self.split} split of {corpus.folder} has no selected file of {min(missing)}")
        if not entries:
            raise InputError(f"the {self.split} split of {corpus.folder} has no selected file of 1 KB or more")
        entries.sort(key=lambda entry: (self.targets.index(entry.target), -entry.baseline_bytes))
        return [
            Run(
                engine=self.engine,
                split=self.split,
                project=entry.project,
                file=entry.name,
                target=entry.target,
                baseline=entry.baseline,
                method=method,
                identity=self.identities[method],
                budget=budget,
                seed=seed,
                without=lever,
            )
            for seed in range(seeds)
            for budget in budgets
            for entry in entries
            for method, lever in variants
        ]

    def among(self, records: Iterable[Record]) -> list[Record]:
        """Return the records of this engine and policy, for the selected files as they were last compiled."""
        kept = [
            record
            for record in records
            if (run := record.run).engine == self.engine
            and (run.split, run.identity) == (self.split, self.identities.get(run.method))
            and self._has(run.project, run.file, run.target)
        ]
        latest = {(r.run.project, r.run.file, r.run.target): r.run.baseline for r in kept}
        return [r for r in kept if r.run.baseline == latest[r.run.project, r.run.file, r.run.target]]


@dataclass(frozen=True)
class SearchSetup:
    """What all the searches of a benchmark share."""

    corpus: Corpus
    toolchain: Toolchain
    policy: Policy
    cache: Path | None = None
    plans: Path | None = None  # the folder for the plans of the policy's whole searches with the first seed


def plan_path(folder: Path, run: Run) -> Path:
    """Return where a benchmark keeps the plan of `run`."""
    return folder / f"{cache_key(msgpack.encode(run)).hex()[:24]}.plan.json"


@dataclass(frozen=True)
class _ObservedUnit(Unit):
    """Keeps the IR of each object, to count its instructions later, and shares whole compiles among runs."""

    shared: Cache | None = None
    emitted: dict[bytes, bytes] = field(default_factory=dict)

    def emit(self, bitcode: bytes, backend: Sequence[str] = (), skips: Skips | None = None) -> ObjectFile:
        key = (
            cache_key("object", self.compiler.identity, self.flags, backend, repr(skips), bitcode)
            if self.shared
            else b""
        )
        if self.shared and (stored := self.shared.get(key)):
            built = read_object(*msgpack.decode(stored))
        else:
            built = super().emit(bitcode, backend, skips)
            if self.shared:
                self.shared.put(key, msgpack.encode((built.content, built.frames)))
        self.emitted[built.content] = bitcode
        return built


class _NoChecks(Checker):
    """Accepts everything unread. Its objects are only ever measured."""

    def recurs(self, _: str) -> bool:
        return False

    def compare(self, *_: object) -> tuple[None, None]:
        return None, None

    def flaws(self, built: ObjectFile, linked: bool = True) -> list[Flaw]:
        return []


class _Unchecked(SizeObjective):
    checker_type = _NoChecks


class _Searcher:
    def __init__(self, setup: SearchSetup) -> None:
        self._setup = setup
        self._cache = Cache(setup.cache, _CACHE_BYTES) if setup.cache else None
        self._pool = EnginePool(setup.toolchain.library, jobs=1, cache=self._cache)
        self._baseline_instructions: dict[str, int] = {}
        self._entries = {(e.project, e.name, e.target): e for e in setup.corpus.manifest.entries}

    def _instructions(self, bitcode: bytes) -> int:
        return sum(each.instructions for each in self._pool.survey(bitcode) if each.linkage != "available_externally")

    def measure(self, run: Run) -> Record:
        setup, pool = self._setup, self._pool
        plain = setup.corpus.unit(self._entries[run.project, run.file, run.target], setup.toolchain.compiler)
        unit = _ObservedUnit(**vars(plain), shared=self._cache)
        proposer = proposer_for(run.method, setup.policy)
        pool.spell("")  # starts the worker, which is no run's cost
        before = cpu_seconds(pool.worker_pids)
        options = SearchOptions(run.budget, run.seed, without=run.without)
        outcome = (_Unchecked if run.without == CHECKS else SizeObjective)(unit, pool, options).search(proposer)
        seconds = cpu_seconds(pool.worker_pids) - before
        if setup.plans and (run.method, run.seed, run.without) == ("policy", 0, ""):
            write_together({plan_path(setup.plans, run): outcome.plan.to_json().encode()})
        if run.baseline not in self._baseline_instructions:
            self._baseline_instructions[run.baseline] = self._instructions(unit.optimised_bitcode)
        baseline_instructions = self._baseline_instructions[run.baseline]
        kept = outcome.fallback is not None
        return Record(
            run=run,
            baseline_bytes=unit.baseline.size,
            bytes=outcome.result.size,
            baseline_instructions=baseline_instructions,
            instructions=baseline_instructions if kept else self._instructions(unit.emitted[outcome.result.content]),
            functions=len(unit.baseline.functions),
            tries=outcome.tries,
            timeouts=outcome.timeouts,
            fallback=outcome.fallback,
            cpu_seconds=None if self._cache else round(seconds, 3),
        )


_searcher: Callable[[], "_Searcher"]  # in a child process


def _start(setup: SearchSetup) -> None:
    global _searcher
    _searcher = cache(lambda: _Searcher(setup))  # made by the first job, which can report an error
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    if parent := multiprocessing.parent_process():
        kill_on_hang_up(parent.sentinel, os.getpid())


def _measure(run: Run) -> Record:
    try:
        return _searcher().measure(run)
    except PassoptError as error:
        raise PassoptError(f"{run.project}/{run.file}: {error}") from None


def complete(
    runs: Sequence[Run], setup: SearchSetup, journal: Journal[Record], jobs: int, done: set[Run] | None = None
) -> None:
    """Run those of `runs` that `journal` lacks. Without a cache, one that has no CPU time yet is run again.

    If the caller knows better which are `done`, all others are run.
    """
    if done is None:
        done = {record.run for record in journal.read() if setup.cache or record.cpu_seconds is not None}
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start, (setup,)) as processes:
        try:
            waiting = [processes.submit(_measure, run) for run in dict.fromkeys(runs) if run not in done]
            for finished in tqdm(as_completed(waiting), "searching", len(waiting), unit="search", disable=None):
                journal.append(finished.result())
        except BrokenProcessPool as error:
            raise PassoptError("a search's process was killed: run the same command to go on") from error
        finally:
            for child in set(multiprocessing.active_children()) - others:
                child.kill()
