"""The subjects of `passopt bench` that time programs. They want the machine to themselves."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from passopt.bench.results import Journal, Report
from passopt.bench.subjects import Benchmark
from passopt.bench.tuning_gains import (
    NO_COUNTS,
    RANDOM,
    TUNE,
    Agreement,
    NullTrial,
    PredictionRecord,
    TuningRecord,
    agreement_table,
    false_win_summary,
    measure_agreement,
    measure_prediction,
    measure_tuning,
    null_trials,
    prediction_table,
    tuning_table,
)
from passopt.engines.pool import EnginePool
from passopt.policy.network import SPEC_FILE, find_policy, shipped_policy
from passopt.policy.proposers import Proposer, RandomProposer
from passopt.portfolio.proposers import load_proposer
from passopt.tuning.suite import builtin_names, builtin_workloads
from passopt.tuning.workload import Workload

_VARIANTS = 8
_NULL_TRIALS = 100


@dataclass(frozen=True)
class SpeedBenchmark:
    benchmark: Benchmark
    names: Sequence[str]  # of workloads; none for all of the split
    candidates: int
    policy_folder: Path | None = None

    @cached_property
    def _proposer(self) -> Proposer:
        return load_proposer(self.policy_folder or shipped_policy("speed"), False, "speed")

    @cached_property
    def policy(self) -> str:
        spec = find_policy(self.policy_folder or shipped_policy("speed")) / SPEC_FILE
        return hashlib.sha256(spec.read_bytes()).hexdigest()[:12]

    def _missing(self, done: Sequence[str], split: str | None = None) -> list[Workload]:
        split = split or self.benchmark.selection.split
        names = [name for name in self.names or builtin_names(split) if name.lower() not in done]
        return builtin_workloads(split, names) if self.benchmark.measuring else []

    def _path(self, name: str) -> Path:
        return self.benchmark.folder / f"{name}-clang-{self.benchmark.selection.toolchain.compiler.version}.jsonl"

    def _pool(self) -> EnginePool:
        return EnginePool(self.benchmark.selection.toolchain.library, self.benchmark.jobs)

    def _tunings(self, method: str) -> list[TuningRecord]:
        selection, journal = self.benchmark.selection, Journal(self._path("tunings"), TuningRecord)

        def known() -> list[TuningRecord]:
            wanted = (selection.split, self.policy, self.candidates)
            return [record for record in journal.read() if (record.split, record.policy, record.budget) == wanted]

        proposers = {method: self._proposer}
        if method == TUNE:
            proposers[RANDOM] = RandomProposer(self._proposer.actions)
        missing = self._missing([record.workload for record in known() if method in record.timings])
        with self._pool() as pool:
            for workload in tqdm(missing, unit=" workloads", disable=None, leave=False):
                settings = (proposers, self.policy, self.candidates, method == TUNE)
                journal.append(measure_tuning(workload, selection.toolchain.compiler, pool, *settings))
        return known()

    def tune(self, method: str = TUNE) -> Report | None:
        records = self._tunings(method)
        return Report(tuning_table(records), records) if any(TUNE in record.timings for record in records) else None

    def tune_without_counts(self) -> Report | None:
        self._tunings(TUNE)
        return self.tune(NO_COUNTS)

    def predictions(self) -> Report | None:
        selection = self.benchmark.selection
        journal = Journal(self._path("predictions"), PredictionRecord)

        def known() -> list[PredictionRecord]:
            return [
                record for record in journal.read() if (record.split, record.policy) == (selection.split, self.policy)
            ]

        with self._pool() as pool:
            for workload in self._missing([record.workload for record in known()]):
                journal.append(
                    measure_prediction(workload, selection.toolchain.compiler, pool, self._proposer, self.policy)
                )
        return Report(prediction_table(known()), known()) if known() else None

    def profilers(self) -> Report | None:
        """On the development split, since a choice rests on it."""
        journal = Journal(self._path("profilers"), Agreement)
        with self._pool() as pool:
            for workload in self._missing([record.workload for record in journal.read()], "development"):
                journal.append(
                    measure_agreement(workload, self.benchmark.selection.toolchain.compiler, pool, _VARIANTS)
                )
        return Report(agreement_table(records), records) if (records := journal.read()) else None

    def false_wins(self) -> Report | None:
        journal, workloads = (
            Journal(self._path(f"false-wins-{self.benchmark.selection.split}"), NullTrial),
            self._missing([]),
        )
        with self._pool() as pool:
            for index, workload in enumerate(workloads):
                wanted = _NULL_TRIALS * (index + 1) // len(workloads) - len(journal.read())
                trials = null_trials(workload, self.benchmark.selection.toolchain.compiler, pool, wanted)
                for trial in trials if wanted > 0 else ():
                    journal.append(trial)
        return Report(false_win_summary(records), records) if (records := journal.read()) else None
