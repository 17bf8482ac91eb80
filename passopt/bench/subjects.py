"""What `passopt bench` measures for size. Each subject adds what its journal lacks, and reports all that is there."""

import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import msgspec
from msgspec import Struct

from passopt.adaptation.run import Gains
from passopt.bench import infer_costs
from passopt.bench.comparisons import Record, compare, comparison_tables
from passopt.bench.infer_costs import InferTimer, InferTiming
from passopt.bench.launcher_costs import LauncherRecord, effort_names, launcher_table, measure_launcher
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.searches import CHECKS, SearchSetup, Selection, complete, plan_path
from passopt.corpus.projects import SourceFile
from passopt.corpus.store import Corpus
from passopt.objectives.size import SizeObjective
from passopt.search.budget import EFFORTS
from passopt.storage import write_json

_ALL_EFFORTS = tuple(EFFORTS.values())
_DEFAULT_EFFORT = (EFFORTS["default"],)
_TEST_SHARE = 0.35
_PARTS = ("habits", "lists", "weights")
_ADAPT_LEGEND = (
    "Gains are at fast effort, by total bytes, on the test functions. The middle columns give the gain after each step "
    "of learning; the adapted gain is that of the policy which the held-back functions chose. CPU leaves out the test."
)


@dataclass(frozen=True)
class Benchmark:
    """The subjects that measure size searches. Each is a method, which returns None if it has nothing to report."""

    selection: Selection
    folder: Path
    methods: tuple[str, ...]
    seeds: int
    jobs: int
    functions: int  # in the smaller file of `scaling`
    budgets: tuple[int, ...] = ()  # none: each subject's own
    corpus_folder: Path | None = None
    cached: bool = False
    measuring: bool = True

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus.open(self.corpus_folder) if self.corpus_folder else self.selection.standard_corpus(self.jobs)

    @property
    def plans(self) -> Path:
        return self.folder / "plans"

    def _setup(self) -> SearchSetup:
        cache = self.folder / "tries" if self.cached else None
        return SearchSetup(self.corpus, self.selection.toolchain, self.selection.policy, cache, self.plans)

    def planned(self) -> list[Record]:
        """Return the policy's searches with the first seed, whose plans are in `plans`. It runs those that lack one."""
        journal, budgets = Journal(self.folder / "searches.jsonl", Record), self.budgets or _DEFAULT_EFFORT
        if self.measuring:
            runs = self.selection.runs(self.corpus, [("policy", "")], budgets, 1)
            done = {each.run for each in journal.read() if plan_path(self.plans, each.run).exists()}
            complete(runs, self._setup(), journal, self.jobs, done)
        latest = {each.run: each for each in self.selection.among(journal.read()) if each.run.budget in budgets}
        return [record for run, record in latest.items() if plan_path(self.plans, run).exists()]

    def _records(self, variants: Sequence[tuple[str, str]], budgets: Sequence[int]) -> list[Record]:
        selection, journal = self.selection, Journal(self.folder / "searches.jsonl", Record)
        if self.measuring:
            runs = selection.runs(self.corpus, variants, self.budgets or budgets, self.seeds)
            complete(runs, self._setup(), journal, self.jobs)
        return selection.among(journal.read())

    def gains(self) -> Report | None:
        from passopt.bench.plot import plot_gains  # matplotlib is slow to load

        records = self._records([(method, "") for method in self.methods], _ALL_EFFORTS)
        if comparisons := compare([record for record in records if not record.run.without], self.selection.targets):
            return Report(comparison_tables(comparisons), comparisons, plot_gains(comparisons))
        return None

    def ablation(self) -> Report | None:
        return self._without(sorted(lever.name for lever in SizeObjective.levers))

    def checks(self) -> Report | None:
        """Compare each search with the same one less the safety checks and their repairs."""
        return self._without([CHECKS])

    def _without(self, parts: Sequence[str]) -> Report | None:
        records = self._records([("policy", part) for part in ("", *parts)], _DEFAULT_EFFORT)
        records = [record for record in records if record.run.without in ("", *parts)]
        ablated = {(record.run.target, record.run.budget) for record in records if record.run.without}
        records = [r for r in records if r.run.method == "policy" and (r.run.target, r.run.budget) in ablated]
        comparisons = compare(records, self.selection.targets)
        return Report(comparison_tables(comparisons), comparisons) if comparisons else None

    def _timer(self, subject: str) -> InferTimer:
        return InferTimer(self.selection, self.jobs, Journal(self.folder / f"{subject}.jsonl", InferTiming))

    def speed(self) -> Report | None:
        selection, timer = self.selection, self._timer("speed")
        journal = Journal(self.folder / "try-costs.jsonl", infer_costs.TryCost)
        if self.measuring:
            budgets, target = self.budgets or _ALL_EFFORTS, selection.targets[0]
            usual = EFFORTS["default"] if EFFORTS["default"] in budgets else min(budgets)
            sources, image = selection.sources([target]), infer_costs.stb_image(target)
            if not journal.read(setting=timer.setting, file=infer_costs.label_of(image), budget=usual):
                journal.append(infer_costs.measure_try_cost(image, selection, usual, timer.setting))
            timer.timing(infer_costs.label_of(image), image.path, image.flags, usual)
            infer_costs.time_slow_files(sources, budgets, timer)
        costs = journal.read(setting=timer.setting)
        timings = [timing for _, timing in sorted(timer.known.items()) if timing.budget]
        return Report(infer_costs.speed_tables(costs, timings), {"tries": costs, "infer": timings}) if costs else None

    def scaling(self) -> Report | None:
        timer = self._timer("scaling")
        if self.measuring:
            infer_costs.time_generated_files(self.functions, self.budgets or _DEFAULT_EFFORT, timer)
        timings = list(timer.known.values())
        return Report(infer_costs.scaling_tables(timings), timings) if timings else None

    def launcher(self) -> Report | None:
        journal = Journal(self.folder / "launcher.jsonl", LauncherRecord)
        for effort in effort_names(self.budgets or [EFFORTS["fast"]]) if self.measuring else ():
            if not any((old.effort, old.costs.jobs) == (effort, self.jobs) for old in journal.read()):
                journal.append(LauncherRecord(effort, measure_launcher(self.selection.toolchain, effort, self.jobs)))
        records = journal.read()
        return Report("\n\n".join(map(launcher_table, records)), records) if records else None


