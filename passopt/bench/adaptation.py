"""The real `passopt adapt` command on whole projects, judged on functions that it neither trained nor chose on."""

import json
import tempfile
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import msgspec
from msgspec import Struct

from passopt.adaptation.run import Gains
from passopt.bench.results import Journal, Report, markdown_table
from passopt.bench.searches import Selection
from passopt.bench.subjects import Benchmark
from passopt.bench.usage import usage_of
from passopt.corpus.projects import SourceFile
from passopt.storage import write_json

_TEST_SHARE = 0.35
_PARTS = ("habits", "lists", "weights")
_ADAPT_LEGEND = (
    "Gains are at fast effort, by total bytes, on the test functions. The middle columns give the gain after each step "
    "of learning; the adapted gain is that of the policy which the held-back functions chose. CPU leaves out the test."
)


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


def _adapt(sources: Sequence[SourceFile], selection: Selection, minutes: float, jobs: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory(prefix="passopt-") as scratch:
        database = Path(scratch, "compile_commands.json")
        entries = [
            {"directory": scratch, "file": str(each.path), "arguments": ["clang", *each.flags, "-c", str(each.path)]}
            for each in sources
        ]
        write_json(database, entries)
        command: list[object] = ["env", f"PASSOPT_CACHE_DIR={scratch}"]  # an earlier run's tries would buy it time
        command += [*selection.command("adapt", jobs), database, "-o", Path(scratch, "policy")]
        command += ["--minutes", minutes, "--cpu-time", "--test-share", _TEST_SHARE]
        return dict(json.loads(usage_of(command).output))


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
            journal.append(
                msgspec.convert(_adapt(list(files), selection, minutes, benchmark.jobs) | about, AdaptRecord)
            )
    if not (records := journal.read(setting=setting, split=selection.split)):
        return None
    before, after = (sum(getattr(each.test, side) for each in records) / len(records) for side in ("before", "after"))
    headers = ("project", "target", "trained on", "held back", "test", "CPU s", "before", *_PARTS, "adapted", "ratio")
    means = f"The mean gain goes from {before:.2%} to {after:.2%}."
    return Report(f"{_ADAPT_LEGEND}\n\n{markdown_table(headers, list(map(_adapt_row, records)))}\n\n{means}", records)
