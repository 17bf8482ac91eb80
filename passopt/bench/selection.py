"""Which files, methods, budgets and seeds a benchmark covers."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from passopt.bench.comparisons import METHODS, SMALLEST_BASELINE, Record, Run
from passopt.bench.controls import method_identity
from passopt.cache import cache_folder, cache_key
from passopt.compiler.toolchain import Toolchain, embedded_compiler
from passopt.corpus.build import build_corpus
from passopt.corpus.projects import PROJECTS, SourceFile, source_files
from passopt.corpus.store import MANIFEST_FILE, Corpus
from passopt.engines.pool import EnginePool
from passopt.errors import InputError
from passopt.policy.network import Policy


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

    def command(self, name: str, jobs: int) -> list[object]:
        """Return the first words of the real `passopt name --json`, with this policy, engine and compiler."""
        compiler = self.toolchain.compiler
        words = [sys.executable, "-P", "-m", "passopt", name, "--json", "--jobs", jobs, "--policy", self.policy_folder]
        cc = [] if compiler == embedded_compiler() else ["--cc", compiler.command[0]]
        return [*words, "--engine", self.toolchain.engine, *cc]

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