class AdaptRecord(Struct, frozen=True):
    setting: str  # the engine, the policy and the minutes
    split: str
    project: str
    target: str
    improved: bool
    training_functions: int
    seconds: float
    held_back: Gains
    test: Gains


def _adapt(sources: Iterable[SourceFile], selection: Selection, minutes: float, jobs: int) -> dict[str, object]:
    entries = [{"file": str(s.path), "arguments": ["clang", *s.flags, "-c", str(s.path)]} for s in sources]
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        write_json(database := Path(scratch, "compile_commands.json"), [e | {"directory": scratch} for e in entries])
        used = selection.run("adapt", jobs, database, "--minutes", minutes, "--cpu-time", "--test-share", _TEST_SHARE)
    return dict(json.loads(used.output))


def _adapt_row(record: AdaptRecord) -> list[object]:
    test = record.test
    return [
        *(record.project, record.target, record.training_functions, record.held_back.functions, test.functions),
        *(f"{record.seconds:.0f}", f"{test.before:.2%}"),
        *(f"{test.parts[part]:.2%}" if part in test.parts else "-" for part in _PARTS),
        *(f"{test.after:.2%}", f"{test.after / test.before:.2f}" if test.before else "-"),
    ]


def adaptation_report(benchmark: Benchmark, minutes: float) -> Report | None:
    """Adapt to each project for `minutes` of CPU time, on the first target, and report the gains."""
    selection, journal = benchmark.selection, Journal(benchmark.folder / "adapt.jsonl", AdaptRecord)
    setting = f"{selection.engine} {selection.identities['policy']} {minutes} {' '.join(selection.files)}"
    done = {(old.project, old.target) for old in journal.read(setting=setting)}
    sources = selection.sources(selection.targets[:1]) if benchmark.measuring else []
    for (project, target), files in groupby(sources, lambda source: (source.project, source.target)):
        if (project, target) not in done:
            about = {"setting": setting, "split": selection.split, "project": project, "target": target}
            journal.append(msgspec.convert(_adapt(files, selection, minutes, benchmark.jobs) | about, AdaptRecord))
    if not (records := journal.read(setting=setting, split=selection.split)):
        return None
    before, after = (sum(getattr(each.test, when) for each in records) / len(records) for when in ("before", "after"))
    headers = ("project", "target", "trained on", "held back", "test", "CPU s", "before", *_PARTS, "adapted", "ratio")
    means = f"The mean gain goes from {before:.2%} to {after:.2%}."
    return Report(f"{_ADAPT_LEGEND}\n\n{markdown_table(headers, list(map(_adapt_row, records)))}\n\n{means}", records)
